"""Times how long a rank waits for the other ranks.

Ranks in lockstep have equally long steps, and often equally long phases. But the rank that holds the others
up arrives last at the collectives, and so it waits least. A rank waits in two kinds of places: in the
functions of `torch.distributed`, and at the end of a backward pass, where DDP waits for its all-reduce.

Nothing here is set up in a process that has no other ranks, and nothing here makes a collective call.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from dashtrain.capture.compiling import uncompiled
from dashtrain.core import distributed_internals, internals
from dashtrain.core.distributed_internals import Place
from dashtrain.core.records import Facts
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.timing.marks import Stamp

_NO_ARGUMENT = object()
_timers: list["WaitTimer"] = []
# For each place that is wrapped, the original entry and the wrapper.
_wrapped: list[tuple[Place, Any, Any]] = []


class WaitTimer:
    """Adds this rank's waits to the timeline, and records in the facts that they are timed."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_timing = False
        self._recorder = recorder
        self._timeline = recorder.timeline
        self._has_missed_waits = False

    def start_if_distributed(self) -> None:
        """Begin to time, if the job has other ranks by now. It may join them after `watch`."""
        if self.is_timing or not self._recorder.stats.performance or not _has_other_ranks():
            return
        needed = distributed_internals.list_waiting_functions, internals.call_after_backward
        if not all(function.works for function in (*needed, internals.backward_pass_id)):
            return
        self.is_timing = True
        if not _timers:
            _wrap_waiting_functions()
        _timers.append(self)
        self._recorder.record_facts(Facts.of("waits", {"all_timed": True}))

    def close(self) -> None:
        if self.is_timing:
            self.is_timing = False
            _timers.remove(self)
            if not _timers:
                _unwrap_waiting_functions()

    def time_end_of_backward(self, *, has_all_gradients: bool) -> None:
        """Time DDP's wait at the end of the running backward pass.

        Autograd runs its final callbacks in the order in which they were queued. DDP queues its wait when the
        last gradient is ready. So a callback that is queued now runs before the wait, and one that is queued
        by that callback runs after it. Pass `has_all_gradients` if the caller is such a callback already.
        """
        if internals.backward_pass_id() == internals.NOT_IN_BACKWARD:
            return
        if has_all_gradients:
            self._before_final_callbacks()
        else:
            internals.call_after_backward(self._before_final_callbacks)

    @uncompiled
    def _before_final_callbacks(self) -> None:
        internals.call_after_backward(functools.partial(self.end_wait, self.begin_wait()))

    def begin_wait(self) -> Stamp | None:
        """Return the time at which a wait begins, or None if it is not a wait of the training loop."""
        try:
            is_in_backward = internals.backward_pass_id() != internals.NOT_IN_BACKWARD
            if not (is_in_backward or self._timeline.is_training_thread()):
                return None  # A device runs the backward pass on its own thread.
            if self._recorder.process != os.getpid() or torch.compiler.is_compiling():
                return None
            start = self._timeline.make_stamp()
            if isinstance(start, tuple) and _is_on_side_stream():
                self._note_missed_wait()
                return None
            return start
        except Exception as error:
            self._recorder.faults.failed("timing a wait for other ranks", error)
            return None

    @uncompiled
    def end_wait(self, start: Stamp | None) -> None:
        if start is not None:
            self._timeline.add_wait(start)

    def _note_missed_wait(self) -> None:
        if not self._has_missed_waits:
            self._has_missed_waits = True
            self._recorder.record_facts(Facts.of("waits", {"all_timed": False}))


def _has_other_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _is_on_side_stream() -> bool:
    """Return whether a collective runs beside the computation. What that waits for it cannot be timed."""
    return bool(torch.cuda.current_stream() != torch.cuda.default_stream())


def _wrap_waiting_functions() -> None:
    for place in distributed_internals.list_waiting_functions():
        wrapper = _make_timed(getattr(place.owner, place.name), place.name)
        _wrapped.append((place, vars(place.owner)[place.name], wrapper))
        setattr(place.owner, place.name, wrapper)


def _unwrap_waiting_functions() -> None:
    while _wrapped:
        place, original, wrapper = _wrapped.pop()
        if vars(place.owner).get(place.name) is wrapper:  # Otherwise someone has wrapped it again since.
            setattr(place.owner, place.name, original)


def _make_timed(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    def timed(self: Any = _NO_ARGUMENT, /, *args: Any, **kwargs: Any) -> Any:
        starts = [(timer, timer.begin_wait()) for timer in _timers]
        try:
            return original(*args, **kwargs) if self is _NO_ARGUMENT else original(self, *args, **kwargs)
        finally:
            for timer, start in starts:
                timer.end_wait(start)

    # In a subclass that is written in Python, pybind11 takes the wrapper for an override, and calls it again.
    # It stops when it is called by a function with the method's name, whose first argument is the object.
    timed.__code__ = timed.__code__.replace(co_name=name)
    timed.__name__ = name
    timed.__doc__ = original.__doc__
    return uncompiled(timed)
