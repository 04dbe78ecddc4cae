"""Measures a layer's units across a batch: how much they vary, and whether they are dead or saturated.

A unit is a feature, or a channel with all its positions. The plain arithmetic uses only calls that NumPy and
torch share, so it runs on the device that holds the tensor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dashtrain.kernels import dispatch, llvm_kernel
from dashtrain.kernels.arrays import Later, find_plain_address, in_memory_order, is_torch

# A unit is saturated when this share of its outputs lies within the margin of an end of its range.
SATURATED_SHARE = 0.9
SATURATED_MARGIN = 0.025
_PIECE = 2**20

# An output that is at most the first bound, or at least the second, is at a limit.
_Bounds: TypeAlias = tuple[float, float] | None
# The stdev across the batch summed over all positions, each unit's activity, and its outputs at a limit.
_Counts: TypeAlias = tuple[Any, Any, Any]


@dataclass(frozen=True, slots=True)
class Units:
    """The counts from which the statistics of one layer's units are computed."""

    outputs: int  # How many outputs each unit has.
    active: Any  # Per unit, whether any output was not zero.
    at_limit: Any | None  # Per unit, the outputs near an end of the range. None if there is no range.
    examples: int  # How many examples `spread` covers. A batch of one has no spread, and counts as 0.
    spread: Any  # The mean stdev across the batch, times `examples`.

    def pooled(self, other: "Units") -> "Units":
        """Combine the counts of two micro-batches."""
        if self.active.shape != other.active.shape:
            return self
        return Units(
            self.outputs + other.outputs,
            self.active | other.active,
            None if self.at_limit is None or other.at_limit is None else self.at_limit + other.at_limit,
            self.examples + other.examples,
            self.spread + other.spread,
        )

    def statistics(self) -> Later[dict[str, float]]:
        """Return a function that gives `batch_stdev`, `dead` and `saturated`."""
        describe = partial(_describe, self.examples, len(self.active), self.at_limit is not None)
        if not is_torch(self.active):
            return partial(describe, *self._count(np.count_nonzero))
        import torch

        from dashtrain.kernels.torch_kernel import copy_to_host

        result = copy_to_host(torch.stack([number.double() for number in self._count(torch.sum)]))
        return lambda: describe(*result())

    def _count(self, count_true: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
        """Return the spread, and the numbers of active and of saturated units."""
        active = count_true(self.active)
        if self.at_limit is None:
            return self.spread, active, active  # The last is only a placeholder on the right device.
        return self.spread, active, count_true(self.at_limit >= SATURATED_SHARE * self.outputs)


def _describe(
    examples: int, units: int, is_bounded: bool, spread: float, active: float, saturated: float
) -> dict[str, float]:
    return {
        "batch_stdev": float(spread) / examples if examples else math.nan,
        "dead": float(units - active) / units,
        "saturated": float(saturated) / units if is_bounded else math.nan,
    }


def describe_units(
    tensor: Any, *, unit_axis: int = -1, batch_axis: int = 0, limits: tuple[float, float] | None = None
) -> Units | None:
    """Count what a layer's units do. Return None for a tensor that lacks a batch axis or a unit axis.

    `limits` is the range of a bounded activation function, such as (-1, 1) for tanh.
    """
    address = find_plain_address(tensor) if dispatch.TRITON_DEVICE != "cpu" else 0
    if not address:
        tensor = _readable(tensor)
    if tensor is None or tensor.ndim < 2 or not math.prod(tensor.shape):
        return None

    examples = tensor.shape[batch_axis]
    units = tensor.shape[unit_axis]
    outputs = math.prod(tensor.shape) // units
    bounds = None
    if limits:
        lower_limit, upper_limit = limits
        margin = SATURATED_MARGIN * (upper_limit - lower_limit)
        bounds = lower_limit + margin, upper_limit - margin
    counts = None
    if address:
        counts = _scan_on_host(
            address, tensor.shape, batch_axis % tensor.ndim, unit_axis % tensor.ndim, bounds
        )
    if counts is None:
        tensor = _readable(tensor) if address else tensor
        counts = _scan_fast(tensor, batch_axis, unit_axis, bounds) or _scan(
            tensor, batch_axis, unit_axis, bounds
        )
    spread, active, at_limit = counts
    counted_examples = examples if examples > 1 else 0
    spread = spread * (counted_examples * examples / (outputs * units))
    return Units(outputs, active > 0, at_limit if limits else None, counted_examples, spread)


def _readable(tensor: Any) -> Any:
    """Return a NumPy array if the values need no copy for that, or else a plain torch tensor.

    Return None for a sparse tensor.
    """
    if not is_torch(tensor):
        return dispatch.numeric_array(tensor)
    import torch

    from dashtrain.kernels import torch_kernel

    tensor = torch_kernel.local_values(tensor)
    if tensor.layout != torch.strided:
        return None
    if tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and dispatch.TRITON_DEVICE != "cpu":
        return tensor.numpy(force=True)
    return tensor


def _scan(tensor: Any, batch_axis: int, unit_axis: int, bounds: _Bounds) -> _Counts:
    """Scan a tensor with plain operations."""
    xp: Any = np  # The array library, which is NumPy or torch.
    widen: Any = _widened
    if is_torch(tensor):
        import torch

        from dashtrain.kernels import torch_kernel

        xp = torch
        widen = torch_kernel.to_float64
    tensor = xp.moveaxis(tensor, (batch_axis, unit_axis), (0, -1))
    examples = tensor.shape[0]
    units = tensor.shape[-1]
    units_per_piece = max(1, _PIECE * units // math.prod(tensor.shape))
    active = []
    at_limit = []
    spread = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, units, units_per_piece):
            values = widen(tensor[..., start : start + units_per_piece])
            active.append(_per_unit((values != 0).any(0)))
            if bounds:
                at_limit.append(_per_unit(((values <= bounds[0]) | (values >= bounds[1])).sum(0)))
            centred = values - values.mean(0)
            centred *= centred
            spread = spread + xp.sqrt(centred.sum(0) / max(examples - 1, 1)).sum()
    return spread, xp.concatenate(active), xp.concatenate(at_limit) if bounds else None


def _scan_fast(tensor: Any, batch_axis: int, unit_axis: int, bounds: _Bounds) -> _Counts | None:
    """Do what `_scan` does, in one compiled pass. Return None if no fast back end can read this tensor."""
    reordered = in_memory_order(tensor)
    if reordered is None:
        return None
    dense, order = reordered
    positions = order.index(batch_axis % tensor.ndim), order.index(unit_axis % tensor.ndim)
    if is_torch(dense):
        return _scan_on_device(dense, *positions, bounds)
    if dense.dtype != np.float32:
        return None
    address, _size = llvm_kernel.span_of(dense)
    return _scan_on_host(address, dense.shape, *positions, bounds)


def _scan_on_host(
    address: int, shape: Sequence[int], batch_axis: int, unit_axis: int, bounds: _Bounds
) -> _Counts | None:
    """Scan contiguous float32 values with the compiled loops, if those can."""
    loops = llvm_kernel.get_loops(math.prod(shape)) if batch_axis <= unit_axis else None
    if loops is None:
        return None
    try:
        return llvm_kernel.scan_units(loops, address, *_fold(shape, batch_axis, unit_axis), bounds)
    except Exception as error:
        llvm_kernel.LLVM.fail(error)
        return None


def _scan_on_device(dense: Any, batch_axis: int, unit_axis: int, bounds: _Bounds) -> _Counts | None:
    """Scan a contiguous torch tensor with Triton, if that can."""
    from dashtrain.kernels import triton_kernel

    if dense.device.type != dispatch.TRITON_DEVICE or dense.dtype not in triton_kernel.KINDS:
        return None
    backend = triton_kernel.backend_for(dense.device)
    loops = backend.get()
    if loops is None or unit_axis < batch_axis:
        return None
    shape, run, units = _fold(dense.shape, batch_axis, unit_axis)
    try:
        return triton_kernel.scan_units(loops, dense.reshape(shape), run, units, bounds)
    except Exception as error:
        backend.fail(error)
        return None


def _fold(shape: Sequence[int], batch_axis: int, unit_axis: int) -> tuple[tuple[int, int, int], int, int]:
    """Return the shape as (outer, batch, positions), a unit's positions in a row, and the number of units."""
    sizes = tuple(shape)
    folded = math.prod(sizes[:batch_axis]), sizes[batch_axis], math.prod(sizes[batch_axis + 1 :])
    return folded, math.prod(sizes[unit_axis + 1 :]), sizes[unit_axis]


def _per_unit(per_position: Any) -> Any:
    return per_position.reshape(-1, per_position.shape[-1]).sum(0)


def _widened(piece: Any) -> Any:
    return (np.abs(piece) if piece.dtype.kind == "c" else piece).astype(np.float64)
