"""Turns the hooks of a PyTorch job into transitions of the step clock."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import torch

from dashtrain.capture.absences import explain_optimizer_absences
from dashtrain.capture.backward import BackwardHooks
from dashtrain.capture.inspection.inspector import Inspector
from dashtrain.capture.models import WatchedModels
from dashtrain.capture.modules import WatchedModel
from dashtrain.capture.nan_origin.finder import NanFinder
from dashtrain.capture.optimizers import NEW_OPTIMIZER_ADVICE, WatchedOptimizers
from dashtrain.capture.outer_calls import OuterCalls
from dashtrain.capture.phases import ForwardTimer
from dashtrain.capture.reporting import Reporter
from dashtrain.capture.scalers import WatchedScaler, read_later
from dashtrain.capture.stalls import StallDetector
from dashtrain.capture.step_hooks import WatchedOptimizer
from dashtrain.capture.step_signals import StepSignals
from dashtrain.capture.training_passes import TrainingPasses
from dashtrain.capture.waits import WaitTimer
from dashtrain.core.spans import OTHER
from dashtrain.kernels import is_capturing
from dashtrain.media.finding import holds_media
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.reports.drafts import Draft

_PYTHON_NUMBERS = (float, int)


class LossListener(Protocol):
    """What logs the losses of a job that does not log them itself."""

    def on_gradients(self) -> None:
        """Handle the moment at which the gradients of an optimizer's step are final."""

    def after_step(self, model: WatchedModel, optimizer: WatchedOptimizer, *, is_counting: bool) -> None:
        """Handle the end of that step. A step that the loss scaler has skipped gets both calls too."""


