"""Knowing that a backward pass has run.

Step hooks alone cannot tell a value logged before a step from one logged after it when gradients are
accumulated. A hook on a parameter can, and is neither pickled nor copied with the model.
"""

import os
from collections.abc import Callable, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from dashtrain.capture.compiling import uncompiled
from dashtrain.recording.recorder import Recorder


class BackwardTap:
    """Calls back once per backward pass: during it, or with `at_end` when all gradients are there."""

    def __init__(self, recorder: Recorder, callback: Callable[[], None]) -> None:
        self.fired = False
        self.at_end = False
        self._recorder = recorder
        self._callback = callback
        self._handles: list[RemovableHandle] = []
        self._task = -1

    def attach(self, parameters: Sequence[torch.Tensor]) -> None:
        """To the first and the last that get a gradient, as far as that is known."""
        self.remove()
        usable = [each for each in parameters if not torch.nn.parameter.is_lazy(each) and each.requires_grad]
        live = [each for each in usable if each.is_leaf and each.grad is not None] or usable
        hook = uncompiled(self._on_gradient)
        for parameter in {id(each): each for each in live[:1] + live[-1:] if each.is_leaf}.values():
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _on_gradient(self, _: torch.Tensor) -> None:
        task = torch._C._current_graph_task_id()
        if task == self._task or self._recorder.process != os.getpid():
            return
        self._task, self.fired = task, True
        if self.at_end:
            torch.autograd.Variable._execution_engine.queue_callback(uncompiled(self._notify))
        else:
            self._notify()

    def _notify(self) -> None:
        try:
            self._callback()
        except Exception as error:
            self._recorder.faults.failed("watching a backward pass", error)
