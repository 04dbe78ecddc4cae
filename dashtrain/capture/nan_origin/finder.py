"""Decides when to search for the origin of a NaN, and records what is found."""

import math
import os
import re
import sys
import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from dashtrain.capture import backward_calls, compiling
from dashtrain.capture.forward import can_watch_forward
from dashtrain.capture.models import WatchedModels
from dashtrain.capture.nan_origin.calls import Pass
from dashtrain.capture.nan_origin.search import Search
from dashtrain.capture.nan_origin.statistics import RunningStatistics
from dashtrain.capture.nan_origin.tape import Tape, find_call_place
from dashtrain.capture.nan_origin.values import Extremes
from dashtrain.capture.step_hooks import WatchedOptimizer
from dashtrain.capture.step_internals import count_dispatch_modes
from dashtrain.core import replay_internals
from dashtrain.core.nan_origin import NanOrigin
from dashtrain.kernels import Later, is_capturing
from dashtrain.recording.nan_origins import OriginLog
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.values import as_number, is_pending

MAX_ZERO_GRADIENT_CHECKS = 100
_BYTES_PER_MB = 2**20
_KEPT_MEMORY_SHARE = 0.25  # Of `extra_memory_mb`.
# These words are in the errors of torch's distributions, samplers and losses, and in most users' checks.
_ERROR_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|isnan)\b|finite|invalid values|between 0 and 1", re.IGNORECASE
)


