"""Whatever happens to a job's media, its scalars arrive whole, and are not held behind them."""

import gzip
import os
import shutil
import sys
import threading
from contextlib import contextmanager

import msgspec
import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.core.media import Content
from dashtrain.errors import ArgumentError, DashtrainWarning
from dashtrain.recording import writer
from dashtrain.recording.media import courier, encoder, spool
from dashtrain.store.media import disk
from tests.helpers import eventually, run_script, serving, start_script
from tests.hosted import Hosted, forward, mock_server
from tests.logged_media import Note, one_at_each, read_notes, read_steps
from tests.releases import RELEASES_BEFORE_MEDIA, unpack_release

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    hosted = Hosted(tmp_path_factory.mktemp("server"))
    try:
        hosted.start("--max-media-mb", "4")
        yield hosted
    finally:
        hosted.kill()


@pytest.fixture
def server(running_server, monkeypatch):
    """A server that has no session. It keeps 4 MiB of media for each."""
    monkeypatch.setenv("DASHTRAIN_TOKEN", running_server.token)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield running_server
    run("prune", "--store", running_server.store, "--session", "s")


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def has_media(body):
    records = msgspec.msgpack.decode(gzip.decompress(body))["records"] if body else []
    return any(record["type"] == "blob" for record in records)


def log_steps(session, steps, size=0):
    for step in steps:
        session.log(loss=1 / (1 + step), note=Note(step, size), step=step)


def assert_scalars_are_whole(steps, store=None):
    assert read_steps("loss", store) == list(range(steps))
    assert dashtrain.read(store).workers("s")["dropped"].tolist() == [0]


def list_waiting_media():
    return list(spool.media_spool_root().glob("*/*.batch"))


@contextmanager
def one_warning(text):
    with pytest.warns(DashtrainWarning, match=text) as caught:
        yield
    assert len([each for each in caught if each.category is DashtrainWarning]) == 1


def test_a_job_without_media_starts_no_thread_for_them():
    before = set(threading.enumerate())
    with dashtrain.init(id="s", stats=dashtrain.StatsConfig(media_mb=0)) as session:
        log_steps(session, range(3))
        names = {thread.name for thread in set(threading.enumerate()) - before}
    assert not names & {"dashtrain-encoder", "dashtrain-media-courier"}
    assert read_notes() == {}
    assert_scalars_are_whole(3)


def test_scalars_and_the_status_pass_a_stuck_encoder():
    gate = threading.Event()
    session = dashtrain.init(id="s")
    session.log(note=Note("stuck", gate=gate), step=100)
    log_steps(session, range(20))
    eventually(lambda: len(read_steps()) == 20)
    finishing = threading.Thread(target=session.finish)
    finishing.start()
    eventually(lambda: dashtrain.read().sessions()["status"][0] == "finished")
    assert read_notes() == {} and finishing.is_alive()
    gate.set()
    finishing.join()
    assert read_notes() == one_at_each(range(20)) | {100: ["stuck"]}
    assert_scalars_are_whole(20)
    eventually(lambda: not any(thread.name == "dashtrain-encoder" for thread in threading.enumerate()))


def test_flush_and_finish_give_up_on_an_encoder_that_never_ends(monkeypatch):
    gate = threading.Event()
    session = dashtrain.init(id="s")
    session.log(loss=1.0, note=Note(0))
    assert session.flush()
    monkeypatch.setattr(writer, "WAIT_SECONDS", 1.0)
    monkeypatch.setattr(writer, "_CLOSING_SECONDS", -1.0)
    session.log(loss=0.5, note=[Note(1, gate=gate), Note(2)])
    assert not session.flush()
    with one_warning("2 media are lost, because they were not encoded in time"):
        session.finish()
    gate.set()
    assert read_notes() == one_at_each([0])
    assert_scalars_are_whole(2)


def test_a_full_queue_keeps_the_newest_media_and_the_rare_ones():
    gate = threading.Event()
    tenth = encoder.MAX_WAITING_BYTES // 10
    with one_warning("faster than they can be encoded"), dashtrain.init(id="s") as session:
        first = Note("first", gate=gate)
        session.log(first=first, step=0)
        assert first.has_begun.wait(60)
        session.log(rare=Note(0, held_bytes=tenth), step=0)
        for step in range(100):
            session.log(loss=1.0, note=Note(step, held_bytes=tenth), step=step)
        gate.set()
    assert read_notes() == one_at_each(range(92, 100))
    assert read_notes("rare") == one_at_each([0])
    assert_scalars_are_whole(100)


class Broken(Note):
    def encode(self):
        if isinstance(self.mark, Exception):
            raise self.mark
        return self.mark


