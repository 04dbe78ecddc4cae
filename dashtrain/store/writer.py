"""Stores batches of records in a local file. A batch is stored whole or not at all."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dashtrain.core.records import BATCH_VERSION, Batch, Blob
from dashtrain.errors import StoreError, StoreMissing, StoreRefused
from dashtrain.store.clock import measure_offset
from dashtrain.store.connection import Connection, explaining_errors, reading, transaction
from dashtrain.store.families import MEDIA, REPORTS, SERIES, group_by_family
from dashtrain.store.family import Change, Revision
from dashtrain.store.held_file import HeldFile
from dashtrain.store.media.thinning import count_media_bytes, thin_out
from dashtrain.store.sessions.attempts import Attempt, find_attempt, read_last_step, set_last_step
from dashtrain.store.sessions.overlaps import count_hidden_records, is_sign_of_life
from dashtrain.store.sessions.read import Progress, read_progress
from dashtrain.store.sessions.resuming import begin_attempt
from dashtrain.store.tensors.family import extract_rates


class OutOfStep(StoreError):
    """A batch does not follow the last one that the store has from its writer, so it was not stored."""

    def __init__(self, stored: int) -> None:
        super().__init__(f"The store's last batch from this writer is number {stored}.")
        self.stored = stored


class StoreWriter:
    """Appends batches to one store. Only one thread may use it at a time.

    The connection is opened when it is first needed.
    """

    def __init__(
        self, path: Path, *, timeout: float = 5.0, durable: bool = False, checkpoint_each_commit: bool = False
    ) -> None:
        """Prepare to write to `path`, waiting up to `timeout` seconds for SQLite's lock.

        With `durable`, a commit also survives a power cut. With `checkpoint_each_commit`, the file may be
        moved or replaced between commits. Both options cost disk flushes.
        """
        self.place = path
        self.clock_offset = 0.0  # Add these seconds to this machine's clock to get the store's clock.
        # This is None unless a later attempt has followed the attempt of the last batch. Then it is the
        # number of values and reports that have left the view, or 0 if the batch did not ask for that count.
        self.hidden: int | None = None
        self.has_thinned_media = False  # Whether the last batch has put its session over its `media_budget`.
        self._timeout = timeout
        self._is_durable = durable
        self._checkpoints_each_commit = checkpoint_each_commit
        self._file: HeldFile | None = None

    @property
    def is_open(self) -> bool:
        """Whether a connection is open."""
        return self._file is not None

    def open(self, *, check: bool = False) -> Connection:
        """Return the connection, opening it if needed. With `check`, a small file is checked for damage.

        Raises `StoreMissing`, once, if the file that was open has been moved, deleted or replaced.
        """
        was_open = self._file is not None
        with explaining_errors(self.place):
            self._require_same_file()
            if self._file and self._file.is_stale():
                self.close()
            if self._file is None:
                self._file = HeldFile(self.place, timeout=self._timeout, check=check)
                if self._is_durable:
                    self._file.connection.execute("PRAGMA synchronous = FULL")
        if not was_open:
            self.clock_offset = measure_offset(self.place)
        return self._file.connection

    def prepare(self) -> None:
        """Open the store now. Raises `StoreRefused` if the file is damaged or is not a dashtrain store."""
        self.open(check=True)

    def read_progress(
        self, session: str, worker: str, start_step: int | None, *, in_lockstep: bool
    ) -> Progress | None:
        """Return where this worker would resume, or None if it has not written to this session."""
        with reading(self.place) as connection:
            return read_progress(connection, session, worker, start_step, in_lockstep=in_lockstep)

    def append(self, batch: Batch) -> int:
        """Commit the batch, and return the last sequence number that is stored. An error stores nothing."""
        with self.appending() as append:
            return append(batch)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Batch], int]]:
        """Give a function like `append`, whose batches are committed together when the block ends.

        The block may go on after `OutOfStep`, which is raised before anything is written. It must not catch
        any other error of that function.
        """
        with self.writing() as connection, transaction(connection):
            yield partial(self._append_uncommitted, connection)

    def checkpoint(self) -> None:
        """Move all commits into the store's file, so that it may be moved or replaced."""
        if self._file is not None:
            self._file.checkpoint()

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Give the connection to a block that may commit.

        Raises `StoreMissing` if the file is moved, deleted or replaced while the block runs.
        """
        connection = self.open()
        assert self._file is not None
        try:
            with explaining_errors(self.place):
                yield connection
                self._file.remember_file_state()
                self._require_same_file()
                if self._checkpoints_each_commit:
                    self._file.checkpoint()
        except StoreRefused:
            # The file may be sound, if the connection has only cached pages of a file that it replaced.
            self.close()
            raise

    def close(self) -> None:
        """Close the connection. The next write opens a new one."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def _append_uncommitted(self, connection: Connection, batch: Batch) -> int:
        if batch.version > BATCH_VERSION:
            raise StoreError("These records come from a newer dashtrain. Upgrade dashtrain to store them.")
        now = time.time() + self.clock_offset
        with self._keeping_media_budget(connection, batch):
            if batch.is_unordered:
                return _apply_unordered(connection, batch, now)
            sequence = _apply(connection, batch, now)
        self.hidden = count_hidden_records(connection, batch)
        return sequence

    @contextmanager
    def _keeping_media_budget(self, connection: Connection, batch: Batch) -> Iterator[None]:
        """Thin out the session's media after the block, if the batch has put them over its budget."""
        self.has_thinned_media = False
        if batch.media_budget is None or not any(isinstance(record, Blob) for record in batch.records):
            yield
            return
        bytes_before = count_media_bytes(connection, batch.origin.session)
        yield
        self.has_thinned_media = thin_out(connection, batch.origin.session, batch.media_budget, bytes_before)

    def _require_same_file(self) -> None:
        if self._file and self._file.is_gone():
            self.close()
            raise StoreMissing(f"{self.place} was deleted, moved or replaced while in use.")


