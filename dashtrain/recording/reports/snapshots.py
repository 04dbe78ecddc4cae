"""Measures what an optimizer step changes, within a limit on memory."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dashtrain.errors import Unmeasurable
from dashtrain.kernels import is_torch
from dashtrain.recording.config import StatsConfig
from dashtrain.recording.reports.drafts import Draft

# These are a parameter's name, the name of its layer, and the parameter.
NamedParameter = tuple[str, str, Any]

# The copies get this share of the memory limit. The rest is for the kernels: llvmlite takes about 70 MB.
_COPY_SHARE = 0.5
_ALIGNMENT_BYTES = 64
_NO_MEMORY: NDArray[np.uint8] = np.empty(0, np.uint8)


class Arena:
    """Host memory that the copies of every report reuse, because new pages cost more than the copying.

    A device needs no arena. Its allocator reuses memory, and the job can use that memory between reports.
    """

    def __init__(self) -> None:
        self._memory = _NO_MEMORY

    def borrow(self, size: int) -> NDArray[np.uint8]:
        """Return at least `size` bytes. The arena is empty until they are given back."""
        memory = self._memory
        self._memory = _NO_MEMORY
        if len(memory) >= size:
            return memory
        del memory  # The old and the new memory must never be held at the same time.
        return np.empty(size, np.uint8)

    def give_back(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory

    def release(self) -> None:
        """Free the memory."""
        self._memory = _NO_MEMORY


class _Source(NamedTuple):
    """A parameter that is going to be copied."""

    named: NamedParameter
    shape: tuple[int, ...]
    item_bytes: int  # This is the size of one element in the copy.
    is_on_host: bool


class _Copy(NamedTuple):
    named: NamedParameter
    stride: int  # The copy holds every `stride`th element.
    values: Any


class Snapshot:
    """A copy of the parameters before a step. If all of them do not fit, the largest ones are sampled.

    `read_values` returns a parameter's present values, as a torch tensor or a NumPy array.
    """

    def __init__(
        self,
        parameters: Sequence[NamedParameter],
        stats: StatsConfig,
        arena: Arena,
        read_values: Callable[[Any], Any],
    ) -> None:
        self._read_values = read_values
        self._arena = arena
        sources = self._list_sources(parameters)
        sizes = [math.prod(source.shape) * source.item_bytes for source in sources]
        max_bytes = find_size_cap(sizes, stats.extra_memory_mb * 2**20 * _COPY_SHARE)
        strides = []
        offsets = []
        host_bytes = 0
        for source, size in zip(sources, sizes, strict=True):
            stride = (
                1 if size <= max_bytes else find_coprime_stride(math.ceil(size / max_bytes), source.shape)
            )
            strides.append(stride)
            offsets.append(host_bytes)
            if source.is_on_host:
                copy_bytes = math.ceil(math.prod(source.shape) / stride) * source.item_bytes
                host_bytes += math.ceil(copy_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._memory = arena.borrow(host_bytes)
        self._copies = []
        for source, stride, offset in zip(sources, strides, offsets, strict=True):
            _, _, parameter = source.named
            values = _copy_widened(_sample(read_values(parameter), stride), self._memory[offset:])
            self._copies.append(_Copy(source.named, stride, values))

    def _list_sources(self, parameters: Sequence[NamedParameter]) -> list[_Source]:
        sources = []
        for named in parameters:
            _, _, parameter = named
            with suppress(Unmeasurable):  # Measuring the parameter itself gives the warning.
                values = self._read_values(parameter)
                item_bytes = _wide_type(values.dtype).itemsize
                sources.append(_Source(named, tuple(values.shape), item_bytes, _is_on_host(values)))
                del values  # The values may be a copy, and only one such copy is held at a time.
        return sources

    def add_updates(self, draft: Draft) -> None:
        """Add what the step has changed to the draft. Call this once, after the step."""
        for (name, layer, parameter), stride, old in self._copies:
            try:
                new = _sample(self._read_values(parameter), stride)
            except Unmeasurable:  # The step has freed the parameter's memory.
                continue
            if new.shape == old.shape:
                _subtract(old, new)
                sample = new if stride > 1 else None
                draft.add("updates", name, layer, old, whole=parameter, sample_of_parameter=sample)
        self._arena.give_back(self._memory)
        self._copies = []
        self._memory = _NO_MEMORY


def _subtract(old: Any, new: Any) -> None:
    if is_torch(new):
        old.sub_(new if new.is_cpu and old.is_cpu else new.to(old.device))
    else:
        with np.errstate(all="ignore"):
            old -= new


def _is_on_host(values: Any) -> bool:
    return not is_torch(values) or bool(values.is_cpu)


@cache
def _wide_type(dtype: Any) -> np.dtype[Any]:
    """Return the type of a copy. It is float32 or wider, since a narrower type would round a difference."""
    if "complex" in str(dtype):
        return np.dtype(np.complex128 if dtype.itemsize > 8 else np.complex64)
    return np.dtype(np.float64 if dtype.itemsize > 4 else np.float32)


def _copy_widened(values: Any, host_memory: NDArray[np.uint8]) -> Any:
    """Return a copy in the wide type. A copy on the host lies at the start of `host_memory`."""
    if not _is_on_host(values):
        import torch

        return values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
    copy: Any = np.ndarray(values.shape, _wide_type(values.dtype), host_memory)
    if is_torch(values):
        import torch

        return torch.from_numpy(copy).copy_(values)
    copy[...] = values
    return copy


def find_size_cap(sizes: Sequence[int], budget: float) -> float:
    """Return the largest limit on one tensor's bytes under which all tensors together fit the budget."""
    for index, size in enumerate(sorted(sizes)):
        share = budget / (len(sizes) - index)
        if size > share:
            return max(share, 1.0)
        budget -= size
    return math.inf


def find_coprime_stride(minimum: int, shape: Sequence[int]) -> int:
    """Return a stride that shares no factor with a dimension. Any other would sample only a few columns."""
    stride = minimum
    while any(math.gcd(stride, size) > 1 for size in shape):
        stride += 1
    return stride


def _sample(values: Any, stride: int) -> Any:
    if stride == 1:
        return values
    if is_torch(values):  # With its axes in memory order, a channels-last tensor flattens without a copy.
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.reshape(-1)[::stride]
