"""An exception or a signal that ends a job goes into its verdict."""

import gc
import json
import signal
import sys
import threading
import weakref

import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.core.incidents import MAX_FRAMES, MAX_MESSAGE_LENGTH
from dashtrain.dashboard.report import render_report
from dashtrain.recording.incidents.watch import IncidentWatch
from tests.helpers import eventually, one, rows, run_script, start_script
from tests.hosted import destination, mock_server
from tests.viewer import Viewer

SECRET = "a value of a local variable"

UNDER_SCHEDULER = {"SLURM_JOB_ID": "1"}


def train(session, error, steps=7):
    password = SECRET
    for step in range(steps):
        session.log(loss=len(password) / (step + 1))
    raise error


def crash(error, **options):
    with pytest.raises(type(error)), dashtrain.init(id="s", **options) as session:
        train(session, error)
    return rows(dashtrain.read(options.get("store")).findings("s"))


def test_an_exception_is_stored_with_its_step_and_its_traceback_but_without_values(store, capsys):
    (finding,) = crash(ValueError("label 12 is out of range"))
    assert (finding["rule"], finding["severity"], finding["step"]) == ("crash", "critical", 7)
    assert finding["message"] == "The job crashed at step 7 with ValueError: label 12 is out of range."
    (stack,) = finding["evidence"]["stacks"]
    own_frames = [(frame["function"], frame["code"]) for frame in stack["frames"][-2:]]
    assert own_frames == [("crash", "train(session, error)"), ("train", "raise error")]
    assert finding["evidence"]["line"] == train.__code__.co_firstlineno + 4
    assert SECRET.encode() not in store.read_bytes()
    assert finding["message"] in capsys.readouterr().err
    result = CliRunner().invoke(main, ["check"])
    assert result.exit_code == 1 and "in train | raise error" in result.output


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(0), SystemExit()])
def test_ctrl_c_and_a_clean_exit_are_no_crash(error):
    assert crash(error) == []


def test_a_muted_crash_is_silent(capsys):
    assert crash(ValueError(), stats=dashtrain.StatsConfig(rules={"crash": "off"})) == []
    assert capsys.readouterr().err == ""


def test_a_crash_in_the_very_first_batch_is_muted_too(monkeypatch, capsys):
    """The writer's first round is made to begin as early as it can, and to last until the crash."""
    has_begun, has_crashed = threading.Event(), threading.Event()
    start_thread, take_news = threading.Thread.start, IncidentWatch.take_news
    record_error = IncidentWatch.record_error

    def start_and_wait(thread):
        start_thread(thread)
        if thread.name == "dashtrain-writer":
            assert has_begun.wait(30)

    def read_after_the_crash(watch, *arguments):
        has_begun.set()
        assert has_crashed.wait(30)
        return take_news(watch, *arguments)

    def record_and_release(watch, error):
        record_error(watch, error)
        has_crashed.set()
        eventually(lambda: rows(dashtrain.read().sessions()))

    monkeypatch.setattr(threading.Thread, "start", start_and_wait)
    monkeypatch.setattr(IncidentWatch, "take_news", read_after_the_crash)
    monkeypatch.setattr(IncidentWatch, "record_error", record_and_release)
    assert crash(ValueError(), stats=dashtrain.StatsConfig(rules={"crash": "off"})) == []
    assert capsys.readouterr().err == ""


def test_a_crash_before_the_first_step_is_told(capsys):
    with pytest.raises(KeyError), dashtrain.init(id="s"):
        raise KeyError("path")
    assert one(dashtrain.read().findings("s"))["step"] == 0
    assert "crashed at step 0 with KeyError" in capsys.readouterr().err


def test_finish_records_an_exception_that_passes_but_not_one_that_is_handled():
    passing, handled = dashtrain.init(id="passing"), dashtrain.init(id="handled")
    with pytest.raises(ValueError):
        try:
            train(passing, ValueError())
        finally:
            passing.finish()
    try:
        train(handled, StopIteration())
    except StopIteration:
        handled.finish()
    reader = dashtrain.read()
    assert reader.sessions()["status"].tolist() == ["failed", "finished"]
    assert [reader.findings(name)["rule"].tolist() for name in ("passing", "handled")] == [["crash"], []]


def test_the_cause_of_an_exception_is_kept_and_an_exit_is_seen_through():
    with pytest.raises(SystemExit), dashtrain.init(id="s"):
        try:
            try:
                {}["column"]
            except KeyError as error:
                raise RuntimeError("The batch is broken.") from error
        except RuntimeError:
            sys.exit(1)
    stacks = one(dashtrain.read().findings("s"))["evidence"]["stacks"]
    assert [stack["error"] for stack in stacks] == [
        "RuntimeError: The batch is broken.",
        "KeyError: 'column'",
    ]


def test_a_crash_keeps_none_of_the_job_s_objects_alive():
    class Batch:
        pass

    def fail(batch):
        raise ValueError

    batch = Batch()
    reference = weakref.ref(batch)
    gc.disable()
    try:
        with dashtrain.init(id="s") as session:
            fail(batch)
    except ValueError:
        del batch
    finally:
        gc.enable()
    assert reference() is None and session.id == "s"


class UnprintableError(Exception):
    def __str__(self):
        raise TypeError


def recurse():
    recurse()


