"""Turning Keras's batches into steps and reports."""

from numbers import Real
from typing import Any

import keras

from dashtrain.integrations.keras.measuring import Measurement, add_parameters, find_absences
from dashtrain.integrations.keras.structure import Structure, inner_optimizer
from dashtrain.integrations.sessions import SessionCallback, guarded
from dashtrain.recording.recorder import Recorder
from dashtrain.records import Facts, Kind


class DashtrainCallback(SessionCallback, keras.callbacks.Callback):  # type: ignore[misc]
    """Records the model, the loss of each step and the metrics of each epoch. Takes `init`'s arguments."""

    def __init__(self, **init_arguments: Any) -> None:
        super().__init__(**init_arguments)
        self._is_starting = False
        self._step = 0  # The one under way.
        self._iterations = 0  # The optimizer's own count when last read. It leaves out skipped steps.
        self._micro_batches = self._examples = 0  # Of this step so far.
        self._loss_sums = (0.0, 0.0)
        self._scale = 1.0
        self._absent: dict[Kind, str | None] = {}
        self._measurement: Measurement | None = None
        self._last_report = -1
        self._described: list[Facts] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_starting = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loss_sums = 0.0, 0.0
        if self._is_starting:  # Not earlier: a callback after this one may still restore a checkpoint.
            self._is_starting = False
            self._start()

    def _start(self) -> None:
        model, optimizer = self.model, inner_optimizer(self.model)
        iterations = int(_number(optimizer.iterations))
        step = self._step if iterations and iterations == self._iterations else iterations
        self._open(step, {**(self.params or {}), "optimizer": optimizer.get_config()})
        self._iterations, self._examples, self._described = iterations, 0, []
        self._micro_batches = int(_number(optimizer._iterations)) % (
            optimizer.gradient_accumulation_steps or 1
        )
        if recorder := self._recorder:
            recorder.watching = recorder.clock.driven = True
            self._step, self._scale = recorder.clock.step, self._read_scale()
            self._absent = find_absences(model)
            for kind, reason in self._absent.items():
                recorder.explain_absence(kind, reason)

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        recorder = self._recorder
        assert recorder
        rate = inner_optimizer(self._model)._learning_rate
        # A schedule's rate would have to be computed, and JAX's fetched, so those are read at reports only.
        if isinstance(rate, keras.Variable) and getattr(self._model, "_jax_state_synced", True):
            recorder.see_rates(self._step, [_number(rate)])
        coming = range(self._step, self._step + self._model.steps_per_execution)
        if self._measurement is None and any(map(recorder.schedule.due, coming)):
            self._absent = find_absences(self._model)
            self._measurement = Measurement(self.model, recorder.draft(self._step), recorder, self._absent)

    @guarded
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        recorder = self._recorder
        assert recorder and self.session
        steps = 1
        if self._model.steps_per_execution > 1:
            before, self._iterations = self._iterations, int(_number(self.model.optimizer.iterations))
            steps = max(self._iterations - before, 1)
        recorder.clock.step = step = self._step + steps - 1
        loss, examples = self._read_loss()
        # A custom `train_step` keeps no such sums, and says itself what its loss is.
        loss = (logs or {}).get("loss") if loss is None else loss
        if loss is not None:
            self.session.log(loss=loss)
        self._examples, self._micro_batches = self._examples + examples, self._micro_batches + 1
        if steps > 1 or self._micro_batches >= (
            inner_optimizer(self._model).gradient_accumulation_steps or 1
        ):
            self._end_step(recorder, step, self._examples // steps or None)

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        values = {name: value for name, value in (logs or {}).items() if isinstance(value, Real)}
        values.pop("loss", None)
        self._log_evaluation(values, max(self._step - 1, 0))

    def on_train_end(self, logs: Any = None) -> None:
        self._record_final_parameters()
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if self._measurement:
            self._measurement.abandon()
            self._measurement = None
        super()._close(error)

    @guarded
    def _record_final_parameters(self) -> None:
        assert self._recorder
        self._iterations = int(_number(self.model.optimizer.iterations))
        if (step := self._recorder.clock.completed) not in (None, self._last_report):
            draft = self._recorder.draft(step or 0)
            add_parameters(Structure(self.model), draft)
            if draft.size:
                self._recorder.submit(draft)

    def _end_step(self, recorder: Recorder, step: int, examples: int | None) -> None:
        measurement, self._measurement = self._measurement, None
        self._step, self._micro_batches, self._examples = step + 1, 0, 0
        recorder.clock.completed = step
        scale, self._scale = self._scale, self._read_scale()
        skipped = self._scale < scale and self._model.steps_per_execution == 1
        if measurement:
            draft, self._last_report = measurement.draft, step
            draft.step, draft.skipped = step, lambda: float(skipped)
            model = self.model
            structure = Structure(model)
            measurement.after_step(model, structure, recorder.stats, scale)
            if recorder.stats.model:
                described = [Facts.of("model", structure.totals()), Facts.of("graph", structure.graph)]
                for facts in described if described != self._described else ():
                    recorder.state(facts)
                self._described = described
        elif skipped:
            recorder.mark_if_skipped(step, lambda: 1.0)
        recorder.end_step(step, measurement.draft if measurement else None, examples)

    def _read_scale(self) -> float:
        optimizer = self._model.optimizer
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return float(optimizer.loss_scale_factor or 1)
        return _number(self.model.optimizer.dynamic_scale) if optimizer.built else optimizer.initial_scale

    def _read_loss(self) -> tuple[float | None, int]:
        """The batch's own loss and size. Keras's logs hold the epoch's running mean, which hides spikes."""
        model = self._model  # Under JAX, `self.model` would copy the whole state back at every step.
        variables = getattr(getattr(model, "_loss_tracker", None), "variables", None)
        if not variables:
            return None, 0
        if not getattr(model, "_jax_state_synced", True):
            held = dict(
                zip(map(id, model.metrics_variables), model._jax_state["metrics_variables"], strict=True)
            )
            variables = [held[id(each)] for each in variables]
        total, count = map(_number, variables)
        # Another callback may have reset the metrics, by evaluating.
        earlier = self._loss_sums if count > self._loss_sums[1] else (0.0, 0.0)
        self._loss_sums, size = (total, count), count - earlier[1]
        return ((total - earlier[0]) / size, round(size)) if size else (None, 0)


def _number(value: Any) -> float:
    return float(keras.ops.convert_to_numpy(value))
