"""Files that are not stores are refused, older stores are migrated, and many processes can share a store."""

import sqlite3
from contextlib import closing, suppress
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

import dashtrain
from dashtrain.errors import StoreMissing
from dashtrain.store import connection, schema
from dashtrain.store.catalog import Catalog
from tests.helpers import logged, report_noise, start_script


def record(path, id="s", points=1):
    with dashtrain.init(store=path, id=id) as session:
        for step in range(points):
            session.log(loss=step)


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def foreign(path):
    sql(path, "CREATE TABLE sessions (x)")


def foreign_in_wal(path):
    foreign(path)
    sql(path, "PRAGMA journal_mode = WAL")


def newer(path):
    record(path)
    sql(path, "PRAGMA user_version = 99")


def cut_off(path):
    record(path)
    path.write_bytes(path.read_bytes()[:10_000])


def overwritten(path):
    record(path)
    content = path.read_bytes()
    path.write_bytes(content[:4096] + b"\xff" * (len(content) - 4096))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (foreign, "another program's database"),
        (foreign_in_wal, "another program's database"),
        (newer, "newer dashtrain"),
        (cut_off, "damaged"),
        (overwritten, "damaged"),
        (lambda path: path.write_text("step,loss\n" * 50), "not a SQLite database"),
        (lambda path: path.write_text("x"), "not a SQLite database"),
    ],
)
def test_a_file_that_is_not_for_us_is_named_left_alone_and_hides_nothing(tmp_path, store, make, cause):
    (tmp_path / "bad").mkdir()
    path = tmp_path / "bad" / "bad.db"
    make(path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    record(store, "good")

    for use in (lambda: dashtrain.init(store=path), lambda: dashtrain.read(path).sessions()):
        with pytest.raises(dashtrain.DashtrainError, match=cause):
            use()
    catalog = Catalog([path, store])
    assert [row.id for row in catalog.list_sessions()] == ["good"]
    (problem,) = catalog.survey().problems
    assert cause in problem
    assert str(path) in problem
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_folder_is_refused_with_a_name_to_use(tmp_path):
    with pytest.raises(dashtrain.DashtrainError, match=r"is a folder.*dashtrain\.db"):
        dashtrain.init(store=tmp_path)


def test_reading_a_missing_store_says_so_and_creates_nothing(store):
    with pytest.raises(dashtrain.DashtrainError, match="no store at"):
        dashtrain.read()
    assert not store.exists()


def test_an_odd_path_works_and_its_folders_are_made(tmp_path):
    path = tmp_path / "é ü" / "a?b#c%20" / "运行.db"
    record(path)
    assert dashtrain.read(path).sessions()["id"].tolist() == ["s"]
    assert [file.name for file in path.parent.iterdir()] == ["运行.db"]


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (r"C:\my runs\a#1.db", "file:///C:/my%20runs/a%231.db"),
        (r"\\?\C:\runs\a.db", "file:///C:/runs/a.db"),
        (r"\\server\share\a.db", "file:////server/share/a.db"),
        (r"\\?\UNC\server\share\a.db", "file:////server/share/a.db"),
    ],
)
def test_a_windows_path_becomes_a_uri_without_an_authority(path, uri):
    assert connection.file_uri(PureWindowsPath(path)) == uri


def test_an_old_sqlite_is_named_before_anything_is_written(store, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 23, 1))
    with pytest.raises(dashtrain.DashtrainError, match=r"needs SQLite 3\.24\.0 or later.*has 3\.23\.1"):
        dashtrain.init()
    assert not store.exists()


def test_an_older_store_is_migrated_when_read(store, monkeypatch):
    record(store, points=3)
    later = schema.MIGRATIONS | {"add_notes": lambda db: db["_sessions"].add_column("note", str)}
    monkeypatch.setattr(schema, "MIGRATIONS", later)
    assert dashtrain.read().scalars("s")["value"].tolist() == [0, 1, 2]
    assert sql(store, "SELECT note, user_version FROM _sessions, pragma_user_version") == [(None, len(later))]


