"""Run the doctor, the GPU benchmark and the CUDA tests within ten minutes, and write FOLDER/report.txt.

python scripts/test_gpu.py --download 3.12   # beforehand, with a network: wheels for that version of Python
python scripts/test_gpu.py FOLDER            # on the GPU's machine, with the Python that has its torch

It needs no network, and installs nothing into that Python. It exits with 1 unless all of it ran on CUDA and
passed. A benchmark that misses a target is listed, but is no failure.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".gpu-wheels"
TOTAL_SECONDS = 560
SETUP_SECONDS = 60
DOCTOR_SECONDS = 100
BENCHMARK_SECONDS = 250
TARGET_LINES = 5  # The benchmark has four targets, and measures the one about idling in two ways.
MAX_WORKERS = 6

# These are too large to carry, so the machine must have them.
PACKAGES = ("torch", "triton", "llvmlite", "numpy", "transformers", "pandas", "pyarrow", "matplotlib")
TEST_TOOLS = ("pytest", "pytest-timeout", "pytest-xdist")
WITHOUT_WHEELS = ("dash-cytoscape",)  # It is published only as source, and holds no compiled code.
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014", "manylinux2010")


class TestGroup(NamedTuple):
    paths: tuple[str, ...]
    word: str  # A test with this word in its name runs on the GPU.


TESTS = {
    "Kernel tests": TestGroup(("tests/kernels",), "triton"),
    "Capture tests": TestGroup(("tests/capture/test_on_device.py", "tests/capture/test_devices.py"), "cuda"),
    "Inspection tests": TestGroup(("tests/inspection/test_on_device.py",), "cuda"),
    "NaN origin tests": TestGroup(("tests/nan_origin/test_on_device.py",), "cuda"),
    "Media tests": TestGroup(("tests/media/test_libraries.py",), "cuda"),
}
# A test may be skipped only for a reason that begins like this.
HARMLESS_SKIPS = ("With a GPU", "It needs two CUDA devices")

FIND_PACKAGES = """
import importlib.util, sys
missing = [name for name in sys.argv[1:] if importlib.util.find_spec(name) is None]
sys.exit(f"This Python lacks {', '.join(missing)}." if missing else 0)
"""
FIND_GPU = """
import shutil, sys, torch
if not torch.cuda.is_available():
    sys.exit(f"There is no CUDA device that torch {torch.__version__} can use.")
if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
    sys.exit("nvidia-smi is not on PATH, so the tests would only interpret Triton's programs.")
print(f"{torch.cuda.device_count()} of {torch.cuda.get_device_name()}, with torch {torch.__version__}.")
"""


class Verdict(NamedTuple):
    title: str
    has_passed: bool
    detail: str


class Run(NamedTuple):
    status: int | None  # It is None if the time ran out.
    output: str

    def judge(self, title: str) -> Verdict:
        if self.status is None:
            return Verdict(title, False, "It ran out of time.")
        return Verdict(title, self.status == 0, self.output.strip().rpartition("\n")[2])


class Report:
    """Runs commands, and saves what is known after each, in case the machine is taken away."""

    def __init__(self, file: Path, variables: Mapping[str, str]) -> None:
        self.file = file
        self.verdicts: list[Verdict] = []
        self._variables = variables
        self._logs: list[str] = []
        self._deadline = time.monotonic() + TOTAL_SECONDS

    def run(self, title: str, seconds: float, *arguments: str | Path) -> Run:
        """Run Python with these arguments, for at most `seconds`, and never beyond the total time."""
        print(f"{title} ...", flush=True)
        start = time.monotonic()
        status = None
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self._variables,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(min(seconds, self._deadline - start))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read().decode(errors="replace")
        self._logs.append(f"===== {title}, {time.monotonic() - start:.0f} s =====\n{output}")
        return Run(status, output)

    def add(self, *verdicts: Verdict) -> None:
        self.verdicts += verdicts
        self.save("UNFINISHED")

    def save(self, headline: str) -> str:
        """Write the file, and return its summary."""
        lines = [
            f"{'ok' if has_passed else 'FAILED':<8}{title:<18}{detail}".rstrip()
            for title, has_passed, detail in self.verdicts
        ]
        summary = "\n".join([headline, *lines])
        self.file.write_text("\n\n".join([summary, *self._logs]), encoding="utf-8")
        return summary


def run_pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode:
        sys.exit("The download failed; pip says why above.")


def download(python_version: str, machine: str) -> None:
    """Fill `WHEELS` with dashtrain, its dependencies and pytest, for Linux with that Python."""
    shutil.rmtree(WHEELS, ignore_errors=True)
    run_pip("wheel", "--no-deps", "--wheel-dir", WHEELS, ROOT, *WITHOUT_WHEELS)
    options = ["--only-binary", ":all:", "--python-version", python_version]
    options += [f"--platform={platform}_{machine}" for platform in PLATFORMS]
    run_pip("download", "--dest", WHEELS, *options, *WHEELS.iterdir(), *TEST_TOOLS)
    for name in (*PACKAGES, "pip", "setuptools"):  # The machine's own versions fit its torch.
        for wheel in WHEELS.glob(f"{name}-*"):
            wheel.unlink()
    megabytes = sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 1e6
    print(f"Copy this clone to the GPU's machine, together with {WHEELS} ({megabytes:.0f} MB).")


def install_wheels(report: Report, packages: Path) -> Verdict:
    if wheels := sorted(WHEELS.glob("*.whl")):
        options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--root-user-action=ignore"]
        run = report.run(
            "Wheels", SETUP_SECONDS, "-m", "pip", "install", "-q", *options, "-t", packages, *wheels
        )
        if run.status != 0:
            return run.judge("Wheels")
    imports = "import dashtrain.dashboard.app, dashtrain.cli, pytest, pytest_timeout, xdist"
    verdict = report.run("Dependencies", SETUP_SECONDS, "-c", imports).judge("Dependencies")
    if verdict.has_passed:
        return verdict
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    cure = f"Run this script with --download {version} where there is a network, and bring {WHEELS.name}."
    return verdict._replace(detail=f"{verdict.detail}. {cure}")


def judge_benchmark(run: Run) -> Verdict:
    verdict = run.judge("Benchmark")
    targets = [" ".join(line.split()) for line in run.output.splitlines() if "(target " in line]
    is_complete = verdict.has_passed and len(targets) == TARGET_LINES
    headline = "All targets were measured." if is_complete else verdict.detail.strip()
    return Verdict(verdict.title, is_complete, "\n          ".join([headline, *targets]))


def judge_tests(results: Path, *, has_gpu: bool) -> list[Verdict]:
    """Judge each group by pytest's results. A test that was skipped has not passed."""
    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    verdicts = []
    for title, group in TESTS.items():
        own_cases = [case for case in cases if case.get("file", "").startswith(group.paths)]
        verdicts.append(judge_group(title, own_cases, has_gpu=has_gpu))
    return verdicts


def judge_group(title: str, cases: Sequence[ElementTree.Element], *, has_gpu: bool) -> Verdict:
    passed, failed, reasons = [], [], []
    for case in cases:
        if case.find("failure") is not None or case.find("error") is not None:
            failed.append(case)
        elif (skip := case.find("skipped")) is not None:
            reasons.append(skip.get("message", ""))
        else:
            passed.append(case)
    detail = f"{len(passed)} passed, {len(failed)} failed, {len(reasons)} skipped."
    detail += "".join(f" Skipped: {reason}" for reason in sorted(set(reasons)))
    has_used_gpu = has_gpu and any(TESTS[title].word in case.get("name", "") for case in passed)
    if not has_used_gpu:
        detail += " None passed on CUDA."
    lacks_tests = any(not reason.startswith(HARMLESS_SKIPS) for reason in reasons)
    return Verdict(title, has_used_gpu and not failed and not lacks_tests, detail)


def run_all(folder: Path, scratch: Path) -> bool:
    """Run every part, even after a failure, because time on such a machine is scarce."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("DASHTRAIN_")}
    variables.pop("TRITON_INTERPRET", None)
    paths = [str(ROOT), str(scratch / "packages"), os.environ.get("PYTHONPATH", "")]
    variables |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    variables |= {"DASHTRAIN_STORE": str(scratch / "store.db"), "DASHTRAIN_SPOOL": str(scratch / "spool")}
    variables |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {"WANDB_DIR": str(scratch)}
    report = Report(folder / "report.txt", variables)

    report.add(install_wheels(report, scratch / "packages"))
    report.add(report.run("Packages", SETUP_SECONDS, "-c", FIND_PACKAGES, *PACKAGES).judge("Packages"))
    gpu = report.run("GPU", SETUP_SECONDS, "-c", FIND_GPU).judge("GPU")
    report.add(gpu)
    doctor = [
        "-m",
        "dashtrain",
        "doctor",
        "--device",
        "cuda",
        "--port",
        "0",
        "--timeout",
        str(DOCTOR_SECONDS),
    ]
    report.add(report.run("Doctor", DOCTOR_SECONDS, *doctor).judge("Doctor"))
    report.add(
        judge_benchmark(report.run("Benchmark", BENCHMARK_SECONDS, "-m", "benchmarks.gpu", "1", scratch))
    )

    results = scratch / "results.xml"
    options = ["-v", "--tb=short", "--timeout=120", "-p", "no:dash", "-p", "no:cacheprovider"]
    options += ["--continue-on-collection-errors", f"--junit-xml={results}", "-o", "junit_family=legacy"]
    options += ["-n", str(min(len(os.sched_getaffinity(0)) // 2, MAX_WORKERS))]
    test_paths = [path for group in TESTS.values() for path in group.paths]
    tests = report.run("Tests", TOTAL_SECONDS, "-m", "pytest", *options, *test_paths)
    report.add(tests.judge("pytest"), *judge_tests(results, has_gpu=gpu.has_passed))

    has_passed = all(verdict.has_passed for verdict in report.verdicts)
    print(f"\n{report.save('PASSED' if has_passed else 'FAILED')}\n\nThe whole report is in {report.file}.")
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("folder", nargs="?", type=Path, metavar="FOLDER", help="where the report goes")
    task.add_argument("--download", metavar="VERSION", help="download wheels for this version of Python")
    parser.add_argument("--machine", default="x86_64", help="the processor for --download, such as aarch64")
    arguments = parser.parse_args()
    if arguments.download:
        download(arguments.download, arguments.machine)
        return
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if run_all(arguments.folder.resolve(), Path(scratch)) else 1)


if __name__ == "__main__":
    main()
