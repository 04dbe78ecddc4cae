"""Opens a store, refuses files that are not stores, and turns SQLite's errors into dashtrain's errors."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import TypeAlias
from urllib.parse import quote

import psutil

from dashtrain.errors import StoreError, StoreLocked, StoreMissing, StoreRefused
from dashtrain.store import schema
from dashtrain.store.clock import measure_offset
from dashtrain.store.requirements import require_features

Connection: TypeAlias = sqlite3.Connection

READ_TIMEOUT_SECONDS = 5.0
_EMPTY = 0  # The version of a database that has no tables yet.
# Checking every page of a larger file would delay the start of training.
_MAX_CHECKED_BYTES = 32 * 2**20
_CLOCK_CACHE_SECONDS = 600
_JOURNAL_RETRY_SECONDS = 0.01
_PRIMARY_CODE_MASK = 0xFF  # The low byte of an extended SQLite error code is its primary code.
# WAL needs memory shared between processes, which these file systems cannot give across machines.
_NETWORK_FILE_SYSTEMS = frozenset(
    {"9p", "afs", "beegfs", "ceph", "cifs", "gcsfuse", "glusterfs", "gpfs", "lustre", "nfs", "nfs4"}
    | {"panfs", "smb3", "smbfs", "sshfs", "wekafs"}
)


@contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    """Turn an error from SQLite or the system into a `StoreError` that names the cause and the cure."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"{path} cannot be used: {error.strerror}. Choose another store.") from error
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
        if code == sqlite3.SQLITE_NOTADB:
            raise _not_sqlite(path) from error
        if code == sqlite3.SQLITE_CORRUPT:
            raise _damaged(path, str(error)) from error
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise StoreLocked(f"{path} is locked by another program. End its transaction.") from error
        if code == sqlite3.SQLITE_FULL:
            raise StoreError(f"The disk that holds {path} is full. Free some space.") from error
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM):
            raise StoreError(
                f"{path} or its folder is read-only or out of reach ({error}). Check their permissions."
            ) from error
        if code == sqlite3.SQLITE_IOERR:
            raise StoreError(f"{path} gave a disk error. Check the disk's free space and quota.") from error
        if str(error).startswith(("no such table", "no such column")):
            raise _damaged(path, str(error)) from error
        raise


def _not_sqlite(path: Path) -> StoreRefused:
    return StoreRefused(f"{path} is not a SQLite database. Choose another file.")


def _damaged(path: Path, detail: str) -> StoreRefused:
    return StoreRefused(
        f"{path} is damaged ({detail}). Restore a copy, or salvage it with the sqlite3 shell's .recover."
    )


@contextmanager
def reading(path: Path, checked_inodes: dict[Path, int] | None = None) -> Iterator[Connection]:
    """Give a read-only connection that sees one consistent snapshot of the store.

    An older store is migrated first, unless it can be read as it is. `checked_inodes` is a cache of the files
    that have proved to be stores, which halves the cost of opening them again.
    """
    if checked_inodes is None:
        checked_inodes = {}
    with explaining_errors(path):
        if not path.exists():
            raise StoreMissing(f"There is no store at {path}. Check the path, or start a job that records.")
        inode = path.stat().st_ino
        if checked_inodes.pop(path, None) != inode:
            _refuse_by_header(path)
        # Opening for writing lets SQLite remove its -wal and -shm files when this is the last connection.
        options = "mode=rw" if _may_write_beside(path) else "immutable=1"
        with closing(_connect(path, options, READ_TIMEOUT_SECONDS)) as connection:
            version = _read_version(connection, path)
            if version == _EMPTY:
                raise StoreMissing(f"The store at {path} is still empty. Start a job that records into it.")
            if not schema.add_temporary_tables(connection, version):
                _upgrade(connection, path)
            _use_store_clock(connection, path)
            checked_inodes[path] = inode
            connection.execute("PRAGMA query_only = ON")
            connection.execute("BEGIN")
            yield connection


def connect_unchecked(path: Path, options: str) -> Connection:
    """Open a file that is known to be a store, with SQLite's URI options. It never waits for a lock."""
    connection = _connect(path, options, 0)
    _use_store_clock(connection, path)
    return connection


