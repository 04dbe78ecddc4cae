"""A glance sees every commit, although its connection stays open, and nobody else can notice it."""

import random
import shutil
import time
from contextlib import closing

import pytest

import dashtrain
from dashtrain.core.records import Batch, Facts, Origin
from dashtrain.errors import StoreError
from dashtrain.store import glances
from dashtrain.store.connection import reading
from dashtrain.store.glances import Glances
from dashtrain.store.sessions.marks import read_mark
from dashtrain.store.writer import StoreWriter
from tests.helpers import eventually


def write(writer, session, padding=0):
    origin = Origin(session, session, None, None, "0", None, "host", 1, time.time(), 0)
    writer.append(Batch(origin, time.time_ns() // 1000, [Facts.of("config", {"text": "x" * padding})]))


def create(path, session, padding=0):
    with closing(StoreWriter(path)) as writer:
        write(writer, session, padding)
    return Glances(path, path.stat().st_ino)


def glance(reader, session):
    return reader.read(lambda connection: read_mark(connection, session))


@pytest.fixture
def opened(monkeypatch):
    connections = []
    connect = glances.connect_unchecked
    monkeypatch.setattr(glances, "KEEP_SECONDS", 600)
    monkeypatch.setattr(glances, "connect_unchecked", lambda *how: connections.append(how) or connect(*how))
    return connections


def test_a_growing_store_is_opened_once(store, opened):
    reader = create(store, "a")
    with closing(StoreWriter(store, checkpoint_each_commit=True)) as writer:
        for number in range(1, 4):
            write(writer, "a", padding=50_000 * number)
            assert glance(reader, "a").training_revision == number + 1
    assert len(opened) == 1


@pytest.mark.slow
def test_a_glance_equals_an_ordinary_read_while_the_tables_grow(store):
    reader, choices = create(store, "0"), random.Random(0)
    with closing(StoreWriter(store)) as writer:
        for count in range(1, 200):
            session = str(choices.choice([count, choices.randrange(count)])) * 20
            write(writer, session, choices.randrange(9000))
            if choices.random() < 0.8:
                writer.checkpoint()
            for asked in (session, None, "absent"):
                with reading(store) as connection:
                    expected = read_mark(connection, asked)
                assert glance(reader, asked) == expected
                assert (expected is None) == (asked == "absent")


@pytest.mark.parametrize("replace", [shutil.move, shutil.copy])
def test_the_store_can_be_copied_and_replaced_by_a_larger_one(store, tmp_path, opened, replace):
    reader = create(store, "a")
    with closing(StoreWriter(store)) as writer:
        write(writer, "a")
        writer.checkpoint()
        assert glance(reader, "a")
        write(writer, "in the log")
    assert [path.name for path in store.parent.glob(f"{store.name}*")] == [store.name]
    assert "in the log" in dashtrain.read(shutil.copy(store, tmp_path / "copy.db")).sessions()["id"]

    create(tmp_path / "large.db", "large", padding=500_000)
    replace(tmp_path / "large.db", store)
    create(store, "new")
    assert dashtrain.read().sessions()["id"].tolist() == ["large", "new"]
    if replace is shutil.move:
        with pytest.raises(StoreError, match="replaced"):
            glance(reader, "new")
    else:
        assert glance(reader, "new") and not glance(reader, "a")


def test_the_connection_is_closed_without_any_further_call(store, monkeypatch):
    monkeypatch.setattr(glances, "KEEP_SECONDS", 0.01)
    reader = create(store, "a")
    assert glance(reader, "a")
    eventually(lambda: reader._kept is None)
    assert glance(reader, "a")
