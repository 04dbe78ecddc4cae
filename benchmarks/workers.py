"""The workers page for a large simulated job, through the whole of Flask and Dash."""

from benchmarks import stores
from benchmarks.measuring import arguments, show
from benchmarks.server import Viewer, first_request

WORKERS = 256


def main() -> None:
    steps = round(10_000 * arguments()[0])
    path = stores.many_workers(WORKERS, steps)
    show(f"the workers page, {WORKERS} workers, {steps:,} steps", first_request(path, "workers"), "ms")
    zoom = f"?steps={steps // 2}-{steps}"
    show("  zoomed to the second half", first_request(path, "workers", zoom), "ms")
    show("  the overview, with the same findings", first_request(path, "overview"), "ms")
    (viewer := Viewer([path])).poll("workers", "")
    show("  the answer", len(viewer.answer.data) / 1e3, "kB")
    show("  workers blamed, of the one that is slow", viewer.answer.text.count("holds the others up, since"))


if __name__ == "__main__":
    main()
