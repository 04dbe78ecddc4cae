"""Times the phases of each step. The training thread marks them, and the writer thread makes the spans."""

import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from dashtrain.core.names import MAX_NAME_LENGTH, escape_for_sqlite
from dashtrain.core.records import Record
from dashtrain.core.spans import (
    BACKWARD,
    DATA,
    FORWARD,
    MAX_SPAN_NAMES,
    OTHER,
    STEP,
    SpanColumns,
    SpanRow,
    as_columns,
    pack_columns,
)
from dashtrain.errors import ArgumentError
from dashtrain.recording.faults import Faults
from dashtrain.recording.steps import StepClock
from dashtrain.recording.timing.marks import (
    AFTER_FORWARD,
    PHASES_WITHOUT_SPANS,
    UNKNOWN_EXAMPLES,
    MarkedStep,
    MarkReader,
    Stamp,
)

MAX_MARKS_PER_STEP = 2000
MAX_WAITS_PER_STEP = 5000
MAX_QUEUED = 200_000  # The most steps, and the most named spans, that may wait for the writer thread.

# Spans are sent more often at the start of a job, so that the dashboard soon has something to show.
_EARLY_PERIOD_SECONDS = 10.0
_EARLY_SEND_SECONDS = 2.0
_LATER_SEND_SECONDS = 5.0
_MAX_HOLD_SECONDS = 10.0
_FULL_BATCH_SPANS = 50_000


