"""A page that stays open does only the work that is new, and still shows what a fresh one would."""

import itertools
import os
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import dashtrain
from dashtrain.core import lru_cache
from dashtrain.core.lru_cache import LruCache
from dashtrain.core.records import Batch, Origin, Points
from dashtrain.dashboard import context
from dashtrain.dashboard.metrics.reading import PlotReader
from dashtrain.dashboard.shell import session_options
from dashtrain.store import catalog
from dashtrain.store.tensors import histories
from dashtrain.store.writer import StoreWriter
from tests.helpers import report_noise
from tests.viewer import Viewer


@pytest.fixture
def fetched(monkeypatch):
    """Return a list that gets one entry for every stored table or roll-up that a chart reads."""
    calls = []
    unpack_cells = histories.unpack_cells

    def count_and_unpack(*arguments):
        calls.append(1)
        return unpack_cells(*arguments)

    monkeypatch.setattr(histories, "unpack_cells", count_and_unpack)
    monkeypatch.setattr(histories, "MIN_CACHED_TABLE_CELLS", 0)
    return calls


def test_a_new_loss_reads_no_report_and_a_new_report_only_itself(view, fetched):
    with dashtrain.init() as session:
        for step in range(30):
            report_noise(session, step)
        session.flush()
        viewer = view("overview")
        assert len(fetched) == 3 * 30
        session.log(loss=1.0, step=29)
        session.flush()
        assert "loss" in viewer.poll() and len(fetched) == 3 * 30
        report_noise(session, 30)
        session.flush()
        assert "ratios" in viewer.poll() and len(fetched) == 3 * 31


@pytest.mark.slow
@pytest.mark.parametrize("page", ["overview", "model"])
def test_an_open_page_equals_a_fresh_one_after_rewrites_and_a_resume(page, view, store, monkeypatch):
    # On a busy machine, a poll would otherwise read only a part of the history.
    monkeypatch.setattr("dashtrain.diagnosis.cache.SLICE_SECONDS", 600)
    monkeypatch.setattr(histories, "MIN_CACHED_TABLE_CELLS", 0)
    viewer = view(page)
    for start, end, scale in ((0, 400, 1), (380, 400, 1e3), (395, 415, 1e-3)):
        with dashtrain.init(id="s", start_step=start) as session:
            for step in range(start, end):
                report_noise(session, step, scale=scale)
            session.flush()
            viewer.poll()
            report_noise(session, start + 5, scale=50 * scale)
        viewer.poll()
        fresh = Viewer(dashtrain.create_app(store).server.test_client(), page)
        fresh.poll()
        assert viewer.shown == fresh.shown


def test_an_idle_poll_opens_no_store_but_sees_the_next_write(view, store, monkeypatch):
    monkeypatch.setattr(catalog, "_STAMP_SECONDS", 10**12)
    dashtrain.init(id="s").finish()
    os.utime(store, (1, 1))
    viewer = view("overview")
    with monkeypatch.context() as patched:
        patched.delattr(catalog, "reading")
        assert viewer.poll() == set()
    with dashtrain.init(id="s") as session:
        session.log(loss=1.0)
    assert "loss" in viewer.poll()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["overview", "system", "header"])
def test_beside_a_writer_an_idle_poll_opens_no_store_and_misses_no_change(page, view, store, monkeypatch):
    monkeypatch.setattr(catalog, "_FILE_TIME_RESOLUTION_SECONDS", 10**12)  # The files never count as settled.
    monkeypatch.setattr(context, "THROTTLE_SECONDS", 10**9)
    sequences = itertools.count()

    def write(session, family="scalar", status="running"):
        origin = Origin(session, session, None, None, "0", None, "host", 1, time.time(), 0)
        step = next(sequences)
        name = "loss" if family == "scalar" else "memory/process"
        writer.append(Batch(origin, step, [Points(family, name, [step], [time.time()], [1.0])], status))
        writer.open().execute("UPDATE _attempts SET heartbeat = heartbeat + 3600")

    def opens_store():
        opened.clear()
        viewer.poll()
        return bool(opened)

    opened = []
    reading = catalog.reading
    monkeypatch.setattr(catalog, "reading", lambda *how: opened.append(how) or reading(*how))
    with closing(StoreWriter(store)) as writer:
        write("shown")
        write("other")
        viewer = view(page, "?session=shown")
        viewer.poll()
        changes = [
            (lambda: write("other"), False),
            (lambda: write("shown"), True),
            (lambda: write("shown", "system"), page == "system"),
            (lambda: write("new"), page == "header"),
            (lambda: writer.open().execute("UPDATE _sessions SET name = 'renamed'"), True),
            (lambda: writer.open().execute("UPDATE _attempts SET heartbeat = 0"), True),
            (lambda: write("shown", status="failed"), True),
            (lambda: viewer.client.set_cookie("dashtrain_language", "de"), True),
        ]
        for change, matters in changes:
            change()
            writer.checkpoint()
            assert [opens_store(), opens_store()] == [matters, False]


def test_a_crowded_servers_list_of_sessions_lags_but_catches_up_without_a_write(view, store, monkeypatch):
    monkeypatch.setattr(session_options, "CROWD_JOBS", 2)
    monkeypatch.setattr(session_options, "CROWDED_PERIOD_SECONDS", 600)

    def start(session):
        with closing(StoreWriter(store)) as writer:
            writer.append(
                Batch(Origin(session, session, None, None, "0", None, "host", 1, time.time(), 0), 1)
            )
            writer.open().execute("UPDATE _attempts SET heartbeat = heartbeat + 3600")

    def list_options():
        viewer.poll()
        return [option["value"] for option in viewer.shown["session"]["options"]]

    start("a")
    viewer = view("header", "?session=a")
    start("b")
    assert list_options() == list_options() == ["a"]
    monkeypatch.setattr(session_options, "CROWDED_PERIOD_SECONDS", 0)
    assert list_options() == ["b", "a"]


def count_entries(cache):
    return len(cache._entries)


def test_the_caches_do_not_grow_while_a_small_model_is_watched(app, view, client, monkeypatch):
    readers = []
    read = PlotReader.read
    monkeypatch.setattr(PlotReader, "read", lambda self, *how: readers.append(self) or read(self, *how))
    sizes = []
    with dashtrain.init(id="s") as session:
        viewer = view("overview")
        for step in range(3):
            session.log(loss=1.0, step=step)
            report_noise(session, step)
            session.flush()
            assert "ratios" in viewer.poll()
            assert client.get("/_metrics/charts", query_string={"chart": '{"names": ["loss"]}'}).json[
                "figures"
            ]
            sizes.append((count_entries(app._catalog._row_cache), count_entries(readers[0]._plots)))
    assert sizes == [(0, 1)] * 3


def test_a_cache_drops_what_nobody_uses_even_if_nothing_is_added(monkeypatch):
    now = 0
    monkeypatch.setattr(lru_cache, "time", SimpleNamespace(monotonic=lambda: now))
    expiring, lasting = LruCache(2, idle_seconds=10), LruCache(2)
    for key in "ab":
        expiring.put(key, key)
        lasting.put(key, key)
    now = 6
    expiring.get("a")
    now = 12
    lru_cache.drop_idle_entries()
    assert (count_entries(expiring), count_entries(lasting)) == (1, 2)
    expiring.put("c", "c")
    assert [expiring.get(key) for key in "abc"] == ["a", None, "c"]


def test_the_cache_forgets_what_was_used_longest_ago():
    cache = LruCache(10)
    for key in "abc":
        cache.put(key, key, 4)
        cache.get("a")
    assert [cache.get(key) for key in "abc"] == ["a", None, "c"]
