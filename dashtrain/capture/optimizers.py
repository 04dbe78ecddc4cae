"""Hooks on an optimizer's step, and what a loss scaler does around it."""

import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from dashtrain.capture.compiling import uncompiled
from dashtrain.recording.recorder import Recorder
from dashtrain.spans import OPTIMIZER

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepTap:
    """Calls `before` and `after` once per step, even where a subclass's step calls its parent's.

    `before` may return a function that reads the gradients. It runs at once, or, if the step has a closure,
    right after the closure's first run, since the gradients do not exist until then.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        recorder: Recorder,
        before: Callable[["StepTap", Optimizer], Callable[[], None] | None],
        after: Callable[["StepTap", Optimizer], None],
    ) -> None:
        self.optimizer = weakref.ref(optimizer)
        # Whether it steps before the optimizer that counts. None until it has.
        self.leads: bool | None = None
        self.reported_for = -1
        self._recorder = recorder
        self._before, self._after = before, after
        self._depth = 0
        self._handles = [
            optimizer.register_step_pre_hook(self._on_enter),
            optimizer.register_step_post_hook(self._on_exit),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def groups(self) -> dict[int, dict[str, Any]]:
        """Each parameter's group, by the parameter's id."""
        optimizer = self.optimizer()
        groups = optimizer.param_groups if optimizer else []
        return {id(parameter): group for group in groups for parameter in group["params"]}

    @uncompiled
    def _on_enter(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        try:
            # A step that raised never ran its exit hook, so a depth above 0 needs proof.
            self._depth = self._depth + 1 if self._depth and _steps_on_stack(optimizer) > 1 else 1
            if self._depth > 1 or self._recorder.process != os.getpid():
                return None
            read_gradients = self._before(self, optimizer)
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if callable(closure):
                wrapped = self._wrapped(closure, read_gradients)
                return (
                    ((args[0], wrapped, *args[2:]), kwargs)
                    if len(args) > 1
                    else (args, kwargs | {"closure": wrapped})
                )
            if read_gradients:
                read_gradients()
            self._recorder.timeline.begin(OPTIMIZER)
        except Exception as error:
            self._recorder.faults.failed("watching an optimizer step", error)
        return None

    @uncompiled
    def _on_exit(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._depth = max(self._depth - 1, 0)
            if not self._depth and self._recorder.process == os.getpid():
                self._after(self, optimizer)
        except Exception as error:
            self._recorder.faults.failed("watching an optimizer step", error)

    def _wrapped(self, closure: Callable[..., Any], read: Callable[[], None] | None) -> Callable[..., Any]:
        unread = [read] if read else []

        def timed_closure(*given: Any, **named: Any) -> Any:
            self._on_closure(self._recorder.timeline.idle, [])
            result = closure(*given, **named)
            self._on_closure(OPTIMIZER, unread)
            return result

        return timed_closure

    @uncompiled
    def _on_closure(self, phase: str, unread: list[Callable[[], None]]) -> None:
        if unread:
            unread.pop()()
        self._recorder.timeline.begin(phase)


def _steps_on_stack(optimizer: Optimizer) -> int:
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame:
        if "profile_hook_step" in frame.f_code.co_qualname and frame.f_locals.get("self") is optimizer:
            count += 1
        frame = frame.f_back
    return count


class ScalerWatch:
    """Notices a step that the scaler skipped by never calling the optimizer.

    `update` gives the scaler a new table of states. That can be seen without waiting for the device.
    """

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler
        self._states = self._current()
        self._stepped = False

    def _current(self) -> Any:
        return getattr(self._scaler, "_per_optimizer_states", None)

    def stepped(self) -> None:
        self._stepped = True

    def skipped(self, optimizer: Optimizer | None) -> bool:
        """True once for each round of the scaler that ended without the optimizer's step."""
        if (current := self._current()) is self._states:
            return False
        ended, self._states = self._states, current
        stepped, self._stepped = self._stepped, False
        state = (ended or {}).get(id(optimizer))
        return not stepped and state is not None and state["stage"].name == "STEPPED"
