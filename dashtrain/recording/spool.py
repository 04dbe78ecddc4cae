"""Batches that a store cannot take now wait here, in order: on disk, or failing that in memory.

A spool is a folder per attempt, holding `store` (its path or address), `owner` (while its process still
delivers it) and a MessagePack file per batch, named by sequence number. Each batch carries its version.
"""

import math
import os
import shutil
import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from dashtrain.errors import StoreError
from dashtrain.records import Batch, Origin
from dashtrain.transport.address import Place
from dashtrain.transport.client import AnyWriter, append_what_is_taken

MAX_DISK_BYTES = 2**30
MAX_MEMORY_BYTES = 64 * 2**20


def spool_root() -> Path:
    if chosen := os.environ.get("DASHTRAIN_SPOOL"):
        return Path(chosen).expanduser().resolve()
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # A container's user may have no home.
        cache = Path(tempfile.gettempdir())
    return cache / "dashtrain" / "spool"


class Spool:
    def __init__(self, store: Place, writer: str) -> None:
        self.folder = spool_root() / writer
        self._store = store
        self._waiting: deque[tuple[Path | bytes, int]] = deque()  # Each with its size.
        self._disk_bytes = self._memory_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, batch: Batch) -> bool:
        """False if there is no room anywhere."""
        encoded = msgspec.msgpack.encode(batch)
        if self._disk_bytes + len(encoded) <= MAX_DISK_BYTES:
            with suppress(OSError):
                self._waiting.append((self._write(batch.sequence, encoded), len(encoded)))
                self._disk_bytes += len(encoded)
                return True
        if self._memory_bytes + len(encoded) > MAX_MEMORY_BYTES:
            return False
        self._waiting.append((encoded, len(encoded)))
        self._memory_bytes += len(encoded)
        return True

    def peek(self) -> Batch:
        place = self._waiting[0][0]
        return _late(place if isinstance(place, bytes) else place.read_bytes())

    def pop(self) -> None:
        place, size = self._waiting.popleft()
        if isinstance(place, bytes):
            self._memory_bytes -= size
        else:
            self._disk_bytes -= size
            with suppress(OSError):
                place.unlink()

    def close(self) -> list[Batch]:
        """Leave what is on disk for `deliver_leftovers`. Returns the batches that only memory held."""
        held = [
            msgspec.msgpack.decode(each, type=Batch) for each, _ in self._waiting if isinstance(each, bytes)
        ]
        if self._disk_bytes:
            with suppress(OSError):
                (self.folder / "owner").unlink()
        else:
            shutil.rmtree(self.folder, ignore_errors=True)
        return held

    def _write(self, sequence: int, encoded: bytes) -> Path:
        if not self._disk_bytes:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.folder / "owner").write_text(f"{os.getpid()} {socket.gethostname()}")
            (self.folder / "store").write_bytes(os.fsencode(str(self._store)))
        partial = self.folder / "partial"
        partial.write_bytes(encoded)
        return partial.replace(self.folder / f"{sequence:012}.batch")


def _late(encoded: bytes) -> Batch:
    return replace(msgspec.msgpack.decode(encoded, type=Batch), is_late=True)


def origin_of(folder: Path) -> Origin | None:
    """Whose records a leftover spool holds. None if that cannot be read."""
    with suppress(ValueError, OSError):
        return _late(min(folder.glob("*.batch")).read_bytes()).origin
    return None


def list_leftovers() -> Iterator[tuple[Path, str]]:
    """The spools that no running job looks after, oldest first, each with its store."""
    found = []
    for marker in spool_root().glob("*/store"):
        with suppress(OSError):
            if not _is_owned(marker.parent) and (store := os.fsdecode(marker.read_bytes())):
                found.append((marker.stat().st_mtime, marker.parent, store))
    return ((folder, store) for _, folder, store in sorted(found))


def _is_owned(folder: Path) -> bool:
    try:
        process, _, host = (folder / "owner").read_text().partition(" ")
    except FileNotFoundError:
        return False
    # On a shared home folder, another host's processes cannot be seen from here.
    return host != socket.gethostname() or (process.isdigit() and psutil.pid_exists(int(process)))


def deliver_leftover(folder: Path, writer: AnyWriter, seconds: float = math.inf) -> int:
    """Store a leftover spool and remove it. Returns the number of batches. Two may do this at once.

    If a server refuses a batch, that error is raised once the rest are stored.
    """
    files, deadline, refusal = sorted(folder.glob("*.batch")), time.monotonic() + seconds, None
    for file in files:
        if time.monotonic() > deadline:
            raise StoreError("There are too many to wait for now. Run `dashtrain sync`.")
        try:
            batch = _late(file.read_bytes())
        except FileNotFoundError:
            continue
        except (OSError, msgspec.DecodeError) as error:
            raise StoreError(f"{file} cannot be read ({error}). Delete it to deliver the rest.") from error
        refusal = append_what_is_taken(writer, batch) or refusal
        with suppress(OSError):
            file.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    if refusal:
        raise refusal
    return len(files)
