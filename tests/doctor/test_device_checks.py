"""The checks of torch, the kernels, the training and the overhead, each with planted faults."""

import itertools
import math
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import dashtrain
from dashtrain.doctor import job, kernels, overhead, training
from dashtrain.doctor.worker import run_check
from dashtrain.kernels import dispatch, numpy_kernel, triton_kernel
from dashtrain.kernels.loading import Backend

pytestmark = pytest.mark.slow


def check(name, **arguments):
    return run_check(f"dashtrain.doctor.{name}", **arguments)


def assert_result(result, status, words):
    assert (result.status, words in result.detail, result.trace) == (status, True, ""), result


def test_torch_must_be_new_enough_and_have_the_device(monkeypatch):
    assert check("devices:check_torch", wanted="cpu").device == "cpu"
    for wanted, words in {"cuda:99": "cannot compute on cuda:99", "gpu": "no check for gpu"}.items():
        result = check("devices:check_torch", wanted=wanted)
        assert_result(result, "failed", words)
        assert result.device is None
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.3.1"))
    assert_result(check("devices:check_torch", wanted=None), "failed", "too old")


def test_a_gpu_that_torch_does_not_see_gives_a_warning(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda program: program)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert_result(check("devices:check_torch", wanted=None), "warning", "torch sees no GPU")


def move_one_count(summary):
    if summary.histogram:
        summary.histogram.counts[[0, 1]] += [1, -1]
    return summary


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda summary: replace(summary, nonfinite=0),
            "NaN and both infinities among other values in float16",
        ),
        (lambda summary: replace(summary, max=min(summary.max, 100)), "one spike"),
        (lambda summary: replace(summary, stdev=summary.stdev * 1.001), "its stdev"),
        (lambda summary: replace(summary, mean=math.nan), "its mean is nan"),
        (move_one_count, "its histogram"),
    ],
)
def test_a_wrong_plain_kernel_fails(spoil, words, monkeypatch):
    original = numpy_kernel.summarize_array
    monkeypatch.setattr(numpy_kernel, "summarize_array", lambda *a, **k: spoil(original(*a, **k)))
    monkeypatch.setattr(kernels, "_list_dtypes", lambda _: ["float16"])
    assert_result(check("kernels:check_plain_kernel", device=None), "failed", words)


def test_wrong_counts_of_units_fail(monkeypatch):
    monkeypatch.setattr("dashtrain.kernels.units.SATURATED_SHARE", 2)
    assert_result(check("kernels:check_plain_kernel", device="cpu"), "failed", "its saturated is 0")


def test_a_wrong_fast_kernel_fails_its_own_check_only(monkeypatch):
    assert dispatch.fast_backend().wait()
    original = dispatch.llvm_kernel.read_summary
    monkeypatch.setattr(dispatch.llvm_kernel, "read_summary", lambda *a: replace(original(*a), zeros=1))
    assert_result(check("kernels:check_fast_kernel", device="cpu"), "failed", "its zeros is 1")
    assert_result(check("kernels:check_plain_kernel", device="cpu"), "ok", "bfloat16")


@pytest.mark.planted_fault
def test_a_fast_kernel_that_does_not_load_fails_and_a_missing_one_is_skipped(monkeypatch):
    monkeypatch.setattr(kernels, "fast_backend", lambda _: Backend("numpy", lambda: 1 / 0))
    assert check("kernels:check_plain_kernel", device=None).status == "ok"
    assert_result(check("kernels:check_fast_kernel", device=None), "failed", "ZeroDivisionError")
    monkeypatch.setattr(kernels, "fast_backend", lambda _: Backend("no_such_package", lambda: 1))
    assert_result(check("kernels:check_fast_kernel", device=None), "skipped", "not installed")


@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU, the doctor itself runs them.")
@pytest.mark.parametrize("name", ["plain", "fast"])
def test_the_kernels_for_a_gpu_pass_on_the_cpu(name, monkeypatch):
    """So a case that is unfair to them does not first show on a user's GPU."""
    pytest.importorskip("triton")
    monkeypatch.setattr(dispatch, "TRITON_DEVICE", "cpu")
    monkeypatch.setattr(kernels, "_LARGE", 70_003)  # Triton's interpreter is slow.
    monkeypatch.setattr(triton_kernel, "TILE", 32_768)
    monkeypatch.setattr(kernels, "fast_backend", triton_kernel.backend_for)
    assert check(f"kernels:check_{name}_kernel", device="cpu").status == "ok"