def test_a_migration_that_fails_leaves_the_store_as_it_was(store, monkeypatch):
    record(store)
    later = {"first": lambda db: db["_sessions"].add_column("note", str), "second": lambda db: 1 / 0}
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS | later)
        with pytest.raises(ZeroDivisionError):
            dashtrain.read()
    assert "note" not in sql(store, "SELECT sql FROM sqlite_master WHERE name = '_sessions'")[0][0]
    assert dashtrain.read().sessions()["id"].tolist() == ["s"]


def test_the_views_answer_plain_sql(store):
    with dashtrain.init(id="s", name="run", project="p", worker="w") as session:
        for step, value in enumerate([0.5, float("nan"), float("inf"), float("-inf")]):
            session.log(loss=value, time=1700000000.25 + step)
        report_noise(session, 3)
    assert sql(store, "SELECT id, name, project, status, last_step, workers FROM sessions") == [
        ("s", "run", "p", "finished", 3, 1)
    ]
    assert sql(store, "SELECT session, worker, attempt, status FROM workers") == [("s", "w", 0, "finished")]
    assert sql(store, "SELECT step, time - 1700000000, value FROM scalars WHERE name = 'loss'") == [
        (0, 0.25, 0.5),
        (1, 1.25, None),
        (2, 2.25, float("inf")),
        (3, 3.25, float("-inf")),
    ]
    assert sql(store, "SELECT step, examples FROM reports") == [(3, 20)]
    assert sql(store, "SELECT min(value) > 1e6 FROM system WHERE name = 'memory/process'") == [(1,)]


@pytest.mark.parametrize(("kind", "journal"), [("ext4", "wal"), ("nfs4", "delete"), ("lustre", "delete")])
def test_network_file_systems_get_no_wal(store, monkeypatch, kind, journal):
    mounts = [
        ("/", "nfs"),
        (str(store.parent), "autofs"),
        (str(store.parent), kind),
        (f"{store.parent}x", "nfs"),
    ]
    listed = [SimpleNamespace(mountpoint=place, fstype=fstype, opts="rw") for place, fstype in mounts]
    monkeypatch.setattr(connection.psutil, "disk_partitions", lambda all: listed)
    session = dashtrain.init()
    session.log(loss=1)
    assert logged(session) == {0: 1}
    assert sql(store, "PRAGMA journal_mode") == [(journal,)]


@pytest.mark.slow
def test_many_processes_create_and_write_one_store_while_it_is_read(store):
    script = """
        import sys, time, numpy, dashtrain
        print(flush=True), input()
        with dashtrain.init(id="shared", worker=int(sys.argv[1])) as session:
            for step in range(300):
                session.log(count=step + 1000 * int(sys.argv[1]))
                if step % 30 == 0:
                    session.report(step, parameters={"w": numpy.ones(3)})
                    assert session.flush()
    """
    writers = [start_script(script, worker) for worker in range(6)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write("\n")
        writer.stdin.flush()
    while any(writer.poll() is None for writer in writers):
        assert Catalog([store]).survey().problems == ()
        with suppress(StoreMissing):
            dashtrain.read().sessions()
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [("", 0)] * 6

    reader = dashtrain.read()
    assert reader.workers("shared")["attempt"].tolist() == [0] * 6
    for worker in range(6):
        assert reader.scalars("shared", worker=worker)["value"].tolist() == [
            1000 * worker + n for n in range(300)
        ]
        assert len(reader.tensors("shared", worker=worker)["step"]) == 10


def test_user_version_alone_decides_which_migrations_run(store):
    record(store)
    assert sql(store, "SELECT name FROM sqlite_master WHERE name LIKE '%migration%'") == []
    for statement in ("DROP TABLE _tokens", "DROP TABLE _sign_ins", "PRAGMA user_version = 2"):
        sql(store, statement)
    # Earlier releases also logged their migrations. A log that disagrees must not matter.
    sql(store, "CREATE TABLE _sqlite_migrations AS SELECT 'dashtrain' AS migration_set, 'add_access' AS name")
    record(store, "second")
    assert sql(store, "SELECT count(*) FROM _tokens") == [(0,)]
    assert sql(store, "PRAGMA user_version") == [(schema.required_version(),)]