class Timeline:
    """Collects the marks and the named spans of a worker.

    A mark says which phase begins now. Marks count only after `start_marking`, and named spans always count.
    """

    def __init__(self, clock: StepClock, faults: Faults) -> None:
        self.is_marking = False
        # The phase that a step begins in. It is set to `FORWARD` where hooks cannot see the forward pass.
        self.default_phase = OTHER
        self.make_stamp: Callable[[], Stamp] = time.perf_counter
        self._clock = clock
        self._faults = faults
        self._training_thread = 0
        self._span_names: dict[str, str] = {}  # The storable form of each name that the user has timed.

        # These belong to the step under way.
        self._phases: list[str] = [OTHER]
        self._stamps: list[Stamp] = [0.0]
        self._wait_stamps: list[Stamp] = []
        self._fetched_examples = 0

        # These wait for the writer thread.
        self._marked_steps: deque[MarkedStep] = deque()
        self._named_spans: deque[SpanRow] = deque()

        # Only the writer thread uses these.
        self._held_spans: list[SpanRow] = []
        self._mark_reader = MarkReader()
        self._start_time = time.monotonic()
        self._next_send_time = self._start_time + _EARLY_SEND_SECONDS

    def start_marking(self) -> None:
        """Begin to time phases. The calling thread is taken to be the training thread."""
        self.is_marking = True
        self._training_thread = threading.get_ident()
        self._phases = [self.default_phase]
        self._stamps = [self.make_stamp()]

    def begin(self, phase: str) -> None:
        """Mark that a phase begins now, which ends the previous phase."""
        if self.is_marking and len(self._phases) < MAX_MARKS_PER_STEP:
            self._stamps.append(self.make_stamp())
            self._phases.append(phase)

    def begin_forward(self) -> None:
        """Mark the start of a module's call. Calls that follow each other count as one forward pass."""
        if self._phases[-1] == AFTER_FORWARD:
            del self._phases[-1]
            del self._stamps[-1]
        else:
            self.begin(FORWARD)

    def end_forward(self) -> None:
        self.begin(AFTER_FORWARD)

    def mark_backward(self) -> None:
        """Mark that a backward pass is running. If it follows a forward pass, it began where that ended."""
        if self._phases[-1] == AFTER_FORWARD:
            self._phases[-1] = BACKWARD
        elif self._phases[-1] != BACKWARD:
            self.begin(BACKWARD)

    def is_training_thread(self) -> bool:
        return threading.get_ident() == self._training_thread

    def add_wait(self, start: Stamp) -> None:
        """Add a wait for other workers that ends now. It becomes a `sync` span inside its phase."""
        if self.is_marking and len(self._wait_stamps) < 2 * MAX_WAITS_PER_STEP:
            self._wait_stamps += (start, self.make_stamp())

    def begin_fetch(self) -> bool:
        """Start timing a data fetch, and discard an unfinished one.

        Return False if timing is off, or if the caller is not the training thread.
        """
        if not self.is_marking or threading.get_ident() != self._training_thread:
            return False
        self.cancel_fetch()
        self.begin(DATA)
        return True

    def end_fetch(self, examples: int | None = None) -> None:
        """Stop timing a data fetch, and add the size of its batch to the step."""
        if self._phases[-1] == DATA:
            self.begin(self.default_phase)
        if examples is not None:
            self._fetched_examples += examples

    def cancel_fetch(self) -> None:
        """Discard an unfinished data fetch, because the time was spent on something else."""
        if self._phases[-1] == DATA:
            self._phases[-1] = OTHER

    def end_step(self, step: int, examples: int | None) -> None:
        """Queue the marks of a step for the writer thread. `examples` is used if no fetch gave a count."""
        if not self.is_marking:
            return
        now = self.make_stamp()
        self._stamps.append(now)
        if self._wait_stamps:
            self._stamps += self._wait_stamps
            self._wait_stamps = []
        examples = self._fetched_examples or (UNKNOWN_EXAMPLES if examples is None else examples)
        if len(self._marked_steps) < MAX_QUEUED:
            self._marked_steps.append((step, tuple(self._phases), tuple(self._stamps), examples))
        else:
            self._count_dropped_step()
        self._phases = [self.default_phase]
        self._stamps = [now]
        self._fetched_examples = 0
        self._training_thread = threading.get_ident()

    def _count_dropped_step(self) -> None:
        names = [STEP, *(phase for phase in self._phases if phase not in PHASES_WITHOUT_SPANS)]
        lost_spans = [name for name in names if name not in self._span_names]
        message = "the phases of steps come faster than they can be stored, so some are left out."
        self._faults.warn("phases", message, dropped=len(lost_spans))

    def register_span_name(self, name: object) -> str:
        """Return the storable form of a user's span name. Raise `ArgumentError` if it breaks a limit."""
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise ArgumentError(f"a span's name must be text of 1 to {MAX_NAME_LENGTH} characters.")
        if name not in self._span_names:
            if len(self._span_names) >= MAX_SPAN_NAMES:
                raise ArgumentError(f"a worker has at most {MAX_SPAN_NAMES} span names; keep the step out.")
            self._span_names[name] = escape_for_sqlite(name)
        return self._span_names[name]

    def add_span(self, name: str, step: int, start: float, examples: int | None = None) -> None:
        """Add a named span that ends now. `start` is from `perf_counter`. Any thread may call this."""
        if len(self._named_spans) >= MAX_QUEUED:
            self._faults.warn("spans", "spans come faster than they can be stored. Time less.", dropped=1)
            return
        seconds = time.perf_counter() - start
        covers_several_steps = self._clock.upcoming > step + 1
        example_count = UNKNOWN_EXAMPLES if examples is None else examples
        self._named_spans.append((name, step, start, seconds, example_count, covers_several_steps))

    def take(self, offset: float, *, urgent: bool) -> Record | None:
        """Return the spans that are ready as one record, or None. Only the writer thread calls this.

        `offset` is the session's clock minus the system's clock. With `urgent`, no span is held back.
        """
        now = time.monotonic()
        if not (urgent or now >= self._next_send_time or len(self._named_spans) > _FULL_BATCH_SPANS):
            return None
        is_early = now - self._start_time < _EARLY_PERIOD_SECONDS
        self._next_send_time = now + (_EARLY_SEND_SECONDS if is_early else _LATER_SEND_SECONDS)

        marked_steps = [self._marked_steps.popleft() for _ in range(len(self._marked_steps))]
        rows = self._held_spans + [self._named_spans.popleft() for _ in range(len(self._named_spans))]
        self._held_spans = []
        if not marked_steps and not rows:
            return None
        marked_names, marked_columns, waits = self._mark_reader.read(marked_steps, self._span_names)
        row_names, row_columns = as_columns(rows + waits)
        row_columns.name_indices[:] += len(marked_names)
        columns = marked_columns.join(row_columns)
        names = marked_names + row_names
        if not urgent and len(columns.steps) < _FULL_BATCH_SPANS:
            columns = self._hold_back_unfinished_steps(names, columns)
        if not len(columns.steps):
            return None
        return pack_columns(*_without_spare_names(names, columns), time.time() + offset - time.perf_counter())

    def _hold_back_unfinished_steps(self, names: list[str], columns: SpanColumns) -> SpanColumns:
        """Keep the spans of steps that may still get more, and return the rest. A step is sent in one go."""
        first_unfinished_step = self._clock.upcoming
        if self.is_marking:  # A user's span may end a little after the optimizer has ended its step.
            first_unfinished_step -= 1
        is_recent = columns.starts + columns.durations > time.perf_counter() - _MAX_HOLD_SECONDS
        unfinished_steps = columns.steps[is_recent & (columns.steps >= first_unfinished_step)]
        is_held = np.isin(columns.steps, unfinished_steps)
        held_spans = zip(*(column.tolist() for column in columns.select(is_held)), strict=True)
        self._held_spans = [
            (names[name_index], step, start, seconds, examples, not is_within_step)
            for name_index, step, start, seconds, examples, is_within_step in held_spans
        ]
        return columns.select(~is_held)


def _without_spare_names(names: list[str], columns: SpanColumns) -> tuple[list[str], SpanColumns]:
    """Leave out the names that no span has, and list each of the others once."""
    used_indices = np.flatnonzero(np.bincount(columns.name_indices)).tolist()
    used_names = list(dict.fromkeys(names[index] for index in used_indices))
    new_indices = np.zeros(len(names), np.int64)
    new_indices[used_indices] = [used_names.index(names[index]) for index in used_indices]
    return used_names, columns._replace(name_indices=new_indices[columns.name_indices])
