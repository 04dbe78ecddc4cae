"""The index of sessions reads only what has changed, and always equals one that has read everything."""

import random
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

import dashtrain
from dashtrain.store import schema
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import editing, reading
from dashtrain.store.maintenance import delete_session
from dashtrain.store.sessions import index as index_module
from dashtrain.store.sessions import listing
from dashtrain.store.sessions.labels import change_description
from tests.helpers import run_script
from tests.releases import RELEASES, unpack_release
from tests.sweeps import write_trial


def read_rows(catalog):
    index = catalog.read_index()
    return index.read_rows(index.everything)[::-1]


def execute(store, script):
    with closing(sqlite3.connect(store)) as connection:
        connection.executescript(script)


@pytest.fixture
def counts(monkeypatch):
    """Collect how many sessions each listing reads."""
    counts = []
    read = listing._read_rows

    def counting(*arguments):
        ids, marks = read(*arguments)
        counts.append(len(ids))
        return ids, marks

    monkeypatch.setattr(listing, "_read_rows", counting)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_index_follows_any_changes_and_restored_copies(store, tmp_path, seed):
    generator = random.Random(seed)
    copy = tmp_path / "copy.db"
    write_trial(store, "a")
    shutil.copy(store, copy)
    catalog = Catalog([store])
    for number in range(60):
        id = generator.choice("abcde")
        action = generator.choice(
            ["write", "write", "write", "rename", "delete", "copy", "restore", "forget"]
        )
        if action == "write":
            write_trial(store, id, scalars={"x": [1.0]}, start_step=number)
        elif action == "rename" and catalog.has(id):
            with editing(store) as connection:
                name = f"name {number}"
                change_description(
                    connection, id, lambda old, name=name: msgspec.structs.replace(old, name=name)
                )
        elif action == "delete":
            with editing(store) as connection:
                delete_session(connection, id)
        elif action == "copy":
            shutil.copy(store, copy)
        elif action == "restore":
            shutil.copy(copy, store)
        elif action == "forget":
            execute(store, "DELETE FROM _changes WHERE number < (SELECT max(number) FROM _changes)")
        if generator.random() < 0.4:
            assert read_rows(catalog) == catalog.list_sessions()


def test_a_listing_reads_only_the_changed_sessions_and_the_last_one_before(store, counts):
    for id in "abcde":
        write_trial(store, id)
    catalog = Catalog([store])
    catalog.read_index()
    for id in "bfb":
        write_trial(store, id, scalars={"x": [1.0]})
    assert read_rows(catalog) == catalog.list_sessions()
    assert counts == [5, 3]


def test_the_log_of_changes_is_limited_and_a_single_job_does_not_add_to_it(store):
    def count_changes():
        with reading(store) as connection:
            return connection.execute("SELECT count(*) FROM _changes").fetchone()[0]

    for _ in range(3):
        write_trial(store, "a", scalars={"x": [1.0]})
    assert count_changes() == 1
    write_trial(store, "b")
    execute(
        store, "BEGIN;" + "UPDATE _sessions SET revision = revision + 1;" * schema.KEPT_CHANGES + "COMMIT"
    )
    assert count_changes() == schema.KEPT_CHANGES


def test_a_store_without_the_log_is_listed_whole(store, counts):
    for id in "ab":
        write_trial(store, id)
    for name in ("new", "deleted", "written"):
        execute(store, f"DROP TRIGGER _note_{name}_session")
    execute(store, "DROP TABLE _changes")
    catalog = Catalog([store])
    catalog.read_index()
    execute(store, "UPDATE _sessions SET name = 'new', revision = revision + 1 WHERE key = 'a'")
    assert [row.name for row in read_rows(catalog)] == ["new", "b"]
    assert counts == [2, 2]


@pytest.mark.slow
def test_the_writes_of_an_earlier_release_are_found(store, tmp_path, counts):
    for id in "abcd":
        write_trial(store, id)
    catalog = Catalog([store])
    read_rows(catalog)
    script = """
        import sys, dashtrain
        assert sys.argv[1] in dashtrain.__file__
        with dashtrain.init(id="b", store=sys.argv[2]) as session:
            session.log(loss=1.0, step=7)
    """
    run_script(script, RELEASES[-1], store, **unpack_release(RELEASES[-1], tmp_path))
    assert [row.last_step for row in read_rows(catalog)] == [None, 7, None, None]
    assert counts == [4, 2]


def test_columns_that_nobody_asks_for_are_freed(store, monkeypatch):
    write_trial(store, "a")
    catalog = Catalog([store])
    index = catalog.read_index()
    rows = index.read_rows(index.everything)
    catalog.free_unused_index()
    assert index.count_bytes() > 0
    monkeypatch.setattr(index_module, "UNUSED_COLUMN_SECONDS", 0)
    catalog.free_unused_index()
    assert index.count_bytes() == 0
    assert index.read_rows(index.everything) == rows


def test_the_reads_of_one_request_share_a_connection(store):
    for id in "abc":
        write_trial(store, id)
    index = Catalog([store]).read_index()

    def find_connection():
        return index.read(index.everything[:1], lambda connection, ids: dict.fromkeys(ids, connection), None)[
            0
        ]

    with index.keeping_stores_open():
        shared = find_connection()
        assert find_connection() is shared
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        shared.execute("SELECT 1")
    assert find_connection() is not shared


def test_the_routes_list_sessions_by_start_and_id_and_a_page_reads_only_its_own(store, monkeypatch):
    for id, started in (("c", 5), ("a", 5), ("d", 1), ("b", 9)):
        write_trial(store, id, started=started, tags=[id])
    read_counts = []
    read = index_module.read_rows
    monkeypatch.setattr(
        index_module, "read_rows", lambda *args: read_counts.append(len(args[1])) or read(*args)
    )
    client = dashtrain.create_app([store]).server.test_client()
    assert client.get("/train/sessions/all").json == ["d", "a", "c", "b"]
    first = client.get("/api/v1/sessions?limit=1").json
    assert (first["columns"]["id"], first["columns"]["tags"]) == (["d"], [["d"]])
    assert read_counts == [1, 1]  # The second row shows that there is another page.
    assert client.get(f"/api/v1/sessions?cursor={first['next']}").json["columns"]["id"] == ["a", "c", "b"]
