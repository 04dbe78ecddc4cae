"""Batches that arrive together share a commit but not their fate, and pages do not wait for all of them."""

import gc
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import dashtrain
from dashtrain.core.records import Batch, Layout, Origin, Points, Report, TensorTable, pack_cells
from dashtrain.diagnosis import live
from dashtrain.errors import BatchRefused, StoreLocked
from dashtrain.server import ingest, pacing, work_lock
from dashtrain.server.ingest import Ingest
from dashtrain.server.intake import Intake
from dashtrain.store import writer
from dashtrain.store.catalog import Catalog
from dashtrain.transport import wire
from tests.helpers import eventually


def batch_of(job, sequence=1, value=1.0, **fields):
    origin = Origin(job, job, None, None, "0", None, "host", 1, 1000.0, 0)
    steps = [2 * sequence, 2 * sequence + 1]
    return Batch(origin, sequence, [Points("scalar", "loss", steps, [1000.0] * 2, [value] * 2)], **fields)


def list_sessions(store):
    return sorted(dashtrain.read(store).sessions()["id"])


@pytest.fixture
def destination(store):
    destination = Ingest(Catalog([store]))
    yield destination
    destination.close()


@pytest.fixture
def intake(destination):
    return Intake(destination, dashtrain.Settings())


def test_waiting_batches_share_one_commit_and_each_gets_its_own_answer(
    store, tmp_path, destination, intake, monkeypatch
):
    monkeypatch.setattr(ingest, "WAIT_SECONDS", 60)
    monkeypatch.setattr(live, "PERIOD_SECONDS", 600)  # A diagnosis would commit too.
    stolen_id = replace(batch_of("a"), origin=replace(batch_of("a").origin, session="other"))
    batches = [batch_of("a"), batch_of("a"), batch_of("b", follows=7), stolen_id, batch_of("c", 5)]
    bodies = [*map(wire.encode, batches), b"not gzip"]
    statements = []
    with ThreadPoolExecutor(8) as pool, destination.turn() as store_writer:
        store_writer.open().set_trace_callback(statements.append)
        pool.submit(intake.receive, wire.encode(batch_of("first")))
        eventually(lambda: intake._is_running and not intake._waiting and not work_lock._QUEUE)
        answers = []
        for body in bodies:
            answers.append(pool.submit(intake.receive, body))
            eventually(lambda: len(intake._waiting) == len(answers))
    first, repeated, out_of_step, refused, last, malformed = answers
    assert [answer.result().sequence for answer in (first, repeated, out_of_step, last)] == [1, 1, -1, 5]
    assert out_of_step.result().is_out_of_step
    assert "another session" in str(refused.exception()) and "not gzip" in str(malformed.exception())
    assert 1 <= statements.count("COMMIT") <= 2  # The first batch has its own.
    assert list_sessions(shutil.copy(store, tmp_path / "copy.db")) == ["a", "c", "first"]


@pytest.mark.planted_fault
def test_a_batch_that_fails_half_way_leaves_nothing_and_costs_no_other(store, destination, monkeypatch):
    update_attempt = writer._update_attempt

    def fail_for_one(connection, attempt, batch, *others):
        assert batch.origin.session != "bad"
        update_attempt(connection, attempt, batch, *others)

    monkeypatch.setattr(writer, "_update_attempt", fail_for_one)
    before, failed, after = destination.take_together([batch_of(job) for job in ("a", "bad", "b")])
    assert (before.sequence, type(failed), after.sequence) == (1, BatchRefused, 1)
    assert list_sessions(store) == ["a", "b"]
    assert dashtrain.read().scalars("a")["step"].tolist() == [2, 3]


def test_a_batch_that_waits_too_long_is_turned_away_and_never_stored(store, destination, intake, monkeypatch):
    may_go_on = threading.Event()
    take_together = destination.take_together
    monkeypatch.setattr(destination, "take_together", lambda *all: may_go_on.wait() and take_together(*all))
    monkeypatch.setattr(ingest, "WAIT_SECONDS", 60)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(intake.receive, wire.encode(batch_of("a")))
        try:
            eventually(lambda: intake._is_running and not intake._waiting and not work_lock._QUEUE)
            with monkeypatch.context() as patched, pytest.raises(StoreLocked, match="busy"):
                patched.setattr(ingest, "WAIT_SECONDS", 0.01)
                intake.receive(wire.encode(batch_of("late")))
        finally:
            may_go_on.set()
    assert first.result().sequence == intake.receive(wire.encode(batch_of("b"))).sequence == 1
    assert list_sessions(store) == ["a", "b"]


