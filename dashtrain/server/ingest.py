"""Stores the batches that jobs send to the server, and makes their receipts."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from msgspec.structs import replace

from dashtrain.core.records import Batch, Blob
from dashtrain.errors import BatchRefused, DashtrainError, StoreError, StoreLocked, log_or_raise
from dashtrain.server.diagnoses import JobDiagnoses
from dashtrain.server.pacing import Pacing
from dashtrain.server.work_lock import heavy_work_lock
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import Connection, explaining_errors
from dashtrain.store.media.disk import require_room_for_media
from dashtrain.store.quotas import Quotas
from dashtrain.store.writer import OutOfStep, StoreWriter
from dashtrain.transport.first_release import MEDIA_RECORDS
from dashtrain.transport.wire import Receipt

# A batch waits this long for its turn, and again for the store's lock. The sum is under a client's timeout.
WAIT_SECONDS = 4.0
# After this long without a batch the store is closed, because an unused connection would miss a restore.
IDLE_SECONDS = 2.0

# What became of one batch. An exception is the reason why nothing of that batch was stored.
Outcome: TypeAlias = Receipt | Exception


class Ingest:
    """Writes batches into the server's first store, for one caller at a time."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._turn_lock = threading.RLock()
        self._writer: StoreWriter | None = None
        self._quotas = Quotas()
        self._pacing = Pacing()
        self._diagnoses = JobDiagnoses()
        self._last_turn_at = 0.0
        self._closing_thread: threading.Thread | None = None

    @contextmanager
    def turn(self) -> Iterator[StoreWriter]:
        """Wait until no other request uses the store's writer, and then give that writer to the block."""
        if not self._turn_lock.acquire(timeout=WAIT_SECONDS):
            raise StoreLocked("The server is busy with other batches. Try again.")
        try:
            if self._writer is None or self._writer.place != self._catalog.first:
                self.close()
                # Commits must be durable, because a job forgets a batch as soon as it has the receipt.
                self._writer = StoreWriter(self._catalog.first, timeout=WAIT_SECONDS, durable=True)
            if self._closing_thread is None:
                self._closing_thread = threading.Thread(target=self._close_when_idle, daemon=True)
                self._closing_thread.start()
            with explaining_errors(self._writer.place):
                yield self._writer
        finally:
            self._last_turn_at = time.monotonic()
            self._turn_lock.release()

    def take(self, batch: Batch) -> Receipt:
        """Store a batch, and return the receipt for its job."""
        (outcome,) = self.take_together([batch])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def take_together(self, batches: Sequence[Batch], max_media_bytes: int | None = None) -> list[Outcome]:
        """Store batches with one commit, and return the outcome of each. A bad batch costs no other batch.

        `max_media_bytes` is the limit for a session. Raises `StoreError` if the store cannot be used.
        """
        with self.turn() as writer:
            self._pacing.count_group(len(batches))
            outcomes = self._commit(writer, batches, max_media_bytes)
            with heavy_work_lock(goes_next=True) as work:
                for batch, outcome in work.in_slices(zip(batches, outcomes, strict=True)):
                    if isinstance(outcome, Receipt) and not (outcome.is_out_of_step or batch.is_unordered):
                        self._add_advice(writer, batch, outcome)
            writer.checkpoint()
        for outcome in outcomes:
            if isinstance(outcome, Receipt):
                outcome.time = time.time()
        return outcomes

    def close(self) -> None:
        """Close the store. The next batch opens it again."""
        with self._turn_lock:
            if self._writer:
                self._writer.close()

    def _commit(
        self, writer: StoreWriter, batches: Sequence[Batch], max_media_bytes: int | None
    ) -> list[Outcome]:
        try:
            connection = writer.open()
            # The commit comes after the lock is released, so pages are drawn while the disk is busy.
            with writer.appending() as append, heavy_work_lock(goes_next=True) as work:
                return [
                    self._append(writer, connection, append, batch, max_media_bytes)
                    for batch in work.in_slices(batches)
                ]
        except StoreError:
            raise
        except Exception as error:
            if len(batches) == 1:
                return [_explain_failure(error)]
        # Nothing was stored. One by one, only the batch with the fault fails.
        return [outcome for batch in batches for outcome in self._commit(writer, [batch], max_media_bytes)]

    def _append(
        self,
        writer: StoreWriter,
        connection: Connection,
        append: Callable[[Batch], int],
        batch: Batch,
        max_media_bytes: int | None,
    ) -> Outcome:
        """Add a batch to the open transaction, or refuse it before anything of it is written."""
        batch, left_out = _limit_media(batch, max_media_bytes)
        try:
            self._quotas.admit(connection, batch)
            if batch.is_unordered:
                require_room_for_media(writer.place)
        except DashtrainError as refusal:
            return refusal
        try:
            sequence = append(batch)
        except OutOfStep as error:
            return Receipt(error.stored, time.time(), is_out_of_step=True)
        return Receipt(
            sequence,
            time.time(),
            hidden=None if batch.is_unordered else writer.hidden,
            left_out=left_out,
            has_thinned_media=writer.has_thinned_media,
        )

    def _add_advice(self, writer: StoreWriter, batch: Batch, receipt: Receipt) -> None:
        """Tell the job its findings, and when to send its next batch."""
        self._pacing.count_batch(batch.origin.writer)
        receipt.pause = self._pacing.pause_seconds
        if receipt.sequence == batch.sequence:
            receipt.findings = self._diagnoses.update(writer, batch, self._pacing.diagnosis_period_seconds)

    def _close_when_idle(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS / 4)
            with self._turn_lock:
                if time.monotonic() - self._last_turn_at >= IDLE_SECONDS:
                    self._closing_thread = None
                    self.close()
                    return


def _explain_failure(error: Exception) -> BatchRefused:
    """After a status of 500 the job would send this batch again, and all later ones would wait."""
    log_or_raise("A batch could not be stored.")
    refusal = BatchRefused("The server failed on this batch. Its log says why; please report it.")
    refusal.__cause__ = error
    return refusal


def _limit_media(batch: Batch, max_bytes: int | None) -> tuple[Batch, list[str]]:
    """Return the batch with the server's own budget, and descriptions of the records that are left out."""
    if max_bytes is None:
        return batch, []
    if max_bytes == 0:
        records = [record for record in batch.records if not isinstance(record, Blob)]
        left_out = [MEDIA_RECORDS] if len(records) < len(batch.records) else []
        return replace(batch, records=list(records)), left_out
    return replace(batch, media_budget=min(batch.media_budget or max_bytes, max_bytes)), []