@pytest.mark.planted_fault
@pytest.mark.parametrize(
    ("outcome", "warning"),
    [
        (ArgumentError("it has five channels"), "'note' was not logged at step 0: it has five channels."),
        (MemoryError("no memory"), "encoding 'note' failed .MemoryError"),
        (Content("image", "text/html", b"<p>"), "the type of the medium 'note' must be one of"),
    ],
)
def test_a_medium_that_cannot_be_encoded_costs_only_itself(outcome, warning):
    with one_warning(warning), dashtrain.init(id="s") as session:
        for step in range(3):
            session.log(loss=1.0, note=[Broken(outcome), Note(step)])
    assert read_notes() == one_at_each(range(3))
    assert_scalars_are_whole(3)


def test_a_long_run_keeps_its_first_and_newest_media_within_the_budget(store):
    stats = dashtrain.StatsConfig(media_mb=1)
    with one_warning("over their budget.*media_mb"), dashtrain.init(id="s", stats=stats) as session:
        session.log(rare=Note(0), step=0)
        log_steps(session, range(400), size=20_000)
    steps = list(read_notes())
    assert 0.9 * 2**20 < dashtrain.read().media("s")["size"].sum() <= 2**20
    assert steps[0] == 0 and steps[-4:] == [396, 397, 398, 399]
    assert max(map(int.__sub__, steps[1:], steps)) <= 3 * 400 / len(steps)
    assert read_notes("rare") == one_at_each([0])
    assert store.stat().st_size < 3 * 2**20
    assert_scalars_are_whole(400)


def test_ranks_share_the_budget_of_the_server(server):
    with pytest.warns(DashtrainWarning, match="over their budget.*max_media_mb"):
        sessions = [dashtrain.init(id="s", worker=rank, store=server.url) for rank in range(2)]
        for session in sessions:
            log_steps(session, range(30), size=100_000)
        for session in sessions:
            session.finish()
    reader = dashtrain.read(server.store)
    sizes = [reader.media("s", worker=rank)["size"].sum() for rank in range(2)]
    assert sum(sizes) <= 4 * 2**20 and min(sizes) > 1.5 * 2**20
    assert all(29 in read_notes(store=server.store, worker=rank) for rank in range(2))


def test_scalars_pass_an_upload_that_hangs(server):
    is_uploading, gate = threading.Event(), threading.Event()

    def answer(request, body):
        if has_media(body):
            is_uploading.set()
            assert gate.wait(120)
        return forward(server, request, body)

    with mock_server(answer) as url, dashtrain.init(id="s", store=url) as session:
        log_steps(session, [0], size=1_000_000)
        assert is_uploading.wait(60)
        log_steps(session, range(1, 20))
        eventually(lambda: len(read_steps("loss", server.store)) == 20)
        eventually(list_waiting_media)
        assert read_notes(store=server.store) == {}
        gate.set()
        assert session.flush()
        assert read_notes(store=server.store) == one_at_each(range(20))
    assert not list(spool.media_spool_root().iterdir())


@pytest.mark.parametrize("reply", [413, None], ids=["refused", "cut off"])
def test_a_proxy_that_stops_large_media_costs_only_those(server, reply):
    def answer(request, body):
        return reply if len(body) > 200_000 else forward(server, request, body)

    with (
        mock_server(answer) as url,
        one_warning("refused some media, which are lost"),
        dashtrain.init(id="s", store=url) as session,
    ):
        log_steps(session, range(2), size=1000)
        log_steps(session, [2], size=400_000)
        log_steps(session, range(3, 5), size=1000)
    assert read_notes(store=server.store) == one_at_each([0, 1, 3, 4])
    assert_scalars_are_whole(5, server.store)


def test_media_whose_receipt_is_lost_are_stored_once(server):
    lost_receipts = []

    def answer(request, body):
        reply = forward(server, request, body)
        if has_media(body) and not lost_receipts:
            return lost_receipts.append(reply)
        return reply

    with mock_server(answer) as url, dashtrain.init(id="s", store=url) as session:
        session.log(loss=1.0, note=[Note("a"), Note("b")])
    assert lost_receipts
    assert read_notes(store=server.store) == {0: ["a", "b"]}


def test_an_absent_server_gets_the_newest_media_and_all_scalars_by_sync(server, monkeypatch):
    monkeypatch.setattr(spool, "MAX_DISK_BYTES", 2_000_000)
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", 1_000_000)
    with (
        mock_server(lambda request, body: 503) as url,
        pytest.warns(DashtrainWarning) as caught,
        dashtrain.init(id="s", store=url, start_step=0) as session,
    ):
        log_steps(session, range(30), size=300_000)
        assert not session.flush()
    messages = [str(each.message) for each in caught]
    assert len([message for message in messages if "oldest waiting media are lost" in message]) == 1
    assert any("has not taken the last 6 media" in message for message in messages)

    assert "Stored 6 batches of media" in run("sync", "--to", server.url)
    assert read_notes(store=server.store) == one_at_each(range(24, 30))
    assert_scalars_are_whole(30, server.store)
    assert dashtrain.read(server.store).sessions()["status"].tolist() == ["finished"]
    assert "Nothing is waiting" in run("sync")


