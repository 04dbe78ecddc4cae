"""What a layer's units do across a batch: how much they vary, and whether they are dead or saturated.

A unit is a feature, or a channel with all its positions. The plain arithmetic uses only calls that NumPy and
torch share, so it runs where the tensor lives.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dashtrain.kernels import dispatch, numba_kernel
from dashtrain.kernels.arrays import Later, in_memory_order, is_torch

# A unit is saturated when this share of its outputs lies within the margin of an end of its range.
SATURATED_SHARE = 0.9
SATURATED_MARGIN = 0.025
_PIECE = 2**20
_NO_COUNTS = np.zeros(0, np.int64)


@dataclass(frozen=True, slots=True)
class Units:
    outputs: int  # Per unit.
    active: Any  # Per unit, whether any output was not zero.
    at_limit: Any | None  # Per unit, the outputs near an end of the range. None if there is no range.
    examples: int  # Those behind `spread`. A batch of one has no spread, and counts 0.
    spread: Any  # The mean stdev across the batch, times `examples`.

    def pooled(self, other: "Units") -> "Units":
        """Over two micro-batches."""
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
        """`batch_stdev`, `dead` and `saturated`."""
        units, examples, bounded = len(self.active), self.examples, self.at_limit is not None
        saturated = (
            self.at_limit >= SATURATED_SHARE * self.outputs if self.at_limit is not None else self.active
        )
        numbers = [self.spread, (~self.active).sum(), saturated.sum()]
        result: Later[Any] = numbers.copy
        if is_torch(self.active):
            import torch

            from dashtrain.kernels.torch_kernel import fetch

            result = fetch(torch.stack([number.double() for number in numbers]))

        def resolve() -> dict[str, float]:
            spread, dead, stuck = map(float, result())
            return {
                "batch_stdev": spread / examples if examples else math.nan,
                "dead": dead / units,
                "saturated": stuck / units if bounded else math.nan,
            }

        return resolve


def describe_units(
    tensor: Any, *, unit_axis: int = -1, batch_axis: int = 0, limits: tuple[float, float] | None = None
) -> Units | None:
    """None for a tensor without both a batch and units. `limits` is the range of a bounded activation."""
    xp: Any = np
    widen: Any = _widened
    if is_torch(tensor):
        import torch

        from dashtrain.kernels import torch_kernel

        tensor = torch_kernel.local(tensor)
        if tensor.layout != torch.strided:
            return None
        if (
            tensor.is_cpu
            and tensor.dtype in (torch.float32, torch.float64)
            and dispatch.TRITON_DEVICE != "cpu"
        ):
            tensor = tensor.numpy(force=True)
        else:
            xp, widen = torch, torch_kernel.widened
    else:
        tensor = dispatch.numeric_array(tensor)
    if tensor.ndim < 2 or not math.prod(tensor.shape):
        return None

    examples, units = tensor.shape[batch_axis], tensor.shape[unit_axis]
    outputs = math.prod(tensor.shape) // units
    margin = SATURATED_MARGIN * (limits[1] - limits[0]) if limits else 0
    bounds = limits and (limits[0] + margin, limits[1] - margin)
    spread, active, at_limit = _scan_fast(tensor, batch_axis, unit_axis, bounds) or _scan(
        xp, widen, xp.moveaxis(tensor, (batch_axis, unit_axis), (0, -1)), bounds
    )
    counted = examples if examples > 1 else 0
    spread = spread * (counted * examples / (outputs * units))
    return Units(outputs, active > 0, at_limit if limits else None, counted, spread)


def _scan(xp: Any, widen: Any, tensor: Any, bounds: tuple[float, float] | None) -> tuple[Any, Any, Any]:
    """The stdev across the batch, summed over positions; and per unit its activity and outputs at a limit."""
    examples, units = tensor.shape[0], tensor.shape[-1]
    width = max(1, _PIECE * units // math.prod(tensor.shape))
    active, at_limit, spread = [], [], 0.0
    with np.errstate(all="ignore"):
        for start in range(0, units, width):
            values = widen(tensor[..., start : start + width])
            active.append(_per_unit((values != 0).any(0)))
            if bounds:
                at_limit.append(_per_unit(((values <= bounds[0]) | (values >= bounds[1])).sum(0)))
            centred = values - values.mean(0)
            centred *= centred
            spread = spread + xp.sqrt(centred.sum(0) / max(examples - 1, 1)).sum()
    return spread, xp.concatenate(active), xp.concatenate(at_limit) if bounds else None


def _scan_fast(
    tensor: Any, batch_axis: int, unit_axis: int, bounds: tuple[float, float] | None
) -> tuple[Any, Any, Any] | None:
    """`_scan` in one compiled pass. None where no back end takes this tensor."""
    if is_torch(tensor):
        from dashtrain.kernels import triton_kernel

        if tensor.device.type != dispatch.TRITON_DEVICE or tensor.dtype not in triton_kernel.KINDS:
            return None
        backend = triton_kernel.backend_for(tensor.device)
    elif tensor.dtype == np.float32:
        backend = numba_kernel.NUMBA
    else:
        return None
    if not ((loops := backend.get()) and (found := in_memory_order(tensor))):
        return None
    dense, order = found
    batch_at, unit_at = order.index(batch_axis % tensor.ndim), order.index(unit_axis % tensor.ndim)
    if unit_at < batch_at:
        return None
    values = dense.reshape(math.prod(dense.shape[:batch_at]), dense.shape[batch_at], -1)
    run, units = math.prod(dense.shape[unit_at + 1 :]), dense.shape[unit_at]
    try:
        if is_torch(tensor):
            return triton_kernel.scan_units(loops, values, run, units, bounds)
        active, at_limit = np.zeros(units, np.int64), np.zeros(units, np.int64) if bounds else _NO_COUNTS
        return loops.scan_units(values, run, *(bounds or (0.0, 0.0)), active, at_limit), active, at_limit
    except Exception as error:
        backend.fail(error)
        return None


def _per_unit(per_position: Any) -> Any:
    return per_position.reshape(-1, per_position.shape[-1]).sum(0)


def _widened(piece: Any) -> Any:
    return (np.abs(piece) if piece.dtype.kind == "c" else piece).astype(np.float64)
