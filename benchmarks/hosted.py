"""A team's load on one server with sign-in, over loopback: jobs that send, and viewers that poll.

The jobs that the viewers look at are real sessions, whose reports are made beforehand. The others are
simulated. `HOSTED_SECONDS` changes the duration, which is five minutes, or two at more than the usual size.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import requests
from msgspec.structs import replace

import dashtrain
from benchmarks.measuring import arguments, show
from benchmarks.server import poll_body
from benchmarks.simulated_jobs import (
    NAMES,
    REPORT_STEPS,
    STATS,
    STEP_SECONDS,
    Outcome,
    SimulatedJob,
    Template,
    value_at,
)

JOBS, VIEWERS = 50, 10
START_SECONDS = 10  # The simulated jobs start one after another within this time.


def run_real_jobs(url: str, token: str, template: Template, steps: int) -> None:
    sessions = [dashtrain.init(id=f"job{job}", store=url, token=token, stats=STATS) for job in range(VIEWERS)]
    began = time.monotonic()
    for step in range(steps):
        time.sleep(max(began + step * STEP_SECONDS - time.monotonic(), 0))
        values = dict.fromkeys(NAMES, value_at(step))
        for job, session in enumerate(sessions):
            session.log(values, step=step)
            records = [] if step else list(template.graph)
            if (step + job) % REPORT_STEPS == 0:
                records.append(replace(template.report, step=step, time=time.time()))
            for record in records:
                assert session._recorder
                session._recorder.writer.put(lambda record=record: record)  # type: ignore[misc]
    with ThreadPoolExecutor(VIEWERS) as pool:
        list(pool.map(dashtrain.Session.finish, sessions))


def run_jobs(url: str, token: str, jobs: int, steps: int, folder: Path) -> tuple[list[Outcome], float]:
    """Returns what the simulated jobs have seen, and the share of one core that all jobs took."""
    warnings.simplefilter("ignore")  # What is lost is counted afterwards.
    template = Template(folder)
    began, cpu_before = time.time(), time.process_time()
    simulated = [
        SimulatedJob(template, job, steps, began + START_SECONDS * job / jobs) for job in range(VIEWERS, jobs)
    ]
    with ThreadPoolExecutor(jobs) as pool:
        running = [pool.submit(job.run, url, token) for job in simulated]
        run_real_jobs(url, token, template, steps)
    return [job.result() for job in running], (time.process_time() - cpu_before) / (time.time() - began)


def count_missing(store: Path, jobs: int, steps: int) -> int:
    """The values and reports that the store lacks, or has too many of."""
    reader, missing = dashtrain.read(store), 0
    for job in range(jobs):
        reports = len(range(-job % REPORT_STEPS, steps, REPORT_STEPS))
        missing += abs(steps * len(NAMES) - len(reader.scalars(f"job{job}")["step"]))
        missing += abs(reports - len(reader.reports(f"job{job}")["step"]))
    return missing


def view(url: str, token: str, viewer: int, stop: threading.Event) -> list[float]:
    """The header and a page, each second. Returns the milliseconds of each answer for the page."""
    client, times, seen = requests.Session(), [], dict[str, Any]()
    client.headers["Authorization"] = f"Bearer {token}"
    callbacks, page = (
        client.get(f"{url}/_dash-dependencies").json(),
        "model" if viewer % 5 == 4 else "overview",
    )
    due = time.monotonic() + viewer / VIEWERS
    while not stop.wait(max(due - time.monotonic(), 0)):
        for name in ("header", page):
            began = time.monotonic()
            answer = client.post(
                f"{url}/_dash-update-component",
                json=poll_body(callbacks, name, f"?session=job{viewer}", seen.get(name)),
            )
            answer.raise_for_status()
            if answer.status_code == 200 and (changed := answer.json()["response"]):
                seen[name] = changed[f"{name}-seen"]["data"]
        times.append(1e3 * (time.monotonic() - began))
        due = max(due + 1, time.monotonic())
    return times


def measure(jobs: int, seconds: float, folder: Path) -> None:
    store = folder / f"{jobs}.db"
    command = [sys.executable, "-m", "dashtrain", str(store), "--auth", "--port", "0"]
    steps, stop, memory = round(seconds / STEP_SECONDS), threading.Event(), []
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes,
        ThreadPoolExecutor(VIEWERS) as threads,
    ):
        try:
            assert server.stdout
            url, token = (server.stdout.readline().split()[-1].rstrip("/") for _ in range(2))
            process = psutil.Process(server.pid)
            work = processes.submit(run_jobs, url, token, jobs, steps, folder)
            viewers = [threads.submit(view, url, token, viewer, stop) for viewer in range(VIEWERS)]
            process.cpu_percent()
            while not work.done():
                time.sleep(1)
                memory.append(process.memory_info().rss / 1e6)
            stop.set()
            busy, (outcomes, jobs_share) = process.cpu_percent(), work.result()
            times = np.concatenate([each.result() for each in viewers])
        finally:
            stop.set()
            server.terminate()
    missing = count_missing(store, jobs, steps)
    show(f"{jobs} jobs, {VIEWERS} viewers, {seconds:g} s: values and reports not stored", missing)
    show("  page data, median", float(np.median(times)), "ms")
    show("  page data, 95th percentile", float(np.percentile(times, 95)), "ms")
    show(
        "  the highest age of a job's newest stored value", max(each.oldest_seconds for each in outcomes), "s"
    )
    show("  requests that a job had to repeat", sum(each.retries for each in outcomes))
    show("  the server's share of one core", busy, "%")
    show("  the jobs' share of one core", 100 * jobs_share, "%")
    for fifth, part in enumerate(np.array_split(memory, 5), 1):
        show(f"  the server's memory in fifth {fifth}", float(np.max(part)), "MB")


def main() -> None:
    scale, folder = arguments()
    seconds = float(os.environ.get("HOSTED_SECONDS", 300 if scale <= 1 else 120))
    measure(max(round(JOBS * scale), VIEWERS + 1), seconds, folder)


if __name__ == "__main__":
    main()
