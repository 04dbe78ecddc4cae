"""Computes the norm of many tensors at once. Nothing here waits for a CUDA device, or calls a collective."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch

from dashtrain.core import clipping_internals
from dashtrain.errors import Unmeasurable
from dashtrain.kernels import Later, Pending
from dashtrain.kernels.torch_kernel import local_values, stored_values
from dashtrain.recording.values import as_number, is_pending

Number: TypeAlias = float | Later[float]  # A number that is on a device comes as a function.

_NARROW_TYPES = (torch.float16, torch.bfloat16)  # A norm in these types would overflow, or have few digits.
_WIDE_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_describe = attrgetter("__class__", "layout", "requires_grad", "device", "dtype")


def combine(function: Callable[..., Any], numbers: Sequence[Number]) -> Any:
    """Return `function(*numbers)`, or a `Pending` of that if one of the numbers is on a device."""
    if not any(map(callable, numbers)):
        return function(*numbers)
    return Pending(
        lambda: function(*[number() if callable(number) else number for number in numbers]),
        lambda: not any(map(is_pending, numbers)),
    )


def is_readable(tensor: torch.Tensor) -> bool:
    """Return False on a device such as a TPU, where reading a number would split the step's computation."""
    return tensor.is_cpu or tensor.is_cuda or tensor.is_mps


def is_part(tensor: torch.Tensor) -> bool:
    """Return whether this is a distributed tensor of which this process holds only a shard or a summand."""
    return not all(placement.is_replicate() for placement in getattr(tensor, "placements", ()))


def measure_norm(tensors: list[torch.Tensor], order: float = 2.0) -> Number | None:
    """Return the norm of all values that this process holds, as if they were one vector.

    Return None if one of the tensors cannot be read.
    """
    groups = [tensors] if _are_alike_and_plain(tensors) else _group_values(tensors)
    if groups is None:
        return None
    norms: list[Number] = []
    for group in groups:
        dtype = group[0].dtype
        if dtype in _WIDE_TYPES and group[0].is_cpu:
            norms += _measure_on_host(group, order)
        elif dtype in (*_WIDE_TYPES, *_NARROW_TYPES) and is_readable(group[0]):
            norms.append(_measure_with_one_transfer(group, order))
        else:
            return None
    join = math.hypot if order == 2 else partial(_norm_of_numbers, order)
    norm: Number = combine(join, norms)
    return norm


def _are_alike_and_plain(tensors: list[torch.Tensor]) -> bool:
    """Return whether the tensors can be read as they are, in one group. No Python code runs for each."""
    descriptions = set(map(_describe, tensors))
    if len(descriptions) != 1 or descriptions.pop()[:3] != (torch.Tensor, torch.strided, False):
        return False
    # A tensor without memory has the address 0, unless it begins at an offset.
    return all(map(torch.Tensor.data_ptr, tensors)) and not any(map(torch.Tensor.storage_offset, tensors))


def _group_values(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]] | None:
    """Return the tensors' local and dense values by device and type, or None if one cannot be read."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.requires_grad:
            try:
                tensor, _implicit_zeros = stored_values(local_values(tensor))
            except Unmeasurable:
                return None
        if tensor.numel():
            if not tensor.untyped_storage().nbytes():  # Reading freed memory would crash the process.
                return None
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(groups.values())


def _measure_on_host(group: list[torch.Tensor], order: float) -> list[float]:
    norms = list(map(torch.Tensor.item, _norm_of_each(group, order, None)))
    if math.inf in norms and group[0].dtype is torch.float32:  # The squares of finite values may overflow.
        norms = list(map(torch.Tensor.item, _norm_of_each(group, order, torch.float64)))
    return norms


def _measure_with_one_transfer(group: list[torch.Tensor], order: float) -> Number:
    dtype = torch.float32 if group[0].dtype in _NARROW_TYPES else None
    return as_number(torch.linalg.vector_norm(torch.stack(_norm_of_each(group, order, dtype)), order))


def _norm_of_each(group: list[torch.Tensor], order: float, dtype: torch.dtype | None) -> list[torch.Tensor]:
    norms = clipping_internals.norm_of_each(group, order, dtype)
    return norms or [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in group]


def _norm_of_numbers(order: float, *numbers: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(numbers, order)) if numbers else 0.0
