"""The pages of a 1,000-layer model in a real Chromium, and the server's memory."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from selenium import webdriver
from selenium.webdriver.chrome.service import Service

from benchmarks import stores
from benchmarks.measuring import arguments, show

# A page is usable when each of its charts is drawn, and on the model page the graph too.
_USABLE = """
    const charts = [...document.querySelectorAll('.plot')], graph = document.querySelector('#graph');
    return (charts.length > 0 || document.querySelector('#page .empty') !== null)
        && charts.every(chart => chart.querySelector('.main-svg .cartesianlayer .xtick'))
        && (!graph || !charts.length || graph._cyreg.cy.nodes().length > 0)"""
_LARGEST_ANSWER = """return Math.max(...performance.getEntriesByType('resource')
    .filter(each => each.name.includes('_dash-update')).map(each => each.encodedBodySize))"""
_DATA_ARRIVED = """return performance.getEntriesByType('resource')
    .filter(each => each.name.includes('_dash-update'))
    .sort((a, b) => b.encodedBodySize - a.encodedBodySize)[0].responseEnd"""


def chromium(driver: str) -> Any:
    options = webdriver.ChromeOptions()
    for switch in (
        "headless=new",
        "disable-gpu",
        "disable-background-networking",
        "disable-component-update",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{switch}")
    options.add_argument("--window-size=1440,1000")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, Service(driver))


def seconds_until_usable(browser: Any, address: str) -> float:
    browser.get("about:blank")
    start = time.perf_counter()
    browser.get(address)
    while not browser.execute_script(_USABLE):
        assert time.perf_counter() < start + 120, f"{address} never became usable."
        time.sleep(0.03)
    return time.perf_counter() - start


@contextmanager
def serving(*paths: Path) -> Iterator[tuple[str, int]]:
    """Give the address and the process id of a new server."""
    command = [sys.executable, "-m", "dashtrain", *map(str, paths), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield "/".join(server.stdout.readline().split()[-1].split("/")[:3]), server.pid
        finally:
            server.terminate()


def main() -> None:
    scale, _ = arguments()
    if not (driver := shutil.which("chromedriver")):
        print("  Skipped: chromedriver is not on PATH.")
        return
    layers = round(1000 * scale)
    model = stores.long_history(layers, 200)
    with chromium(driver) as browser:
        with serving(model) as (origin, _process):
            pages(browser, origin, layers)
        if "--only-pages" in sys.argv:  # At ten times the size, the other stores take 15 GB.
            return
        long_histories = [
            stores.long_curve(round(1e6 * scale)),
            stores.long_history(300, round(5000 * scale)),
            stores.many_sessions(round(2000 * scale)),
        ]
        with serving(*long_histories) as (origin, process):
            show("server memory, with every long history in view", memory(browser, origin, process), "MB")


def pages(browser: Any, origin: str, layers: int) -> None:
    for page in ("overview", "model", "system"):
        # The first load fills the browser's cache, and the server's cache of the values that it has read.
        # A different address each time makes the server build the page again.
        times = [seconds_until_usable(browser, f"{origin}/train/{page}?n={number}") for number in range(4)]
        show(f"{page}, {layers:,} layers: usable after", statistics.median(times[1:]), "s")
        show("  of which until its data had arrived", browser.execute_script(_DATA_ARRIVED) / 1000, "s")
        show("  its largest answer", browser.execute_script(_LARGEST_ANSWER) / 1000, "kB")
        if page == "model":  # The overview has filled the browser's cache by now.
            show("  usable after, when the server reads that layer for the first time", times[0], "s")


def memory(browser: Any, origin: str, process: int) -> float:
    most = 0
    for session in ("session0", "curve", "deep"):
        for page in ("overview", "model"):
            for steps in ("", "100-4000", "100-20000"):
                seconds_until_usable(browser, f"{origin}/train/{page}?session={session}&steps={steps}")
                most = max(most, psutil.Process(process).memory_info().rss)
    return most / 1e6


if __name__ == "__main__":
    main()