def _apply(connection: Connection, batch: Batch, now: float) -> int:
    """Store the batch unless it is already stored, and return the writer's last stored sequence number."""
    attempt = find_attempt(connection, batch.origin.writer)
    stored_sequence = -1 if attempt is None else attempt.sequence
    if batch.sequence > stored_sequence and batch.follows not in (None, stored_sequence):
        raise OutOfStep(stored_sequence)
    revision = Revision.NONE
    if attempt is None:
        attempt = begin_attempt(connection, batch.origin, now, is_late=batch.is_late)
        revision = Revision.REPORTS
    if batch.sequence <= attempt.sequence:
        return attempt.sequence

    last_step = -1 if batch.last_step is None else batch.last_step
    for change in _append_records(connection, attempt, batch):
        revision = max(revision, change.revision)
        last_step = max(last_step, change.last_step)
        if change.has_reset_last_step:
            attempt = attempt._replace(last_step=read_last_step(connection, attempt.worker))
    has_advanced = _advance_last_step(connection, attempt, last_step)
    if has_advanced or batch.status != attempt.status or batch.dropped > attempt.dropped:
        revision = max(revision, Revision.TRAINING)

    sequence = attempt.sequence if batch.is_part else batch.sequence
    _update_attempt(connection, attempt, batch, sequence, now)
    _raise_revisions(connection, attempt.session, revision, batch.updated or now)
    return sequence


def _apply_unordered(connection: Connection, batch: Batch, now: float) -> int:
    """Store a batch of media, and return the writer's last stored sequence number."""
    attempt = find_attempt(connection, batch.origin.writer)
    if attempt is None:
        attempt = begin_attempt(connection, batch.origin, now, is_late=batch.is_late)
        _raise_revisions(connection, attempt.session, Revision.REPORTS, now)
    change = MEDIA.append(connection, attempt, group_by_family(batch.records)[MEDIA])
    _raise_revisions(connection, attempt.session, change.revision, now)
    if attempt.status != "running":
        # The attempt may have been copied by now. With a higher number, the next `sync` sends it again.
        query = "UPDATE _attempts SET sequence = sequence + 1 WHERE writer = ?"
        connection.execute(query, (batch.origin.writer,))
        # A final diagnosis names the sum of the sequence numbers that it covers, and stays final.
        query = "UPDATE _diagnoses SET complete_at = complete_at + 1 WHERE worker = ?"
        connection.execute(query, (attempt.worker,))
    return attempt.sequence


def _append_records(connection: Connection, attempt: Attempt, batch: Batch) -> list[Change]:
    groups = group_by_family(batch.records)
    groups[SERIES] += extract_rates(groups[REPORTS])
    return [family.append(connection, attempt, records) for family, records in groups.items() if records]


def _advance_last_step(connection: Connection, attempt: Attempt, step: int) -> bool:
    """Raise the worker's last step towards `step`, within the current view. Return True if it rose."""
    step = min(step, attempt.taken_over_at - 1)
    stored_step = -1 if attempt.last_step is None else attempt.last_step
    if step <= stored_step:
        return False
    set_last_step(connection, attempt.worker, step)
    return True


def _update_attempt(
    connection: Connection, attempt: Attempt, batch: Batch, sequence: int, now: float
) -> None:
    # The heartbeat uses the store's clock, so that a worker whose own clock is wrong does not appear lost.
    if not (attempt.is_latest or is_sign_of_life(batch)):
        heartbeat = None
    elif batch.is_late and batch.updated:
        heartbeat = min(batch.updated, now)
    else:
        heartbeat = now
    connection.execute(
        """UPDATE _attempts SET sequence = ?, status = ?, dropped = max(dropped, ?),
               heartbeat = coalesce(?, heartbeat), host = CASE host WHEN '' THEN ? ELSE host END
           WHERE writer = ?""",
        (sequence, batch.status, batch.dropped, heartbeat, batch.origin.host, batch.origin.writer),
    )


def _raise_revisions(connection: Connection, session: int, revision: Revision, updated: float) -> None:
    if revision == Revision.NONE:
        return
    connection.execute(
        """UPDATE _sessions SET system_revision = system_revision + 1, revision = revision + :training,
               report_revision = report_revision + :reports,
               updated = CASE WHEN :training THEN :updated ELSE updated END WHERE id = :session""",
        {
            "training": revision >= Revision.TRAINING,
            "reports": revision >= Revision.REPORTS,
            "updated": updated,
            "session": session,
        },
    )
