"""The timeline turns marks into spans, and counts the spans that it has no room for."""

import random

import numpy as np
import pytest

from dashtrain.core.spans import OPTIMIZER, SPAN
from dashtrain.errors import DashtrainWarning
from dashtrain.recording.faults import Faults
from dashtrain.recording.steps import StepClock
from dashtrain.recording.timing import timeline as timeline_module
from dashtrain.recording.timing.timeline import Timeline


def mark_step(timeline, step):
    timeline.begin_forward()
    timeline.end_forward()
    timeline.mark_backward()
    timeline.begin(OPTIMIZER)
    timeline.end_step(step, examples=8)


def test_the_spans_of_steps_that_do_not_fit_the_queue_are_counted_as_dropped(monkeypatch):
    monkeypatch.setattr(timeline_module, "MAX_QUEUED", 2)
    faults = Faults()
    timeline = Timeline(StepClock(0), faults)
    timeline.start_marking()
    with pytest.warns(DashtrainWarning, match="faster than they can be stored") as caught:
        for step in range(5):
            mark_step(timeline, step)
    assert len(caught) == 1
    assert faults.dropped == 3 * 4  # Three steps, each with a span of its own and three phases.

    assert timeline.take(0.0, urgent=True) is not None
    mark_step(timeline, 5)
    assert faults.dropped == 3 * 4


@pytest.mark.parametrize("seed", range(5))
def test_the_spans_of_many_steps_are_those_of_each_mark(seed):
    generator = random.Random(seed)
    timeline = Timeline(StepClock(0), Faults())
    timeline.register_span_name("data")  # The user times this phase, so its marks give no span.
    times = [0.0]
    timeline.make_stamp = lambda: times[-1]
    timeline.start_marking()
    expected = []
    for step in range(50):
        step_start = times[-1]
        times.append(times[-1] + generator.randint(1, 9))
        for phase in generator.choices(["data", "forward", "optimizer", "other"], k=generator.randrange(5)):
            timeline.begin(phase)
            seconds = generator.randint(1, 9)
            times.append(times[-1] + seconds)
            if phase in ("forward", "optimizer"):
                expected.append((phase, step, seconds, -1))
        timeline.end_step(step, step or None)
        expected.append(("step", step, times[-1] - step_start, step or -1))
    record = timeline.take(0, urgent=True)
    spans = np.frombuffer(record.packed, SPAN)[["name", "step", "duration", "examples"]].tolist()
    assert sorted((record.names[name], *rest) for name, *rest in spans) == sorted(expected)
    assert sorted(record.names) == ["forward", "optimizer", "step"]
