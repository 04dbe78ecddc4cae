"""Decides which steps get a report."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dashtrain.recording.config import StatsConfig

# Regular reports may cost this much beyond their budget. So a short job gets many reports.
_DENSE_START_SECONDS = 0.4
# The reports that cover a job may cost this much beyond their budget, and so may those after a jump.
ALLOWANCE_SECONDS = 2.0
# The length of a job is unknown. So only this share of a remaining allowance is spread over as many steps
# as the job has taken so far. That way the allowance never runs out all at once.
_ALLOWANCE_PACE = 0.5
# So that the charts cover the whole job, the interval is at most the steps so far, divided by this number.
_MIN_INTERVALS_SO_FAR = 10
_COVERAGE_FACTOR = 5  # For that, a job that is still short may spend this many times its overhead budget.
# Whatever reports cost, the interval is at most this many times the steps so far. So they never stop, and a
# few reports that were slow by chance do not decide the rest of the job.
_MAX_INTERVAL_FACTOR = 4
BURST_STEPS = 12  # A burst is a run of consecutive reports, after the loss or the learning rate has jumped.
_MIN_INTERVAL_STEPS = 10
_MAX_INTERVALS_SO_FAR = 1000  # The interval doubles whenever the steps so far hold more intervals than this.
# These are shares of the overhead budget. The rest is for logging, the hooks on every step, and the writer.
_REPORT_SHARE = 0.25
_BURST_SHARE = 0.2
_RECENT_REPORTS = 3  # The cost of a report and the time of a step are estimated from this many reports.
_MIN_SECONDS = 1e-9


class _LastReport(NamedTuple):
    step: int
    time: float
    spent_seconds: float  # This is the cost of all reports up to and including this one.


class Schedule:
    """Chooses the interval between reports so that they cover the job, and their cost stays in its budget.

    The intervals are 10, 20, 40 and so on. Two workers with different intervals therefore both report at the
    longer interval, without having to communicate.
    """

    def __init__(self, stats: StatsConfig, first_step: int, clock: Callable[[], float] = time.perf_counter):
        self._fixed_interval = None if stats.every == "auto" else int(stats.every)
        self._overhead = stats.overhead
        self._first_step = first_step
        self._clock = clock
        self._start_time = clock()
        self._interval = _MIN_INTERVAL_STEPS
        self._spent_seconds = 0.0
        self._burst_seconds = 0.0
        self._burst = range(0)
        self._last: _LastReport | None = None
        self._report_costs: deque[float] = deque(maxlen=_RECENT_REPORTS)
        self._step_times: deque[float] = deque(maxlen=_RECENT_REPORTS)

    def due(self, step: int) -> bool:
        """Return whether this step gets a report."""
        if self._fixed_interval:
            return step % self._fixed_interval == 0
        if step == self._first_step or (self._last and step == self._last.step):
            return True
        return self._is_regular(step) or (step in self._burst and self._can_afford_burst())

    def burst(self, first: int, steps: int = BURST_STEPS) -> None:
        """Report these steps too, as long as the budget for bursts lasts. A fixed interval has no bursts."""
        self._burst = range(first, first + steps)

    def _can_afford_burst(self) -> bool:
        elapsed = self._clock() - self._start_time
        return self._burst_seconds < ALLOWANCE_SECONDS + self._overhead * _BURST_SHARE * elapsed

    def _is_regular(self, step: int) -> bool:
        interval = self._interval
        if step % interval != 0:
            return False
        while interval * _MAX_INTERVALS_SO_FAR < step:
            interval *= 2
        return step % interval == 0

    def spend(self, step: int, seconds: float) -> None:
        """Count the time that the report of this step cost the training thread."""
        self._spent_seconds += seconds
        if step in self._burst and not self._is_regular(step):
            self._burst_seconds += seconds

    def reported(self, step: int, writer_seconds: float = 0.0) -> None:
        """Choose the next interval, after this step has had its report.

        `writer_seconds` is the time that all reports so far have cost the writer thread.
        """
        if self._last and step <= self._last.step:
            return
        now = self._clock()
        last = self._last
        self._last = _LastReport(step, now, self._spent_seconds)
        if last is None:
            self._report_costs.append(self._spent_seconds)
            return
        cost = self._spent_seconds - last.spent_seconds
        training_seconds = max(now - last.time - cost, _MIN_SECONDS)
        self._report_costs.append(cost)
        self._step_times.append(training_seconds / (step - last.step))
        self._interval = self._choose_interval(max(step - self._first_step, 1), now, writer_seconds)

    def _choose_interval(self, steps_so_far: int, now: float, writer_seconds: float) -> int:
        # With medians, one pause for validation or one slow report does not set the interval.
        report_cost = statistics.median_low(self._report_costs)
        step_time = statistics.median_low(self._step_times)
        elapsed = now - self._start_time

        regular_budget = self._find_regular_budget(step_time, elapsed, writer_seconds)
        regular_budget += _pace(_DENSE_START_SECONDS - self._spent_seconds, steps_so_far)
        regular_interval = _find_affordable_interval(report_cost, regular_budget)

        coverage_share = self._overhead * _COVERAGE_FACTOR
        unspent_seconds = ALLOWANCE_SECONDS + coverage_share * elapsed - self._spent_seconds
        coverage_budget = coverage_share * step_time + _pace(unspent_seconds, steps_so_far)
        coverage_interval = _find_affordable_interval(report_cost, coverage_budget)
        while 2 * coverage_interval * _MIN_INTERVALS_SO_FAR <= steps_so_far:
            coverage_interval *= 2

        interval = min(regular_interval, coverage_interval)
        while interval > max(_MAX_INTERVAL_FACTOR * steps_so_far, _MIN_INTERVAL_STEPS):
            interval //= 2
        return interval

    def _find_regular_budget(self, step_time: float, elapsed: float, writer_seconds: float) -> float:
        """Return the seconds that reports may cost the training thread for each step, in the long run."""
        budget_share = self._overhead * _REPORT_SHARE
        total_seconds = self._spent_seconds + writer_seconds
        budget = budget_share * step_time
        if writer_seconds:
            budget *= self._spent_seconds / total_seconds
        if total_seconds > budget_share * elapsed:
            budget /= 2  # This lasts until all that was spent beyond the budget has been paid back.
        return budget


def _pace(unspent_seconds: float, steps_so_far: int) -> float:
    """Return how many of these seconds may be spent for each step."""
    return _ALLOWANCE_PACE * max(unspent_seconds, 0) / steps_so_far


def _find_affordable_interval(report_cost: float, budget_per_step: float) -> int:
    interval = _MIN_INTERVAL_STEPS
    while report_cost > budget_per_step * interval:
        interval *= 2
    return interval