def test_media_leave_the_last_room_on_a_disk_to_the_scalars(monkeypatch, tmp_path):
    monkeypatch.setattr(courier, "QUIET_FAILURE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.warns(DashtrainWarning, match="kept for scalars"):
        patch.setattr(disk, "MIN_FREE_BYTES", 2 * shutil.disk_usage(tmp_path).total)
        session = dashtrain.init(id="s")
        log_steps(session, range(5))
        assert not session.flush()
        assert_scalars_are_whole(5)
        assert read_notes() == {} and not list_waiting_media()
    assert session.flush()
    assert read_notes() == one_at_each(range(5))


JOB = """
    import os, sys, dashtrain
    session = dashtrain.init(id="s", start_step=0)
    for step in range(5):
        session.log(loss=1.0, note=dashtrain.Text(str(step)))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_a_job_that_forks_and_then_crashes_stores_its_own_media_only():
    ending = """
    if not (child := os.fork()):
        session.log(note=dashtrain.Text("child"))
        assert session.flush()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    session.log(loss=1.0, note=dashtrain.Text("5"))
    raise RuntimeError("the end")
    """
    run_script(JOB + ending, status=1)
    assert read_notes() == one_at_each(range(6))
    assert dashtrain.read().sessions()["status"].tolist() == ["failed"]


def test_the_resumed_job_delivers_the_media_of_a_killed_one(server):
    is_away = threading.Event()
    is_away.set()

    def answer(request, body):
        return 503 if is_away.is_set() and has_media(body) else forward(server, request, body)

    def count_waiting():
        return sum(len(msgspec.msgpack.decode(file.read_bytes())["records"]) for file in list_waiting_media())

    with mock_server(answer) as url:
        with start_script(JOB + "    input()", env={"DASHTRAIN_STORE": url}) as process:
            try:
                eventually(lambda: count_waiting() == len(read_steps("loss", server.store)) == 5)
            finally:
                process.kill()
        is_away.clear()
        with dashtrain.init(id="s", store=url, start_step=3) as session:
            session.log(loss=1.0, note=Note("again"))
    assert read_notes(store=server.store) == one_at_each(range(3)) | {3: ["again"]}
    assert read_notes(store=server.store, attempt=0) == one_at_each(range(5))
    assert not list_waiting_media()


def test_sync_spares_the_rest_if_a_proxy_refuses_one_medium(store, server):
    with dashtrain.init(id="s") as session:
        log_steps(session, [0, 1])
        log_steps(session, [2], size=400_000)
        log_steps(session, [3])
    with mock_server(
        lambda request, body: 413 if len(body) > 200_000 else forward(server, request, body)
    ) as url:
        assert "except some media" in run("sync", store, "--to", url, status=1)
    assert read_notes(store=server.store) == one_at_each([0, 1, 3])
    assert dashtrain.read(server.store).sessions()["status"].tolist() == ["finished"]
    run("sync", store, "--to", server.url)
    assert read_notes(store=server.store) == one_at_each(range(4))
    assert_scalars_are_whole(4, server.store)


@pytest.mark.parametrize("commit", RELEASES_BEFORE_MEDIA)
def test_a_released_server_gets_all_scalars_and_the_media_after_its_upgrade(
    commit, store, tmp_path, monkeypatch
):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    live = tmp_path / "live.db"
    with dashtrain.init(id="copied") as session:
        log_steps(session, range(3))
    release = unpack_release(commit, tmp_path)
    with serving(sys.executable, "-m", "dashtrain", live, **release) as (url, _):
        with one_warning("does not store media.*Upgrade"), dashtrain.init(id="s", store=url) as session:
            log_steps(session, range(5))
            session.flush()
            log_steps(session, range(5, 10))
        assert "media" in run("sync", store, "--to", url, status=1).splitlines()[0]
    assert_scalars_are_whole(10, live)
    assert dashtrain.read(live).scalars("copied")["step"].tolist() == [0, 1, 2]
    assert dashtrain.read(live).sessions()["status"].tolist() == ["finished"] * 2
    assert not list_waiting_media()
    run("sync", store, "--to", live)
    assert read_notes(store=live, session="copied") == one_at_each(range(3))
