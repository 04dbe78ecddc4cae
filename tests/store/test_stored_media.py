"""How a store keeps media: once for each digest, in any order of arrival, and within a budget."""

import random
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.core.media import Content
from dashtrain.core.records import Batch, Blob, Origin, make_media_batch
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import editing
from dashtrain.store.maintenance import delete_session
from dashtrain.store.schema import MEDIA_ROW_BYTES
from dashtrain.store.writer import StoreWriter
from tests.helpers import rows, run_script
from tests.logged_media import Note, one_at_each, read_notes
from tests.releases import RELEASES_BEFORE_MEDIA, unpack_release


def origin(session="s", attempt=0, start_step=0):
    return Origin(f"{session} {attempt}", session, None, None, "0", 0, "host", 1, 1e9 + attempt, start_step)


def note(step, mark=None, size=0, name="note", **options):
    data = f"{step if mark is None else mark}|".encode().ljust(size)
    return Blob.of(name, step, 1e9 + step, Content("text", "text/plain", data), **options)


@pytest.fixture
def send(store):
    with closing(StoreWriter(store)) as writer:

        def send(*blobs, budget=None, **options):
            writer.append(make_media_batch(origin(**options), blobs, budget))
            return writer.has_thinned_media

        send.writer = writer
        yield send


def select(store, query):
    with closing(sqlite3.connect(store)) as connection:
        return connection.execute(query).fetchall()


def test_the_same_bytes_are_stored_once_until_their_last_use_is_deleted(store, send):
    send(*(note(step, "same") for step in range(3)), note(0, "same", name="other"), note(5, "own"))
    send(note(0, "same"), session="second")
    assert sorted(select(store, "SELECT data FROM _blobs")) == [(b"own|",), (b"same|",)]
    for session, left in (("s", [(b"same|",)]), ("second", [])):
        with editing(store) as connection:
            delete_session(connection, session)
        assert select(store, "SELECT data FROM _blobs") == left


@pytest.mark.parametrize("seed", range(5))
def test_any_order_and_any_repeats_give_the_latest_version_and_its_bytes(store, send, seed):
    generator = random.Random(seed)
    blobs, expected = [], {}
    for version in range(20):
        step = generator.randrange(5)
        expected[step] = [generator.choice("abcdefgh") * 5 for _ in range(generator.randint(1, 3))]
        blobs += [note(step, mark, index=index, version=version) for index, mark in enumerate(expected[step])]
    shuffled = generator.sample(blobs * 2, 2 * len(blobs))
    for start in range(0, len(shuffled), 1 + 4 * seed):
        send(*shuffled[start : start + 1 + 4 * seed])
    assert read_notes() == expected
    marks = [mark for marks in expected.values() for mark in marks]
    assert select(store, "SELECT count(*) FROM _blobs") == [(len(set(marks)),)]
    counted_bytes = len("aaaaa|") * len(set(marks)) + (MEDIA_ROW_BYTES + len("{}")) * len(marks)
    assert select(store, "SELECT bytes FROM _media_series") == [(counted_bytes,)]


def test_many_media_take_no_more_statements_than_a_few(send):
    """Beside a busy training thread, each statement holds the store's lock for milliseconds."""

    def count_statements(steps):
        connection = send.writer.open()
        statements = set()  # A trigger repeats the text of its statement.
        connection.set_trace_callback(statements.add)
        assert send(*(note(step, size=200) for step in steps), budget=int(0.9 * 500 * len(steps)))
        connection.set_trace_callback(None)
        with editing(send.writer.place) as other:
            delete_session(other, "s")
        return len(statements)

    assert count_statements(range(1000)) <= count_statements(range(20)) < 30


def test_odd_names_and_empty_bytes_come_back_as_they_were(send):
    contents = {'a"\\u0041\n😀': b"", "123": b"\0\xff\0", "[1]": b"x"}
    send(Blob.of("only", 0, 1e9, Content("text", "text/plain", b"")), session="second")
    send(
        *(
            Blob.of(name, 2**53 - 1, 1e9 + 0.125, Content("image", "image/png", data))
            for name, data in contents.items()
        )
    )
    reader = dashtrain.read()
    table = reader.media("s")
    assert {row["name"]: reader.media_bytes("s", row["digest"]) for row in rows(table)} == contents
    assert set(table["step"]) == {2**53 - 1} and set(table["time"]) == {1e9 + 0.125}


