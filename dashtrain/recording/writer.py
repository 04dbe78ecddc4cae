"""The writer thread turns what the training thread has queued into batches, and hands them to delivery."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from dashtrain.core.records import Batch, Facts, Origin, Record, Status
from dashtrain.kernels import Later
from dashtrain.recording.delivery.delivery import Delivery
from dashtrain.recording.delivery.pacing import Pacer
from dashtrain.recording.diagnosing import JobDiagnosis
from dashtrain.recording.faults import Faults
from dashtrain.recording.incidents.signals import SIGNALS
from dashtrain.recording.incidents.watch import IncidentWatch
from dashtrain.recording.log_calls import LogCall, LogCallSorter, take_calls
from dashtrain.recording.media.sender import MediaSender
from dashtrain.recording.process.system import SystemProbe
from dashtrain.recording.provenance.keeper import ProvenanceKeeper
from dashtrain.recording.timing.clocks import WallClock
from dashtrain.recording.timing.timeline import Timeline

HEARTBEAT_SECONDS = 2.0
WAIT_SECONDS = 30.0  # The longest time that `flush` and `finish` wait.
MAX_QUEUED_VALUES = 1_000_000  # A value takes at most 160 bytes.
_CLOSING_SECONDS = 3.0  # This part of the wait is kept for the warning about what is left in the spool.
_STATUS_WAIT_SECONDS = 1.0  # The final status waits this long for the last media, which may also follow it.
_MIN_PAUSE_SECONDS = 0.01
_MAX_VALUES_PER_BATCH = 50_000
_FULL_BATCH_WAIT_SECONDS = 0.2  # How long the next batch of a round waits for the one before it.
_MAX_QUEUED_TASKS = 100_000
_VALUES_BETWEEN_SLEEPS = 256

# A function that makes a record, and the size of that record in values.
_DeferredRecord: TypeAlias = tuple[Later[Record | None], int]
# `flush` sends a queue in which it waits for a sequence number. `stop` sends the final status.
_Request: TypeAlias = queue.SimpleQueue[int] | Status


class Sources(NamedTuple):
    """What the writer reads by itself, in addition to what is queued for it."""

    clock: WallClock
    probe: SystemProbe
    timeline: Timeline
    last_step: Callable[[], int | None]
    incidents: IncidentWatch
    provenance: ProvenanceKeeper
    media: MediaSender  # The writer only waits for it, at a flush and at the end.


class Writer:
    """Owns the writer thread. The training thread only appends to deques: it takes no lock and no file."""

    def __init__(
        self,
        origin: Origin,
        delivery: Delivery,
        sources: Sources,
        diagnosis: JobDiagnosis,
        faults: Faults,
    ) -> None:
        self.delivery = delivery
        self.clock = sources.clock
        self._origin = origin
        self._sources = sources
        self._diagnosis = diagnosis
        self._custom_rules = diagnosis.custom_rules
        self._faults = faults

        self._log_calls: deque[LogCall] = deque()
        self._deferred: deque[_DeferredRecord] = deque()
        self._task_records: deque[tuple[Origin, int, Later[Record]]] = deque()
        # These count values. Only one thread writes each of them, so they need no lock.
        self._values_in = 0
        self._values_out = 0
        self._deferred_in = 0
        self._deferred_out = 0
        # A SimpleQueue is safe to use from a finalizer, which may run while its thread holds any other lock.
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()

        self._sorter = LogCallSorter(faults)
        self._packing_seconds = 0.0  # This thread's processor time in the rounds that had a report.
        self._pacer = Pacer()
        self._unsent_incidents: Facts | None = None
        self._sequence = 0
        self._is_ending = False
        self._has_closed = threading.Event()
        self._last_sent_at = -HEARTBEAT_SECONDS
        self._last_sent_step: int | None = None
        self._thread = threading.Thread(target=self._run, name="dashtrain-writer", daemon=True)

    def start(self) -> None:
        """Start the threads. What has been queued by now goes into the first batch."""
        self.delivery.start(self._diagnosis)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def seconds_on_reports(self) -> float:
        """The processor time that packing, storing and diagnosing reports has taken."""
        return self._packing_seconds + self.delivery.seconds_on_reports

    def count_values(self) -> int:
        """Return the number of scalar values that have been queued so far."""
        return self._values_in

    def put_values(
        self,
        numbers: dict[str, float | Later[float]],
        step: int,
        logged_at: float,
        averaged: bool,
        job_step: int | None = None,
    ) -> None:
        """Queue scalars. If `averaged`, a value is averaged with the step's other values of its name.

        With a `job_step`, the scalars have their own counter, and `step` is its count.
        """
        count = len(numbers)
        queued = self._values_in - self._values_out
        if queued >= MAX_QUEUED_VALUES:
            self._warn_of_overflow(count)
            return
        self._values_in += count
        self._log_calls.append((*numbers, *numbers.values(), step, logged_at, averaged, job_step))
        if queued > MAX_QUEUED_VALUES // 2 and queued % _VALUES_BETWEEN_SLEEPS < count:
            # Only a loop that does nothing but log gets here. It holds the GIL, which the writer needs.
            time.sleep(0.001)

    def put(self, record: Later[Record | None], *, size: int = 1) -> None:
        """Queue a function that makes a record. The writer thread calls it. `size` counts its values."""
        if self._deferred_in - self._deferred_out >= MAX_QUEUED_VALUES:
            self._warn_of_overflow()
            return
        self._deferred_in += size
        self._deferred.append((record, size))

    def put_for(self, task: Origin, step: int, record: Later[Record]) -> None:
        """Queue a record on behalf of a task that has ended, and that cannot reach the store itself."""
        if len(self._task_records) >= _MAX_QUEUED_TASKS:
            self._warn_of_overflow()
        else:
            self._task_records.append((task, step, record))

    def listen_for_signals(self) -> None:
        """Record a signal that ends the process, from now until the thread ends."""
        SIGNALS.add(self._on_signal)

    def _on_signal(self, name: str, deadline: float) -> None:
        if self._is_ending:  # The last batch may hold the crash that the launcher has reacted to.
            self._has_closed.wait(deadline - time.monotonic())
        else:
            self._sources.incidents.record_signal(name)
            self._diagnosis.report_incidents(self.flush, deadline)

    def flush_with_media(self) -> bool:
        """Do what `flush` does, and then wait for the media too, within the same time limit."""
        deadline = time.monotonic() + WAIT_SECONDS
        are_records_stored = self.flush()
        are_media_stored = self._sources.media.flush(deadline)
        self._faults.raise_deferred()
        return are_records_stored and are_media_stored

    def flush(self, seconds: float | None = None) -> bool:
        """Wait until all that is queued here has been stored. Return False if that did not happen in time."""
        seconds = WAIT_SECONDS if seconds is None else max(seconds, 0)
        deadline = time.monotonic() + seconds
        answer: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._requests.put(answer)
        try:  # The caller waits for the store, so the writer thread stays free for what other threads log.
            is_stored = self.delivery.wait_for(answer.get(timeout=seconds), deadline)
        except queue.Empty:
            is_stored = False
        self._faults.raise_deferred()
        return is_stored

    def stop(self, status: Status) -> None:
        """Ask the thread to send the last batch with this status, and then to end. This does not wait."""
        self._is_ending = True
        self._requests.put(status)

    def join(self, timeout: float = WAIT_SECONDS) -> None:
        self._thread.join(timeout)
        self._faults.raise_deferred()

    def _warn_of_overflow(self, count: int = 1) -> None:
        message = "records come faster than they can be stored, so some are lost. Log less often."
        self._faults.warn("queue", message, dropped=count)

    def _run(self) -> None:
        self._faults.defer_on_this_thread()
        request: _Request | None = None
        while not isinstance(request, str):
            round_began_at = time.monotonic()
            self._write("running", urgent=request is not None)
            if request is not None:
                request.put(self._sequence)
            request = self._wait_for_request(round_began_at)

        deadline = time.monotonic() + WAIT_SECONDS - _CLOSING_SECONDS
        if self._sources.provenance.is_surveying:  # Only the final status waits for git, and no record does.
            self._write("running", urgent=True)
            self._sources.provenance.wait_for_survey()
        media = self._sources.media
        if request == "finished" and media.has_backlog:  # A crash is stored at once.
            self._write("running", urgent=True)
            media.flush(time.monotonic() + _STATUS_WAIT_SECONDS)
        self._write(request, urgent=True)
        with self._faults.guard("closing the system probe", dropped=0):
            self._sources.probe.close()
        with self._faults.guard("closing the store"):
            self.delivery.wait_for(self._sequence, deadline)
            self.delivery.close()
        self._has_closed.set()
        with self._faults.guard("removing the signal handlers", dropped=0):
            SIGNALS.remove(self._on_signal)
        with self._faults.guard("storing the last media", dropped=0):
            media.close(deadline)

    def _wait_for_request(self, round_began_at: float) -> _Request | None:
        """Return None if it is time for the next round before a request comes."""
        period = self._get_period()
        try:
            return self._requests.get(
                timeout=max(round_began_at + period - time.monotonic(), _MIN_PAUSE_SECONDS)
            )
        except queue.Empty:
            return None

    def _get_period(self) -> float:
        return self.delivery.store.seconds_between_batches(is_failing=self.delivery.is_failing)

    def _write(self, status: Status, *, urgent: bool) -> None:
        """Do one round. If `urgent`, somebody waits for its batches to be stored."""
        with self._faults.guard("watching for a hang", dropped=0):
            if incidents := self._sources.incidents.take_news(status, self._get_period()):
                self._unsent_incidents = incidents
        if not urgent and self._may_hold():
            return
        self._pacer.note_release(time.monotonic())
        cpu_time_before = time.thread_time()
        deferred_before = self._deferred_out
        with self._faults.guard("writing"):
            self._send_queued(status, urgent)
        if self._deferred_out != deferred_before:
            self._packing_seconds += time.thread_time() - cpu_time_before

    def _may_hold(self) -> bool:
        """Return whether this round may leave what is queued to the next one."""
        if self._unsent_incidents or not (self._sources.incidents.has_stepped and self.delivery.is_caught_up):
            return False
        queued_values = self._values_in - self._values_out + self._deferred_in - self._deferred_out
        return self._pacer.may_hold(time.monotonic(), self._get_period(), queued_values)

    def _send_queued(self, status: Status, urgent: bool) -> None:
        """Send what is queued now. What is queued in the meantime waits for the next round."""
        last_step = self._sources.last_step()
        self._send_task_records()
        calls_left = len(self._log_calls)
        deferred_left = len(self._deferred)
        while True:
            records, deferred_left = self._take_deferred(deferred_left)
            points, calls_left = self._take_log_calls(calls_left)
            records += points
            if not (calls_left or deferred_left):
                break
            self._send(records, "running", None, urgent)
            if not self.delivery.is_failing:  # Batches that overtake the store take a detour over the disk.
                self.delivery.wait_for(self._sequence, time.monotonic() + _FULL_BATCH_WAIT_SECONDS)
        records += self._read_sources(status, urgent)
        if self._custom_rules is None:
            self._send(records, status, last_step, urgent)
        else:
            self._send_with_findings(records, status, last_step, urgent)
        if urgent:
            self.delivery.retry_now()

    def _send_with_findings(
        self, records: list[Record], status: Status, last_step: int | None, urgent: bool
    ) -> None:
        """Send the records, then the findings of the users' rules, and only then a final status.

        The findings have a batch of their own, so that the other records never wait for a rule. A released
        server also refuses a batch that holds findings.
        """
        assert self._custom_rules is not None
        self._send(records, "running", last_step, urgent)
        has_ended = status != "running"
        with self._faults.guard("running the custom rules", dropped=0):
            if has_ended:
                self._custom_rules.finish()
            if facts := self._custom_rules.take_facts():
                self._send([facts], "running", last_step, urgent)
        if has_ended:
            self._send([], status, last_step, urgent)

    def _send_task_records(self) -> None:
        for _ in range(len(self._task_records)):
            with self._faults.guard("storing a task's times"):
                task, step, make_record = self._task_records.popleft()
                self._sequence += 1
                batch = Batch(
                    task, self._sequence, [make_record()], "finished", step, shows_finding_text=True
                )
                self.delivery.send(batch, is_heartbeat=False)

    def _read_sources(self, status: Status, urgent: bool) -> list[Record]:
        """Return the system's samples, the timed spans, and what is new of the other sources."""
        records: list[Record] = []
        provenance = self._sources.provenance
        with self._faults.guard("recording the config and the provenance", dropped=0):
            records += provenance.take_facts()
        with self._faults.guard("reading the time source", dropped=0):
            self.clock.adjust()
        with self._faults.guard("reading the system's state"):
            records += self._sources.probe.read(self.clock(), force=status != "running")
        with self._faults.guard("packing the spans"):
            if spans := self._sources.timeline.take(self.clock.offset, urgent=urgent):
                records.append(spans)
        with self._faults.guard("recording a crash or a hang", dropped=0):
            if incidents := self._unsent_incidents:
                self._unsent_incidents = None
                records.append(provenance.mask_facts(incidents))
        with self._faults.guard("recording the console", dropped=0):
            records += provenance.take_console(self.delivery, self.clock.offset, status, is_urgent=urgent)
        return records

    def _send(self, records: list[Record], status: Status, last_step: int | None, urgent: bool) -> None:
        if self._custom_rules is not None:
            with self._faults.guard("running the custom rules", dropped=0):
                self._custom_rules.observe(records)
        is_heartbeat = not records and status == "running" and last_step == self._last_sent_step
        if is_heartbeat and not urgent and time.monotonic() - self._last_sent_at < HEARTBEAT_SECONDS:
            return
        self._sequence += 1
        self._last_sent_at = time.monotonic()
        self._last_sent_step = last_step
        batch = Batch(
            self._origin,
            self._sequence,
            records,
            status,
            last_step,
            self._faults.dropped,
            counts_hidden=urgent,
            shows_finding_text=True,
        )
        self.delivery.send(batch, is_heartbeat=is_heartbeat)

    def _take_deferred(self, count: int) -> tuple[list[Record], int]:
        """Make up to `count` deferred records, as many as fit in a batch. Also return how many are left."""
        records: list[Record] = []
        limit = self._deferred_out + _MAX_VALUES_PER_BATCH
        while count and self._deferred_out < limit:
            make_record, size = self._deferred.popleft()
            self._deferred_out += size
            count -= 1
            with self._faults.guard("packing a report"):
                if record := make_record():
                    records.append(record)
        return records, count

    def _take_log_calls(self, count: int) -> tuple[list[Record], int]:
        """Turn up to `count` calls into points, as many as fit in a batch. Also return how many are left."""
        calls, size = take_calls(self._log_calls, count, _MAX_VALUES_PER_BATCH)
        self._values_out += size
        return [*self._sorter.make_records(calls)], count - len(calls)
