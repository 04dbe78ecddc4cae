"""Measures what watching adds to a step, and says how much of that figure is noise."""

import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import dashtrain
from dashtrain.doctor.job import Job
from dashtrain.doctor.results import REPORT_IT, Result

# The lowest and the highest of six rounds enclose the true median with a probability of 97%.
ROUNDS = 6
MIN_ROUNDS = 3
BUDGET_SECONDS = 12.0  # No further round begins after this time.
_WARM_UP_STEPS = 4  # A job's first steps are inspected closely.
_TIMED_STEPS = 30
# Noise only ever makes a step slower. So the check fails only if even the fastest watched step is this much
# slower than a typical step without watching.
FAILING_FACTOR = 1.5
FAILING_EXTRA_SECONDS = 0.002


class Round(NamedTuple):
    """The seconds of each step of two short jobs that ran one after the other."""

    plain: Sequence[float]
    watched: Sequence[float]
    reports: Sequence[float]  # The seconds of each report of the watched job.


def check_overhead(device: str) -> Result:
    """Time short jobs with the default settings and without dashtrain, in turn."""
    rounds: list[Round] = []
    deadline = time.monotonic() + BUDGET_SECONDS
    while len(rounds) < ROUNDS and time.monotonic() < deadline:
        # The order changes, so that a machine that becomes slower or faster favours neither job.
        if len(rounds) % 2:
            watched, reports = _time_watched_job(device)
            plain = _time_steps(Job(device))
        else:
            plain = _time_steps(Job(device))
            watched, reports = _time_watched_job(device)
        rounds.append(Round(plain, watched, reports))
    return judge(rounds)


def judge(rounds: Sequence[Round]) -> Result:
    """Put the rounds' times into words."""
    if len(rounds) < MIN_ROUNDS:
        return Result("skipped", "The machine is too busy for a measurement.", "Try again when it is quiet.")
    step = median(median(each.plain) for each in rounds)
    extras = [median(each.watched) - median(each.plain) for each in rounds]
    extra = median(extras)
    ordinary_step = f"an ordinary step of {1000 * step:.1f} ms"
    if min(extras) > 0:
        detail = f"Watching adds {1000 * extra:.2f} ms ({extra / step:.1%}) to {ordinary_step}."
    else:
        detail = f"What watching adds to {ordinary_step} is within this machine's noise."
    detail += f" The {len(rounds)} rounds gave {1000 * min(extras):.2f} to {1000 * max(extras):.2f} ms."
    if reports := [seconds for each in rounds for seconds in each.reports]:
        detail += f" A report takes {1000 * median(reports):.1f} ms, and a long job makes few of them."
    fastest_watched = min(min(each.watched) for each in rounds)
    slowest_plain = max(median(each.plain) for each in rounds)
    if fastest_watched > FAILING_FACTOR * slowest_plain + FAILING_EXTRA_SECONDS:
        return Result("failed", f"{detail} Every watched step was far slower than it should be.", REPORT_IT)
    return Result("ok", detail)


def _time_watched_job(device: str) -> tuple[list[float], list[float]]:
    job = Job(device)
    with job.watch() as session:
        steps = _time_steps(job)
    return steps, dashtrain.read().reports(session.id)["cost"].tolist()


def _time_steps(job: Job) -> list[float]:
    seconds = []
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        start = time.perf_counter()
        job.take_step()
        job.wait_for_device()
        seconds.append(time.perf_counter() - start)
    return seconds[_WARM_UP_STEPS:]
