"""The report of one Keras step: what is read before it, and what after."""

from collections.abc import Callable
from typing import Any

import keras

from dashtrain.integrations.keras.structure import Structure
from dashtrain.kernels import is_torch
from dashtrain.recording.config import StatsConfig
from dashtrain.recording.drafts import Draft
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.snapshots import Named, Snapshot
from dashtrain.records import Kind


def find_absences(model: Any) -> dict[Kind, str | None]:
    """Why a kind cannot be had from this model, by the codes of `Recorder.explain_absence`."""
    inside: str | None = "keras_backend"
    if keras.backend.backend() == "torch":
        from dashtrain.integrations.keras.on_torch import is_compiled

        inside = "keras_compiled" if is_compiled(model) else None
    several = "keras_executions" if model.steps_per_execution > 1 else None
    accumulated = "keras_accumulation" if model.optimizer.gradient_accumulation_steps else None
    return {
        "gradients": inside or several or accumulated,
        "updates": several,
        "activations": inside or several,
    }


def add_parameters(structure: Structure, draft: Draft) -> None:
    with draft.working("measuring parameters"):
        for weight in structure.weights.values():
            if draft.wants("parameters", weight.name, weight.layer):
                draft.add("parameters", weight.name, weight.layer, _values(weight.variable))


class Measurement:
    """Made before a step's first batch. Nothing here raises."""

    def __init__(self, model: Any, draft: Draft, recorder: Recorder, absent: dict[Kind, str | None]) -> None:
        self.draft, stats = draft, recorder.stats
        self._absent = absent
        self._snapshot: Snapshot | None = None
        self._stop_watching: Callable[[], None] = lambda: None
        with draft.working("copying parameters"):
            structure = Structure(model)
            moving = [each for each in structure.weights.values() if each.variable.trainable]
            rate = float(keras.ops.convert_to_numpy(model.optimizer.learning_rate))
            for each in moving:
                draft.add_rate(each.name, each.layer, rate)
            wanted: list[Named] = [
                (each.name, each.layer, each.variable)
                for each in moving
                if draft.wants("updates", each.name, each.layer) and not absent["updates"]
            ]
            self._snapshot = Snapshot(wanted, stats, recorder.arena, _values)
            if stats.activations and not absent["activations"]:
                from dashtrain.integrations.keras.on_torch import watch_forward

                self._stop_watching = watch_forward(model, structure, draft)

    def abandon(self) -> None:
        self._stop_watching()

    def after_step(self, model: Any, structure: Structure, stats: StatsConfig, scale: float) -> None:
        """`scale` is what the loss was multiplied by."""
        self._stop_watching()
        if stats.gradients and not self._absent["gradients"]:
            with self.draft.working("measuring gradients"):
                from dashtrain.integrations.keras.on_torch import add_gradients

                add_gradients(model, structure, self.draft, scale)
        with self.draft.working("measuring updates"):
            if self._snapshot:
                self._snapshot.add_updates(self.draft)
        add_parameters(structure, self.draft)


def _values(variable: Any) -> Any:
    return variable.value.detach() if is_torch(variable.value) else keras.ops.convert_to_numpy(variable)
