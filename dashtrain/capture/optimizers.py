"""The optimizers of a session: which one counts the steps, and which takes over when that one stops."""

import os
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch.optim import Optimizer

from dashtrain.capture.any_step import ANY_STEP
from dashtrain.capture.models import WatchedModels
from dashtrain.capture.modules import WatchedModel
from dashtrain.capture.step_hooks import StepListener, WatchedOptimizer
from dashtrain.capture.steppers import Stepper, find_steppers
from dashtrain.recording.recorder import Recorder

NEW_OPTIMIZER_ADVICE = (
    "When the job moves on to another optimizer, call session.watch(model, optimizer) with it."
)
# Another optimizer takes over after more than this many steps without a step of the counting optimizer.
TAKEOVER_STEPS = 16
# It must also have taken this many times as many steps as any optimizer has taken in a row before.
_TAKEOVER_FACTOR = 4
# An optimizer that first appears after this many steps replaces the counting one. Before, it works beside it.
_STARTUP_STEPS = 2


class TakeoverListener(StepListener, Protocol):
    """What `WatchedOptimizers` and its members call."""

    def on_takeover(self, missed_steps: int) -> None:
        """Handle an optimizer that counts from now on. It has taken `missed_steps` that were not counted."""


class WatchedOptimizers:
    """Holds the watched optimizers. The first one that was passed counts the steps, whenever it steps.

    Jobs move on to other optimizers without saying so, for example for fine-tuning or for L-BFGS at the end.
    A process-wide hook therefore sees every optimizer, and one that steps a watched model may take over.
    """

    def __init__(self, recorder: Recorder, models: WatchedModels, listener: TakeoverListener) -> None:
        self.logs_since_step = 0  # The training thread's calls of `log` since the last counted step.
        # The steps that other optimizers have taken since the last counted step, by the optimizer's id.
        self.uncounted_steps: Counter[int] = Counter()
        self.lets_first_step_choose = False  # If True, the first optimizer to step counts as passed first.
        self.warns_of_missed_steps = True
        self._recorder = recorder
        self._models = models
        self._listener = listener
        self._model_by_optimizer: dict[WatchedOptimizer, WatchedModel] = {}
        self._substitute: WatchedOptimizer | None = None  # The optimizer that has taken over, if any.
        self._counted_steps = 0
        self._max_uncounted_steps = 0  # The most that one optimizer has taken within one counted step.
        self._steps_watched_model: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[WatchedOptimizer]:
        return iter(self._model_by_optimizer)

    def __bool__(self) -> bool:
        return bool(self._model_by_optimizer)

    def get_counting(self) -> WatchedOptimizer | None:
        """Return the optimizer that counts the steps, or None if no watched optimizer exists any more."""
        if self._substitute and self._substitute.is_alive:
            return self._substitute
        for optimizer in self._model_by_optimizer:
            if optimizer.stepper.outer() is not None:  # This is `is_alive`, without the cost of a call.
                return optimizer
        return None

    def get_model(self, optimizer: WatchedOptimizer) -> WatchedModel:
        return self._model_by_optimizer[optimizer]

    def get_names_by_parameter(self) -> dict[int, str]:
        """Return the name of each parameter's optimizer by the parameter's id. The first optimizer wins."""
        names: dict[int, str] = {}
        for optimizer in reversed(self._model_by_optimizer):
            names |= dict.fromkeys(optimizer.stepper.groups(), optimizer.stepper.name)
        return names

    def has_seen_step_of(self, optimizer: Optimizer) -> bool:
        """Return whether an optimizer has stepped while it was not watched."""
        return optimizer in self._steps_watched_model

    def replace(self, model: WatchedModel, optimizers: Sequence[Any]) -> None:
        """Watch these optimizers in place of those that were passed with the model before."""
        self._remove([optimizer for optimizer, owner in self._model_by_optimizer.items() if owner is model])
        parameter_ids = {id(parameter.tensor) for parameter in model.parameters}
        for optimizer in optimizers:
            for stepper in find_steppers(optimizer, parameter_ids):
                if not self._is_watched(stepper.outer()):
                    self._add(stepper, model)
        ANY_STEP.add_listener(self._on_any_step)

    def wait_for_any(self) -> None:
        """Let the first optimizer that steps a watched model take over, although none was passed."""
        ANY_STEP.add_listener(self._on_any_step)

    def begin_step(self, optimizer: WatchedOptimizer) -> bool:
        """Let an optimizer that begins a step take over if it should. Return whether it counts this step."""
        if optimizer is self.get_counting():
            return True
        if self.lets_first_step_choose and not self._counted_steps:
            self._model_by_optimizer = {optimizer: self.get_model(optimizer)} | self._model_by_optimizer
        is_first = optimizer is next(iter(self._model_by_optimizer))
        appears_late = optimizer.steps_first is None and self._counted_steps >= _STARTUP_STEPS
        optimizer_id = id(optimizer.stepper.outer())
        if is_first or (appears_late and self._shares_weights_with_counting(optimizer)):
            self._hand_over(optimizer, missed_steps=0)
        elif self._add_uncounted_step(optimizer_id):
            self._hand_over(optimizer, missed_steps=self.uncounted_steps[optimizer_id] - 1)
        return optimizer is self._substitute

    def count_step(self) -> None:
        """Count a step of the counting optimizer."""
        self._counted_steps += 1
        self.logs_since_step = 0
        if self.uncounted_steps:
            self._max_uncounted_steps = max(self._max_uncounted_steps, *self.uncounted_steps.values())
            self.uncounted_steps.clear()

    def close(self) -> None:
        """Remove all hooks, and warn if the job ended with steps that nothing counted."""
        ANY_STEP.remove_listener(self._on_any_step)
        self._remove(list(self._model_by_optimizer))
        if not self.warns_of_missed_steps:
            return
        missed_steps = max(self.uncounted_steps.values(), default=0)
        is_unusual = missed_steps > max(self._max_uncounted_steps, _STARTUP_STEPS)
        if self._counted_steps and is_unusual and self.logs_since_step >= missed_steps:
            self._recorder.faults.warn(
                "stall",
                f"another optimizer took the last {missed_steps} steps without a step of the watched "
                f"optimizer, so what was logged meanwhile is averaged into one step. {NEW_OPTIMIZER_ADVICE}",
            )

    def _add(self, stepper: Stepper, model: WatchedModel) -> WatchedOptimizer:
        optimizer = WatchedOptimizer(stepper, self._recorder, self._listener)
        self._model_by_optimizer[optimizer] = model
        return optimizer

    def _remove(self, optimizers: list[WatchedOptimizer]) -> None:
        for optimizer in optimizers:
            optimizer.remove_hooks()
            del self._model_by_optimizer[optimizer]
        if self._substitute not in self._model_by_optimizer:
            self._substitute = None

    def _is_watched(self, optimizer: object) -> bool:
        # This runs at every step, where `any` with a generator would cost more Python calls.
        for watched in self._model_by_optimizer:
            if id(optimizer) in watched.stepper.ids and watched.stepper.outer() is not None:
                return True
        return False

    def _add_uncounted_step(self, optimizer_id: int) -> bool:
        """Count a step of another optimizer, and return whether that optimizer should take over.

        A critic may take many steps in a row. Nothing is lost by that, unless the job logs at each of them.
        """
        self.uncounted_steps[optimizer_id] += 1
        limit = max(TAKEOVER_STEPS, _TAKEOVER_FACTOR * self._max_uncounted_steps)
        return self.uncounted_steps[optimizer_id] > limit and self.logs_since_step >= limit

    def _shares_weights_with_counting(self, optimizer: WatchedOptimizer) -> bool:
        counting = self.get_counting()
        if counting is None:
            return True
        return not counting.stepper.groups().keys().isdisjoint(optimizer.stepper.groups())

    def _hand_over(self, optimizer: WatchedOptimizer, missed_steps: int) -> None:
        self._substitute = optimizer
        self._listener.on_takeover(missed_steps)

    def _on_any_step(self, optimizer: Optimizer) -> None:
        if self._is_watched(optimizer) or self._recorder.process != os.getpid():
            return
        with self._recorder.faults.guard("watching a new optimizer"):
            self._on_unwatched_step(optimizer)

    def _on_unwatched_step(self, optimizer: Optimizer) -> None:
        is_new = optimizer not in self._steps_watched_model
        if is_new:
            self._steps_watched_model[optimizer] = self._find_model_of(optimizer) is not None
        if not self._steps_watched_model[optimizer]:
            return
        counting = self.get_counting()
        if counting and counting.is_stepping:
            return  # This optimizer is a part of the counting one that `find_steppers` could not see.
        if counting is None or (is_new and self._counted_steps >= _STARTUP_STEPS):
            self._adopt(optimizer, missed_steps=0)
        elif is_new and self._trains_other_weights(optimizer):
            self._add_beside(optimizer)
        elif self._add_uncounted_step(id(optimizer)):
            self._adopt(optimizer, missed_steps=self.uncounted_steps[id(optimizer)] - 1)

    def _find_model_of(self, optimizer: Optimizer) -> WatchedModel | None:
        stepped_ids: set[int] = set()
        for group in optimizer.param_groups:
            stepped_ids.update(map(id, group["params"]))
        for model in self._models:
            model.refresh()
            if any(id(parameter.tensor) in stepped_ids for parameter in model.parameters):
                return model
        return None

    def _trains_other_weights(self, optimizer: Optimizer) -> bool:
        return self.get_names_by_parameter().keys().isdisjoint(Stepper(optimizer, []).groups())

    def _add_beside(self, optimizer: Optimizer) -> None:
        """Watch an optimizer as if it had been passed too. Otherwise its weights would seem to have none."""
        if model := self._find_model_of(optimizer):
            self._add(Stepper(optimizer, []), model)

    def _adopt(self, optimizer: Optimizer, missed_steps: int) -> None:
        """Start watching an optimizer, and let it take over.

        Torch runs an optimizer's own hooks after the process-wide ones, so the present step is seen too.
        """
        model = self._find_model_of(optimizer)
        if model is None:
            return
        self._remove([watched for watched in self._model_by_optimizer if not watched.is_alive])
        self._hand_over(self._add(Stepper(optimizer, []), model), missed_steps)
