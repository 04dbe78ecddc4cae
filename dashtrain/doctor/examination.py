"""Puts the checks in order, and skips those that cannot run."""

import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from dashtrain.doctor.results import Result
from dashtrain.doctor.worker import Worker
from dashtrain.settings import choose_store, is_url

# With these, the checks' own small jobs would reach the user's store, webhook or other ranks.
_JOB_VARIABLES = ("DASHTRAIN_", "TORCHELASTIC_", "SLURM_", "OMPI_", "RANK", "LOCAL_RANK", "WORLD_SIZE")


class Options(NamedTuple):
    """What the user has passed to the command. None stands for the default."""

    store: str | None
    host: str | None
    port: str | None
    device: str | None
    timeout_seconds: float  # For each check.


def examine(options: Options) -> Generator[tuple[str, Result], None, None]:
    """Yield the title and the result of each check, as soon as it has run."""
    yield from _examine_places(options)
    with tempfile.TemporaryDirectory(prefix="dashtrain-doctor-", ignore_cleanup_errors=True) as folder:
        yield from _examine_device(options, Path(folder))


def _examine_places(options: Options) -> Iterator[tuple[str, Result]]:
    """These checks see the user's own variables, as a job would."""
    store = str(choose_store(options.store))
    seconds = options.timeout_seconds
    with closing(Worker(os.environ)) as worker:
        yield "Variables", worker.run("dashtrain.doctor.variables:check_variables", seconds)
        if is_url(store):
            yield (
                "Store",
                Result("skipped", "The store is a server. Run this command there to check its file."),
            )
            yield "Server", worker.run("dashtrain.doctor.addresses:check_server", seconds, url=store)
        else:
            yield "Store", worker.run("dashtrain.doctor.storage:check_store", seconds, store=store)
            address = {"host": options.host, "port": options.port}
            yield "Dashboard", worker.run("dashtrain.doctor.addresses:check_port", seconds, **address)


def _examine_device(options: Options, folder: Path) -> Iterator[tuple[str, Result]]:
    """These checks record only into `folder`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
    environment |= {
        "DASHTRAIN_STORE": str(folder / "doctor.db"),
        "DASHTRAIN_SPOOL": str(folder / "spool"),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # Without it, cuBLAS is not deterministic.
        "OMP_NUM_THREADS": "1",  # On a busy machine, several threads would mostly wait for each other.
    }
    with closing(Worker(environment)) as worker:

        def run(check: str, **arguments: object) -> Result:
            return worker.run(f"dashtrain.doctor.{check}", options.timeout_seconds, **arguments)

        torch_result = run("devices:check_torch", wanted=options.device)
        yield "PyTorch", torch_result
        device = torch_result.device
        host = "cpu" if device else None  # Without torch, the host's kernels are checked on NumPy's arrays.
        yield "Plain CPU kernel", run("kernels:check_plain_kernel", device=host)
        yield "Fast CPU kernel", run("kernels:check_fast_kernel", device=host)
        if device is None:
            for title in ("GPU kernels", "Same training", "Overhead"):
                yield title, Result("skipped", "It needs a working PyTorch.")
            return
        if device == "cpu":
            yield "GPU kernels", Result("skipped", "The device is the CPU.")
        else:
            yield "Plain GPU kernel", run("kernels:check_plain_kernel", device=device)
            yield "Fast GPU kernel", run("kernels:check_fast_kernel", device=device)
        yield "Same training", run("training:check_same_training", device=device)
        yield "Overhead", run("overhead:check_overhead", device=device)