def test_batches_alternate_with_the_waiting_pages(monkeypatch):
    monkeypatch.setattr(work_lock, "SLICE_SECONDS", -1)
    monkeypatch.setattr(work_lock, "LOCK_TIMEOUT_SECONDS", 60)
    order = []

    def draw(page):
        with work_lock.heavy_work_lock():
            order.append(page)
            eventually(lambda: work._has_come in work_lock._QUEUE)

    with ThreadPoolExecutor() as pool, work_lock.heavy_work_lock(goes_next=True) as work:
        for number in work.in_slices(range(4)):
            if number == 0:
                pool.submit(draw, "a")
                eventually(lambda: len(work_lock._QUEUE) == 2)
                pool.submit(draw, "b")
                eventually(lambda: len(work_lock._QUEUE) == 3)
            order.append(number)
    assert order == [0, "a", 1, "b", 2, 3]


def test_work_that_holds_the_lock_too_long_blocks_nobody(monkeypatch):
    monkeypatch.setattr(work_lock, "LOCK_TIMEOUT_SECONDS", 0.01)
    with work_lock.heavy_work_lock(), work_lock.heavy_work_lock():
        assert len(work_lock._QUEUE) == 1
    assert not work_lock._QUEUE


def test_a_crowded_server_diagnoses_less_often_but_always_at_the_end(destination, monkeypatch):
    monkeypatch.setattr(live, "PERIOD_SECONDS", 0)
    monkeypatch.setattr(live, "LONGEST_PERIOD_SECONDS", 0)
    monkeypatch.setattr(pacing, "LONGEST_DIAGNOSIS_PERIOD_SECONDS", 0)
    assert [destination.take(batch_of("a", sequence)).findings for sequence in (1, 2)] == [[], []]
    monkeypatch.setattr(pacing, "LONGEST_DIAGNOSIS_PERIOD_SECONDS", 600)
    monkeypatch.setattr(pacing, "DIAGNOSES_PER_SECOND", 1e-9)
    assert destination.take(batch_of("a", 3, np.nan)).findings is None
    (finding,) = destination.take(batch_of("a", 4, np.nan, status="finished")).findings
    assert (finding.rule, finding.step) == ("non_finite", 6)


def test_the_pace_follows_the_number_of_jobs_that_are_still_sending(monkeypatch):
    pace = pacing.Pacing()
    seen = {}
    monkeypatch.setattr(pacing, "time", clock := type(time)("clock"))
    clock.monotonic = lambda: 0
    for job in range(1, 501):
        pace.count_batch(str(job))
        seen[job] = pace.pause_seconds, pace.diagnosis_period_seconds
    assert (seen[60], seen[500]) == ((3, 4), (6, 30))
    pace.count_group(pacing.BACKLOG_BATCHES)
    assert pace.diagnosis_period_seconds == 60
    clock.monotonic = lambda: 13
    pace.count_batch("1")
    assert pace.pause_seconds == 1 / 20


def report_with(layout):
    table = TensorTable("parameters", layout, pack_cells(np.ones(len(layout.names))))
    return msgspec.msgpack.encode(replace(batch_of("a"), records=[Report(0, 1000.0, [table], cost=0.5)]))


def test_a_layout_is_decoded_once_while_it_is_in_use_and_then_forgotten():
    packed = report_with(Layout(("only here",), ("fc",), ((2,),), ("mean",)))
    first, second = wire.decode(packed).batch, wire.decode(packed).batch
    assert first == second == msgspec.msgpack.decode(packed, type=Batch)
    layout = weakref.ref(first.records[0].tables[0].layout)
    assert second.records[0].tables[0].layout is layout()
    del first, second
    gc.collect(0)
    assert layout() is None


@pytest.mark.parametrize(
    ("layout", "problem"),
    [
        (Layout(("w", "w"), ("fc", "fc"), ((), ()), ("mean",)), "a tensor twice"),
        (Layout(("w",), ("fc",), ((-1,),), ("mean",)), "shapes"),
        (Layout((7,), ("fc",), ((),), ("mean",)), "names"),
    ],
)
def test_a_bad_layout_is_refused_every_time(layout, problem):
    errors = []  # Each error keeps its decoded layout alive.
    for _ in range(2):
        with pytest.raises(BatchRefused, match=problem) as error:
            wire.decode(report_with(layout))
        errors.append(error)
