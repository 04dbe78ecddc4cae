"""Getting batches into a store that may be locked, full, read-only or gone."""

import threading
import time
from pathlib import Path

from msgspec.structs import replace

from dashtrain.errors import StoreError, StoreLocked, StoreMissing, StoreRefused
from dashtrain.recording.faults import Faults
from dashtrain.recording.spool import Spool, deliver_leftover, list_leftovers
from dashtrain.records import Batch, Facts, Points, Report
from dashtrain.store.writing import StoreWriter

# Short, so that what is logged meanwhile reaches the spool within the second that a kill may cost.
LOCK_TIMEOUT_SECONDS = 0.4
# Writers wait for each other all the time. Only a lock held for this long is worth a warning.
LOCK_PATIENCE_SECONDS = 5.0
RETRY_SECONDS = 1.0
# Other writers must let go of a deleted file's shared memory before a new file takes its name.
RECREATE_AFTER_SECONDS = 1.5
_DRAIN_SECONDS = 0.3


def count_records(batch: Batch) -> int:
    """The logged values and reports in a batch."""
    scalars = [each for each in batch.records if isinstance(each, Points) and each.family == "scalar"]
    return sum(len(each.steps) for each in scalars) + sum(isinstance(each, Report) for each in batch.records)


class Delivery:
    """Batches arrive in order and once. After `prepare`, only the writer thread calls this."""

    def __init__(self, path: Path, writer: str, faults: Faults) -> None:
        self.store = StoreWriter(path, timeout=LOCK_TIMEOUT_SECONDS)
        self.busy = threading.Lock()  # Held while SQLite is at work.
        self.stuck = False  # Whether waiting a moment longer is unlikely to help.
        self._facts: dict[str, Facts] = {}
        self._facts_lost = False
        self._writer, self._faults = writer, faults
        self._spool = Spool(path, writer)
        self._stored = 0
        self._failing_since: float | None = None
        self._retry_at = 0.0

    @property
    def waiting(self) -> bool:
        return bool(self._spool)

    @property
    def caught_up(self) -> bool:
        return not self._spool and self._failing_since is None

    def prepare(self) -> None:
        """Open the store, and give it what earlier jobs left. Raises only for a file that is not for us."""
        try:
            self.store.open(check=True)
        except StoreRefused:
            raise
        except StoreError as error:
            self._failed(error)
            return
        for folder, store in list_leftovers():
            if store == self.store.path:
                try:
                    deliver_leftover(folder, self.store)
                except StoreError as error:
                    self._faults.warn(
                        "leftovers", f"records of an earlier job still wait in {folder}. {error}"
                    )

    def send(self, batch: Batch, *, is_heartbeat: bool) -> None:
        """A heartbeat means nothing later, so it is never kept."""
        self._facts.update((each.section, each) for each in batch.records if isinstance(each, Facts))
        delivered = not self._spool and self._try(batch)
        if not (delivered or is_heartbeat or self._spool.put(batch)):
            self._facts_lost = True
            self._faults.warn(
                "spool",
                f"{self._spool.folder} is full too, so new records are lost until the store works again.",
                dropped=count_records(batch),
            )
        self.drain()

    def drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._spool and self._retry_at <= time.monotonic() < deadline:
            with self._faults.guard("reading the spool"):
                if not self._try(self._spool.peek()):
                    return
            self._spool.pop()

    def hurry(self) -> None:
        """Make the next try without waiting out the pause after a failure."""
        if self.stuck:
            self._retry_at = 0.0

    def close(self) -> None:
        with self.busy:
            self.store.close()
        waiting = self.waiting
        if lost := sum(map(count_records, self._spool.close())):
            message = f"{lost} values and reports are lost: neither the store nor the spool could take them."
            self._faults.warn("lost", message, dropped=lost)
        elif waiting:
            self._warn(f"{self.store.path} could not take the last records in time.")

    def _try(self, batch: Batch) -> bool:
        if time.monotonic() < self._retry_at:
            return False
        # What describes the session must outlive a dropped batch or a deleted store.
        if is_own := batch.origin.writer == self._writer:
            records = [*batch.records, *self._facts.values()] if self._facts_lost else batch.records
            batch = replace(batch, records=records, dropped=self._faults.dropped)
        try:
            with self.busy:
                self.store.append(batch)
        except StoreError as error:
            self._failed(error)
            return False
        except Exception as error:  # It would fail again, and hold up all that is behind it.
            self._faults.failed("storing a batch", error, dropped=count_records(batch))
            return True
        self._stored += count_records(batch)
        self._failing_since, self.stuck, self._facts_lost = None, False, self._facts_lost and not is_own
        return True

    def _failed(self, error: StoreError) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if isinstance(error, StoreMissing):
            self._faults.warn("store", f"{error} Recording goes on in a new file.", dropped=self._stored)
            self._stored, self._facts_lost, self._retry_at = 0, True, now + RECREATE_AFTER_SECONDS
        elif not isinstance(error, StoreLocked) or now - self._failing_since >= LOCK_PATIENCE_SECONDS:
            self.stuck, self._retry_at = True, now + RETRY_SECONDS
            self._warn(str(error))

    def _warn(self, cause: str) -> None:
        self._faults.warn(
            "store",
            f"{cause} Training goes on. Records wait in {self._spool.folder} and are stored as soon as "
            "possible; if the job ends first, run `dashtrain sync`.",
        )
