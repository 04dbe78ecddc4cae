"""The compiled loops at every vector width, on tensors that are large enough to take all their paths."""

import ctypes
import mmap
import re
import sys
from dataclasses import asdict

import numpy as np
import pytest

from dashtrain.kernels import Wanted, llvm_kernel
from dashtrain.kernels.llvm_loops import compiling
from tests.reference import assert_histogram, assert_statistics


@pytest.fixture(scope="module", params=[4, 8, 16], ids=["NEON and SSE", "AVX2", "AVX-512"])
def loops(request):
    return compiling.Loops(request.param)


def check(loops, values, bins=20, parts=1):
    spans = [llvm_kernel.span_of(part) for part in np.array_split(values, parts)]
    summary = llvm_kernel.read_summary(loops.summarize(lambda: spans, bins), values.size, Wanted(bins))
    assert_statistics(asdict(summary), values)
    assert_histogram(summary.histogram.edges, summary.histogram.counts, values)


def test_a_constant_falls_on_its_own_side_of_the_middle_edge(loops):
    for value in (0, 1, -0.1, 0.3, 1e-40, 7e5, -1e16, 3.4e38):
        for bins in (1, 2, 7, 20, 30, 1000):
            check(loops, np.full(3, value, np.float32), bins)


def test_random_tensors_match_float64(loops):
    for seed in range(96):
        random = np.random.default_rng(seed)
        size = random.integers(2048, 16_000)
        values = [
            random.normal(size=size),
            random.uniform(-1, 1, size),
            random.standard_cauchy(size),  # Most blocks lie in one or two bins.
            np.maximum(random.normal(size=size), 0),
            np.tanh(9 * random.normal(size=size)),
            np.sort(random.normal(size=size)),
            3 + random.normal(size=size),
            np.round(random.normal(size=size), 1),
        ][seed % 8] * random.choice([1, 1, 1e-9, 1e20, 1e-33])
        if seed % 5 == 0:
            values[random.integers(size, size=4)] = np.nan, np.inf, -np.inf, np.inf
        bins = random.choice([1, 2, 20, 20, 31, 32, 33, 64, 100, 1000])
        check(loops, values.astype(np.float32), int(bins), parts=1 + seed % 3)


@pytest.mark.parametrize("bins", [7, 20, 32, 70])
@pytest.mark.parametrize(("low", "high"), [(-0.37, 1.91), (-1, 1), (0, 6), (11.3, 17.1)])
def test_a_lone_value_beside_an_edge_is_counted_right_in_a_block_that_is_scaled(loops, bins, low, high):
    random = np.random.default_rng(bins)
    edges = np.linspace(float(np.float32(low)), float(np.float32(high)), bins + 1)
    blocks = random.choice((edges[1:] + edges[:-1]) / 2, (40, 2048)).astype(np.float32)
    distances = random.integers(-4, 5, 40) * np.spacing(np.float32(high)) * random.choice([0.25, 1, 4], 40)
    blocks[:, 5] = np.clip(random.choice(edges, 40) + distances, edges[0], edges[-1])
    blocks[0, :2] = low, high
    check(loops, blocks.ravel(), bins)


def test_counts_carry_over_many_blocks(loops):
    values = np.zeros(2**21, np.float32)
    values[::2048] = 0.77
    values[-1] = 1
    result = loops.summarize(lambda: [llvm_kernel.span_of(values)], 20)
    summary = llvm_kernel.read_summary(result, values.size, Wanted())
    assert summary.histogram.counts.tolist() == np.histogram(values, 20)[0].tolist()


@pytest.mark.parametrize("shape", [(1, 5, 3), (1, 9, 1300), (3, 4, 77), (1, 1, 40)])
def test_units_match_float64(loops, shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    values[..., 2] = 0
    spread, active, at_limit = llvm_kernel.scan_units(
        loops, values.ctypes.data, shape, 1, shape[2], (0.1, 0.8)
    )
    wide = values.astype(float)
    assert spread == pytest.approx(wide.std(1, ddof=min(shape[1] - 1, 1)).sum())
    assert (active > 0).tolist() == wide.any((0, 1)).tolist()
    assert at_limit.tolist() == ((wide <= 0.1) | (wide >= 0.8)).sum((0, 1)).tolist()


@pytest.mark.parametrize("run", [5, 16, 37])
def test_a_unit_gets_its_whole_run_of_positions(loops, run):
    values = np.random.default_rng(run).random((2, 3, 4, 7, run), np.float32)
    values[..., 4, :] = 0
    folded = 2, 3, values[0, 0].size
    _, active, at_limit = llvm_kernel.scan_units(loops, values.ctypes.data, folded, run, 7, (-1, 0.5))
    assert (active > 0).tolist() == values.any((0, 1, 2, 4)).tolist()
    assert at_limit.tolist() == (values >= 0.5).sum((0, 1, 2, 4)).tolist()


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
@pytest.mark.parametrize("size", [1, 15, 63, 2047, 2048, 2049, 4096])
def test_no_loop_reads_beyond_its_tensor(loops, size):
    memory = np.frombuffer(mmap.mmap(-1, 17 * mmap.PAGESIZE), np.uint8)
    end = 16 * mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    values = memory[end - 4 * size : end].view(np.float32)
    values[:] = np.random.default_rng(0).normal(size=size)
    check(loops, values)
    _, active, _ = llvm_kernel.scan_units(loops, values.ctypes.data, (1, 1, size), size, 1, None)
    assert active.tolist() == [size]


@pytest.mark.parametrize(
    ("triple", "processor", "lanes", "vector_register"),
    [
        ("x86_64-unknown-linux-gnu", "x86-64", 4, "xmm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 16, "zmm"),
        ("x86_64-pc-windows-msvc", "haswell", 8, "ymm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 4, ".4s"),
        ("arm64-apple-darwin", "apple-m1", 4, ".4s"),
    ],
)
def test_the_loops_compile_for_other_processors_and_call_nothing(triple, processor, lanes, vector_register):
    # LLVM ends the process if compiled code calls a function that it cannot find.
    compiling.binding.initialize_all_targets()
    compiling.binding.initialize_all_asmprinters()
    machine = compiling.binding.Target.from_triple(triple).create_target_machine(processor, opt=1)
    assembly = machine.emit_assembly(compiling.write_module(lanes))
    assert vector_register in assembly
    assert not re.findall(r"^\s+(?:callq?|blr?)\s.*", assembly, re.MULTILINE)
