"""Notices that a backward pass has run.

When gradients are accumulated, step hooks alone cannot tell whether a value was logged before a step or
after it. A hook on a parameter can, and such a hook is neither pickled nor copied with the model.
"""

import os
from collections.abc import Callable, Sequence

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from dashtrain.capture.compiling import uncompiled
from dashtrain.capture.modules import ParameterReference, refer_to_parameter
from dashtrain.capture.step_internals import backward_pass_id
from dashtrain.core import internals
from dashtrain.kernels import is_capturing
from dashtrain.recording.recorder import Recorder

_PARAMETERS_OF_TWO_LAYERS = 4  # A model this small has no middle layer to put a hook on.


class BackwardHooks:
    """Calls a function once per backward pass."""

    def __init__(self, recorder: Recorder, callback: Callable[[], None]) -> None:
        self.has_run = False  # Whether a hook has run in this step. The caller clears it.
        # If this is True, the callback waits until all gradients exist. Otherwise it runs during the pass.
        self.calls_at_end = False
        self._recorder = recorder
        self._callback = callback
        self._handles: list[RemovableHandle] = []
        self._hooked_parameters: list[ParameterReference] = []
        self._handled_pass_id = internals.NOT_IN_BACKWARD

    @property
    def is_stale(self) -> bool:
        """Whether the hooked parameters were frozen, replaced or left out of the last pass."""
        for reference in self._hooked_parameters:
            parameter = reference()
            if parameter is None or not parameter.requires_grad:
                return True
        return not self.has_run

    def attach(self, parameters: Sequence[torch.Tensor]) -> None:
        """Move the hooks to the first, middle and last of the parameters that get a gradient.

        A hook on every parameter would slow every step down.
        """
        self.remove()
        trainable = [parameter for parameter in parameters if _can_get_gradient(parameter)]
        with_gradient = [parameter for parameter in trainable if parameter.grad is not None]
        candidates = with_gradient if with_gradient else trainable
        if not candidates:
            return
        chosen = [candidates[0], candidates[-1]]
        if len(candidates) > _PARAMETERS_OF_TWO_LAYERS:
            chosen.insert(1, candidates[len(candidates) // 2])
        distinct = {id(parameter): parameter for parameter in chosen}
        for parameter in distinct.values():
            self._handles.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))
            self._hooked_parameters.append(refer_to_parameter(parameter))

    def list_hooked_parameters(self) -> list[torch.Tensor]:
        parameters = [reference() for reference in self._hooked_parameters]
        return [parameter for parameter in parameters if parameter is not None]

    def ignore_current_pass(self) -> bool:
        """Ignore the rest of the backward pass that is under way, and return whether there is one.

        An optimizer may step inside a backward pass. The rest of that pass must not begin a new step.
        """
        self._handled_pass_id = backward_pass_id()
        return self._handled_pass_id != internals.NOT_IN_BACKWARD

    def remove(self) -> None:
        self._hooked_parameters.clear()
        while self._handles:
            self._handles.pop().remove()

    @uncompiled
    def _on_gradient(self, _: torch.Tensor) -> None:
        pass_id = backward_pass_id()
        if pass_id == self._handled_pass_id or self._recorder.process != os.getpid() or is_capturing():
            return
        self._handled_pass_id = pass_id
        self.has_run = True
        if self.calls_at_end:
            internals.call_after_backward(self._run_callback)
        else:
            self._run_callback()

    @uncompiled
    def _run_callback(self) -> None:
        try:
            self._callback()
        except Exception as error:
            self._recorder.faults.failed("watching a backward pass", error)


def _can_get_gradient(parameter: torch.Tensor) -> bool:
    return not is_lazy(parameter) and parameter.requires_grad and parameter.is_leaf
