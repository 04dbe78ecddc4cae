"""Measuring what an optimizer step changes, within a bound on memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dashtrain.kernels import is_torch
from dashtrain.recording.config import StatsConfig
from dashtrain.recording.drafts import Draft

Named = tuple[str, str, Any]  # A parameter's name, its layer, and itself.

_COPY_SHARE = 0.9  # Of the memory bound. The rest is for the kernels' blocks.


class Snapshot:
    """Parameters before a step. Where a copy of all would not fit, the largest are sampled.

    `values` gives a parameter's present values, as a torch tensor or a NumPy array.
    """

    def __init__(self, parameters: Sequence[Named], stats: StatsConfig, values: Callable[[Any], Any]) -> None:
        self._values = values
        # A difference of two low-precision numbers is not always one itself, so copies are float32 or wider.
        sizes = [
            math.prod(held.shape) * max(held.dtype.itemsize, 4)
            for held in (values(each[2]) for each in parameters)
        ]
        most = _largest_that_fits(sizes, stats.extra_memory_mb * 2**20 * _COPY_SHARE)
        self._copies: list[tuple[Named, int, Any]] = []
        for named, size in zip(parameters, sizes, strict=True):
            held = values(named[2])
            stride = 1 if size <= most else _coprime_stride(math.ceil(size / most), held.shape)
            self._copies.append((named, stride, _wide_copy(_sample(held, stride))))

    def add_updates(self, draft: Draft) -> None:
        """After the step. Each copy is freed as soon as it is measured."""
        self._copies.reverse()
        while self._copies:
            (name, layer, parameter), stride, old = self._copies.pop()
            new = _sample(self._values(parameter), stride)
            if new.shape == old.shape:
                with np.errstate(all="ignore"):
                    old -= new.to(old.device) if is_torch(new) else new
                sample = new if stride > 1 else None
                draft.add("updates", name, layer, old, whole=parameter, sample_of_parameter=sample)


def _wide_copy(values: Any) -> Any:
    if is_torch(values):
        import torch

        return values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
    return np.array(values, values.dtype if values.dtype.itemsize >= 4 else np.float32)


def _largest_that_fits(sizes: Sequence[int], budget: float) -> float:
    """The cap on one tensor's bytes under which all fit the budget."""
    for index, size in enumerate(sorted(sizes)):
        share = budget / (len(sizes) - index)
        if size > share:
            return max(share, 1.0)
        budget -= size
    return math.inf


def _coprime_stride(least: int, shape: Sequence[int]) -> int:
    """A stride that shares a factor with a dimension would keep meeting the same few columns."""
    stride = least
    while any(math.gcd(stride, size) > 1 for size in shape):
        stride += 1
    return stride


def _sample(values: Any, stride: int) -> Any:
    if stride == 1:
        return values
    if is_torch(values):  # In the order of memory, so that a channels-last tensor flattens without a copy.
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.reshape(-1)[::stride]
