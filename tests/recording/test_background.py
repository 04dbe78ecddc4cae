"""What a job pays besides its steps. Each gain is guarded by a count."""

import gc
import weakref
from itertools import pairwise
from types import SimpleNamespace

import pytest

import dashtrain
from dashtrain.recording.delivery import pacing
from dashtrain.recording.delivery.pacing import MAX_HELD_VALUES, MAX_SECONDS_BETWEEN_BATCHES, Pacer
from dashtrain.recording.process import system
from dashtrain.recording.writer import Writer
from dashtrain.startup.collector import loading_modules
from tests.helpers import eventually, rows, run_script


def list_sending_times(period, seconds, queued_values=1):
    """The rounds that send a batch, in a job that takes steps all the time. Each round is a little late."""
    pacer = Pacer()
    times = []
    for number in range(int(seconds / period)):
        now = 1000 + number * (period + 0.005)
        if not pacer.may_hold(now, period, queued_values):
            pacer.note_release(now)
            times.append(now - 1000)
    return times


@pytest.mark.parametrize("period", [0.4, 0.9])
def test_the_first_values_go_at_once_and_later_ones_within_the_limit(period):
    times = list_sending_times(period, 60)
    assert times[:3] == pytest.approx([0, period, 2 * period], abs=0.02)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert max(gaps) <= MAX_SECONDS_BETWEEN_BATCHES + 0.1
    assert len(times) <= 40


@pytest.mark.parametrize(("period", "queued_values"), [(0.4, MAX_HELD_VALUES), (1.5, 1), (6, 1)])
def test_no_round_is_left_out_with_a_long_queue_or_a_servers_pause(period, queued_values):
    assert len(list_sending_times(period, 60, queued_values)) == int(60 / period)


def test_system_samples_keep_their_period_however_the_batches_fall(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, process_time=float, thread_time=float)
    monkeypatch.setattr(system, "time", fake_time)
    stats = dashtrain.StatsConfig(performance=False, garbage_collection=False)
    for gaps in ([0.4] * 100, [2.01, 1.99] * 10, [1.8] * 22):
        probe = system.SystemProbe(stats)
        samples = 0
        for gap in gaps:
            samples += bool(probe.read(clock.now))
            clock.now += gap
        assert 18 <= samples <= 20


@pytest.mark.slow
def test_records_wait_only_while_the_job_takes_steps(monkeypatch):
    """The test takes the steps between the writer's rounds, so the machine's speed does not matter."""
    monkeypatch.setattr("dashtrain.transport.writers.file.SECONDS_BETWEEN_BATCHES", 0.01)
    monkeypatch.setattr(pacing.Pacer, "may_hold", lambda *_: True)
    session = dashtrain.init(id="s")
    session.flush()
    write = Writer._write
    stored_counts = []

    def count_stored():
        return len(rows(dashtrain.read().scalars("s")))

    def step_and_write(writer, status, *, urgent):
        if writer is session._run.recorder.writer and len(stored_counts) < 5:
            eventually(lambda: writer.delivery.is_caught_up)
            session.log(loss=1)
            write(writer, status, urgent=urgent)
            stored_counts.append(count_stored())
        else:
            write(writer, status, urgent=urgent)

    monkeypatch.setattr(Writer, "_write", step_and_write)
    eventually(lambda: len(stored_counts) == 5 and count_stored() == 5)
    assert stored_counts == [0] * 5
    session.finish()


@pytest.mark.slow
def test_a_job_that_creates_a_store_loads_little():
    output, _ = run_script("""
        import gc, sys
        import numpy
        collections = []
        gc.callbacks.append(lambda phase, info: phase == "stop" and collections.append(info["generation"]))
        import dashtrain
        session = dashtrain.init()
        assert gc.isenabled() and 2 not in collections and len(collections) < 20, collections
        session.log(loss=1)
        session.finish()
        print(*sys.modules)
    """)
    unused = {"sqlite_utils", "pandas", "click", "dashtrain.query", "dashtrain.store.catalog"}
    assert not unused & set(output.split())


class Cycle:
    def __init__(self):
        self.itself = self


def test_loading_modules_frees_the_jobs_young_garbage_first():
    gc.collect(1)
    reference = weakref.ref(Cycle())
    with loading_modules():
        assert not gc.isenabled()
    assert reference() is None
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize(("change", "undo"), [(gc.disable, gc.enable), (gc.freeze, gc.unfreeze)])
def test_loading_modules_leaves_a_collector_that_the_job_manages(change, undo):
    change()
    try:
        before = gc.isenabled(), gc.get_freeze_count() > 0
        with pytest.raises(ImportError), loading_modules():
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == before
    finally:
        undo()