def open_for_writing(path: Path, *, timeout: float, check: bool = False) -> Connection:
    """Open, create or migrate the store as needed. With `check`, a small file is checked for damage."""
    with explaining_errors(path):
        if path.exists():
            _refuse_by_header(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = _connect(path, "mode=rwc", timeout)
        try:
            version = _read_version(connection, path)
            if check and version != _EMPTY and path.stat().st_size <= _MAX_CHECKED_BYTES:
                (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
                if verdict != "ok":
                    raise _damaged(path, verdict.splitlines()[-1])
            # A server also opens a read-only store in this way, to look up tokens.
            is_writable = os.access(path, os.W_OK)
            if version < schema.required_version() or (
                is_writable and schema.list_missing_optional(connection)
            ):
                _upgrade(connection, path)
            _choose_journal(connection, path, timeout)
        except BaseException:
            connection.close()
            raise
        return connection


@contextmanager
def editing(
    path: Path, *, create: bool = True, timeout: float = READ_TIMEOUT_SECONDS
) -> Iterator[Connection]:
    """Open the store for a change that is not a batch. Without `create`, the store must exist."""
    if not (create or path.exists()):
        raise StoreMissing(f"There is no store at {path}. Check the path.")
    with explaining_errors(path), closing(open_for_writing(path, timeout=timeout)) as connection:
        yield connection


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """Run the block as one write transaction, which is rolled back if the block raises."""
    # The lock is taken first, because a transaction that begins with a read can fail without waiting for it.
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def check_untouched(path: Path) -> int:
    """Return the format of an existing store. Raise `StoreError` if a job would refuse the file.

    This neither locks nor changes the file, and leaves no file beside it.
    """
    with explaining_errors(path):
        _refuse_by_header(path)
        before = path.stat()
        version = _EMPTY
        try:
            with closing(_connect(path, "immutable=1", 0)) as connection:
                version = _read_version(connection, path)
                if before.st_size <= _MAX_CHECKED_BYTES:
                    (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
                    if verdict != "ok":
                        raise _damaged(path, verdict.splitlines()[-1])
        except (sqlite3.DatabaseError, StoreRefused):
            # Without a lock, a commit in progress can look like damage.
            has_journal = any(Path(f"{path}-{suffix}").exists() for suffix in ("wal", "journal"))
            if not has_journal and path.stat().st_mtime_ns == before.st_mtime_ns:
                raise
        return version


def on_network_file_system(path: Path) -> bool:
    """Return True if the path is on a Windows share or on a mounted network file system."""
    if path.drive.startswith("\\\\"):
        return True
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # If one folder has two mounts, such as an automounter's and the real one, the later mount is in force.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    file_system = nearest.fstype.lower().removeprefix("fuse.")
    return file_system in _NETWORK_FILE_SYSTEMS or "remote" in nearest.opts.split(",")


def _use_store_clock(connection: Connection, path: Path) -> None:
    """Make SQL's `julianday('now')` use the store's clock, because the views compare it with heartbeats."""
    offset = _measure_clock_offset(path, int(time.monotonic() // _CLOCK_CACHE_SECONDS))

    def julian_day(_now: str) -> float:
        return schema.UNIX_EPOCH_JULIAN_DAY + (time.time() + offset) / schema.SECONDS_PER_DAY

    if offset:
        connection.create_function("julianday", 1, julian_day)


@lru_cache(maxsize=64)
def _measure_clock_offset(path: Path, _period: int) -> float:
    """`_period` is only a part of the cache key, which makes a cached result expire."""
    return measure_offset(path) if on_network_file_system(path) else 0.0


def _connect(path: Path, options: str, timeout: float) -> Connection:
    require_features(sqlite3.sqlite_version_info)
    return sqlite3.connect(
        f"{file_uri(path)}?{options}",
        uri=True,
        timeout=timeout,
        isolation_level=None,
        check_same_thread=False,
    )


def file_uri(path: PurePath) -> str:
    """Return the path as a URI for SQLite.

    Unlike `Path.as_uri`, this keeps the server of a Windows share in the URI's path, as SQLite requires.
    """
    text = path.as_posix()
    if path.drive:  # Windows puts a prefix before long paths.
        text = re.sub(r"^//\?/UNC/", "//", text, flags=re.IGNORECASE).removeprefix("//?/")
    if not text.startswith("/"):
        text = f"/{text}"
    return f"file://{quote(os.fsencode(text), safe='/:')}"


def _may_write_beside(path: Path) -> bool:
    """Return False for an archived store in a read-only folder, where SQLite cannot create its side files."""
    return os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists() or on_network_file_system(path)


def _refuse_by_header(path: Path) -> None:
    """Refuse a foreign or newer file without locking it, recovering it or leaving files beside it.

    SQLite does the reading, because closing a plain file handle would drop this process's locks on the file.
    """
    if path.is_dir():
        raise StoreRefused(f"{path} is a folder. Name a file in it, such as {path / 'dashtrain.db'}.")
    if not path.is_file():
        raise StoreRefused(f"{path} is not a regular file. Choose another store.")
    if path.stat().st_size == 1:  # SQLite would treat such a file as empty, and overwrite it.
        raise _not_sqlite(path)
    # Without a lock, a commit in progress can look like damage. The real connection checks for damage later.
    with suppress(sqlite3.DatabaseError), closing(_connect(path, "immutable=1", 0)) as connection:
        _read_version(connection, path)


def _read_version(connection: Connection, path: Path) -> int:
    """Return the store's version, or `_EMPTY`. Raises `StoreRefused` for a foreign or newer file."""
    application_id, version, object_count = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    is_empty = application_id == version == object_count == 0
    if application_id != schema.APPLICATION_ID and not is_empty:
        raise StoreRefused(f"{path} is another program's database, not a dashtrain store. Choose another.")
    if version > schema.latest_version():
        raise StoreRefused(
            f"{path} was written by a newer dashtrain (format {version}; this one reads up to "
            f"{schema.latest_version()}). Upgrade dashtrain to open it."
        )
    return int(version)


def _upgrade(connection: Connection, path: Path) -> None:
    with transaction(connection):
        version = _read_version(connection, path)  # Another process may have migrated the store meanwhile.
        if version < schema.required_version():
            schema.migrate(connection, version)
        for statement in schema.list_missing_optional(connection):
            connection.execute(statement)


def _choose_journal(connection: Connection, path: Path, timeout: float) -> None:
    """Use WAL, so that readers and the writer do not block each other, unless the file system cannot."""
    if on_network_file_system(path):
        connection.execute("PRAGMA journal_mode = DELETE")
        return
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # This pragma fails without waiting when two processes ask at once.
            if (
                error.sqlite_errorcode & _PRIMARY_CODE_MASK != sqlite3.SQLITE_BUSY
                or time.monotonic() > deadline
            ):
                raise
            time.sleep(_JOURNAL_RETRY_SECONDS)
    connection.execute("PRAGMA synchronous = NORMAL")