def test_a_later_attempt_that_logs_an_earlier_count_replaces_it(send):
    send(note(1, "a", job_step=10), note(1, "b", job_step=10, index=1), note(2, "c", job_step=20))
    send(note(1, "d", job_step=30), attempt=1, start_step=25)
    assert read_notes() == {1: ["d"], 2: ["c"]}
    assert read_notes(attempt=0) == {1: ["a", "b"], 2: ["c"]}


def test_the_budget_takes_replaced_steps_first(send):
    send(*(note(step, size=10_000) for step in range(10)))
    assert send(note(5, "new", 10_000), note(20, size=10_000), attempt=1, start_step=5, budget=110_000)
    assert list(read_notes()) == [0, 1, 2, 3, 4, 5, 20]


def test_a_smaller_budget_stops_the_growth_but_deletes_no_more(send):
    send(*(note(step, size=10_000) for step in range(20)))
    for step in range(20, 30):
        assert send(note(step, size=10_000), budget=20_000)
    assert len(read_notes()) == 20 and 29 in read_notes()


def test_the_budget_holds_for_a_job_that_puts_the_step_into_the_name(send):
    for step in range(30):
        send(note(step, size=10_000, name=f"note {step}"), budget=100_000)
    assert dashtrain.read().media("s")["step"].tolist() == list(range(21, 30))


def test_the_newest_step_stays_even_if_it_alone_is_over_the_budget(send):
    assert not send(note(0, size=10_000), budget=1000)
    assert send(note(1, size=20_000), budget=1000)
    assert read_notes() == one_at_each([1])


def test_media_that_arrive_after_the_end_change_no_status_and_reach_the_next_sync(store, send, tmp_path):
    def sync():
        assert (
            CliRunner().invoke(main, ["sync", str(store), "--to", str(tmp_path / "copy.db")]).exit_code == 0
        )
        return read_notes(store=tmp_path / "copy.db")

    def read_revision():
        with Catalog([store]).open("s") as session:
            return session.read_revisions()

    send.writer.append(Batch(origin(), 1, [note(0)], "finished"))
    assert sync() == one_at_each([0])
    revision = read_revision()
    send(note(1))
    assert read_revision() != revision
    assert dashtrain.read().sessions()["status"].tolist() == ["finished"]
    assert sync() == one_at_each([0, 1])


RESUME_AND_PRUNE = """
    import sys
    from click.testing import CliRunner
    import dashtrain
    from dashtrain.cli import main

    assert sys.argv[1] in dashtrain.__file__
    with dashtrain.init(id="s", start_step=2) as session:
        session.log(loss=0.25)
    assert CliRunner().invoke(main, ["prune", "--session", "pruned"]).exit_code == 0
    dashtrain.init(id="new").finish()
"""


@pytest.mark.slow
def test_a_store_of_the_last_release_gets_the_tables_from_a_job_and_not_from_a_reader(store, tmp_path):
    script = "import dashtrain; dashtrain.init(id='s').log(loss=1.0)"
    run_script(script, **unpack_release(RELEASES_BEFORE_MEDIA[-1], tmp_path))
    before = store.read_bytes()
    version = select(store, "PRAGMA user_version")
    assert read_notes() == {}
    assert store.read_bytes() == before
    with dashtrain.init(id="s") as session:
        session.log(loss=0.5, note=Note(1))
    assert read_notes() == one_at_each([1])
    assert select(store, "PRAGMA user_version") == version


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES_BEFORE_MEDIA)
def test_a_release_can_resume_and_prune_sessions_that_have_media(commit, store, tmp_path):
    for name in ("s", "pruned"):
        with dashtrain.init(id=name) as session:
            for step in range(4):
                session.log(loss=1.0, note=Note(step if name == "s" else "secret"))
    run_script(RESUME_AND_PRUNE, commit, **unpack_release(commit, tmp_path))
    assert read_notes() == one_at_each(range(2))
    assert read_notes(attempt=0) == one_at_each(range(4))
    assert read_notes(session="new") == {}  # It has the row ids of the pruned session.
    assert b"secret|" not in {data for (data,) in select(store, "SELECT data FROM _blobs")}
