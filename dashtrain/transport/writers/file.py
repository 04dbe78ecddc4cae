"""The `BatchWriter` for a store file."""

import threading
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dashtrain.core.findings import Finding
from dashtrain.core.records import Batch, Section
from dashtrain.errors import NotFound
from dashtrain.store.media.disk import require_room_for_media
from dashtrain.store.sessions.labels import change_description
from dashtrain.store.sessions.read import Progress
from dashtrain.store.writer import StoreWriter
from dashtrain.transport.writers.protocol import Diagnose

SECONDS_BETWEEN_BATCHES = 0.4


class FileWriter:
    """Writes batches to a store file. `BatchWriter` describes the methods."""

    can_edit_sessions = True
    # This release writes the file itself, so it knows every record.
    last_left_out = ()
    left_out_warning = None
    has_thinned_media = False

    def __init__(self, path: Path, *, lock_seconds: float, keep_movable: bool) -> None:
        """Create the writer without opening the file.

        Args:
            path: The store file. It is created if it does not exist.
            lock_seconds: How long one call waits for another process to unlock the file.
            keep_movable: Copy every commit from the `-wal` file into the store file, so that the user can
                move or replace the store between commits. This costs a flush to the disk.
        """
        self.place = path
        self.busy = threading.Lock()
        self._store = StoreWriter(path, timeout=lock_seconds, checkpoint_each_commit=keep_movable)

    @property
    def clock_offset(self) -> float:
        return self._store.clock_offset

    @property
    def hidden(self) -> int | None:
        return self._store.hidden

    def prepare(self) -> None:
        with self.busy:
            self._store.prepare()

    def append(self, batch: Batch) -> int:
        with self.busy:
            return self._store.append(batch)

    def takes_media(self) -> bool:
        return True

    def append_media(self, batch: Batch) -> bool:
        require_room_for_media(self.place)
        with self.busy:
            was_open = self._store.is_open
            try:
                self._store.append(batch)
            finally:
                if not was_open:  # A job's last media may come after it has closed the store.
                    self._store.close()
            return self._store.has_thinned_media

    def seconds_between_batches(self, *, is_failing: bool) -> float:
        return SECONDS_BETWEEN_BATCHES

    def take_findings(self, diagnose: Diagnose | None) -> list[Finding] | None:
        if diagnose is None:
            return None
        with self.busy, self._store.writing() as connection:
            return diagnose(connection)

    def read_progress(
        self, session: str, worker: str, start_step: int | None, *, in_lockstep: bool
    ) -> Progress | None:
        with self.busy:
            return self._store.read_progress(session, worker, start_step, in_lockstep=in_lockstep)

    def read_facts(self, session: str, worker: str, section: Section) -> dict[str, Any]:
        from dashtrain.store.catalog import Catalog  # Most jobs never need the code that lists sessions.

        try:
            with self.busy, Catalog([self.place]).open(session) as session_data:
                return dict(session_data.worker(worker).read_facts(section))
        except NotFound:
            return {}

    def edit_session(self, session: str, **fields: str | list[str]) -> None:
        with self.busy, self._store.writing() as connection:
            change_description(connection, session, lambda stored: replace(stored, **fields))

    def close(self) -> None:
        self._store.close()
