"""Packed scalars read exactly like a plain dict of the same points, also through SQL and beside releases."""

import math
import shutil
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest

import dashtrain
from dashtrain.core.records import MAX_STEP, Batch, Origin, Points
from dashtrain.store.catalog import Catalog
from dashtrain.store.maintenance import delete_session
from dashtrain.store.replay import replay
from dashtrain.store.scalars import rollup, write
from dashtrain.store.scalars.curves import ALL_STEPS
from dashtrain.store.sessions.summaries import read_metric
from dashtrain.store.writer import StoreWriter
from tests.helpers import run_script, start_script
from tests.releases import RELEASES, unpack_release
from tests.store.test_curves import assert_faithful

pytestmark = pytest.mark.slow

NAMES = ("a", "b")
ODD_VALUES = [math.nan, math.inf, -math.inf, 5e-324, -2.2250738585072014e-308, 1e300, 0.0, 1.0]
assert_equal = np.testing.assert_array_equal


def select(store, query):
    with closing(sqlite3.connect(store)) as connection:
        return connection.execute(query).fetchall()


def make_points(steps, values, name="loss"):
    return Points("scalar", name, list(steps), [1001.0] * len(steps), list(values))


class Reference:
    """Keeps every point in dicts: by attempt, and in the current view."""

    def __init__(self):
        self.start_steps = []
        self.by_attempt = []
        self.current = {name: {} for name in NAMES}

    def begin(self, start_step):
        self.start_steps.append(start_step)
        self.by_attempt.append({name: {} for name in NAMES})
        for name, points in self.current.items():
            self.current[name] = {step: point for step, point in points.items() if step < start_step}

    def add(self, attempt, record):
        taken_over_at = min(self.start_steps[attempt + 1 :], default=math.inf)
        current = self.current[record.name]
        for step, time, value in zip(record.steps, record.times, record.values, strict=True):
            self.by_attempt[attempt][record.name][step] = (time, value)
            if step < taken_over_at and current.get(step, (0, 0, 0))[2] <= attempt:
                current[step] = (time, value, attempt)


def as_rows(points):
    return np.array([(step, *points[step][:2]) for step in sorted(points)]).reshape(-1, 3)


def read_rows(data, name, chunk_rows, **bounds):
    chunks = list(data.read_points("scalar", name, chunk_rows=chunk_rows, **bounds))
    assert all(len(chunk) == chunk_rows for chunk in chunks[:-1])
    return np.concatenate([np.zeros((0, 3)), *chunks])


def assert_reads_match(session, name, points, random):
    data = session.worker()
    rows = as_rows(points)
    steps, times, values = rows[:, 0].astype(np.int64), rows[:, 1], rows[:, 2]
    assert_equal(read_rows(data, name, int(random.integers(200, 3000))), rows)
    assert data.has_points("scalar", name, len(steps) + 1) is False
    if not len(steps):
        return
    assert data.has_points("scalar", name, len(steps))
    assert_equal(data.read_last_point("scalar", name), (steps[-1], values[-1]))
    finite = values[np.isfinite(values)]
    summary = read_metric(session.connection, [1], name)[1]
    assert_equal(summary, (values[-1], *((finite.min(), finite.max()) if len(finite) else [math.nan] * 2)))

    first, last = sorted(random.integers(0, steps[-1] + 3, 2).tolist())
    inside = (steps >= first) & (steps <= last)
    assert_equal(read_rows(data, name, 700, first=first, last=last), rows[inside])
    assert_equal(data.read_range("scalar", name, (first, last)), (steps[inside], values[inside]))
    count = int(random.integers(1, 600))
    ends = [*steps[steps > first][count - 1 : count], MAX_STEP]
    assert data.find_range_end(name, first, count, 10) == ends[0]

    asked = np.concatenate([random.choice(steps, 20), random.integers(0, steps[-1] + 9, 20), [0, MAX_STEP]])
    expected = [points[step][1] if step in points else math.nan for step in asked]
    assert_equal(data.read_values_at("scalar", name, asked), expected)
    assert_equal(data.read_times(name, asked), times[(steps.searchsorted(asked, "right") - 1).clip(0)])
    latest = (steps[np.isfinite(values)].searchsorted(asked, "right") - 1).clip(0)
    assert_equal(data.read_latest_values("scalar", name, asked), finite[latest] if len(finite) else math.nan)

    truth = dict(zip(steps.tolist(), values.tolist(), strict=True))
    for within, buckets in ((ALL_STEPS, 4), (ALL_STEPS, 100), (tuple(sorted(random.choice(steps, 2))), 16)):
        within = tuple(map(int, within))
        curve = data.read_curve("scalar", name, buckets=buckets, within=within)
        assert_faithful(curve, truth, within, buckets)
        if curve.reduced and within == ALL_STEPS:
            for low, high, mean, finite_count, _ in zip(*curve.means, strict=True):
                own = values[(steps >= low) & (steps <= high) & np.isfinite(values)]
                assert finite_count == len(own)
                assert not len(own) or mean == pytest.approx(own.mean(), abs=1e-9 * abs(own).max())


