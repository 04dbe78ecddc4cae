"""Getting batches into a store that may be locked, full, read-only, gone or out of reach."""

import random
import threading
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from msgspec.structs import replace

from dashtrain.errors import DashtrainError, ServerAway, StoreError, StoreLocked, StoreMissing, StoreRefused
from dashtrain.recording.faults import Faults
from dashtrain.recording.launch import steps_in_lockstep
from dashtrain.recording.spool import Spool, deliver_leftover, list_leftovers
from dashtrain.records import Batch, Facts, count_records
from dashtrain.store.sessions import Progress
from dashtrain.transport.address import Place
from dashtrain.transport.client import append_what_is_taken, writer_for

# Short, so that what is logged meanwhile reaches the spool within the second that a kill may cost.
LOCK_TIMEOUT_SECONDS = 0.4
# Writers wait for each other all the time, and servers restart. Only this long is worth a warning.
LOCK_PATIENCE_SECONDS = 5.0
RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 10.0
# Other writers must let go of a deleted file's shared memory before a new file takes its name.
RECREATE_AFTER_SECONDS = 1.5
LEFTOVER_SECONDS = 10.0
_DRAIN_SECONDS, _SERVER_DRAIN_SECONDS = 0.3, 2.0
_JITTER = random.SystemRandom()  # The job's own generators must not move.


class Delivery:
    """Batches arrive in order and once. After `prepare`, only the writer thread calls this."""

    def __init__(self, place: Place, writer: str, faults: Faults) -> None:
        self.store = writer_for(place, lock_seconds=LOCK_TIMEOUT_SECONDS)
        self.is_remote = not isinstance(place, Path)
        self.busy = threading.Lock()  # Held while SQLite is at work.
        self._at_work: AbstractContextManager[object] = nullcontext() if self.is_remote else self.busy
        self.stuck = False  # Whether waiting a moment longer is unlikely to help.
        self._facts: dict[str, Facts] = {}
        self._facts_lost = False
        self._writer, self._faults = writer, faults
        self._spool = Spool(place, writer)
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
        """Open the store, and give it what earlier jobs left. Raises only for a wrong file or token."""
        try:
            self.store.prepare()
        except StoreRefused:
            raise
        except StoreError as error:
            self._failed(error, time.monotonic() - LOCK_PATIENCE_SECONDS * self.is_remote)
            return
        deadline = time.monotonic() + LEFTOVER_SECONDS
        for folder in (folder for folder, store in list_leftovers() if store == str(self.store.place)):
            try:
                deliver_leftover(folder, self.store, deadline - time.monotonic())
            except DashtrainError as error:
                self._faults.warn(
                    "leftovers", f"records of an earlier job in {folder} were not stored. {error}"
                )

    def read_progress(self, session: str, worker: str, start_step: int | None) -> Progress | None:
        """None also if the store cannot tell. The first batch will meet the same trouble, and report it."""
        with suppress(DashtrainError):
            if self.caught_up or not self.is_remote:
                return self.store.read_progress(session, worker, start_step, in_lockstep=steps_in_lockstep())
        return None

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
        deadline = time.monotonic() + (_SERVER_DRAIN_SECONDS if self.is_remote else _DRAIN_SECONDS)
        while self._spool and self._retry_at <= time.monotonic() < deadline:
            with self._faults.guard("reading the spool"):
                if not self._try(self._spool.peek()):
                    return
            self._spool.pop()

    def hurry(self) -> None:
        """Make the next try without waiting out the pause after a failure."""
        if self.stuck or self.is_remote:
            self._retry_at = 0.0

    def close(self) -> None:
        with self.busy:
            self.store.close()
        waiting = self.waiting
        if lost := sum(map(count_records, self._spool.close())):
            message = f"{lost} values and reports are lost: neither the store nor the spool could take them."
            self._faults.warn("lost", message, dropped=lost)
        elif waiting:
            self._warn(f"{self.store.place} could not take the last records in time.")

    def _try(self, batch: Batch) -> bool:
        if (began := time.monotonic()) < self._retry_at:
            return False
        # What describes the session must outlive a dropped batch or a deleted store.
        if is_own := batch.origin.writer == self._writer:
            records = [*batch.records, *self._facts.values()] if self._facts_lost else batch.records
            batch = replace(batch, records=records, dropped=self._faults.dropped)
        try:
            with self._at_work:
                refusal = append_what_is_taken(self.store, batch)
        except StoreError as error:
            self._failed(error, began)
            return False
        except Exception as error:  # It would fail again, and hold up all that is behind it.
            self._faults.failed("storing a batch", error, dropped=count_records(batch))
            return True
        if refusal:
            message = (
                f"{self.store.place} refused a batch, whose records are lost. {refusal} Training goes on."
            )
            self._faults.warn(f"refused {str(refusal)[:30]}", message, dropped=count_records(batch))
        self._stored += count_records(batch)
        self._failing_since, self.stuck, self._facts_lost = None, False, self._facts_lost and not is_own
        return True

    def _failed(self, error: StoreError, began: float) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or (began if self.is_remote else now)
        if isinstance(error, StoreMissing):
            self._faults.warn("store", f"{error} Recording goes on in a new file.", dropped=self._stored)
            self._stored, self._facts_lost, self._retry_at = 0, True, now + RECREATE_AFTER_SECONDS
            return
        if (
            not isinstance(error, StoreLocked | ServerAway)
            or now - self._failing_since >= LOCK_PATIENCE_SECONDS
        ):
            self.stuck, self._retry_at = True, now + RETRY_SECONDS
            self._warn(str(error))
        if self.is_remote:  # The pause grows with the outage, and jobs that failed together come back apart.
            pause = min(0.1 + (now - self._failing_since) / 2, LONGEST_RETRY_SECONDS)
            self._retry_at = now + pause * _JITTER.uniform(0.5, 1)

    def _warn(self, cause: str) -> None:
        self._faults.warn(
            "store",
            f"{cause} Training goes on. Records wait in {self._spool.folder} and are stored as soon as "
            "possible; if the job ends first, run `dashtrain sync`.",
        )
