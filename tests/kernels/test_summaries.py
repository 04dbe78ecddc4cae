"""One contract for every back end."""

import math
from dataclasses import asdict

import numpy as np
import pytest
import torch

from dashtrain.kernels import (
    Launches,
    Wanted,
    describe_units,
    dispatch,
    llvm_kernel,
    numpy_kernel,
    summarize,
    torch_kernel,
    triton_kernel,
)
from tests.reference import as_float64, assert_histogram, assert_statistics

ALL = Wanted()
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["numpy", "llvmlite", "torch", "triton"])
def backend(request, monkeypatch):
    """Its name, once dispatch has been made to choose it."""
    monkeypatch.setattr(numpy_kernel, "BLOCK", 5120)  # So that small tensors cross blocks too.
    monkeypatch.setattr(torch_kernel, "_PIECE", 5000)
    monkeypatch.setattr(triton_kernel, "CHUNK", 8192)
    monkeypatch.setattr(triton_kernel, "TILE", 4096)
    fast = triton_kernel.backend_for(DEVICE) if request.param in ("torch", "triton") else llvm_kernel.LLVM
    if request.param in ("torch", "triton"):
        monkeypatch.setattr(dispatch, "TRITON_DEVICE", DEVICE.type)
    if request.param in ("numpy", "torch"):
        monkeypatch.setattr(fast, "get", lambda *_: None)
        yield request.param
        return
    pytest.importorskip(request.param)
    assert fast.wait()
    yield request.param
    assert fast.get(), "it failed, and the plain kernel stood in"


@pytest.fixture
def measure(backend):
    def on_device(tensor, wanted=ALL):
        values, zeros = torch_kernel.stored_values(placed(tensor, backend))
        return torch_kernel.summarize_tensor(values, wanted, implicit_zeros=zeros)()

    return (
        on_device
        if backend == "torch"
        else lambda tensor, wanted=ALL: summarize(placed(tensor, backend), wanted)()
    )


def placed(tensor, backend):
    return tensor.to(DEVICE) if backend in ("torch", "triton") else tensor


def check(summary, tensor):
    assert_statistics(asdict(summary), tensor)
    if summary.finite:
        assert_histogram(summary.histogram.edges, summary.histogram.counts, tensor)
    else:
        assert summary.histogram is None


def random_tensor(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 30, random.integers(1, 4))
    shape[0] += 20_000 // shape[1:].prod() * (seed % 3 == 0)
    dtype = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16][random.integers(5)]
    values = [
        random.normal(size=shape),
        random.standard_cauchy(size=shape),
        random.integers(0, 21, shape) / 20,  # On the bins' edges.
        np.maximum(random.normal(size=shape), 0),
        1e6 + random.normal(size=shape),
        -random.exponential(size=shape),
        np.where(random.random(shape) < 0.001, -1, 1e3),
        np.sort(random.normal(size=shape), 0) + 1,
    ][random.integers(8)] * random.choice([1, 1, 1, 1, 1e-14, 1e14, 1e-30, 1e30, 1e-200, 1e200, 1e-41])
    if random.random() < 0.3:
        values[random.random(shape) < 0.1] = random.choice([np.nan, np.inf, -np.inf])
    tensor = torch.tensor(values).to(dtype)
    return tensor.transpose(0, -1) if random.random() < 0.3 else tensor


def test_random_tensors_match_float64(measure):
    for seed in range(300):
        tensor = random_tensor(seed)
        check(measure(tensor, Wanted(bins=[20, 20, 1, 7, 100][seed % 5])), tensor)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3.0),
        torch.zeros(10),
        torch.full((100,), 1e16),
        1 + 1e-12 * torch.arange(10.0, dtype=torch.float64) / 10,
        torch.tensor([1.0, math.nextafter(1, 2)], dtype=torch.float64),
        torch.tensor([-1.7e308, 1.7e308, 0, 1], dtype=torch.float64),
        torch.tensor([1, math.nan, math.inf]),
        torch.full((4,), math.nan),
        torch.full((70_000,), 300.0, dtype=torch.float16),
        torch.tensor([3 + 4j, 0, -1j]),
        torch.tensor([3 + 4j, 0, -1j]).conj(),
        torch.tensor([3 + 4j]).conj().imag,  # Its memory holds 4, and its value is -4.
        torch.arange(-128, 128).to(torch.int8),
        torch.tensor([True, False, True]),
        torch.arange(8.0).to(torch.float8_e4m3fn),
        torch.arange(24_000.0).view(2, 3, 50, 80).to(memory_format=torch.channels_last),
        torch.arange(5.0).expand(4000, 5),
        torch.arange(30_000.0)[7::3],
        torch.cat([torch.full((3000,), math.nan), 1e6 + torch.arange(9000.0) % 3]),
        torch.tensor([-3e38, 3e38, 0, -0.0]).repeat(2000),
        torch.sparse_coo_tensor([[1, 5, 1]], [[1.0, 2], [3, 4], [5, 6]], (50, 2), check_invariants=True),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_awkward_tensors_match_float64(measure, tensor):
    check(measure(tensor), tensor)


