"""What the benchmarks share: their arguments, timing, and printing."""

import resource
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def arguments() -> tuple[float, Path]:
    """The scale, and a folder that is deleted afterwards."""
    return float(sys.argv[1]), Path(sys.argv[2])


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all threads of this process."""
    start = time.process_time()
    work()
    return time.process_time() - start


def best_in_turn(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's least CPU time. They take turns, so that a change in the machine's speed meets all."""
    times = [{name: cpu_seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in works}


def show(what: str, value: float, unit: str = "") -> None:
    print(
        f"  {what:<66}{value:>10,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f} {unit}",
        flush=True,
    )


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )
