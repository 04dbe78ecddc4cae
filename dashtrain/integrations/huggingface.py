"""The Hugging Face `Trainer`: `Trainer(..., callbacks=[DashtrainCallback()])`."""

import sys
from collections.abc import Mapping
from numbers import Real
from types import FrameType
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from dashtrain.integrations.sessions import SessionCallback, guarded

_LOOP_DEPTH = 12  # How many frames above a hook the Trainer's loop is looked for.
_CHECKPOINT_KEY = "dashtrain"
_RUN_TOTALS = (
    "train_loss",
    "train_runtime",
    "train_samples_per_second",
    "train_steps_per_second",
    "total_flos",
)


class DashtrainCallback(SessionCallback, TrainerCallback):
    """Watches the model and records its loss, arguments and metrics. Takes `init`'s arguments."""

    def __init__(self, **init_arguments: Any) -> None:
        super().__init__(**init_arguments)
        self._loss: Any = None  # The sum over this step's micro-batches so far.
        self._from_loop: set[str] = set()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model, optimizer = kwargs["model"], kwargs.get("optimizer")
        saved: Any = state.stateful_callbacks or {}
        resumed = saved.get(_CHECKPOINT_KEY, {}).get("id") if state.global_step else None
        if args.run_name and args.run_name != args.output_dir:
            self._arguments.setdefault("name", args.run_name)
        # `to_dict` masks the arguments that hold tokens.
        settings = {**args.to_dict(), "model": getattr(model, "config", None)}
        session = self._open(state.global_step, settings, resumed=resumed)
        saved[_CHECKPOINT_KEY] = {"id": session.id}  # It goes into each checkpoint's trainer_state.json.
        state.stateful_callbacks = saved
        self._loss = None
        session.watch(model, optimizer, scaler=getattr(optimizer, "scaler", None))

    @guarded
    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._add_micro_batch(_loop_variables())

    @guarded
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        assert self.session
        variables = _loop_variables()
        self._add_micro_batch(variables)
        found = {"loss": self._loss, "grad_norm": variables.get("grad_norm")}
        values = {name: value for name, value in found.items() if value is not None}
        self._loss, self._from_loop = None, set(values)
        self.session.log(values, step=state.global_step - 1)
        self._await_data()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._got_data()

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self._await_data()

    on_evaluate = on_save = on_epoch_begin

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        values = {
            name: value
            for name, value in (kwargs.get("logs") or {}).items()
            if isinstance(value, Real) and name not in self._from_loop and name not in _RUN_TOTALS
        }
        self._log_evaluation(values, max(state.global_step - 1, 0))
        self._await_data()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close(None)

    def _add_micro_batch(self, variables: Mapping[str, Any]) -> None:
        if (part := variables.get("tr_loss_step")) is not None:
            self._loss = part if self._loss is None else self._loss + part


def _loop_variables() -> Mapping[str, Any]:
    """Those of the Trainer's loop; empty if a subclass has replaced it.

    No hook is given a step's loss, and the Trainer's log averages over steps and hides a NaN.
    """
    frame: FrameType | None = sys._getframe()
    for _ in range(_LOOP_DEPTH):
        if frame is None:
            break
        if "tr_loss_step" in frame.f_code.co_varnames:
            return frame.f_locals
        frame = frame.f_back
    return {}
