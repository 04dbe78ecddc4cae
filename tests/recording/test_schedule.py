import numpy as np
import pytest

from dashtrain import DashtrainError, StatsConfig, TensorConfig
from dashtrain.recording.reports.schedule import Schedule


def simulate(steps, step_seconds, report_seconds, first=0, background=0, **options):
    """Return the steps that get a report. `background` is the writer thread's seconds for each report."""
    now = 0.0
    reported = []
    schedule = Schedule(StatsConfig(**options), first, clock=lambda: now)
    for step in range(first, first + steps):
        now += step_seconds
        if schedule.due(step):
            now += report_seconds
            schedule.spend(step, report_seconds)
            schedule.reported(step, background * (len(reported) + 1))
            assert schedule.due(step)
            reported.append(step)
    return reported


def test_a_short_job_is_dense():
    assert simulate(100, 0.001, 0.01) == list(range(0, 100, 10))


@pytest.mark.parametrize(("overhead", "interval"), [(0.02, 640), (0.2, 80)])
def test_after_the_allowance_the_interval_is_the_smallest_within_budget(overhead, interval):
    reported = simulate(10_000, 0.1, 0.25, overhead=overhead)
    assert reported[:5] == list(range(0, 50, 10))
    assert [step for step in reported if step >= 8000] == [
        step for step in range(8000, 10_000) if step % interval == 0
    ]


def longest_gap(reported, last_step):
    return np.diff([*reported, last_step]).max()


@pytest.mark.parametrize("step_seconds", [0.0005, 0.005, 0.05, 5])
@pytest.mark.parametrize("steps_per_report", [0.1, 1, 4, 15])
@pytest.mark.parametrize("first", [0, 50_003])
def test_on_a_machine_of_any_speed_no_gap_exceeds_a_tenth_of_the_job(step_seconds, steps_per_report, first):
    reported = simulate(4000, step_seconds, steps_per_report * step_seconds, first)
    assert longest_gap(reported, first + 3999) <= 400


@pytest.mark.parametrize("steps", [100, 250, 999, 3000])
def test_a_job_of_any_length_is_covered_if_reports_are_cheaper_than_half_a_step(steps):
    assert longest_gap(simulate(steps, 10, 4), steps - 1) <= steps / 10


@pytest.mark.parametrize("step_seconds", [0.001, 0.1, 10])
@pytest.mark.parametrize("steps_per_report", [0.1, 1, 5, 30])
@pytest.mark.parametrize("steps", [300, 5000])
def test_covering_a_short_job_costs_at_most_five_times_the_budget(step_seconds, steps_per_report, steps):
    report_seconds = steps_per_report * step_seconds
    reported = simulate(steps, step_seconds, report_seconds)
    optional = set(reported) - {0, 10, 40, 160, 640, 2560}
    job_seconds = steps * step_seconds + len(reported) * report_seconds
    assert len(optional) * report_seconds <= 2 + 0.05 * job_seconds


def test_reports_go_on_whatever_they_cost():
    assert simulate(20_000, 0.001, 100) == [0, 10, 40, 160, 640, 2560, 10_240]


def test_a_few_slow_reports_at_the_start_do_not_decide_the_job():
    now = 0.0
    reported = []
    schedule = Schedule(StatsConfig(), 0, clock=lambda: now)
    for step in range(4000):
        now += 0.002
        if schedule.due(step):
            seconds = 1.5 if len(reported) < 2 else 0.004
            now += seconds
            schedule.spend(step, seconds)
            schedule.reported(step)
            reported.append(step)
    assert longest_gap(reported, 3999) <= 400


def test_what_reports_cost_the_writer_thread_counts_too():
    alone = simulate(100_000, 0.1, 0.25, overhead=0.04)
    with_writer = simulate(100_000, 0.1, 0.25, background=0.25, overhead=0.04)
    assert with_writer[-1] - with_writer[-2] == 2 * (alone[-1] - alone[-2])


def test_the_allowance_is_paid_back():
    assert len(simulate(20_000, 0.02, 0.01)) * 0.01 < 0.01 * 20_000 * 0.02


@pytest.mark.parametrize(("seconds", "share"), [(60, 0.01), (300, 0.004)])
def test_cheap_reports_take_a_small_share_of_a_job_of_a_few_minutes(seconds, share):
    steps = round(seconds / 0.025)
    reported = simulate(steps, 0.025, 0.005)
    assert len(reported) * 0.005 < share * seconds
    assert longest_gap(reported, steps - 1) <= steps / 10


def test_a_million_steps_give_some_thousands_of_reports():
    assert 3000 < len(simulate(1_000_000, 1, 1e-6)) < 6000


def test_a_resumed_job_reports_its_first_step_and_then_multiples():
    assert simulate(20, 1, 0, first=25) == [25, 30, 40]


def test_a_fixed_interval_ignores_the_cost():
    assert simulate(10, 0.001, 100, every=3) == [0, 3, 6, 9]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((StatsConfig, {"every": value}) for value in (0, 2.5, "often", True)),
        *((StatsConfig, {"overhead": value}) for value in (0, 5, float("nan"))),
        *((StatsConfig, options) for options in ({"memory": "no"}, {"gradients": False}, {"include": [1]})),
        *((TensorConfig, options) for options in ({"bins": 0}, {"bins": 1001}, {"mean": 1})),
    ],
)
def test_a_wrong_option_is_named(kind, options):
    with pytest.raises(DashtrainError, match=f"{next(iter(options))} must be"):
        kind(**options)