def assert_attempts_match(store, reference):
    with Catalog([store]).open("s") as session:
        assert session.worker().count_points("scalar") == sum(map(len, reference.current.values()))
        for attempt, by_name in enumerate(reference.by_attempt):
            for name, points in by_name.items():
                assert_equal(read_rows(session.worker(attempt=attempt), name, 900), as_rows(points))
    assert select(store, "SELECT name, step, time, value, attempt FROM scalars") == [
        (name, step, time, None if math.isnan(value) else value, attempt)
        for name in NAMES
        for step, (time, value, attempt) in sorted(reference.current[name].items())
    ]


@pytest.mark.parametrize("seed", range(6))
def test_any_history_reads_like_a_dict(attempts, store, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(write, "MIN_POINTS_TO_START_PACKING", 30)
    monkeypatch.setattr(rollup, "_MAX_PACKED_TAIL_POINTS", 1200)
    random = np.random.default_rng(seed)
    stride = [1, 1, 3, 1, 10**9][seed % 5]
    reference = Reference()
    reference.begin(0)
    origins = [attempts.begin()]
    position = 5

    def make_records(places):
        steps = [int(place) * stride for place in places]
        times = (random.integers(10**9, 2 * 10**9, len(steps)) / 1e6).tolist()
        for name in NAMES:
            values = random.standard_cauchy(len(steps)).round(random.choice([0, 20]))
            is_odd = random.random(len(steps)) < random.choice([0, 0.01, 1])
            values[is_odd] = random.choice(ODD_VALUES[: random.choice([1, 8])], is_odd.sum())
            yield Points("scalar", name, steps, times, values.tolist())

    for _ in range(14):
        action = random.choice(["append", "rewrite", "resume", "late"], p=[0.6, 0.15, 0.15, 0.1])
        attempt = len(origins) - 1
        records = []
        if action == "resume":
            position = int(random.integers(position // 2, position + 1))
            origins.append(attempts.begin(position * stride))
            reference.begin(position * stride)
        elif action == "late":
            attempt = int(random.integers(len(origins)))
            start = int(random.integers(position + 1))
            records += make_records(range(start, start + 40))
        else:
            for _ in range(random.integers(1, 4) if action == "append" else 0):
                position = max(0, position + random.choice([-1, 0, 0, 40]))
                places = position + np.arange(random.choice([3, 16, 17, 257, 700, 1100]))
                position = places[-1] + 1
                records += make_records(np.delete(places, 1) if random.random() < 0.15 else places)
            if action == "rewrite" or random.random() < 0.2:
                records += make_records(random.integers(0, position + 1, 4))
        if records:
            attempts.send(origins[attempt], *records, is_late=action == "late")
        for record in records:
            reference.add(attempt, record)
        with Catalog([store]).open("s") as session:
            name = str(random.choice(NAMES))
            assert_reads_match(session, name, reference.current[name], random)

    assert select(store, "PRAGMA user_version") == [(4,)]
    assert_attempts_match(store, reference)
    with Catalog([store]).open("s") as session, closing(StoreWriter(tmp_path / "copy.db")) as copy:
        for batch in replay(session):
            copy.append(batch)
    assert_attempts_match(tmp_path / "copy.db", reference)


def test_every_kind_of_float_comes_back_bit_for_bit(attempts, store):
    random = np.random.default_rng(0)
    exponents = np.arange(4096, dtype=np.uint64) << np.uint64(52)
    bits = np.concatenate([exponents, exponents | random.integers(0, 2**52, 4096, np.uint64)])
    values = bits.view(np.float64)
    attempts.send(attempts.begin(), make_points(range(len(values)), values.tolist()))
    is_number = ~np.isnan(values)
    for found in (
        dashtrain.read().scalars("s")["value"],
        np.array(select(store, "SELECT value FROM scalars"), np.float64)[:, 0],
    ):
        assert_equal(np.isnan(found), ~is_number)
        assert_equal(found[is_number].view(np.uint64), bits[is_number])


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="It needs the sqlite3 shell.")
def test_the_plain_shell_shows_the_same_rows_with_and_without_segments(store, tmp_path, monkeypatch):
    values = [*ODD_VALUES, *np.random.default_rng(0).normal(size=2000).tolist()]
    origin = Origin("w", "s", None, None, "0", 0, "host", 1, 1000.0, 0)
    records = [make_points(range(0, 2 * len(values), 2), values, name) for name in NAMES]
    queries = """SELECT *, typeof(value), typeof(step), typeof(time) FROM scalars;
        SELECT name, min(value), count(*) FROM scalars WHERE step > '99' GROUP BY name;
        SELECT a.step, a.value - b.value FROM scalars a JOIN scalars b USING (session, step)
        WHERE a.name = 'a' AND b.name = 'b' ORDER BY 1"""
    outputs = []
    for path, threshold in ((store, 1000), (tmp_path / "rows.db", math.inf)):
        monkeypatch.setattr(write, "MIN_POINTS_TO_START_PACKING", threshold)
        with closing(StoreWriter(path)) as writer:
            writer.append(Batch(origin, 0, records))
        outputs.append(subprocess.check_output(["sqlite3", "-header", path, queries], text=True))
    assert outputs[0] == outputs[1]
    assert select(store, "SELECT count(*) FROM _points") == [(16,)]

    with closing(sqlite3.connect(store)) as connection:
        instructions = []
        connection.set_progress_handler(lambda: instructions.append(1), 1000)
        connection.execute(queries.split(";")[-1]).fetchall()
    assert len(instructions) < 3000  # Scanning one series for each row of the other would take 20,000.


def test_a_scalar_that_turns_out_to_have_its_own_counter_keeps_its_values(attempts):
    origin = attempts.begin()
    attempts.send(origin, make_points(range(0, 20_000, 10), range(2000)))
    attempts.send(origin, Points("scalar", "loss", job_steps={10 * step: step for step in range(2000)}))
    attempts.begin(start_step=1500)
    with attempts.data() as data:
        assert_equal(data.read_by_step("loss", ALL_STEPS), [range(1500)] * 2)


def test_segments_follow_an_attempt_that_is_renumbered_and_go_with_their_session(attempts, store):
    later = Origin("later", "s", None, None, "0", 0, "host", 1, 2000.0, 5)
    attempts.send(later, make_points(range(5, 2005), [2.0] * 2000))
    earlier = Origin("earlier", "s", None, None, "0", 0, "host", 1, 1000.0, 0)
    attempts.writer.append(Batch(earlier, 0, [make_points(range(50), [1.0] * 50)], "finished", is_late=True))
    attempts.writer.append(Batch(later, 9, status="finished"))
    by_attempt = "SELECT attempt, min(value), max(value), count(*) FROM scalars GROUP BY attempt"
    assert select(store, by_attempt) == [(0, 1, 1, 5), (1, 2, 2, 2000)]
    delete_session(attempts.writer.open(), "s")
    assert select(store, "SELECT count(*) FROM _segments") == [(0,)]


def test_many_scalars_take_few_rows_statements_and_bytes(attempts, store):
    origin = attempts.begin()
    statements = []
    attempts.writer.open().set_trace_callback(lambda _: statements.append(1))
    values = np.random.default_rng(0).random(250).tolist()
    for start in range(0, 1250, 250):
        attempts.send(origin, *(make_points(range(start, start + 250), values, str(n)) for n in range(200)))
    attempts.writer.close()
    assert len(statements) < 250
    assert select(store, "SELECT count(*) FROM _points") == [(1000,)]
    assert store.stat().st_size < 20 * 200 * 1250


def test_a_store_keeps_its_format_and_its_rows_until_a_batch_is_worth_packing(attempts, store):
    origin = attempts.begin()
    state = "SELECT user_version, (SELECT count(*) FROM _points) FROM pragma_user_version"
    attempts.send(origin, make_points(range(999), range(999)))
    assert select(store, state) == [(3, 999)]
    with pytest.raises(OverflowError):
        attempts.send(origin, make_points(range(999, 1999), range(1000)), make_points([2**70], [0], "other"))
    assert select(store, state) == [(3, 999)]
    attempts.send(origin, make_points(range(999, 1999), range(999, 1999)))
    attempts.send(origin, make_points(range(1999, 2015), range(1999, 2015)))
    assert select(store, state) == [(4, 999 + 4 + 1)]
    assert_equal(dashtrain.read().scalars("s")["value"], range(2015))


def test_nothing_is_packed_while_an_earlier_attempt_may_still_run(attempts, store):
    earlier = attempts.begin()
    later = Origin("later", "s", None, None, "0", 0, "host", 1, 9e9, 0)
    attempts.send(later, make_points(range(2000), range(2000)))
    assert select(store, "SELECT count(*) FROM _segments") == [(0,)]
    attempts.send(earlier, status="stopped")
    attempts.send(later, make_points(range(2000, 4000), range(2000)))
    assert select(store, "SELECT count(*) FROM _segments") == [(8,)]


RUNNING_JOB = """
    import dashtrain
    with dashtrain.init(id="old") as session:
        for step in range(3000):
            session.log(loss=step)
            if step == 1500:
                session.flush()
                print(flush=True), input()
"""


@pytest.mark.parametrize("commit", [RELEASES[0], RELEASES[-1]])
def test_a_release_loses_nothing_when_packing_starts_and_then_refuses_the_store(commit, store, tmp_path):
    release = unpack_release(commit, tmp_path)
    with start_script(RUNNING_JOB, **release) as job:
        job.stdout.readline()
        with closing(StoreWriter(store, timeout=60, checkpoint_each_commit=True)) as writer:
            origin = Origin("w", "new", None, None, "0", 0, "host", 1, 1000.0, 0)
            writer.append(Batch(origin, 0, [make_points(range(2000), range(2000))]))
        _, errors = job.communicate("\n", timeout=240)
    assert job.returncode == 0, errors
    # If the job had to open the store again, its last values are in its spool, which the next job delivers.
    with dashtrain.init(id="old") as session:
        for step in range(3000, 5000):
            session.log(loss=step)
    assert_equal(dashtrain.read().scalars("old")["value"], range(5000))
    _, errors = run_script("import dashtrain; dashtrain.read().scalars('new')", status=1, **release)
    assert "Upgrade dashtrain" in errors
