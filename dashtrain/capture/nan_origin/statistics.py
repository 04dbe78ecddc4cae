"""Notices running statistics, such as batch norm's, that are no longer finite.

They are not used in train mode, so the training loss stays finite. The model fails only in eval mode.
"""

import math
from typing import TypeAlias

import torch
from torch import nn

from dashtrain.capture.models import WatchedModels
from dashtrain.capture.modules import Node
from dashtrain.capture.nan_origin.values import find_fault
from dashtrain.core.nan_origin import NanOrigin
from dashtrain.kernels import Later, hide_from_dispatch_modes
from dashtrain.recording.source_lines import Place
from dashtrain.recording.values import as_number, is_pending

_NAMES = ("running_mean", "running_var")

_Suspect: TypeAlias = tuple[int, Place | None]  # The step and line of the call that may have spoilt them.


class RunningStatistics:
    """Checks the running statistics after a pass whose loss may never be seen. It waits for no device.

    Attributes:
        has_any: Whether there are statistics to check. If not, skip all other calls.
        untrained_module_ids: The modules that have run since the last backward pass. The caller clears it.
        suspect: The call of the open step that is blamed for bad statistics. The caller clears it too.
        is_check_open: Whether `check` has work to do in a step that is not due.
    """

    def __init__(self, models: WatchedModels) -> None:
        self.has_any = False
        self.untrained_module_ids: set[int] = set()
        self.suspect: _Suspect | None = None
        self.is_check_open = False
        self._models = models
        self._owners: list[tuple[Node, str]] = []  # Each module with the name of one of its statistics.
        self._is_reported = False
        self._has_unseen_pass = False
        self._pending: tuple[float | Later[float], _Suspect] | None = None

    def refresh(self) -> None:
        self._owners = []
        for model in self._models:
            for node in model.nodes:
                module = node.module()
                if module is not None:
                    names = [name for name, _ in module.named_buffers(recurse=False)]
                    self._owners += [(node, name) for name in names if name in _NAMES]
        self.has_any = bool(self._owners) and not self._is_reported

    def note_call(self, module: nn.Module, step: int, place: Place) -> None:
        """Note an outermost call in train mode. If a module runs twice, the job may have skipped a batch."""
        has_no_gradients = not torch.is_grad_enabled()
        if has_no_gradients or id(module) in self.untrained_module_ids:
            self._has_unseen_pass = True
            self.is_check_open = True
        self.untrained_module_ids.add(id(module))
        if has_no_gradients or self.suspect is None:
            self.suspect = (step, place)

    def check(self, step: int, *, is_due: bool, may_wait: bool) -> NanOrigin | None:
        """Call this at the end of a step. Return the first bad statistic, once a check has found one."""
        if (is_due or self._has_unseen_pass) and self._pending is None:
            self._begin_check(self.suspect or (step, None))
        self.is_check_open = self._pending is not None
        if self._pending is None or (is_pending(self._pending[0]) and not may_wait):
            return None
        largest, suspect = self._pending
        self._pending = None
        self.is_check_open = self._has_unseen_pass
        if math.isfinite(largest() if callable(largest) else largest):
            return None
        with hide_from_dispatch_modes():
            return self._find_origin(suspect)

    def _begin_check(self, suspect: _Suspect) -> None:
        self._has_unseen_pass = False
        buffers = [buffer for _, _, buffer in self._list_buffers()]
        if buffers and self.has_any:
            with hide_from_dispatch_modes(), torch.no_grad():
                joined = torch.cat([buffer for buffer in buffers if buffer.device == buffers[0].device])
                self._pending = (as_number(joined.abs().max()), suspect)

    def _find_origin(self, suspect: _Suspect) -> NanOrigin | None:
        step, place = suspect
        for name, layer, buffer in self._list_buffers():
            if fault := find_fault(buffer):
                self._is_reported = True
                self.has_any = False
                return NanOrigin(
                    step=step,
                    kind="statistics",
                    value=fault.worst_value,
                    tensor=name,
                    layer=layer,
                    source=place.read() if place else None,
                )
        return None

    def _list_buffers(self) -> list[tuple[str, str, torch.Tensor]]:
        """Return the name, the layer and the values of each running statistic."""
        buffers = []
        for node, name in self._owners:
            buffer = getattr(node.module(), name, None)
            is_vector = type(buffer) is torch.Tensor and buffer.dim() == 1 and len(buffer) > 0
            if buffer is not None and is_vector and buffer.is_floating_point() and not buffer.is_meta:
                buffers.append((f"{node.name}.{name}", node.name, buffer))
        return buffers
