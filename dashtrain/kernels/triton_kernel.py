"""Summarizes many CUDA tensors in two kernel launches. Nothing here waits for the device."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from dashtrain.core.records import Bins, Floats
from dashtrain.kernels.accelerators import background_cuda_access
from dashtrain.kernels.arrays import Later, flat_view
from dashtrain.kernels.loading import Backend
from dashtrain.kernels.summary import NAN, Summary, Wanted, histogram_range, moments
from dashtrain.kernels.torch_kernel import copy_to_host, has_memory, summarize_tensor

# The code by which the programs know each dtype.
KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
MAX_BINS = 63
CHUNK = 65_536  # The elements that one instance of a program reads.
TILE = 1024  # The elements that it reads at a time.
UNIT_TILE = 256
_HEADER_LENGTH = 7  # The numbers in a result that come before the histogram's counts.


@cache
def backend_for(device: torch.device) -> Backend:
    return Backend("triton", lambda: _load(device))


def _load(device: torch.device) -> Any:
    """Compile each program, and trust it only if it agrees with the plain kernel on this device."""
    from dashtrain.kernels import triton_loops

    with ExitStack() as contexts:
        if device.type == "cuda":
            # The device comes first, or leaving the stream would make device 0 current and open it.
            contexts.enter_context(background_cuda_access(device))
            contexts.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        for dtype in KINDS:
            sample = torch.arange(-300, CHUNK + 700, device=device).sin().to(dtype).view(8, -1)
            (actual,) = (later() for later in summarize_tensors(triton_loops, [sample], Wanted()))
            expected = summarize_tensor(sample, Wanted())()
            spread = scan_units(triton_loops, sample[None], 1, sample.shape[1], None)[0]
            if not (
                actual.histogram
                and expected.histogram
                and np.array_equal(actual.histogram.counts, expected.histogram.counts)
                and math.isclose(actual.stdev, expected.stdev)
                and math.isclose(spread.item(), sample.double().std(0).sum().item())
            ):
                raise ArithmeticError(f"they give wrong numbers for {dtype}")
    return triton_loops


def can_summarize(tensor: torch.Tensor, wanted: Wanted) -> bool:
    """Return whether the programs can read this tensor's memory as it is."""
    return (
        tensor.dtype in KINDS
        and wanted.bins <= MAX_BINS
        and not tensor.is_neg()
        and has_memory(tensor)
        and flat_view(tensor) is not None
    )


def summarize_tensors(loops: Any, tensors: Sequence[torch.Tensor], wanted: Wanted) -> list[Later[Summary]]:
    """Start summarizing tensors that have the same device and dtype.

    No tensor may be empty, and `can_summarize` must accept each of them.
    """
    device = tensors[0].device
    count = len(tensors)
    # Each row holds a tensor's pointer, size, stride and the number of its first chunk.
    table = np.zeros((count, 4), np.int64)
    table[:, :3] = [
        (tensor.data_ptr(), tensor.numel(), tensor.stride(0) if tensor.dim() == 1 else 1)
        for tensor in tensors
    ]
    sizes = table[:, 1].tolist()
    chunk_counts = (table[:, 1] + CHUNK - 1) // CHUNK
    table[:, 3] = np.cumsum(chunk_counts) - chunk_counts
    with _on(device):
        rows = _upload(table, device)
        owners = _upload(np.repeat(np.arange(count), chunk_counts), device)
        keys = torch.full((count, 2), -(2**31) + 1, dtype=torch.int32, device=device)
        results = torch.zeros((count, loops.COLUMNS.value), dtype=torch.float64, device=device)
        grid = (len(owners),)
        constants = (KINDS[tensors[0].dtype], CHUNK, TILE)
        loops.find_extremes[grid](rows, owners, keys, *constants)
        loops.add_up[grid](rows, owners, keys, results, wanted.bins, *constants, enable_fp_fusion=False)
        fetched = cache(copy_to_host(results))

    def later(index: int) -> Later[Summary]:
        return lambda: _summary(fetched()[index], sizes[index], wanted)

    return [later(index) for index in range(count)]


def scan_units(
    loops: Any, values: torch.Tensor, run: int, units: int, bounds: tuple[float, float] | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Do what `llvm_kernel.scan_units` does.

    Return the summed spread, whether each unit is active, and each unit's count of outputs at a limit.
    """
    outer, examples, positions = values.shape
    with _on(values.device):
        results = torch.zeros(1 + 2 * units, dtype=torch.float64, device=values.device)
        tiles = (positions + UNIT_TILE - 1) // UNIT_TILE
        loops.scan_units[(outer * tiles,)](
            *(values.data_ptr(), examples, positions, run, units),
            *(bounds or (-math.inf, math.inf)),
            *(results, KINDS[values.dtype], UNIT_TILE),
        )
    return results[0], results[1 : 1 + units], results[1 + units :]


def _on(device: torch.device) -> Any:
    """Make the device current, since Triton launches there. Triton's interpreter needs no device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _upload(array: Any, device: torch.device) -> torch.Tensor:
    """Copy an array to the device through pinned memory. Any other copy would wait for the stream."""
    host = torch.from_numpy(array.astype(np.int64, copy=False))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def _summary(result: Floats, count: int, wanted: Wanted) -> Summary:
    low, high, zeros, nonfinite, *sums = result[:_HEADER_LENGTH].tolist()
    finite = count - int(nonfinite)
    if not finite:
        return Summary(count, nonfinite=count)
    histogram = None
    if wanted.bins:
        counts = result[_HEADER_LENGTH : _HEADER_LENGTH + wanted.bins].astype(np.int64)
        histogram = Bins(*histogram_range(low, high, wanted.bins), counts)
        if low == high:  # The range was widened, which the device does not know.
            histogram.counts[:] = 0
            histogram.counts[np.searchsorted(histogram.edges[1:-1], low, "right")] = finite
    shift = min(max(low, 0.0), high)
    stats = moments(*sums, count=finite, shift=shift, unit=1) if wanted.moments else (NAN, NAN, NAN)
    return Summary(count, int(zeros), int(nonfinite), low, high, *stats, histogram)
