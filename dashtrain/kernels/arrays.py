"""Helpers that work on both NumPy arrays and torch tensors."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from dashtrain.core import internals

T = TypeVar("T")

# A function that returns a result, which may still have to be copied from a device.
# Calling it may wait for the device, so only the writer thread calls it.
Later: TypeAlias = Callable[[], T]


@dataclass(frozen=True, slots=True)
class Pending(Generic[T]):
    """A `Later` that can also say, without waiting, whether its result has arrived."""

    wait: Later[T]
    is_ready: Callable[[], bool]

    def __call__(self) -> T:
        return self.wait()


def is_torch(value: object) -> bool:
    """Return whether this is a torch tensor, without importing torch to find out."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def find_plain_address(value: Any) -> int:
    """Return the address of a torch tensor's values, if they are contiguous float32 on the host, or else 0.

    Most tensors of a job on the CPU are like that. They can be read without any tensor operation.
    """
    torch = sys.modules.get("torch")
    is_plain = (
        torch is not None
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.dtype is torch.float32
        and value.layout is torch.strided
        and not value.is_nested
        and value.is_contiguous()
        and not value.is_neg()
    )
    # Sharding and offloading libraries leave tensors whose storage has shrunk to nothing.
    return value.data_ptr() if is_plain and value.untyped_storage().nbytes() else 0


def hide_from_dispatch_modes() -> AbstractContextManager[object]:
    """Return a context that hides our tensor operations from job code that counts or replays them."""
    return internals.outside_dispatch_modes() if "torch" in sys.modules else nullcontext()


def pieces(array: Any, size: int) -> Iterator[Any]:
    """Yield views of at most `size` elements that together cover the array. Nothing is copied."""
    total = math.prod(array.shape)
    if total <= size:
        if total:
            yield array
        return
    row_size = total // array.shape[0]
    if row_size > size:
        for index in range(array.shape[0]):
            yield from pieces(array[index], size)
    else:
        rows_per_piece = size // row_size
        for start in range(0, array.shape[0], rows_per_piece):
            yield array[start : start + rows_per_piece]


def in_memory_order(array: Any) -> tuple[Any, list[int]] | None:
    """Sort the array's axes by their strides. Return the resulting contiguous view and the order of the axes.

    Return None if the array's memory has gaps or repeats, so that no such view exists.
    """
    order = list(range(array.ndim))
    if isinstance(array, np.ndarray):
        if not array.flags.c_contiguous:
            order.sort(key=array.strides.__getitem__, reverse=True)
            array = array.transpose(order)
        return (array, order) if array.flags.c_contiguous else None
    if not array.is_contiguous():
        order.sort(key=array.stride, reverse=True)
        array = array.permute(order)
    return (array, order) if array.is_contiguous() else None


def flat_view(array: Any) -> Any:
    """Return a one-dimensional view of all elements in any order, or None if that would need a copy."""
    if array.ndim == 1:
        return array
    reordered = in_memory_order(array)
    if reordered is None:
        return None
    contiguous, _axis_order = reordered
    return contiguous.reshape(-1)
