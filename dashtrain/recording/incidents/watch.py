"""Keeps the incidents of one attempt, and gives them to the writer whenever they have changed."""

import sys
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from dashtrain.core.incidents import MAX_ENDINGS, Ending, Incidents
from dashtrain.core.records import Facts, Status
from dashtrain.recording.batch_shapes import BatchShapes, Shapes
from dashtrain.recording.incidents import endings
from dashtrain.recording.incidents.loops import TrainingLoop, share_a_function
from dashtrain.recording.incidents.pauses import PauseWatch
from dashtrain.recording.incidents.stacks import (
    Calls,
    fit_name,
    take_own_stack,
    take_thread_stack,
    take_traceback,
)
from dashtrain.recording.incidents.waits import find_whereabouts
from dashtrain.recording.steps import StepClock

_LOOP_SECONDS = 2.0  # The training thread shows where its steps end at most this often.
_LATE_ROUND_SECONDS = 0.5


class IncidentWatch:
    """Watches one attempt for crashes and hangs.

    Attributes:
        wants_step_stack: Whether the training thread should call `note_step` at the end of its next step.
        has_stepped: Whether the job has taken a step between the last two calls of `take_news`.
        open_spans: The names of the user's spans that have begun and not ended.
        batch_shapes: The shapes of the batches so far, if anything watches a model.
    """

    def __init__(
        self, clock: StepClock, now: Callable[[], float], hang_seconds: float | None, *, has_peers: bool
    ) -> None:
        """Call this on the thread that opens the session. Without `hang_seconds`, pauses are not watched."""
        self.wants_step_stack = True
        self.has_stepped = False
        self.open_spans: list[str] = []
        self.batch_shapes = BatchShapes()
        self._clock = clock
        self._now = now
        self._pauses = (
            PauseWatch(hang_seconds, clock.upcoming, has_peers=has_peers, now=now) if hang_seconds else None
        )

        self._opening_thread = threading.get_ident()
        self._opening_stack = take_own_stack()
        self._stepping_thread = self._opening_thread
        self._step_stack: Calls = ()
        self._step_stack_at = 0.0
        self._first_step = clock.upcoming
        self._job_logs_loss = False
        self._loop: tuple[Calls, TrainingLoop] = (), TrainingLoop(())

        self._lock = threading.RLock()
        self._endings: list[Ending] = []
        self._last_error_id = id(getattr(sys, "last_value", None))  # The error itself would keep tensors.
        self._seen_steps = self._read_steps()
        self._looked_at = time.monotonic()
        self._stored = Incidents()

    def note_step(self) -> None:
        """Remember the thread that trains, and where in the job's code a step ends."""
        self.wants_step_stack = False
        self._stepping_thread = threading.get_ident()
        self._step_stack = take_own_stack()
        self._step_stack_at = time.monotonic()

    def note_log(self, *, has_loss: bool) -> None:
        """Take a call of `log` as the end of a step, if it has the loss or if the job logs none."""
        self._job_logs_loss |= has_loss
        if has_loss or not (self._job_logs_loss or self._clock.completed_step is not None):
            self.note_step()
            self.wants_step_stack = not has_loss and self._clock.upcoming <= self._first_step + 1

    def record_error(self, error: BaseException) -> None:
        """Record the exception that has ended the training. Ctrl-C and a clean exit are no crash."""
        if error.__traceback__ is None:  # It was never raised, and only stands for an error that nobody saw.
            return
        signal = endings.find_signal(error)
        error = endings.unwrap_exit(error)
        if not signal and endings.is_intended(error):
            return
        ending = self._make_ending(take_traceback(error))
        if signal:
            self._add_ending(replace(ending, signal=signal))
            return
        chain = endings.list_chain(error)
        errors = [endings.describe_error(link) for link in chain]
        ending = replace(ending, errors=errors, trouble=endings.classify(chain))
        if ending.trouble == "memory":
            ending = replace(
                ending,
                batch_shape=_describe_shapes(self.batch_shapes.latest),
                usual_batch_shape=_describe_shapes(self.batch_shapes.usual),
                address_space_limit=endings.read_address_space_limit(),
            )
        self._add_ending(ending)

    def record_signal(self, name: str) -> None:
        """Record a signal that is about to end the process, with the place of the training thread."""
        _thread, stack = self._take_training_stack()
        job_calls = tuple([call for call in stack if not call.is_in("dashtrain.recording.incidents")])
        self._add_ending(replace(self._make_ending(job_calls), signal=name))

    def take_news(self, status: Status, period: float) -> Facts | None:
        """Look at the job, and return its incidents if they have changed. The writer calls this each round.

        `period` is the usual time between two rounds.
        """
        # A longer time means that the process was suspended, which is no fault of the job.
        seconds = min(time.monotonic() - self._looked_at, period + _LATE_ROUND_SECONDS)
        self._looked_at = time.monotonic()
        steps = self._read_steps()
        self.has_stepped = steps != self._seen_steps
        if self.has_stepped:
            self._seen_steps = steps
            self._on_progress()
        elif self._pauses:
            self._follow_pause(self._pauses, status, seconds)
        if status == "running":
            self._look_for_uncaught_error()
        incidents = Incidents(self._endings, self._pauses.pauses if self._pauses else [])
        if incidents == self._stored:
            return None
        self._stored = incidents
        return Facts.of("incidents", incidents)

    def _follow_pause(self, pauses: PauseWatch, status: Status, seconds: float) -> None:
        step = self._clock.upcoming
        if status == "finished":
            pauses.end_pause()
        elif status == "running" and not self._has_ended():
            pauses.add_sample(
                step, seconds, self._take_training_stack(), self._get_loop(), self.open_spans[:]
            )
        else:
            pauses.reopen_pause(step)

    def _read_steps(self) -> tuple[int, int | None]:
        return self._clock.upcoming, self._clock.completed_step

    def _on_progress(self) -> None:
        if self._pauses:
            self._pauses.end_pause()
        if time.monotonic() - self._step_stack_at >= _LOOP_SECONDS:
            self.wants_step_stack = True
        with self._lock:
            step = self._clock.upcoming
            self._endings = [
                replace(ending, is_over=True) if ending.errors and ending.step < step else ending
                for ending in self._endings
            ]

    def _look_for_uncaught_error(self) -> None:
        """Find an exception after which the process lives on: in a notebook, or until its threads end."""
        error = getattr(sys, "last_value", None)
        if id(error) == self._last_error_id or not isinstance(error, BaseException):
            return
        self._last_error_id = id(error)
        stack = take_traceback(error)
        if share_a_function(stack, self._step_stack or self._opening_stack):
            self.record_error(error)

    def _has_ended(self) -> bool:
        return bool(self._endings) and not self._endings[-1].is_over

    def _add_ending(self, ending: Ending) -> None:
        with self._lock:
            earlier = self._endings
            if self._has_ended():
                # The same exception may be seen twice, and a launcher may send a signal after it.
                if ending.signal or ending.errors[0].message == _read_first_message(earlier[-1]):
                    return
                if earlier[-1].signal:
                    return
                earlier = earlier[:-1]
            self._endings = [*earlier, ending][-MAX_ENDINGS:]

    def _make_ending(self, stack: Calls) -> Ending:
        return Ending(self._clock.upcoming, self._now(), find_whereabouts(stack, self._get_loop()))

    def _take_training_stack(self) -> tuple[int | None, Calls]:
        """On a GPU, a step may end on a thread of autograd, which has no stack between backward passes."""
        return take_thread_stack([self._stepping_thread, self._opening_thread])

    def _get_loop(self) -> TrainingLoop:
        step_stack = self._step_stack
        if self._loop[0] is not step_stack:
            self._loop = step_stack, TrainingLoop(step_stack)
        return self._loop[1]


def _describe_shapes(shapes: Shapes | None) -> str | None:
    return fit_name(", ".join(str(list(shape)) for shape in shapes)) if shapes else None


def _read_first_message(ending: Ending) -> str | None:
    return ending.errors[0].message if ending.errors else None
