"""Measuring what an optimizer step changes, within a bound on memory."""

import math
from collections.abc import Sequence

import torch

from dashtrain.kernels.torch_kernel import local
from dashtrain.recording.drafts import Draft

Named = tuple[str, str, torch.Tensor]  # A parameter's name, its layer, and itself.


class Snapshot:
    """Parameters before a step. Where a copy of all would not fit, the largest are sampled."""

    def __init__(self, parameters: Sequence[Named], budget_bytes: float) -> None:
        dense = [each for each in parameters if each[2].layout == torch.strided]
        held = [local(tensor) for _, _, tensor in dense]
        # A difference of two low-precision numbers is not always one itself.
        types = [torch.promote_types(tensor.dtype, torch.float32) for tensor in held]
        sizes = [tensor.numel() * dtype.itemsize for tensor, dtype in zip(held, types, strict=True)]
        most = _largest_that_fits(sizes, budget_bytes)
        self._copies: list[tuple[Named, int, torch.Tensor]] = []
        for named, tensor, dtype, size in zip(dense, held, types, sizes, strict=True):
            stride = 1 if size <= most else _coprime_stride(math.ceil(size / most), tensor.shape)
            self._copies.append((named, stride, _sample(tensor, stride).to(dtype, copy=True)))

    def add_updates(self, draft: Draft) -> None:
        """After the step. Each copy is freed as soon as it is measured."""
        self._copies.reverse()
        while self._copies:
            (name, layer, parameter), stride, old = self._copies.pop()
            new = _sample(local(parameter), stride)
            if new.shape == old.shape:
                update = old.sub_(new.to(old.device))
                sample = new if stride > 1 else None
                draft.add("updates", name, layer, update, whole=parameter, sample_of_parameter=sample)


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


def _sample(tensor: torch.Tensor, stride: int) -> torch.Tensor:
    if stride == 1:
        return tensor
    # In the order of memory, so that a channels-last tensor flattens without a copy.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).reshape(-1)[::stride]