@pytest.mark.slow
def test_odd_exceptions_fit_a_server_s_limits(hosted, store):
    place, _file = destination("server", hosted, store)
    errors = [UnprintableError(), ValueError("start\0\ud800{step}" + "x" * 10**6 + "end")]
    messages = [crash(error, store=place)[0]["evidence"]["stacks"][0]["error"] for error in errors]
    assert messages[0] == "UnprintableError"
    assert messages[1].endswith("xend") and len(messages[1]) < MAX_MESSAGE_LENGTH + 20
    with pytest.raises(RecursionError), dashtrain.init(id="deep", store=place):
        recurse()
    frames = one(dashtrain.read(place).findings("deep"))["evidence"]["stacks"][0]["frames"]
    assert len(frames) == MAX_FRAMES
    assert sum(frame["skipped"] + 1 for frame in frames) > sys.getrecursionlimit() - 50


def test_a_crash_is_only_a_note_once_the_job_has_been_started_again():
    crash(ValueError())
    with dashtrain.init(id="s", start_step=5) as session:
        session.log(loss=1.0)
    finding = one(dashtrain.read().findings("s"))
    assert (finding["severity"], finding["step"]) == ("info", 7)
    assert finding["message"].endswith("The job has been started again since.")


@pytest.mark.slow
def test_pages_and_the_report_show_the_traceback_as_text(store):
    crash(ValueError("<script>alert(1)</script>"))
    overview = Viewer(dashtrain.create_app([store]).server.test_client(), "overview")
    overview.poll()
    assert "Traceback of ValueError" in overview.text() and '"frame own"' in overview.text()
    report = render_report(store, "s")
    assert "raise error" in report and "&lt;script&gt;alert(1)" in report and "<script>alert" not in report


@pytest.mark.slow
def test_running_out_of_memory_gives_the_batch_s_shape_beside_the_usual_one():
    import torch

    class Greedy(torch.nn.Linear):
        def forward(self, inputs):
            if inputs.shape[1] > 100:
                torch.empty(2**60, dtype=torch.uint8)
            return super().forward(inputs)

    model = Greedy(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with pytest.raises(RuntimeError, match="allocate"), dashtrain.watch(model, optimizer, id="s"):
        for length in [14, 10, 12, 11, 13, 9, 500]:
            optimizer.zero_grad()
            model(torch.ones(4, length, 3)).square().mean().backward()
            optimizer.step()
    finding = one(dashtrain.read().findings("s"), rule="crash")
    assert finding["message"].startswith("The job ran out of memory at step 6")
    assert "shape `[4, 500, 3]`, and the usual one is `[4, 12, 3]`" in finding["message"]
    stored = dashtrain.read().system("s")
    last_sample = rows(stored, name=finding["evidence"]["memory_series"])[-1]
    assert finding["evidence"]["memory_history"][-1] == [0, last_sample["value"]]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        type("OutOfMemoryError", (RuntimeError,), {})("CUDA out of memory. Tried to allocate 2.00 GiB"),
        type("ResourceExhaustedError", (Exception,), {})("OOM when allocating tensor with shape[9,9]"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes."),
    ],
)
def test_each_framework_s_memory_error_is_known(error):
    (finding,) = crash(error)
    assert finding["evidence"]["reason"] == "memory" and finding["evidence"]["memory_history"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["file", "server"])
def test_an_uncaught_exception_and_a_signal_reach_the_webhook(kind, hosted, store):
    script = """
        import os, sys, time, dashtrain
        def main():
            session = dashtrain.init(id=sys.argv[1], store=sys.argv[2])
            for step in range(3):
                session.log(loss=1.0)
            if sys.argv[1] == "signal":
                os.kill(os.getpid(), 15)
                time.sleep(60)
            1 / 0
        main()
    """
    place, _file = destination(kind, hosted, store)
    posts = []
    with mock_server(lambda _request, body: posts.append(json.loads(body)["text"]) or 200) as url:
        env = {"DASHTRAIN_WEBHOOK": url, "NO_PROXY": "127.0.0.1"}
        run_script(script, "exception", place, status=1, env=env)
        run_script(script, "signal", place, status=-signal.SIGTERM, env=env | UNDER_SCHEDULER)
    assert posts[0].startswith("exception: The job crashed at step 3 with ZeroDivisionError")
    assert posts[1].startswith("signal: The job was ended by SIGTERM at step 3.") and len(posts) == 2


@pytest.mark.slow
def test_a_signal_ends_a_job_that_waits_in_native_code():
    script = """
        import ctypes, dashtrain
        session = dashtrain.init(id="s")
        print(flush=True)
        ctypes.CDLL(None).read(0, ctypes.create_string_buffer(1), 1)
    """
    with start_script(script, env=UNDER_SCHEDULER) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == -signal.SIGHUP
    assert one(dashtrain.read().findings("s"))["evidence"]["signal"] == "SIGHUP"


@pytest.mark.slow
def test_the_job_s_own_handlers_and_its_children_are_left_alone():
    script = """
        import multiprocessing, os, signal, time, dashtrain
        handled = []
        def handle(number, frame):
            handled.append(number)
        signal.signal(signal.SIGHUP, handle)
        session = dashtrain.init(id="s")
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        signal.signal(signal.SIGTERM, handle)
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGHUP)
            session.finish()
        assert handled == [signal.SIGTERM, signal.SIGHUP] * 2
    """
    run_script(script, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"} | UNDER_SCHEDULER)
    assert rows(dashtrain.read().findings("s")) == []


@pytest.mark.slow
def test_a_job_that_nothing_else_would_kill_dies_of_a_signal_even_while_it_holds_the_gil():
    script = """
        import ctypes, os, dashtrain
        session = dashtrain.init(id="s")
        holding_the_gil = ctypes.PyDLL(None)
        holding_the_gil.system(f"kill -TERM {os.getpid()}".encode())
        holding_the_gil.sleep(600)
    """
    run_script(script, status=-signal.SIGTERM)
