"""Turning a PyTorch job's hooks into steps and reports."""

import os
import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from dashtrain.capture.backward import BackwardTap
from dashtrain.capture.calls import CallLog
from dashtrain.capture.forward import ForwardObserver, is_scripted
from dashtrain.capture.graphs import GraphKeeper
from dashtrain.capture.measuring import Measurement
from dashtrain.capture.modules import WatchedModel, unwrapped, wrappers
from dashtrain.capture.optimizers import ScalerWatch, StepTap
from dashtrain.capture.phases import ForwardTimer
from dashtrain.capture.replicas import Replicas
from dashtrain.kernels import prepare
from dashtrain.recording.drafts import Draft
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.snapshots import Named
from dashtrain.recording.values import as_number
from dashtrain.records import KINDS
from dashtrain.spans import OTHER

_PLAIN = (float, int)


class Watcher:
    """The first optimizer counts steps. Without one, each backward pass is a step."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._clock = recorder.clock
        self._upcoming = recorder.clock.step  # The step whose optimizer step has not ended yet.
        self._draft: Draft | None = None  # Its report, if it is due one.
        self._last_report = -1
        self._forward = ForwardObserver(recorder, self._current_draft)
        self._backward = BackwardTap(recorder, self._on_backward)
        self._graphs = GraphKeeper(recorder)
        self._timeline = recorder.timeline
        self._replicas = Replicas(recorder)
        self._timer = ForwardTimer(recorder, lambda wrapper: self._replicas.see(wrapper, self._models()))
        self._wrappers: list[weakref.ref[nn.Module]] = []  # Those whose call is the forward pass.
        self._taps: dict[StepTap, CallLog] = {}  # Each with the model that it came with.
        self._measuring: dict[StepTap, Measurement] = {}
        self._scaler: ScalerWatch | None = None
        self._finalizers: list[weakref.finalize] = []  # type: ignore[type-arg]
        recorder.watching, recorder.on_burst = True, self._prepare

    def add(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        scaler: torch.amp.GradScaler | None,
        prefix: str | None,
    ) -> None:
        """For a model that is watched already, the optimizers take the place of its earlier ones."""
        root, logs = unwrapped(model), self._forward.logs
        log = next((each for each in logs if each.model.root() is root), None)
        if log is None:
            log = CallLog(self._named_apart(model, prefix), needs_trace=self._recorder.stats.model)
            logs.append(log)
            self._finalizers.append(weakref.finalize(root, self._on_model_gone, log.model))
            self._finalizers[-1].atexit = False
        if optimizers:
            for tap in [tap for tap, owner in self._taps.items() if owner is log]:
                tap.remove()
                del self._taps[tap]
        for optimizer in optimizers:
            if not any(tap.optimizer() is optimizer for tap in self._taps):
                self._taps[StepTap(optimizer, self._recorder, self._before_step, self._after_step)] = log
        if scaler is not None:
            self._scaler = ScalerWatch(scaler)
        self._clock.driven, self._backward.at_end = bool(self._taps), not self._taps
        self._recorder.explain_absence("updates", None if self._taps else "no_optimizer")
        if any(getattr(self._recorder.stats, kind) for kind in KINDS):
            prepare([tensor for _, _, tensor in self._parameters()])
        self._replicas.see_model(model, self._models())
        self._wrappers += [weakref.ref(each) for each in wrappers(model) if isinstance(each, nn.DataParallel)]
        self._attach_backward()
        self._describe_models()
        self._prepare()
        self._timer.arm()
        if self._recorder.stats.performance:
            self._timeline.start_marking()

    def _models(self) -> list[WatchedModel]:
        return [log.model for log in self._forward.logs]

    def _named_apart(self, model: nn.Module, prefix: str | None) -> WatchedModel:
        """A further model always has a prefix: the one given or its class's name, numbered if taken."""
        others = self._models()
        watched = WatchedModel(model, prefix)
        taken = {node.name for other in others for node in other.nodes}
        stem, number = (prefix or watched.type).rstrip("./"), 1
        while others and (not watched.prefix or any(node.name in taken for node in watched.nodes)):
            watched, number = WatchedModel(model, stem if number == 1 else f"{stem}{number}"), number + 1
        return watched

    def catch_up(self) -> None:
        """End the step, if the scaler has skipped it since the last call."""
        if self._scaler and (counting := self._counting_tap()) and self._scaler.skipped(counting.optimizer()):
            if self._draft:
                self._draft.skipped = lambda: 1.0
                Measurement(self._draft, self._parameters(), {}).after_step()
            else:
                self._recorder.mark_if_skipped(self._upcoming, lambda: 1.0)
            self._end_step()

    def close(self) -> None:
        try:
            self.catch_up()
            for log in self._forward.logs:
                self._record_final_parameters(log.model)
        finally:
            self._draft, self._measuring, self._recorder.on_burst = None, {}, None
            self._timer.close()
            self._forward.disarm()
            self._forward.end_passes()
            self._backward.remove()
            for tap in self._taps:
                tap.remove()
            for finalizer in self._finalizers:
                finalizer.detach()

    def _on_model_gone(self, model: WatchedModel) -> None:
        if self._recorder.process == os.getpid():
            with self._recorder.faults.guard("recording the final parameters"):
                self._record_final_parameters(model)

    def _record_final_parameters(self, model: WatchedModel) -> None:
        step = self._clock.completed
        if step is not None and step != self._last_report:
            model.refresh()
            draft = self._recorder.draft(step)
            Measurement(draft, model.measurable(), {}).after_step()
            if draft.size:
                self._recorder.submit(draft)
        model.parameters = []

    def _current_draft(self) -> Draft | None:
        self.catch_up()
        return self._draft

    def _counting_tap(self) -> StepTap | None:
        for tap in self._taps:
            if tap.optimizer() is not None:
                return tap
        return None

    def _parameters(self) -> list[Named]:
        for log in self._forward.logs:
            log.model.refresh()
        found: dict[int, Named] = {}
        for log in self._forward.logs:
            for named in log.model.measurable():
                found.setdefault(id(named[2]), named)
        return list(found.values())

    def _attach_backward(self) -> None:
        if (tap := self._counting_tap()) and (optimizer := tap.optimizer()):
            self._backward.attach([each for group in optimizer.param_groups for each in group["params"]])
        else:
            self._backward.attach([tensor for _, _, tensor in self._parameters()])

    def _on_backward(self) -> None:
        self.catch_up()
        self._timeline.see_backward()
        if self._draft:
            self._forward.end_passes()
        if self._taps:
            self._clock.step = self._upcoming
            return
        if self._draft:
            measurement = Measurement(self._draft, self._parameters(), {})
            measurement.read_gradients()
            measurement.after_step()
        self._end_step()

    def _before_step(self, tap: StepTap, optimizer: Optimizer) -> Callable[[], None] | None:
        self.catch_up()
        counts = tap is self._counting_tap()
        if counts:
            # A rate that is a tensor may live on a device, so it is read at reports only.
            rates = [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), _PLAIN)]
            if self._recorder.see_rates(self._upcoming, rates):
                self._prepare()
        self._measuring.pop(tap, None)
        draft = self._draft if counts else self._draft_of_other(tap)
        if draft is None:
            return None
        groups, parameters = tap.groups(), []
        with draft.working("listing parameters"):
            # The optimizer that counts also measures the parameters that belong to none.
            elsewhere = {key for other in self._taps if other is not tap for key in other.groups()}
            parameters = [
                named
                for named in self._parameters()
                if id(named[2]) in groups or (counts and id(named[2]) not in elsewhere)
            ]
            # A fused optimizer is handed the gradients still scaled, and skips an overflow by itself.
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                draft.gradient_scale = _later(scale)
            if (overflow := getattr(optimizer, "found_inf", None)) is not None:
                draft.skipped = _later(overflow)
        measurement = self._measuring[tap] = Measurement(draft, parameters, groups)
        measurement.before_step(self._recorder.stats, self._recorder.arena)

        def read_gradients() -> None:
            measurement.read_gradients()
            if counts:  # A line search runs the closure again, at other weights.
                self._forward.disarm()

        return read_gradients

    def _draft_of_other(self, tap: StepTap) -> Draft | None:
        """Another optimizer is measured at its first step in or after each report step."""
        if tap.leads is None:
            tap.leads = self._clock.completed is None
        owed = self._upcoming if tap.leads and self._draft else self._last_report
        if tap.reported_for >= owed:
            return None
        tap.reported_for = owed
        return self._recorder.draft(self._step_of_other(tap))

    def _step_of_other(self, tap: StepTap) -> int:
        return self._upcoming if tap.leads or self._clock.completed is None else self._clock.completed

    def _after_step(self, tap: StepTap, optimizer: Optimizer) -> None:
        measurement, counts = self._measuring.pop(tap, None), tap is self._counting_tap()
        if measurement or not counts:
            self._timeline.begin(OTHER if counts else self._timeline.idle)
        if measurement:
            measurement.after_step()
        if not counts:
            # A generator's backward pass runs through the critic, but does not begin the critic's next step.
            self._clock.step = self._step_of_other(tap)
            if measurement:
                self._recorder.submit(measurement.draft)
            return
        if self._scaler:
            self._scaler.stepped()
        if not measurement and (overflow := getattr(optimizer, "found_inf", None)) is not None:
            self._recorder.mark_if_skipped(self._upcoming, _later(overflow))
        if self._backward.is_stale:
            self._attach_backward()
        self._end_step()

    def _end_step(self) -> None:
        step, draft, forward = self._upcoming, self._draft, self._forward
        self._upcoming, self._draft, self._backward.fired = step + 1, None, False
        self._clock.completed = step
        if self._taps:
            self._clock.step = step
        else:
            self._upcoming = max(self._upcoming, self._clock.step + 1)
        if draft:
            self._last_report = step
            with draft.working("describing the model"):
                self._describe_models()
                self._recorder.explain_absence("activations", self._why_no_activations())
        self._recorder.end_step(step, draft, forward.examples if draft else None)
        if draft:
            forward.reset()
        self._prepare()
        self._timer.arm()
        self._timeline.end_step(step, self._recorder.batch_size)

    def _prepare(self) -> None:
        recorder, stats = self._recorder, self._recorder.stats
        if self._draft is None and recorder.schedule.due(self._upcoming):
            self._draft = recorder.draft(self._upcoming)
        # If the scaler skips this step, the next forward pass may be the first sign of it.
        soon = self._draft or (self._scaler and recorder.schedule.due(self._upcoming + 1))
        if soon and (
            stats.activations or stats.performance or any(log.needs_trace for log in self._forward.logs)
        ):
            self._forward.arm()
        else:
            self._forward.disarm()

    def _describe_models(self) -> None:
        if self._recorder.stats.performance:
            modules = [node.module for model in self._models() for node in model.nodes]
            tensors = (each.tensor for model in self._models() for each in model.parameters)
            self._timer.watch([*modules, *self._wrappers], tensors)
        if self._recorder.stats.model:
            names = {key: type(tap.optimizer()).__name__ for tap in self._taps for key in tap.groups()}
            self._graphs.update(self._forward.logs, names)
        else:
            self._forward.end_passes()

    def _why_no_activations(self) -> str | None:
        if self._forward.compiled:
            return "compiled"
        if any(is_scripted(log.model.root()) for log in self._forward.logs):
            return "scripted"
        return None if self._forward.saw_training else "no_training_pass"


def _later(tensor: torch.Tensor) -> Callable[[], float]:
    number = as_number(tensor)
    return number if callable(number) else lambda: number
