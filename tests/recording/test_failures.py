"""Whatever happens to the store, training goes on, with one warning that names the cause."""

import signal
import sqlite3
import tempfile
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.errors import DashtrainWarning
from dashtrain.recording import writer
from dashtrain.recording.delivery import delivery, spool
from dashtrain.transport.writers.file import FileWriter
from tests.helpers import eventually, finished, logged, report_noise, rows, run_script, start_script


@contextmanager
def one_warning(match):
    with pytest.warns(DashtrainWarning, match=match) as caught:
        yield caught
    assert len(caught) == 1, [str(warning.message) for warning in caught]


@contextmanager
def locked(store):
    with closing(sqlite3.connect(store, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(delivery, "QUIET_FAILURE_SECONDS", 0.5)


def log_range(session, first, last):
    for step in range(first, last):
        session.log(loss=step)


def counted(last):
    return {step: step for step in range(last)}


@pytest.mark.slow
def test_a_short_lock_is_waited_out_in_silence(store):
    session = dashtrain.init()
    session.flush()
    with locked(store):
        log_range(session, 0, 5)
        time.sleep(1)
    assert session.flush()
    assert logged(session) == counted(5)


@pytest.mark.slow
def test_a_long_lock_spools_and_everything_arrives_in_order(store, tmp_path, impatient):
    session = dashtrain.init()
    with one_warning("locked by another program"):
        with locked(store):
            for first in (0, 100, 200):
                log_range(session, first, first + 100)
                session.log(replaced=first, step=0)
                report_noise(session, first)
                assert not session.flush()
            assert list(tmp_path.glob("spool/*/*.batch"))
        reader = finished(session)
    assert (logged(session), logged(session, "replaced")) == (counted(300), {0: 200})
    assert reader.reports(session.id)["step"].tolist() == [0, 100, 200]
    assert not list(tmp_path.glob("spool/*"))


def test_the_loop_never_waits_for_the_writer(monkeypatch):
    session = dashtrain.init()
    stuck = threading.Event()
    release = threading.Event()
    append = FileWriter.append

    def append_when_released(store_writer, batch):
        stuck.set()
        release.wait()
        return append(store_writer, batch)

    monkeypatch.setattr(FileWriter, "append", append_when_released)
    session.log(loss=0)
    stuck.wait()
    log_range(session, 1, 1000)
    report_noise(session, 0)
    release.set()
    assert logged(session) == counted(1000)


@pytest.mark.slow
@pytest.mark.parametrize("collector", ["sync", "the next job"])
def test_what_an_exit_leaves_in_the_spool_arrives_later(store, collector):
    dashtrain.init(id="other").finish()
    with locked(store):
        _, errors = run_script(
            """
            import dashtrain.recording.delivery.delivery
            dashtrain.recording.delivery.delivery.QUIET_FAILURE_SECONDS = 0.5
            session = dashtrain.init(id="s")
            for step in range(50):
                session.log(loss=step)
        """,
            warns=True,
        )
    assert errors.count("DashtrainWarning: ") == 1
    assert "dashtrain sync" in errors
    if collector == "sync":
        assert "Stored" in CliRunner().invoke(main, ["sync"]).output
    else:
        with dashtrain.init(id="s") as session:
            session.log(loss=50)
    table = dashtrain.read().scalars("s")
    assert table["step"].tolist() == table["value"].tolist() == list(range(50 if collector == "sync" else 51))
    assert CliRunner().invoke(main, ["sync"]).output == "Nothing is waiting.\n"


@pytest.mark.slow
def test_exit_does_not_hang_on_a_disk_that_does():
    run_script("""
        import threading, dashtrain.store.writer, dashtrain.recording.process.lifecycle
        dashtrain.recording.process.lifecycle.WAIT_SECONDS = 1
        dashtrain.store.writer._apply = lambda *batch: threading.Event().wait()
        session = dashtrain.init()
        session.log(loss=1)
    """)
    assert not len(dashtrain.read().sessions()["id"])


def test_a_full_store_catches_up_when_there_is_room_again():
    session = dashtrain.init()
    session.flush()
    job_delivery = session._run.recorder.writer.delivery

    def allow(pages):
        with job_delivery.busy:
            job_delivery.store._store.open().execute(f"PRAGMA max_page_count = {pages}")

    with one_warning("is full"):
        allow(1)
        log_range(session, 0, 5000)
        assert not session.flush()
        allow(10**6)
        assert session.flush()
    assert logged(session) == counted(5000)


@pytest.mark.slow
def test_a_full_disk_keeps_records_in_memory_until_there_is_room():
    """The system refuses to let any file grow, so the spool fails too."""
    _, errors = run_script(
        """
        import resource, dashtrain
        session = dashtrain.init(id="s")
        session.flush()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        for step in range(3000):
            session.log(loss=step)
        assert not session.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    """,
        warns=True,
    )
    assert errors.count("DashtrainWarning: ") == 1
    assert "free space" in errors
    assert dashtrain.read().scalars("s")["value"].tolist() == list(range(3000))


def test_what_fits_nowhere_is_counted_and_the_description_is_sent_again(store, monkeypatch, impatient):
    monkeypatch.setattr(spool, "MAX_DISK_BYTES", 0)
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", 0)
    dashtrain.init(id="other").finish()
    with pytest.warns(DashtrainWarning, match="is full too"), locked(store):
        session = dashtrain.init(config={"a": 1})
        log_range(session, 0, 40)
        assert not session.flush()
    log_range(session, 40, 45)
    reader = finished(session)
    assert list(logged(session)) == [40, 41, 42, 43, 44]
    assert (reader.workers(session.id)["dropped"].tolist(), reader.info(session.id).config) == (
        [40],
        {"a": 1},
    )


def test_a_full_queue_drops_and_counts(monkeypatch):
    session = dashtrain.init()
    monkeypatch.setattr(writer, "MAX_QUEUED_VALUES", 100)
    with one_warning("faster than they can be stored"):
        for step in range(3000):
            session.log(loss=1.0, rate=step)
    stored = len(logged(session)) + len(logged(session, "rate"))
    assert stored + finished(session).workers(session.id)["dropped"][0] == 6000


@pytest.mark.slow
def test_calls_of_any_width_come_through_small_batches_whole(monkeypatch):
    monkeypatch.setattr(writer, "_MAX_VALUES_PER_BATCH", 7)
    random = np.random.default_rng(0)
    session = dashtrain.init()
    wanted = {}
    for call in range(300):
        values = {str(name): random.random() for name in random.choice(12, random.integers(1, 12))}
        step = int(random.integers(100))
        session.log(values, step=step, time=1e9 + call)
        wanted |= {(name, step): (value, 1e9 + call) for name, value in values.items()}
    stored_rows = rows(finished(session).scalars(session.id))
    assert {(row["name"], row["step"]): (row["value"], row["time"]) for row in stored_rows} == wanted


@pytest.mark.slow
def test_a_read_only_folder_does_not_stop_the_job():
    with tempfile.TemporaryDirectory() as folder:  # One that an unprivileged user can reach.
        _, errors = run_script(
            """
            import os, pathlib, sys, dashtrain
            os.chmod(sys.argv[1], 0o777)
            dashtrain.init(store=f"{sys.argv[1]}/warm.db").finish()  # Loads modules while they are readable.
            if os.geteuid() == 0:
                os.setuid(65534)  # No permission stops root.
            folder = pathlib.Path(sys.argv[1]) / "runs"
            folder.mkdir(0o555)
            session = dashtrain.init(id="s", store=folder / "store.db")
            for step in range(20):
                session.log(loss=step)
            assert not session.flush()
            folder.chmod(0o755)
            session.finish()
            folder.chmod(0o555)
            assert dashtrain.read(folder / "store.db").scalars("s")["value"].tolist() == list(range(20))
            folder.chmod(0o755)
            """,
            folder,
            env={"DASHTRAIN_SPOOL": f"{folder}/spool"},
            warns=True,
        )
    assert errors.count("DashtrainWarning: ") == 1
    assert "read-only" in errors


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["store.db", "store.db*"])
def test_a_deleted_store_is_made_again_and_the_loss_is_counted(store, pattern):
    sessions = [dashtrain.init(name=f"job{number}", config={"a": number}) for number in range(2)]
    for session in sessions:
        log_range(session, 0, 7)
        session.flush()
    with pytest.warns(DashtrainWarning, match="was deleted") as caught:
        for file in store.parent.glob(pattern):
            file.unlink()
        for session in sessions:
            log_range(session, 7, 10)
        for session in sessions:
            session.finish()
    assert len(caught) == len(sessions)
    reader = dashtrain.read()
    for number, session in enumerate(sessions):
        assert logged(session) == {7: 7, 8: 8, 9: 9}
        assert reader.info(f"job{number}").config == {"a": number}
        assert reader.workers(session.id)["dropped"].tolist() == [7]


@pytest.mark.slow
def test_warnings_as_errors_do_not_end_the_job():
    script = "import dashtrain; session = dashtrain.init(id='s'); session.log(loss=1, note='text')"
    _, errors = run_script(script, env={"PYTHONWARNINGS": "error"})
    assert "'note' was not logged" in errors
    assert dashtrain.read().scalars("s")["value"].tolist() == [1]


@pytest.mark.slow
def test_a_job_that_is_killed_a_second_after_its_last_step_keeps_all_and_turns_lost():
    script = """
        import sys, time, dashtrain
        session = dashtrain.init(id=sys.argv[1])
        for step in range(150):
            session.log(loss=step)
            time.sleep(0.01)
        time.sleep(1)  # All that was logged is now at least this old.
        import os; os.kill(os.getpid(), int(sys.argv[1]))
    """
    alive = dashtrain.init(
        id="idle", stats=dashtrain.StatsConfig(memory=False, performance=False, garbage_collection=False)
    )
    ways = [int(signal.SIGKILL), int(signal.SIGTERM)]
    for way in ways:
        with start_script(script, way) as process:
            assert process.wait() == -way
        assert dashtrain.read().scalars(str(way))["step"].tolist() == list(range(150))
    assert dashtrain.read().sessions()["status"].tolist() == ["running"] * 3
    eventually(lambda: dashtrain.read().sessions()["status"].tolist() == ["running", "lost", "lost"])
    alive.finish()
