"""Checks each kernel against the reference. The tensors take the way through the dispatch, as in a job."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from dashtrain.doctor import reference
from dashtrain.doctor.results import REPORT_IT, Result
from dashtrain.kernels import Launches, Summary, Wanted, describe_units, summarize
from dashtrain.kernels.dispatch import fast_backend

_BINS = 20
_LARGE = 300_007  # This crosses the blocks of every kernel, and ends within one.


class _Case(NamedTuple):
    description: str
    tensor: Any


def check_plain_kernel(device: str | None) -> Result:
    """Check the kernel that needs no further package. With None, the cases are NumPy's arrays."""
    backend = fast_backend(_as_torch_device(device))
    with backend.bypassed() if backend else nullcontext():
        return _compare("NumPy" if device in (None, "cpu") else "torch", device)


def check_fast_kernel(device: str | None) -> Result:
    """Check the device's optional kernel. If it fails to load or to run, its warning fails the check."""
    backend = fast_backend(_as_torch_device(device))
    if backend is None:
        return Result("skipped", "This device has only the plain kernel.")
    if not backend.wait():
        cure = f"For faster reports, run: pip install {backend.package}"
        return Result("skipped", f"It needs {backend.package}, which is not installed.", cure)
    return _compare(backend.package, device)


def _as_torch_device(device: str | None) -> Any:
    if device is None:
        return None
    import torch

    return torch.device(device)


def _compare(kernel: str, device: str | None) -> Result:
    dtypes = _list_dtypes(device)
    cases = [case for dtype in dtypes for case in _make_cases(dtype, device)]
    outputs = [case for dtype in dtypes for case in _make_layer_outputs(dtype, device)]
    launches = Launches()
    summaries = [summarize(case.tensor, Wanted(bins=_BINS), launches) for case in cases]
    launches.launch()
    differences = [_judge_summary(case, summary()) for case, summary in zip(cases, summaries, strict=True)]
    differences += map(_judge_units, outputs)
    wrong = [(case, what) for case, what in zip(cases + outputs, differences, strict=True) if what]
    if wrong:
        case, what = wrong[0]
        return Result(
            "failed",
            f"The {kernel} kernel is wrong for {len(wrong)} of {len(differences)} tensors. "
            f"The first holds {case.description}: {what}.",
            f"Upgrading {kernel} may help. {REPORT_IT}",
        )
    return Result(
        "ok",
        f"The {kernel} kernel matches the reference on {len(differences)} tensors of {', '.join(dtypes)}, "
        "with NaN and infinities.",
    )


def _judge_summary(case: _Case, summary: Summary) -> str | None:
    values = reference.as_float64(case.tensor)
    if difference := reference.find_difference(asdict(summary), reference.compute_statistics(values)):
        return difference
    counts = summary.histogram.counts.tolist() if summary.histogram else None
    right_counts = reference.count_bins(values, _BINS)
    return None if counts == right_counts else f"its histogram is {counts} and should be {right_counts}"


def _judge_units(case: _Case) -> str | None:
    units = describe_units(case.tensor, unit_axis=1, limits=(-1, 1))
    if units is None:
        return "its units were not measured"
    expected = reference.compute_unit_statistics(reference.as_float64(case.tensor))
    return reference.find_difference(units.statistics()(), expected)


def _list_dtypes(device: str | None) -> list[str]:
    if device is None:
        return ["float16", "float32", "float64"]
    import torch

    if not device.startswith("mps"):
        return ["float16", "bfloat16", "float32", "float64"]
    if torch.backends.mps.is_macos_or_newer(14, 0):  # Apple's GPUs have no float64.
        return ["float16", "bfloat16", "float32"]
    return ["float16", "float32"]


def _make_cases(dtype: str, device: str | None) -> Iterator[_Case]:
    random = np.random.default_rng(0)
    spoilt = random.normal(size=_LARGE)
    spoilt[[0, 70_000, 70_001, -1]] = [np.nan, np.inf, np.nan, -np.inf]
    spike = random.normal(size=_LARGE)
    spike[-1] = 6e4
    is_narrow = dtype == "float16"
    arrays = {
        "normal values": random.normal(size=(_LARGE // 601, 601)),
        "NaN and both infinities among other values": spoilt,
        "only NaN and infinities": np.array([np.nan, np.inf, -np.inf]),
        "one spike at its end": spike,
        "many zeros": np.maximum(random.normal(size=5000), 0),
        "only zeros": np.zeros(1000),
        "one value": np.array([3.0]),
        "values on the edges of the bins": random.integers(0, _BINS + 1, 5000) / _BINS,
        "a mean far larger than the spread": 1000 + 4 * random.normal(size=_LARGE // 3),
        "tiny values": random.normal(size=5000) * (1e-6 if is_narrow else 1e-30),
        "huge values": random.normal(size=5000) * (1e4 if is_narrow else 1e30),
    }
    for description, array in arrays.items():
        yield _Case(f"{description} in {dtype}", _place(array, dtype, device))
    matrix = _place(random.normal(size=(60, 70)), dtype, device)
    yield _Case(f"a transposed matrix in {dtype}", matrix.T)
    yield _Case(f"a slice with gaps in {dtype}", matrix[::2, 1::3])


def _make_layer_outputs(dtype: str, device: str | None) -> Iterator[_Case]:
    for layer, shape in {"a linear layer": (32, 50), "a convolution": (16, 8, 9, 9)}.items():
        outputs = np.tanh(np.random.default_rng(0).normal(size=shape))
        outputs[:, 1] = 0  # This unit is dead.
        outputs[:, 2:4] = np.sign(outputs[:, 2:4])  # These units are saturated.
        yield _Case(f"the outputs of {layer} in {dtype}", _place(outputs, dtype, device))


def _place(array: Any, dtype: str, device: str | None) -> Any:
    if device is None:
        return array.astype(dtype)
    import torch

    return torch.from_numpy(array).to(getattr(torch, dtype)).to(device)