class StepTracker:
    """Decides where steps begin and end, and tells the clock and the reporter.

    One optimizer counts the steps, and all others are *secondary*. Without an optimizer, each backward pass
    is a step. Most methods here run at every step, so they make as few Python calls as they can.
    """

    def __init__(self, recorder: Recorder, models: WatchedModels, timer: ForwardTimer) -> None:
        self.loss_listener: LossListener | None = None
        self._recorder = recorder
        self._clock = recorder.clock
        self._timeline = recorder.timeline
        self._models = models
        self._timer = timer
        self._optimizers = WatchedOptimizers(recorder, models, self)
        self._backward = BackwardHooks(recorder, self._on_backward)
        self.inspector = Inspector(recorder, models, self._optimizers)
        timer.passes = self.inspector.passes
        self._signals = StepSignals(recorder, models)
        self._finder = NanFinder(recorder, models)
        passes = TrainingPasses(recorder, self._signals, self._finder)
        self._calls = OuterCalls(recorder, passes)
        self._stall_detector = StallDetector()
        self._waits = WaitTimer(recorder)
        self._scaler: WatchedScaler | None = None
        self._has_later_optimizer = False  # Whether a secondary optimizer steps after the counting one.
        self._training_thread = threading.get_ident()
        self.reporter = Reporter(recorder, models, self._optimizers, timer, self._get_current_draft)
        self.reporter.compiled_calls.listeners.append(passes.on_compiled_call)
        self._clock.follow_backward_passes()

    def add_optimizers(
        self, model: WatchedModel, optimizers: list[Any], scaler: torch.amp.GradScaler | None
    ) -> None:
        """Watch the optimizers and the loss scaler of a model. An empty list keeps its earlier optimizers."""
        if optimizers:
            self._optimizers.replace(model, optimizers)
        if scaler is not None:
            self.set_scaler(scaler)
        self._choose_driver()
        self.inspector.add_model(model)
        self._signals.on_new_model()
        self._waits.start_if_distributed()
        self._finder.refresh()
        self._calls.watch(self._models)
        self._calls.arm()

    def set_scaler(self, scaler: torch.amp.GradScaler) -> None:
        """Watch the job's loss scaler. This may be called up to the backward pass of its first step."""
        self._scaler = WatchedScaler(scaler)
        self._signals.set_scaler(scaler)
        self.inspector.set_scaler(scaler)
        self.reporter.expects_skipped_steps = True

    def set_loss_listener(self, listener: LossListener) -> None:
        """Let the listener log the losses. The job then needs no advice when its optimizers take turns."""
        self.loss_listener = listener
        self._optimizers.warns_of_missed_steps = False

    def let_first_optimizer_count(self) -> None:
        """Let the optimizer that steps first count the steps, and not the one that was added first."""
        self._optimizers.lets_first_step_choose = True

    def are_gradients_cleared(self) -> bool:
        """Return whether the job has set the gradients to None since this step's last backward pass."""
        if not self._backward.has_run:
            return False
        return all(parameter.grad is None for parameter in self._backward.list_hooked_parameters())

    def wait_for_optimizer(self) -> None:
        """Watch the optimizer of a model that came without one, from its first step on."""
        self._optimizers.wait_for_any()

    def close(self) -> None:
        try:
            self._finder.close()
            self.inspector.close()
        finally:
            self._calls.close()
            self._signals.close()
            self._waits.close()
            self._backward.remove()
            self._optimizers.close()

    # The session calls the next methods from any thread. Only the training thread ends steps or sets hooks.

    def before_logging(self, names: Collection[str] = ()) -> None:
        """Bring the clock up to date before the user logs a value or describes a batch."""
        if threading.get_ident() == self._training_thread:
            self._optimizers.logs_since_step += 1
            if self._scaler and not is_capturing():
                self.end_skipped_step()
            if names and self.inspector.is_open:
                if isinstance(names, Mapping):  # A picture named "val/errors" is no metric.
                    names = [name for name, value in names.items() if not holds_media(value)]
                if names:
                    self.inspector.on_log(names)

    def prepare_burst(self) -> None:
        """Prepare a report of the open step, in case a burst of reports has just made it due."""
        is_training_thread = threading.get_ident() == self._training_thread
        if is_training_thread and self._clock.driver != "replay" and not self._recorder.is_closed:
            self.reporter.prepare_open_step()
            self._finder.check_open_pass()

    # The next methods change what drives the clock.

    def _choose_driver(self) -> None:
        """Let an optimizer count the steps, or the backward passes if there is no optimizer."""
        if self._optimizers:
            self._clock.follow_optimizer()
            self._backward.calls_at_end = False
        else:
            self._clock.follow_backward_passes()
            self._backward.calls_at_end = True
        self._attach_backward_hooks()
        explain_optimizer_absences(self._recorder, self._models, self._optimizers)

    def on_takeover(self, missed_steps: int) -> None:
        """Let an optimizer count that did not count before. It is about to step."""
        if self._backward.calls_at_end and self._clock.completed_step is not None:
            self._clock.reopen_step()  # The backward pass before this step has already been counted.
            self.reporter.draft = None
        elif missed_steps and not self._optimizers.warns_of_missed_steps:
            self._clock.skip_steps(missed_steps)
            self.reporter.draft = None
        elif missed_steps:
            self._skip_missed_steps(
                missed_steps,
                cause=f"another optimizer has taken {missed_steps} steps",
                consequence="that optimizer counts the steps",
            )
        self._choose_driver()
        self.reporter.prepare_open_step()

    def _on_stall(self) -> None:
        """Count backward passes as steps, until an optimizer steps again."""
        missed_steps = self._stall_detector.passes_since_step - 1
        self._skip_missed_steps(
            missed_steps,
            cause=f"the weights have changed over {missed_steps} backward passes",
            consequence="each backward pass counts as a step",
        )
        self._clock.follow_backward_passes()
        self._backward.calls_at_end = True
        explain_optimizer_absences(self._recorder, self._models, self._optimizers)
        self._end_step()

    def _skip_missed_steps(self, count: int, *, cause: str, consequence: str) -> None:
        self._recorder.faults.warn(
            "stall",
            f"{cause} without a step of the watched optimizer, so what was logged meanwhile is averaged into "
            f"one step. From step {self._clock.open_step + count} on, {consequence}. {NEW_OPTIMIZER_ADVICE}",
        )
        self._clock.skip_steps(count)
        self.reporter.draft = None

    def on_captured_step(self) -> None:
        """Let repeated names count the steps, because the replays of a CUDA graph call no hook."""
        if self._clock.driver == "replay":
            return
        self._recorder.faults.warn(
            "cuda graph",
            "the optimizer's step is captured in a CUDA graph, whose replays call no hook. For those steps "
            "only what is logged is recorded, and a step ends when a name repeats.",
        )
        self.reporter.cancel_open_report()
        self.inspector.close()
        self._clock.follow_replays()

    def _attach_backward_hooks(self) -> None:
        optimizer = self._optimizers.get_counting()
        if optimizer and self._clock.driver == "optimizer" and not optimizer.stepper.steps_copies:
            parameters = []
            for group in optimizer.stepper.param_groups():
                parameters.extend(group["params"])
        else:
            parameters = [tensor for tensor in self._models.iter_tensors() if not tensor.is_meta]
        self._backward.attach(parameters)

    # The next methods follow one step, in the order in which the job calls them.

    def _get_current_draft(self) -> Draft | None:
        """Return the report that a forward pass belongs to, or None if its step has no report."""
        self.end_skipped_step()
        return self.reporter.draft

    def _on_backward(self) -> None:
        if self._clock.driver == "replay":  # A hook has run, so the job has stopped replaying its graph.
            self._choose_driver()
        if self._scaler:
            self.end_skipped_step()
        self._signals.on_backward()
        self._timeline.mark_backward()
        if self._waits.is_timing:
            self._waits.time_end_of_backward(has_all_gradients=self._backward.calls_at_end)
        if self.inspector.is_open:
            self.inspector.on_backward()
        if self.reporter.draft:
            self.reporter.end_forward_passes()
        if self._clock.driver != "optimizer":
            if self.reporter.draft:
                self.reporter.measure_without_optimizer(with_gradients=True)
            self._end_step()
            return
        self._clock.begin_step()
        optimizer = self._optimizers.get_counting()
        # If an optimizer is at work, a change of the weights is no sign of a stall.
        if self._optimizers.uncounted_steps or (optimizer and optimizer.is_stepping):
            return
        if self._stall_detector.count_backward_pass(self._backward.list_hooked_parameters):
            self._on_stall()

    def before_step(self, optimizer: WatchedOptimizer) -> Callable[[], None] | None:
        """Handle the start of an optimizer's step. If it is measured, return what reads its gradients."""
        self._training_thread = threading.get_ident()
        self._calls.thread = self._training_thread
        self._finder.thread = self._training_thread
        if self._finder.tape.mode.is_on_stack:
            self._finder.tape.pause()
        if self._scaler:
            self.end_skipped_step()
        is_counting = self._optimizers.begin_step(optimizer)
        if self.inspector.is_open:
            self.inspector.before_optimizer_step(optimizer)
        optimizer.measurement = None  # One is left over if the previous step raised.
        if not is_counting:
            return self.reporter.measure_secondary_step(optimizer)
        if self._clock.driver != "optimizer":
            self.on_takeover(missed_steps=0)
        rates = []
        for group in optimizer.stepper.param_groups():
            rate = group.get("lr")
            if isinstance(rate, _PYTHON_NUMBERS):  # A tensor may be on a device, so only reports read it.
                rates.append(rate)
        if self._recorder.check_learning_rates(self._clock.open_step, rates):
            self.reporter.prepare_open_step()
        if self.reporter.draft is None:
            return None
        return self.reporter.measure_step(optimizer, self.reporter.draft, is_counting=True)

    def on_gradients(self, optimizer: WatchedOptimizer) -> None:
        """Handle the moment at which an optimizer's gradients are final."""
        if self.loss_listener:
            self.loss_listener.on_gradients()
        norm = self._signals.on_gradients(optimizer, is_counting=optimizer is self._optimizers.get_counting())
        if self._finder.is_enabled:
            self._finder.on_gradients(optimizer, norm)
        if self._signals.has_norm_jumped and self.reporter.draft is None:
            self.reporter.prepare_open_step()  # The weights have not changed yet, so this step is measured.
            if self.reporter.draft:
                read_gradients = self.reporter.measure_step(optimizer, self.reporter.draft, is_counting=True)
                read_gradients()

    def after_step(self, optimizer: WatchedOptimizer) -> None:
        """Handle the end of an optimizer's step."""
        self._finder.after_step(optimizer)
        for reference, was_training in self.inspector.mode_flags:
            if getattr(reference(), "training", was_training) != was_training:
                self.inspector.on_mode_change()
                break
        if self.inspector.is_open:
            self.inspector.after_optimizer_step(optimizer)
        if optimizer is not self._optimizers.get_counting():
            self._after_secondary_step(optimizer)
            return
        measurement = optimizer.measurement
        if measurement:
            optimizer.measurement = None
            self._timeline.begin(OTHER)  # Measuring is not part of the optimizer's phase.
            measurement.after_step()
        if self._scaler:
            self._scaler.has_optimizer_stepped = True
        stepper = optimizer.stepper
        if stepper.steps_copies and stepper.attribute("overflow"):  # DeepSpeed has its own loss scaler.
            self.reporter.mark_skipped()
        elif not measurement:
            overflow = stepper.attribute("found_inf")  # A fused optimizer skips an overflow by itself.
            if overflow is not None:
                self.reporter.mark_if_skipped(read_later(overflow))
        is_in_backward = self._backward.ignore_current_pass()
        if self._backward.is_stale and not is_in_backward:
            self._attach_backward_hooks()
        self._end_step(was_optimizer_step=True)
        if self.loss_listener:
            self.loss_listener.after_step(self._optimizers.get_model(optimizer), optimizer, is_counting=True)

    def _after_secondary_step(self, optimizer: WatchedOptimizer) -> None:
        self._timeline.begin(self._timeline.default_phase)
        if optimizer.steps_first or self._clock.completed_step is None:
            self._clock.begin_step()
        else:  # A generator's backward pass runs through the critic, but it does not begin a new step.
            self._clock.extend_completed_step()
            self._has_later_optimizer = True
            self._finder.tape.clear()
        if optimizer.measurement:
            self.reporter.submit_secondary_report(optimizer)
        if self.loss_listener:
            self.loss_listener.after_step(self._optimizers.get_model(optimizer), optimizer, is_counting=False)

    def end_skipped_step(self) -> None:
        """End the open step if the loss scaler has skipped it. No hook runs when that happens."""
        if self._scaler is None:
            return
        optimizer = self._optimizers.get_counting()
        if optimizer and self._scaler.has_skipped_step(optimizer.stepper):
            self.reporter.mark_skipped()
            self.reporter.measure_without_optimizer(with_gradients=False)
            self._end_step(was_optimizer_step=True, was_skipped=True)
            if listener := self.loss_listener:
                listener.on_gradients()
                listener.after_step(self._optimizers.get_model(optimizer), optimizer, is_counting=True)

    def _end_step(self, *, was_optimizer_step: bool = False, was_skipped: bool = False) -> None:
        if was_optimizer_step:
            self._stall_detector.count_step()
            self._optimizers.count_step()
        self._backward.has_run = False
        step = self._clock.end_step()
        if self._finder.is_enabled:
            # A skipped step is noticed in the middle of the next one. Another optimizer may still step.
            keeps_tape = was_skipped or self._has_later_optimizer
            self._finder.end_step(keeps_tape=keeps_tape, is_reported=self.reporter.draft is not None)
        if self.reporter.draft:
            self.reporter.submit_step_report(step)
            self._waits.start_if_distributed()
            self._calls.watch(self._models)
            self._finder.refresh()
        else:
            self._recorder.record_step(step)
        self._signals.end_step(step)
        self._calls.arm()
        self.reporter.prepare_open_step()
        self._timer.arm()
        # A skipped step is noticed in the middle of the next one, where an inspection cannot begin.
        if self._clock.open_step >= self.inspector.next_step and not was_skipped:
            self.inspector.end_step(self._training_thread)
        self.inspector.passes.training_count = 0
        self.inspector.passes.other_count = 0
        self._timeline.end_step(step, self._recorder.batch_size)