@pytest.fixture
def short_jobs(monkeypatch):
    monkeypatch.setattr(job, "_BATCH_SIZE", 2)
    monkeypatch.setattr(job, "_WIDTH", 8)
    monkeypatch.setattr(training, "STEPS", 2)
    monkeypatch.setattr(training, "_REPORT_EVERY", 1)
    monkeypatch.setattr(overhead, "ROUNDS", overhead.MIN_ROUNDS)
    monkeypatch.setattr(overhead, "BUDGET_SECONDS", math.inf)
    monkeypatch.setattr(overhead, "_WARM_UP_STEPS", 0)
    monkeypatch.setattr(overhead, "_TIMED_STEPS", 3)


def plant_in_log(monkeypatch, fault):
    original = dashtrain.Session.log
    monkeypatch.setattr(dashtrain.Session, "log", lambda self, loss: original(self, loss=fault(loss)))


def draw_a_number(loss):
    torch.rand(1)
    return loss


def test_watching_that_draws_a_random_number_is_our_fault(short_jobs, monkeypatch):
    plant_in_log(monkeypatch, draw_a_number)
    result = check("training:check_same_training", device="cpu")
    assert_result(result, "failed", "4 of 4 watched runs differ from them, first in the loss of step 1")
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_single_difference_is_not_blamed_on_anyone(short_jobs, monkeypatch):
    calls = itertools.count()
    plant_in_log(monkeypatch, lambda loss: loss if next(calls) else draw_a_number(loss))
    assert_result(check("training:check_same_training", device="cpu"), "warning", "1 of 4 watched runs")


def test_a_device_that_does_not_repeat_itself_is_no_failure(short_jobs, monkeypatch):
    calls = itertools.count()
    original = job.cross_entropy
    monkeypatch.setattr(job, "cross_entropy", lambda *a: original(*a) + 1e-5 * next(calls))
    assert_result(check("training:check_same_training", device="cpu"), "warning", "not deterministic")


def test_a_session_that_stores_wrong_numbers_fails(short_jobs, monkeypatch):
    assert check("training:check_same_training", device="cpu").status == "ok"
    original = dashtrain.Reader.tensors
    monkeypatch.setattr(dashtrain.Reader, "tensors", lambda *a: original(*a) | {"max": original(*a)["min"]})
    assert_result(check("training:check_same_training", device="cpu"), "failed", "the report is wrong")
    plant_in_log(monkeypatch, lambda loss: 2 * loss)
    assert_result(check("training:check_same_training", device="cpu"), "failed", "the stored losses")


def test_watching_that_slows_every_step_fails(short_jobs, monkeypatch):
    """The check's clock jumps by an hour in each call of `log`, which no load on this machine can hide."""
    lost_hours = []

    class Clock:
        monotonic = time.monotonic

        def perf_counter():
            return time.perf_counter() + 3600 * len(lost_hours)

    monkeypatch.setattr(overhead, "time", Clock)
    plant_in_log(monkeypatch, lambda loss: lost_hours.append(1) or loss)
    assert_result(check("overhead:check_overhead", device="cpu"), "failed", "Every watched step")


def test_noise_is_never_a_failure_even_if_it_hits_only_the_watched_jobs():
    random = np.random.default_rng(0)

    def steps(load):
        """A step takes 5 ms, and most steps are delayed."""
        return 0.005 + random.exponential(load, 30) * (random.random(30) < 0.9)

    for load in (0.0001, 0.01, 1):
        for _ in range(50):
            rounds = [overhead.Round(steps(0), steps(load), []) for _ in range(overhead.MIN_ROUNDS)]
            assert overhead.judge(rounds).status == "ok"
    assert_result(overhead.judge(rounds[:2]), "skipped", "too busy")


def test_the_overhead_is_given_with_its_spread():
    def judge(*extras):
        return overhead.judge([overhead.Round([0.01], [0.01 + extra], [0.004]) for extra in extras]).detail

    assert judge(0.0001, 0.0002, 0.0004) == (
        "Watching adds 0.20 ms (2.0%) to an ordinary step of 10.0 ms. The 3 rounds gave 0.10 to 0.40 ms. "
        "A report takes 4.0 ms, and a long job makes few of them."
    )
    assert "this machine's noise. The 3 rounds gave -0.10 to 0.40 ms." in judge(-0.0001, 0.0002, 0.0004)
