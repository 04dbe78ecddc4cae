"""The checks of the variables, the store, the server and the dashboard's port."""

import errno
import gzip
import json
import os
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from dashtrain.doctor import storage
from dashtrain.doctor.worker import run_check
from dashtrain.store import connection, trial
from tests.helpers import record_scalars
from tests.hosted import make_token, mock_server

pytestmark = pytest.mark.slow


def check_store(path):
    return run_check("dashtrain.doctor.storage:check_store", store=str(path))


def check_server(url):
    return run_check("dashtrain.doctor.addresses:check_server", url=url)


def check_port(port):
    return run_check("dashtrain.doctor.addresses:check_port", host=None, port=port)


def assert_result(result, status, words):
    assert (result.status, words in result.detail, result.trace) == (status, True, ""), result


def list_files(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")
    }


@pytest.fixture(autouse=True)
def disk(monkeypatch):
    """The tests do not depend on the space that this machine has left."""
    usage = SimpleNamespace(total=10**12, free=10**11)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    return usage


@pytest.mark.parametrize(
    ("name", "value", "status", "words"),
    [
        ("TOKEN", "abc", "ok", "DASHTRAIN_TOKEN"),
        ("DISABLED", "1", "warning", "jobs record nothing"),
        ("OMIT", "consol", "failed", "'consol', which is unknown"),
        ("WEBHOOK", "hooks/abc", "failed", "webhook must be a URL"),
        ("RULES", "dead_unit=off", "warning", "dead_unit"),
    ],
)
def test_variables_are_judged_as_a_job_would(name, value, status, words, monkeypatch):
    monkeypatch.setenv(f"DASHTRAIN_{name}", value)
    result = run_check("dashtrain.doctor.variables:check_variables")
    assert_result(result, status, words)
    assert "abc" not in result.detail


def test_neither_a_missing_store_nor_its_folder_is_created(tmp_path):
    result = check_store(tmp_path / "new" / "runs.db")
    assert_result(
        result, "ok", "is not there yet. Its folder is writable, locks hold, WAL works, and 100.0 GB"
    )
    assert sqlite3.sqlite_version in result.detail
    assert list(tmp_path.iterdir()) == []


def test_a_store_of_an_old_format_is_not_migrated(store):
    store.write_bytes(
        gzip.decompress((Path(__file__).parents[1] / "store/released/format1.db.gz").read_bytes())
    )
    before = list_files(store.parent)
    assert_result(check_store(store), "ok", "is a store of format 1")
    assert list_files(store.parent) == before


def test_a_store_in_the_middle_of_a_commit_passes(store):
    record_scalars(loss=[1, 2])
    with closing(sqlite3.connect(store, isolation_level=None)) as job:
        job.execute("BEGIN IMMEDIATE")
        job.execute("CREATE TABLE half_done (x)")
        assert_result(check_store(store), "ok", "is a store of format")
        job.execute("COMMIT")


def run_sql(statement):
    def change(store):
        with closing(sqlite3.connect(store)) as database:
            database.execute(statement)

    return change


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda store: store.write_text("step,loss\n" * 100), "is not a SQLite database"),
        (lambda store: store.write_bytes(store.read_bytes()[:10_000]), "is damaged"),
        (run_sql("PRAGMA application_id = 1"), "another program's database"),
        (run_sql("PRAGMA user_version = 999"), "a newer dashtrain"),
    ],
)
def test_a_file_that_a_job_would_refuse_fails_and_stays_as_it_is(spoil, words, store):
    record_scalars(loss=[1, 2])
    spoil(store)
    before = list_files(store.parent)
    assert_result(check_store(store), "failed", words)
    assert list_files(store.parent) == before


def test_a_path_that_cannot_be_a_store_fails(tmp_path):
    (tmp_path / "notes").touch()
    assert_result(check_store(tmp_path), "failed", "is a folder")
    assert_result(check_store(tmp_path / "notes" / "runs.db"), "failed", "is a file, so it cannot hold")


def test_a_url_without_its_scheme_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_result(check_store("localhost:8050"), "failed", "starts with http://")


def test_a_read_only_store_or_folder_fails(store, monkeypatch):
    """Permissions do not hold for root, so the system's answers are planted."""

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    record_scalars(loss=[1])
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert_result(check_store(store), "failed", "Nothing can be written in")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert_result(check_store(store), "failed", "is read-only")


@pytest.mark.parametrize(
    ("total", "free", "status", "words"),
    [
        (10**12, 10**6, "failed", "only 1 MB"),
        (10**12, 5 * 10**8, "warning", "0.5 GB"),
        (0, 0, "ok", "unknown"),
    ],
)
def test_the_free_space_is_judged(total, free, status, words, disk, store):
    disk.total, disk.free = total, free
    assert_result(check_store(store), status, words)


def open_with(options):
    """Open the trial's store with options of SQLite that act like a poor file system."""
    return lambda path, timeout: sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, isolation_level=None)


def test_a_file_system_without_locks_fails(store, monkeypatch):
    monkeypatch.setattr(trial, "open_for_writing", open_with("nolock=1"))
    assert_result(check_store(store), "failed", "Locks do not hold")
    assert list(store.parent.iterdir()) == []


def test_a_file_system_on_which_another_process_sees_other_data_fails(store, monkeypatch):
    monkeypatch.setattr(trial, "open_for_writing", open_with("mode=memory"))
    assert_result(check_store(store), "failed", "A second process cannot use a store here")


def test_wal_may_be_off_only_on_a_network(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trial, "open_for_writing", open_with("mode=rwc"))
        assert_result(check_store(store), "warning", "Without WAL")
    for module in (connection, storage):
        monkeypatch.setattr(module, "on_network_file_system", lambda _: True)
    assert_result(check_store(store), "ok", "WAL is off because it is on a network")


def test_an_old_sqlite_fails(store, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    assert_result(check_store(store), "failed", "this Python has 3.7.17")


def test_a_real_server_must_run_and_accept_the_token(hosted, monkeypatch):
    viewer_token = make_token(hosted.store, "viewer")
    assert_result(check_server(hosted.url), "failed", "cannot be reached")
    hosted.start()
    assert_result(check_server(hosted.url), "ok", "accepts batches with this token")
    assert check_server(f"{hosted.url}/wrong-prefix").status == "failed"
    for token, status in {viewer_token: 403, "dt_wrong": 401, "": 401}.items():
        monkeypatch.setenv("DASHTRAIN_TOKEN", token)
        assert_result(check_server(hosted.url), "failed", f"refused access ({status})")


@pytest.mark.parametrize(
    "reply",
    [(200, {}, b"<html>"), (200, {}, json.dumps({"version": "1"}).encode()), (302, {"Location": "/in"}, b"")],
)
def test_another_program_is_not_taken_for_a_server_and_gets_one_request(reply, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    requests = []
    with mock_server(lambda request, _: requests.append((request.command, request.path)) or reply) as url:
        assert_result(check_server(url), "failed", "is not a dashtrain server")
    assert requests == [("GET", "/api/v1")]


def test_a_port_in_use_is_a_warning_and_its_owner_is_left_alone(monkeypatch):
    assert_result(check_port("0"), "ok", "is free")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("DASHTRAIN_PORT", str(taken.getsockname()[1]))
        assert_result(check_port(None), "warning", "already in use")
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):
            taken.accept()


def test_an_address_on_which_nobody_can_listen_fails(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, "Permission denied")

    assert_result(check_port("http"), "failed", "port must be a number")
    monkeypatch.setattr(socket, "create_server", refuse)
    assert_result(check_port("0"), "failed", "Cannot listen on 127.0.0.1")