class NanFinder:
    """Checks the loss after each backward pass, and the gradient norm before each step of an optimizer.

    Both moments come before the weights change, so the step can still be replayed.
    """

    def __init__(self, recorder: Recorder, models: WatchedModels) -> None:
        self.is_enabled = recorder.stats.nan_origin and _can_replay()
        self.thread = threading.get_ident()  # The caller keeps this equal to the training thread's id.
        self.tape = Tape(recorder.stats.extra_memory_mb * _BYTES_PER_MB * _KEPT_MEMORY_SHARE, recorder.faults)
        self._recorder = recorder
        self._clock = recorder.clock
        self._models = models
        self._log = OriginLog(recorder)
        self._search = Search(models)
        self._statistics = RunningStatistics(models)
        self._is_wrapper_hidden = False
        self._open_backward: tuple[Pass, float | Later[float]] | None = None
        self._is_loss_bad = False  # Whether the latest loss was not finite.
        self._are_weights_spoilt = False
        self._step_origin: NanOrigin | None = None  # What a search has found in the open step.
        self._may_spoil_weights = False  # Whether the optimizer that is stepping has bad gradients.
        self._has_vanished = False  # Whether its gradients are all zero, and those before were not.
        self._zero_check_count = 0
        self._last_norm: float | Later[float] | None = None
        self._last_passes: list[Pass] = []  # They are kept while the last norm is still on its device.

    def refresh(self) -> None:
        """Begin to watch, or notice that the models have changed."""
        if not self.is_enabled:
            return
        self._statistics.refresh()
        devices = {tensor.device for tensor in self._models.iter_tensors() if tensor.is_cuda}
        self.tape.devices = tuple(devices)
        self._is_wrapper_hidden = backward_calls.add_listener(self)
        compiling.listen(self)
        if compiling.has_compiled():
            self.on_compile()

    def on_compile(self) -> None:
        self.tape.mode.is_listening = False
        self.tape.mode.leave_before_compiling()
        if not self._is_wrapper_hidden:
            backward_calls.remove_listener(self)

    def close(self) -> None:
        """Look at a loss that the job has not trained on, because it may have ended the job."""
        try:
            if self.is_enabled and self._recorder.process == os.getpid():
                self.check_open_pass()
                self._check_error(sys.exception() or getattr(sys, "last_value", None))
                self._check_statistics(is_due=True, may_wait=True)
        finally:
            self.is_enabled = False
            backward_calls.remove_listener(self)
            self.tape.clear()
            self._last_passes = []

    # The next methods follow one step, in the order in which the job calls them.

    def on_call_begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], frame: FrameType
    ) -> None:
        place = find_call_place(frame)
        self.tape.begin_module(module, args, kwargs, place)
        if self._statistics.has_any and module.training:
            step = self._clock.open_step if torch.is_grad_enabled() else self._clock.log_step
            self._statistics.note_call(module, step, place)

    def check_open_pass(self) -> None:
        """Search if the latest loss is not finite, although `backward` has not been called on it."""
        entries = self.tape.read()
        if entries.last_scalar is None or is_capturing():
            return
        scalar, result = entries.last_scalar
        with replay_internals.unseen():
            loss = _read(as_number(scalar))
        if not math.isfinite(loss):
            self.tape.pause()
            self._on_bad_loss(Pass(result, entries.module_calls), loss, self._clock.open_step)

    @compiling.uncompiled
    def before_backward(self, loss: torch.Tensor, gradient: object) -> None:
        if threading.get_ident() != self.thread or self._recorder.process != os.getpid():
            return
        try:
            self._open_backward = None
            self.tape.end_pass(loss)
            self._statistics.untrained_module_ids.clear()
            if type(loss) is not torch.Tensor or loss.numel() != 1 or not loss.is_floating_point():
                return
            if loss.is_cpu and not count_dispatch_modes() and math.isfinite(loss.item()):
                self._is_loss_bad = False
            # On other devices, reading a value would make the host wait for all queued work.
            elif (loss.is_cpu or loss.is_cuda) and not is_capturing():
                with replay_internals.unseen():
                    self._open_backward = (self.tape.read().passes[-1], as_number(loss))
        except Exception as error:
            self._recorder.faults.failed("reading the loss", error, dropped=0)

    @compiling.uncompiled
    def after_backward(self) -> None:
        """On a GPU this waits for the forward pass. The backward pass is queued, so the device stays busy."""
        if self._open_backward is None or threading.get_ident() != self.thread:
            return
        taped, number = self._open_backward
        self._open_backward = None
        try:
            loss = number() if callable(number) else number
            if math.isfinite(loss):
                self._is_loss_bad = False
            else:
                # Without an optimizer, this backward pass has ended its step.
                has_ended_step = self._clock.driver == "backward"
                self._on_bad_loss(taped, loss, max(self._clock.open_step - has_ended_step, 0))
        except Exception as error:
            self._recorder.faults.failed("searching for the origin of a NaN", error, dropped=0)

    def on_gradients(self, optimizer: WatchedOptimizer, norm: float | Later[float] | None) -> None:
        """Search if an optimizer is about to use gradients that are not finite."""
        last_norm = self._last_norm
        self._last_norm = norm
        if norm is None or (callable(norm) and is_pending(norm)):
            self._last_passes = [] if norm is None else list(self.tape.read().passes)
            self._may_spoil_weights = self._step_origin is not None
            self._are_weights_spoilt = self._are_weights_spoilt and self._is_loss_bad
            return
        value = norm() if callable(norm) else norm
        if value == 0:
            # An optimizer may divide by the gradient's size, and its NaN may never reach the loss.
            self._has_vanished = last_norm != 0 and not self._are_weights_spoilt
            return
        if math.isfinite(value):
            self._are_weights_spoilt = False
            return
        stepper = optimizer.stepper
        is_under_loss_scaler = stepper.steps_copies or stepper.attribute("found_inf") is not None
        if self._are_weights_spoilt or is_under_loss_scaler:  # A loss scaler skips such a step.
            return
        self._may_spoil_weights = True
        needs_search = self._step_origin is None and self._search.has_bad_gradient()
        if needs_search and self._log.allow_search(is_urgent=True):
            self._step_origin = self._explain_weights(last_norm) or self._explain_gradients()

    def after_step(self, optimizer: WatchedOptimizer) -> None:
        """Record the origin of the open step if the optimizer has now spoilt the weights."""
        if self._has_vanished:
            self._has_vanished = False
            self._check_update()
        if not self._may_spoil_weights:
            return
        self._may_spoil_weights = False
        origin = self._step_origin
        if origin and self._search.find_bad_parameter():
            self._are_weights_spoilt = True
            step = origin.step
            if optimizer.steps_first is False:  # Its work belongs to the step that has just ended.
                step = min(step, self._clock.last_trained_step)
            self._log.add(replace(origin, step=max(step, 0), has_spoilt_weights=True), replaces=origin)

    def end_step(self, *, keeps_tape: bool, is_reported: bool) -> None:
        """Handle the end of a step. The tape is kept if a pass that has begun may go on after it."""
        if self._statistics.has_any:
            is_due = is_reported or self._step_origin is not None
            if is_due or self._statistics.is_check_open:
                self._check_statistics(is_due=is_due)
            self._statistics.suspect = None
        self._step_origin = None
        if not keeps_tape:
            self.tape.clear()

    # The next methods run only when something is not finite.

    def _on_bad_loss(self, taped: Pass, loss: float, step: int) -> None:
        was_bad = self._is_loss_bad
        self._is_loss_bad = True
        if was_bad or self._are_weights_spoilt or self._step_origin or not self._log.allow_search():
            return
        origin = self._explain_weights(self._last_norm)
        if origin is None:
            found = self._search.explain_loss(taped) or NanOrigin(step=0, kind="unknown")
            origin = replace(found, step=step, loss=Extremes(loss, loss).worst_value)
        self._step_origin = origin
        self._log.add(origin)

    def _check_update(self) -> None:
        if self._zero_check_count >= MAX_ZERO_GRADIENT_CHECKS:
            return
        self._zero_check_count += 1
        if origin := self._search.find_bad_parameter():
            self._are_weights_spoilt = True
            self._log.add(replace(origin, kind="update", step=self._clock.open_step, has_spoilt_weights=True))

    def _check_error(self, error: BaseException | None) -> None:
        """Search if the job is ending with an error about NaN, in a pass that has no loss yet."""
        is_about_values = isinstance(error, Exception) and _ERROR_ABOUT_VALUES.search(str(error))
        entries = self.tape.read()
        if not (is_about_values and entries.module_calls) or self._are_weights_spoilt or self._step_origin:
            return
        self.tape.pause()
        taped = Pass(None, entries.module_calls + entries.function_calls)
        if origin := self._explain_weights(self._last_norm):
            self._log.add(origin)
        elif origin := self._search.explain_error(taped):
            self._log.add(replace(origin, step=self._clock.open_step, has_raised=True))

    def _explain_gradients(self) -> NanOrigin:
        entries = self.tape.read()
        passes = list(entries.passes)
        if not passes and entries.last_scalar:  # The job has called `torch.autograd.backward`.
            _, loss = entries.last_scalar
            passes.append(Pass(loss, entries.module_calls))
        origin = self._search.explain_gradients(passes, are_weights_unchanged=True)
        return replace(origin or NanOrigin(step=0, kind="unknown"), step=self._clock.open_step)

    def _explain_weights(self, last_norm: float | Later[float] | None) -> NanOrigin | None:
        """Return the origin if the weights were spoilt before this step's forward pass."""
        origin = self._search.find_bad_parameter()
        if origin is None:
            return None
        self._are_weights_spoilt = True
        last_step = self._clock.completed_step
        if last_norm is None or last_step is None:
            return replace(origin, step=self._clock.open_step, has_spoilt_weights=True)
        if math.isfinite(_read(last_norm)):
            origin = replace(origin, kind="update")
        else:  # The norm was still on its device when the optimizer stepped.
            found = self._search.explain_gradients(self._last_passes, are_weights_unchanged=False)
            origin = found or NanOrigin(step=0, kind="unknown")
        return replace(origin, step=last_step, has_spoilt_weights=True)

    def _check_statistics(self, *, is_due: bool, may_wait: bool = False) -> None:
        if self._are_weights_spoilt or is_capturing():
            return
        origin = self._statistics.check(self._clock.log_step, is_due=is_due, may_wait=may_wait)
        if origin and not self._search.find_bad_parameter():
            self._log.add(origin)


def _can_replay() -> bool:
    return can_watch_forward() and replay_internals.intercept_operations.works


def _read(number: float | Later[float]) -> float:
    return number() if callable(number) else number