@pytest.mark.parametrize("bins", [3, 20, 63, 127])
def test_a_lone_value_beside_an_edge_falls_on_its_own_side(measure, bins):
    random = np.random.default_rng(bins)
    low, high = np.float32(-0.37), np.float32(1.91)
    edges = np.linspace(float(low), float(high), bins + 1)
    blocks = np.full((60, 2048), (edges[0] + edges[1]) / 2, np.float32)
    beside = random.choice(edges[1:-1], 60).astype(np.float32)
    blocks[:, 5] = (beside.view(np.int32) + random.integers(-3, 4, 60, np.int32)).view(np.float32)
    blocks[0, :2] = low, high
    check(measure(torch.from_numpy(blocks), Wanted(bins)), blocks)


def test_tensors_launched_together_keep_their_own_results(backend):
    tensors, launches = [random_tensor(seed) for seed in range(40)], Launches()
    results = [summarize(placed(tensor, backend), ALL, launches) for tensor in tensors]
    launches.launch()
    for result, tensor in zip(results, tensors, strict=True):
        check(result(), tensor)


def test_an_empty_tensor_has_no_data():
    check(summarize(torch.zeros(0, 3), Wanted())(), torch.zeros(0, 3))


def test_what_is_not_wanted_is_absent(measure):
    summary = measure(torch.arange(4.0), Wanted(bins=0, moments=False))
    assert (summary.histogram, summary.max, summary.zeros) == (None, 3, 1)
    assert math.isnan(summary.mean)


def test_the_device_kernel_reads_nothing_back():
    # A tensor on the meta device has no values, so any read of one would raise.
    later = torch_kernel.summarize_tensor(torch.empty(50, 3, device="meta"), Wanted())
    describe_units(torch.empty(50, 3, device="meta"), limits=(0, 1)).statistics()
    with pytest.raises(NotImplementedError):
        later()


def test_strict_numpy_error_settings_do_not_matter():
    with np.errstate(all="raise"):
        assert summarize(np.array([1e-320, np.inf, 1e308]), Wanted())().nonfinite == 1


def test_pooled_summaries_equal_the_summary_of_both():
    for seed in range(100):
        first, second = (as_float64(random_tensor(2 * seed + offset)).ravel() for offset in (0, 1))
        pooled = summarize(first, Wanted())().pooled(summarize(second, Wanted())())
        assert_statistics(asdict(pooled), np.concatenate([first, second]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_units_are_counted_per_channel(dtype, backend, monkeypatch):
    monkeypatch.setattr("dashtrain.kernels.units._PIECE", 100)
    tensor = (0.25 + torch.rand(6, 5, 3, 3, generator=torch.Generator().manual_seed(0)) / 2).to(dtype)
    tensor[:, 1], tensor[:, 3] = 0, 0.99
    found = describe_units(placed(tensor, backend), unit_axis=1, limits=(0, 1)).statistics()()
    assert found == pytest.approx(
        {"batch_stdev": tensor.double().std(0).mean().item(), "dead": 0.2, "saturated": 0.4}
    )


def test_random_units_match_float64(backend):
    for seed in range(40):
        random = np.random.default_rng(seed)
        shape = random.integers(2, [6, 40, 30, 3][: random.integers(2, 5)])
        unit_axis, batch_axis = [(-1, 0), (1, 0), (-1, len(shape) > 2)][seed % 3]
        values = np.moveaxis(random.random(shape, np.float32), (batch_axis, unit_axis), (0, -1))
        dead, stuck = random.random((2, values.shape[-1])) < 0.3
        values[..., stuck], values[..., dead] = 0.999, 0
        tensor = torch.from_numpy(np.moveaxis(values, (0, -1), (batch_axis, unit_axis)))
        if tensor.dim() == 4 and seed % 2:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        axes = {"unit_axis": unit_axis, "batch_axis": int(batch_axis)}
        found = describe_units(placed(tensor, backend), **axes, limits=(0, 1)).statistics()()
        spread = values.astype(float).std(0, ddof=1).mean()
        assert found == pytest.approx(
            {"batch_stdev": spread, "dead": dead.mean(), "saturated": (dead | stuck).mean()}
        )


def test_a_unit_is_dead_only_if_it_is_in_every_micro_batch():
    first, second = describe_units(np.array([[0.0, 0, 1]] * 2)), describe_units(np.array([[0.0, 1, 0]] * 2))
    assert first.pooled(second).statistics()()["dead"] == pytest.approx(1 / 3)
