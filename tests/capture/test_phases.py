import contextlib
import gc
import itertools
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dashtrain
from dashtrain.core.spans import SPAN
from dashtrain.errors import DashtrainWarning
from dashtrain.recording.faults import Faults
from dashtrain.recording.steps import StepClock
from dashtrain.recording.timing.timeline import Timeline
from tests.helpers import finished, rows
from tests.training import module, train, watched


class Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        time.sleep(0.02)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.04)
        return gradient


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        time.sleep(0.01)


def slowly(count, seconds):
    for _ in range(count):
        time.sleep(seconds)
        yield torch.randn(8, 4), None


def seconds(session, step):
    spans = rows(dashtrain.read().spans(session.id), step=step)
    return {
        name: sum(row["duration"] for row in spans if row["name"] == name)
        for name in {row["name"] for row in spans}
    }


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("every", [1, 1000])
def test_each_phase_of_each_step_gets_its_own_time(every, passes):
    net = module(lambda self, x: Pause.apply(self.fc(x)), fc=nn.Linear(4, 2))
    model, optimizer, session = watched(net, SlowSGD, dashtrain.StatsConfig(every=every))
    for index, (x, _) in enumerate(session.timed(slowly(4 * passes, 0.03)), 1):
        model(x).sum().backward()
        if not index % passes:
            optimizer.step()
            with torch.no_grad(), session.span("evaluate"):
                model(x)
    spans = finished(session).spans(session.id)
    wanted = {"data": 0.03 * passes, "forward": 0.02 * passes, "backward": 0.04 * passes, "optimizer": 0.01}
    for step in (1, 2, 3):
        durations = seconds(session, step)
        assert all(durations[name] >= 0.99 * least for name, least in wanted.items()), durations
        assert sum(durations[name] for name in (*wanted, "evaluate")) <= durations["step"] * 1.001
    assert [(row["step"], row["examples"]) for row in rows(spans, name="step")] == [
        (at, 8 * passes) for at in range(4)
    ]


def test_a_checkpointed_block_is_not_a_second_forward_pass():
    net = module(
        lambda self, x: checkpoint(self.fc, x, use_reentrant=False),
        fc=nn.Sequential(nn.Linear(4, 2), nn.Tanh()),
    )
    model, optimizer, session = watched(net)
    train(model, optimizer, steps=3)
    names = [row["name"] for row in rows(finished(session).spans(session.id), step=2)]
    assert names == ["step", "forward", "backward", "optimizer"]


def test_with_performance_off_nothing_is_timed():
    model, optimizer, session = watched(stats=dashtrain.StatsConfig(performance=False))
    train(model, optimizer, steps=2)
    assert len(finished(session).spans(session.id)["name"]) == 0


def test_a_timed_loader_behaves_like_the_loader_and_a_span_passes_errors_on():
    loader = torch.utils.data.DataLoader(torch.arange(10), batch_size=4)
    with dashtrain.init() as session:
        timed = session.timed(loader)
        assert (len(timed), timed.batch_size) == (3, 4)
        for _ in range(2):
            for batch in timed:
                session.log(loss=batch.sum())
        with pytest.raises(KeyError), session.span("fails"):
            raise KeyError
        with pytest.warns(DashtrainWarning, match="span's name"), session.span(3):
            pass
    spans = dashtrain.read().spans(session.id)
    assert [(row["step"], row["examples"]) for row in rows(spans, name="data")] == list(
        enumerate([4, 4, 2] * 2)
    )
    assert len(rows(spans, name="fails")) == 1


def test_on_a_device_the_times_come_from_events_that_only_the_writer_waits_for(monkeypatch):
    """The events are stand-ins, on a device that takes a second for whatever lies between two of them."""

    monkeypatch.setattr("dashtrain.recording.timing.marks.background_cuda_access", contextlib.nullcontext)
    ticks, waiters = itertools.count(), set()

    class Event:
        device = None

        def __init__(self):
            self.at = next(ticks)

        def synchronize(self):
            waiters.add(threading.current_thread().name)

        def elapsed_time(self, other):
            return 1000 * (other.at - self.at)

    with dashtrain.init() as session:
        timeline = session._recorder.timeline
        timeline.make_stamp = lambda: (time.perf_counter(), Event())
        timeline.start_marking()
        for step in range(2):
            timeline.begin_forward()
            timeline.end_forward()
            timeline.mark_backward()
            timeline.end_step(step, None)
    assert seconds(session, 1) == {"step": 3, "forward": 1, "backward": 1}
    first, second = rows(dashtrain.read().spans(session.id), name="step")
    assert second["start"] - first["start"] == pytest.approx(3)
    assert waiters == {"dashtrain-writer"}


def test_steps_that_wait_for_the_writer_do_not_burden_the_garbage_collector():
    timeline = Timeline(StepClock(0), Faults())
    timeline.start_marking()
    gc.collect()
    before = len(gc.get_objects())
    for step in range(2000):
        timeline.begin_forward()
        timeline.end_step(step, 8)
    gc.collect(0), gc.collect(1)
    assert len(gc.get_objects()) - before < 200
    assert len(timeline.take(0, urgent=True).packed) == 2 * 2000 * SPAN.itemsize
