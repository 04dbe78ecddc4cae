"""What a layer's units do across a batch: how much they vary, and whether they are dead or saturated.

A unit is a feature, or a channel with all its positions. The arithmetic uses only calls that NumPy and torch
share, so it runs where the tensor lives.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dashtrain.kernels.arrays import Later, is_torch
from dashtrain.kernels.dispatch import numeric_array

# A unit is saturated when this share of its outputs lies within the margin of an end of its range.
SATURATED_SHARE = 0.9
SATURATED_MARGIN = 0.025
_PIECE = 2**18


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
        if tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64):
            tensor = tensor.numpy(force=True)
        else:
            xp, widen = torch, torch_kernel.widened
    else:
        tensor = numeric_array(tensor)
    if tensor.ndim < 2 or not math.prod(tensor.shape):
        return None

    tensor = xp.moveaxis(tensor, (batch_axis, unit_axis), (0, -1))
    examples, units = tensor.shape[0], tensor.shape[-1]
    outputs = math.prod(tensor.shape) // units
    width = max(1, _PIECE // outputs)
    active, at_limit, spread = [], [], 0.0
    with np.errstate(all="ignore"):
        for start in range(0, units, width):
            values = widen(tensor[..., start : start + width])
            active.append(_per_unit((values != 0).any(0)) > 0)
            if limits:
                margin = SATURATED_MARGIN * (limits[1] - limits[0])
                near = (values <= limits[0] + margin) | (values >= limits[1] - margin)
                at_limit.append(_per_unit(near.sum(0)))
            centred = values - values.mean(0)
            centred *= centred
            spread = spread + xp.sqrt(centred.sum(0) / max(examples - 1, 1)).sum()
        counted = examples if examples > 1 else 0
        spread = spread * (counted * examples / (outputs * units))
    return Units(
        outputs, xp.concatenate(active), xp.concatenate(at_limit) if limits else None, counted, spread
    )


def _per_unit(per_position: Any) -> Any:
    return per_position.reshape(-1, per_position.shape[-1]).sum(0)


def _widened(piece: Any) -> Any:
    return (np.abs(piece) if piece.dtype.kind == "c" else piece).astype(np.float64)
