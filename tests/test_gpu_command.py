"""`scripts/test_gpu.py` and `benchmarks/gpu.py`, as far as they run without a GPU."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

specification = importlib.util.spec_from_file_location("gpu_command", ROOT / "scripts" / "test_gpu.py")
command = importlib.util.module_from_spec(specification)
specification.loader.exec_module(command)


def test_the_command_names_tests_that_exist():
    paths = [path for group in command.TESTS.values() for path in group.paths]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("outcomes", "has_gpu", "has_passed"),
    [
        ({"a[cpu]": "", "a[cuda]": ""}, True, True),
        ({"a[cuda]": "", "b": '<skipped message="It needs two CUDA devices."/>'}, True, True),
        ({"a[cuda]": "", "b[cuda]": '<skipped message="It needs a CUDA device."/>'}, True, False),
        ({"a[cuda]": "", "b": "<failure/>"}, True, False),
        ({"a[cuda]": "", "b": "<error/>"}, True, False),
        ({"a[cpu]": ""}, True, False),
        ({"a[cuda]": ""}, False, False),
        ({}, True, False),
    ],
)
def test_a_group_passes_only_if_its_tests_ran_on_cuda(outcomes, has_gpu, has_passed, tmp_path):
    file = command.TESTS["Media tests"].paths[0]
    cases = [f'<testcase file="{file}" name="{name}">{body}</testcase>' for name, body in outcomes.items()]
    (tmp_path / "results.xml").write_text(f"<testsuite>{''.join(cases)}</testsuite>")
    verdicts = command.judge_tests(tmp_path / "results.xml", has_gpu=has_gpu)
    assert [each.title for each in verdicts if each.has_passed] == (["Media tests"] if has_passed else [])


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="The command is for Linux.")
def test_a_part_that_runs_out_of_time_fails_and_the_report_is_saved_at_once(tmp_path):
    report = command.Report(tmp_path / "report.txt", os.environ)
    report.add(report.run("Slow", 0.1, "-c", "import time; time.sleep(600)").judge("Slow"))
    assert report.file.read_text().split()[:8] == [
        "UNFINISHED",
        "FAILED",
        "Slow",
        "It",
        "ran",
        "out",
        "of",
        "time.",
    ]


@pytest.mark.slow
def test_the_benchmark_measures_every_target_in_its_rehearsal(tmp_path):
    rehearsal = [sys.executable, "-m", "benchmarks.gpu", "0.001", tmp_path, "cpu"]
    process = subprocess.run(rehearsal, cwd=ROOT, capture_output=True, text=True)
    assert command.judge_benchmark(command.Run(process.returncode, process.stdout)).has_passed, process.stderr
    assert not command.judge_benchmark(command.Run(0, "  Skipped: there is no CUDA device.")).has_passed


@pytest.mark.slow
def test_idle_time_is_what_no_kernel_of_any_stream_covers():
    from benchmarks.gpu import sum_gaps

    assert sum_gaps([(12, 13), (0, 10), (2, 3), (4, 11), (13, 15), (20, 21)]) == 1 + 5
