"""The summary of spans agrees with the spans, and the right single spans are kept."""

import numpy as np
import pytest

import dashtrain
from dashtrain.core.spans import own_seconds, pack_spans
from dashtrain.store.catalog import Catalog
from dashtrain.store.scalars.curves import ALL_STEPS
from dashtrain.store.spans import write as span_writing
from dashtrain.store.spans.read import read_histograms, read_timings
from tests.helpers import rows
from tests.timing import step_rows


def summary(store):
    with Catalog([store]).open("s") as session:
        (row,) = session.workers.values()
        return read_timings(session.connection, [row]), read_histograms(
            session.connection, row.key, ALL_STEPS
        )


def send(attempts, origin, seconds, steps):
    attempts.send(origin, pack_spans([row for step in steps for row in step_rows(step, seconds(step))]))


@pytest.mark.parametrize("seed", range(4))
def test_the_summary_holds_every_step_however_they_are_batched(attempts, store, seed):
    random = np.random.default_rng(seed)
    origin = attempts.begin()
    count = int(random.integers(50, 9000))
    data, forward = random.lognormal(-5, 0.7, (2, count))
    data[random.random(count) < 0.2 + 0.2 * seed] = 0
    parts = np.split(np.arange(count), np.unique(random.integers(1, count, 25)))
    if seed % 2:
        parts = [parts[index] for index in random.permutation(len(parts))]
    for part in parts:
        send(attempts, origin, lambda step: {"data": data[step], "forward": forward[step]}, part.tolist())

    timings, histograms = summary(store)
    assert timings.firsts.tolist() == [0, *(timings.lasts[:-1] + 1)] and timings.lasts[-1] == count - 1
    assert len(timings.firsts) < 100
    assert timings.examples.tolist() == [4 * count]
    for name, values in (("data", data), ("forward", forward), ("step", data + forward)):
        blocks = np.split(values, timings.firsts[1:])
        for field, wanted in (("own", np.sum), ("longest", np.max), ("steps", np.count_nonzero)):
            np.testing.assert_allclose(timings.table(name, field)[0], [*map(wanted, blocks)], rtol=1e-5)
        medians = [len(block) * np.sort(block)[(len(block) - 1) // 2] for block in blocks]
        np.testing.assert_allclose(timings.table(name, "typical")[0], medians, rtol=0.1)
        edges, counts = histograms[name]
        assert np.abs(counts - np.histogram(values[values > 0], edges)[0]).sum() <= 2


def test_detail_is_kept_of_the_newest_and_of_the_slowest_steps(attempts, monkeypatch):
    monkeypatch.setattr(span_writing, "RECENT_SPANS", 600)
    origin = attempts.begin()
    slow = range(7, 5000, 50)
    for first in range(0, 6000, 100):
        send(
            attempts, origin, lambda step: {"work": 0.5 if step in slow else 0.01}, range(first, first + 100)
        )
    steps = [row["step"] for row in rows(dashtrain.read().spans("s"), name="work")]
    assert steps == [*slow, *range(5700, 6000)]


def test_a_resume_replaces_the_spans_from_its_step_on(attempts, store):
    first = attempts.begin()
    send(attempts, first, lambda _: {"old": 0.1}, range(40))
    send(attempts, attempts.begin(16), lambda _: {"new": 0.1}, range(16, 24))
    send(attempts, first, lambda _: {"old": 0.1}, range(40, 50))  # These arrive late, from a spool.
    spans = dashtrain.read().spans("s")
    assert [[row["step"] for row in rows(spans, name=name)] for name in ("old", "new")] == [
        [*range(16)],
        [*range(16, 24)],
    ]
    assert summary(store)[0].table("step", "steps").sum() == 24


@pytest.mark.parametrize("count", [0, 1, 20, 200])
@pytest.mark.parametrize("seed", range(5))
def test_each_moment_belongs_to_the_span_that_began_last(seed, count):
    random = np.random.default_rng(seed)
    starts = random.integers(0, 60, count).astype(float)
    lengths = random.integers(0, 25, count).astype(float)
    wanted = np.zeros(count)
    for moment in np.arange(0.5, 100):
        open_now = np.flatnonzero((starts < moment) & (moment < starts + lengths))
        if len(open_now):
            wanted[max(open_now, key=lambda span: (starts[span], -lengths[span], span))] += 1
    assert own_seconds(starts, lengths).tolist() == wanted.tolist()
