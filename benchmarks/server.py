"""The dashboard's callbacks over long histories, through the whole of Flask and Dash, in one process."""

import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import dashtrain
from benchmarks import stores
from benchmarks.measuring import arguments, cpu_seconds, show
from dashtrain.dashboard.figures.base import StepAxis
from dashtrain.dashboard.figures.curves import scalar_figure
from dashtrain.dashboard.shell.polling import encode_json
from dashtrain.store.catalog import Catalog


def poll_body(callbacks: list[Any], page: str, search: str, seen: Any) -> dict[str, Any]:
    callback = next(each for each in callbacks if f"{page}-seen.data" in each["output"])
    outputs = [each.rsplit(".", 1) for each in callback["output"].strip(".").split("...")]
    return {
        "output": callback["output"],
        "outputs": [{"id": id, "property": name} for id, name in outputs],
        "inputs": [
            each | {"value": value} for each, value in zip(callback["inputs"], (1, search), strict=True)
        ],
        "state": [callback["state"][0] | {"value": seen}],
        "changedPropIds": [],
    }


class Viewer:
    """Asks for a page's contents as the browser does."""

    def __init__(self, paths: list[Path]) -> None:
        server = dashtrain.create_app(paths).server
        self.server_ms = 0.0  # The part of the last poll that was not spent in Flask's test client.
        serve = server.wsgi_app

        def serve_timed(*request: Any) -> Any:
            start = time.process_time()
            response = serve(*request)
            self.server_ms = 1e3 * (time.process_time() - start)
            return response

        server.wsgi_app = serve_timed
        self._client = server.test_client()
        self._callbacks = self._client.get("/_dash-dependencies").get_json()
        self.answer: Any = None
        self._seen: Any = None

    def poll(self, page: str, search: str, *, again: bool = False) -> float:
        """The CPU milliseconds that the answer took. `again` tells the server what it sent last."""
        self._seen = self._seen if again else None
        body = poll_body(self._callbacks, page, search, self._seen)
        start = time.process_time()
        self.answer = self._client.post("/_dash-update-component", json=body)
        elapsed = time.process_time() - start
        assert self.answer.status_code in (200, 204), self.answer.text
        if self.answer.status_code == 200 and self.answer.json["response"]:
            self._seen = self.answer.json["response"][f"{page}-seen"]["data"]
        return elapsed * 1e3


def first_request(path: Path, page: str, search: str = "") -> float:
    """To a new app each time, so that nothing is cached."""
    return statistics.median(Viewer([path]).poll(page, search) for _ in range(5))


def idle_poll(viewer: Viewer, page: str) -> float:
    time.sleep(2)  # Until the last write counts as settled.
    viewer.poll(page, "")
    return statistics.median(viewer.poll(page, "", again=True) for _ in range(21))


def chart_alone(path: Path, within: tuple[int, int]) -> float:
    """From opening the store to the figure's JSON."""

    def draw() -> None:
        with Catalog([path]).open("curve") as session:
            curve = session.worker().read_curve("scalar", "loss", buckets=512, within=within)
        encode_json(scalar_figure("loss", curve, StepAxis("", None, within), log=False, clip=True))

    return statistics.median(cpu_seconds(draw) for _ in range(5)) * 1e3


def loss_chart(points: int) -> None:
    path = stores.long_curve(points)
    widths = np.geomspace(100, points // 2, 18).astype(int).tolist()
    ranges = [(0, points), *((points // 3, points // 3 + width) for width in widths)]
    show(
        f"loss of {points:,} points, slowest of 19 zooms: the chart",
        max(chart_alone(path, each) for each in ranges),
        "ms",
    )
    show(
        "  the whole overview around it",
        max(first_request(path, "overview", f"?steps={a}-{b}") for a, b in ranges),
        "ms",
    )
    with Catalog([path]).open("curve") as session:
        served = session.worker().read_curve("scalar", "loss", buckets=512).steps
    show("  planted spikes and NaNs that are served, of 40", np.isin(stores.planted(points), served).sum())


def layer_pages(reports: int, folder: Path) -> None:
    path = stores.long_history(300, reports)
    zooms = [f"?steps=1000-{1000 + width}" for width in np.geomspace(500, 9 * reports, 8).astype(int)]
    for page in ("overview", "model"):
        show(f"{page}, 600 tensors, {reports:,} reports", first_request(path, page), "ms")
        show("  an idle poll", idle_poll(Viewer([path]), page), "ms")
        show("  the slowest of 8 zooms", max(first_request(path, page, zoom) for zoom in zooms), "ms")

    live = (
        Path(shutil.copy(path, folder)) if reports <= 5000 else path
    )  # The large one is used up, which also frees 15 GB.
    with Catalog([live]).open("deep") as session:
        count = len(session.worker().read_reports(["step"]))
    viewer = Viewer([live])
    for page in ("overview", "model"):
        viewer.poll(page, "")
        times: dict[int, list[float]] = {0: [], 1: [], 2: []}
        idle_server_times = []
        for _ in range(5):
            (records,) = stores.report_batches(300, range(count, count + 1))
            for case, news in enumerate((records[-1:], records[:1], [])):
                stores.write(live, "deep", [news], first_sequence=time.time_ns())
                times[case].append(viewer.poll(page, "", again=True))
            idle_server_times.append(viewer.server_ms)
            count += 1
        show(f"{page}: an idle poll, while the store is being written", statistics.median(times[2]), "ms")
        show("  without the test client's own work", statistics.median(idle_server_times), "ms")
        show(f"{page}: live, after new losses", statistics.median(times[0]), "ms")
        show(f"{page}: live, after a new report", statistics.median(times[1]), "ms")
    if live is path:
        path.unlink()


def session_list(count: int) -> None:
    path, process = stores.many_sessions(count), psutil.Process()
    before = len(process.open_files())
    show(f"the list of {count:,} sessions", first_request(path, "header"), "ms")
    show("  an idle poll beside them", idle_poll(Viewer([path]), "header"), "ms")
    show("  files left open", len(process.open_files()) - before)


def main() -> None:
    scale, folder = arguments()
    loss_chart(round(1_000_000 * scale))
    layer_pages(round(5000 * scale), folder)
    session_list(round(2000 * scale))


if __name__ == "__main__":
    main()
