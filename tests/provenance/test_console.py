"""The console keeps what a terminal would show, within its limit, and leaves the streams as they are."""

import contextlib
import csv
import io
import logging
import sys
import threading

import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.errors import DashtrainWarning
from dashtrain.recording.provenance import console
from dashtrain.startup import transcript
from dashtrain.startup.transcript import Transcript
from tests.helpers import finished, rows, serving
from tests.releases import RELEASES_BEFORE_MEDIA, unpack_release


def show(writes):
    kept = Transcript()
    for text in writes:
        kept.add("stdout", text)
    settled, live = kept.take(1e9)
    return [line.text for _, line in settled + live]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("a\r\n\nb", ["a", "", "b"]),
        ("\r 10% a long bar\r100%\ndone\n", ["100%", "done"]),
        ("\x1b[1;32mgreen\x1b[0m and \x1b[?25l\x00plain\n", ["green and plain"]),
        ("1/2 ETA\b\b\b\b\b\b\b2/2\n", ["2/2"]),
        ("\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\n\r       \x1b[A\router 1\n", ["outer 1"]),
        ("kept\nrow 1\nrow 2\r\x1b[2K\x1b[1A\x1b[2Knew 1\nnew 2\n", ["kept", "new 1", "new 2"]),
        ("kept\n\x1b[2J\x1b[H\x1b[99Bafter\n", ["kept", "after"]),
    ],
)
def test_a_display_leaves_its_last_state_however_it_is_written(written, shown):
    assert show([written]) == shown
    assert show(written) == shown


def test_lines_have_their_stream_and_step_and_the_streams_stay_as_they_are():
    stdout = sys.stdout
    earlier_attributes = dict(vars(stdout))
    logger = logging.Logger("job")
    logger.addHandler(logging.StreamHandler())  # It holds the stream from before the session.
    with dashtrain.init() as session:
        assert sys.stdout is stdout
        for step in range(3):
            session.log(loss=1.0)
            print("step", step)
            logger.warning("careful")
        with contextlib.redirect_stdout(io.StringIO()):
            print("not on the console")
        assert stdout.write("\udc80 hub_token=abcd1234 ".encode(errors="replace").decode()) == 21
        print("x" * 9000)
    print("too late")
    assert vars(stdout) == earlier_attributes
    table = dashtrain.read().console(session.id)
    assert table["line"].tolist() == list(range(1, 8))
    assert table["text"][:6].tolist() == ["step 0", "careful", "step 1", "careful", "step 2", "careful"]
    assert table["stream"].tolist() == ["stdout", "stderr"] * 3 + ["stdout"]
    assert table["step"].tolist() == [0, 0, 1, 1, 2, 2, 2]
    assert table["text"][6] == "? hub_token=*** ".ljust(3999, "x") + "…"


def test_a_tee_is_recorded_once(monkeypatch):
    class Tee:
        stream = sys.stdout

        def write(self, text):
            self.stream.write(text)

        def flush(self):
            pass

    with dashtrain.init() as outer:
        monkeypatch.setattr(sys, "stdout", Tee())
        with dashtrain.init() as inner:
            print("once")
    for session in (outer, inner):
        assert dashtrain.read().console(session.id)["text"].tolist() == ["once"]


def test_an_unfinished_bar_is_shown_and_then_replaced(monkeypatch):
    monkeypatch.setattr(transcript, "SETTLING_SECONDS", 0)
    with dashtrain.init(id="s") as session:
        for text, shown in [
            ("a\n\r1%", ["a", "1%"]),
            ("\r2%", ["a", "2%"]),
            ("\r   \r", ["a"]),
            ("b\n", ["a", "b"]),
        ]:
            print(text, end="")
            session.flush()
            assert dashtrain.read().console("s")["text"].tolist() == shown


@pytest.mark.parametrize("flushes", [False, True])
def test_the_start_and_the_end_stay_also_in_a_copy(flushes, monkeypatch, store, tmp_path):
    monkeypatch.setattr(console, "MAX_CONSOLE_CHARACTERS", 40_000)
    monkeypatch.setattr(console, "_CHUNK_CHARACTERS", 1000)
    copy = tmp_path / "copy.db"
    with dashtrain.init(id="s") as session:
        for number in range(1, 3001):
            print(f"line {number:5}")
            if flushes and number % 500 == 0:
                session.flush()
            if flushes and number == 1000:
                CliRunner().invoke(main, ["sync", str(store), "--to", str(copy)])
    assert CliRunner().invoke(main, ["sync", str(store), "--to", str(copy)]).exit_code == 0
    table = dashtrain.read().console("s")
    numbers = table["line"].tolist()
    assert table["text"].tolist() == [f"line {number:5}" for number in numbers]
    assert numbers[:200] == list(range(1, 201))
    assert numbers[-550:] == list(range(2451, 3001))
    assert len(numbers) <= 40_000 / 50 + 100  # The last hundred lines could still change.
    assert dashtrain.read(copy).console("s")["line"].tolist() == numbers


def test_threads_lose_no_line(monkeypatch):
    monkeypatch.setattr(transcript, "_MAX_UNREAD_CHARACTERS", 500)

    def write(name):
        for number in range(300):
            sys.stdout.write(f"{name} {number}\n")

    session = dashtrain.init(id="s")
    threads = [threading.Thread(target=write, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    texts = finished(session).console("s")["text"]
    for name in "abc":
        assert [text for text in texts if text[0] == name] == [f"{name} {number}" for number in range(300)]


def test_a_crash_is_recorded_without_its_secret_and_survives_a_resume(store):
    secret = "hf_" + "Ab3dE6gh" * 4
    with pytest.raises(ValueError), dashtrain.init(id="s") as session:
        session.log(loss=1.0, step=5)
        print("\r50%", end="", file=sys.stderr)
        raise ValueError(f"refused {secret}")
    with dashtrain.init(id="s", start_step=0):
        print("=again")
    texts = dashtrain.read().console("s", attempt=0)["text"].tolist()
    assert texts[:2] == ["50%", "Traceback (most recent call last):"]
    assert texts[-1] == "ValueError: refused ***"
    assert secret.encode() not in store.read_bytes()
    exported = list(
        csv.DictReader(io.StringIO(CliRunner().invoke(main, ["export", "--table", "console"]).stdout))
    )
    assert [row["text"] for row in exported] == [*texts, "'=again"]
    assert [row["attempt"] for row in exported[-2:]] == ["0", "1"]


def test_the_api_gives_the_console_in_pages(store):
    for attempt in range(2):
        with dashtrain.init(id="s"):
            print(*(f"{attempt} {number}" for number in range(3)), sep="\n")
    client = dashtrain.create_app(store).server.test_client()
    texts = []
    cursor = ""
    while cursor is not None:
        page = client.get(f"/api/v1/console?session=s&limit=2&cursor={cursor}").json
        texts += page["columns"]["text"]
        cursor = page["next"]
    assert texts == ["0 0", "0 1", "0 2", "1 0", "1 1", "1 2"]


@pytest.mark.slow
def test_a_spool_holds_no_secret_and_is_delivered_whole(hosted, tmp_path):
    config = {"password": "made-up-42", "rate": 1}
    with (
        pytest.warns(DashtrainWarning),
        dashtrain.init(id="s", store=hosted.url, start_step=0, config=config),
    ):
        print("the word is made-up-42")
    spooled = b"".join(path.read_bytes() for path in (tmp_path / "spool").rglob("*") if path.is_file())
    assert b"the word is ***" in spooled
    assert b"made-up-42" not in spooled
    hosted.start()
    assert CliRunner().invoke(main, ["sync"]).exit_code == 0
    reader = dashtrain.read(hosted.url)
    assert reader.console("s")["text"].tolist() == ["the word is ***"]
    assert reader.info("s").config == {"password": "***", "rate": 1}
    assert reader.provenance("s") == dashtrain.read(hosted.store).provenance("s")
    assert reader.provenance("s").packages.installed["pytest"].version == pytest.__version__


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES_BEFORE_MEDIA[1:])
def test_a_released_server_gets_all_scalars_and_the_job_says_what_it_lacks(commit, hosted, tmp_path, capsys):
    command = (sys.executable, "-m", "dashtrain", hosted.store)
    with (
        serving(*command, **unpack_release(commit, tmp_path)) as (url, _),
        dashtrain.init(id="s", store=url) as session,
    ):
        for step in range(3):
            print("step", step)
            session.log(loss=1.0, step=step)
            assert session.flush()
        assert "write" not in vars(sys.stdout)  # The job has given the console up.
    assert capsys.readouterr().err.count("until it is upgraded") == 1
    reader = dashtrain.read(hosted.store)
    assert reader.scalars("s", "loss")["step"].tolist() == [0, 1, 2]
    assert rows(reader.workers("s"), status="finished", dropped=0)
