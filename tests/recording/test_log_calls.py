"""Sorting whole columns of calls gives what a loop over single values gives."""

import enum
import random

import pytest

from dashtrain.recording.faults import Faults
from dashtrain.recording.log_calls import LogCallSorter
from dashtrain.recording.values import ScalarReader


@pytest.mark.parametrize("seed", range(20))
def test_each_step_gets_the_mean_of_its_averaged_values_or_its_last_value(seed):
    rng = random.Random(seed)
    sorter = LogCallSorter(Faults())
    expected, found = {}, {}
    open_steps = {}  # By name: the step that is being averaged, and its values.
    step = time = 0
    for _ in range(12):
        advances = rng.choice([[1], [1, 2], [0, 1], [-1, 0, 1, 3]])
        modes = rng.choice([[True], [False], [True, False]])
        name_sets = rng.choice([["abc"], ["a", "bc"], ["ab", "ba", "a"]])
        has_counter = rng.random() < 0.2
        calls = []
        for _ in range(rng.randrange(1, 20)):
            time += 1
            averaged = rng.choice(modes)
            job_step = time if has_counter else None
            numbers = {name: float(rng.randrange(100)) for name in rng.choice(name_sets)}
            queued = [
                (lambda value=value: value) if rng.random() < 0.02 else value for value in numbers.values()
            ]
            calls.append((*numbers, *queued, step, time, averaged, job_step))
            for name, value in numbers.items():
                open_step, values = open_steps.get(name, (None, []))
                values = [*values, value] if averaged and open_step == step else [value]
                if averaged or open_step == step:
                    open_steps[name] = step, values
                expected[name, step] = time, sum(values) / len(values), job_step
            step = max(0, step + rng.choice(advances))
        step = max(0, step - rng.randrange(2))
        for record in sorter.make_records(calls):
            for own_step, own_time, value in zip(record.steps, record.times, record.values, strict=True):
                found[record.name, own_step] = own_time, value, (record.job_steps or {}).get(own_step)
        assert found == expected


def test_names_that_are_logged_together_share_their_steps():
    calls = [("a", "b", 1.0, 2.0, step, 5.0, True, None) for step in range(3)]
    first, second = LogCallSorter(Faults()).make_records(calls)
    assert first.steps is second.steps
    assert (first.values, second.values) == ([1.0] * 3, [2.0] * 3)


class Name(str, enum.Enum):  # noqa: UP042
    FIRST = "0"


@pytest.mark.parametrize("odd", [{}, {"0": 1}, {"0": {"inner": 1.0}}, {"bad \ud800": 1.0}, {Name.FIRST: 1.0}])
def test_a_large_mapping_is_read_like_its_single_entries(odd):
    reader = ScalarReader(Faults(), lambda _: None)
    reader.read({"0": 0.0})
    values = {str(index): float(index) for index in range(1, 20)} | odd
    expected = {}
    for name, value in values.items():
        expected |= reader.read({name: value})[0]
    numbers, _ = reader.read(values)
    assert numbers is not values
    assert [*map(repr, numbers.items())] == [*map(repr, expected.items())]
