"""`dashtrain run` as a process: it must look like Python to the script, and to whoever has started it."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import dashtrain
from dashtrain.attach.environment import ListedSession
from dashtrain.cli.verdicts import print_verdicts
from tests.helpers import eventually, fetch, rows

PYTHON = [sys.executable]
RUN = [sys.executable, "-m", "dashtrain", "run"]

DESCRIBE = """
    import signal, sys
    print(__name__, sys.argv, sys.path, sys.stdin.read(), "numpy" in sys.modules, __spec__ and __spec__.name)
    print([signal.getsignal(number) for number in signal.valid_signals()], sorted(globals()))
    sys.exit(3)
"""
MODEL = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2), nn.Softmax(1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(width=8):
        inputs = torch.randn(32, width)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long())
        loss.backward()
        optimizer.step()
        return loss.item()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *sources):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(map(textwrap.dedent, sources)))


def start(command, *words, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*command, *words], text=True, **pipes, **options)


def finish(command, *words, **options):
    with start(command, *words, **options) as process:
        output, errors = process.communicate("typed", timeout=240)
    assert "DashtrainWarning" not in errors, errors
    return process.returncode, output, errors


@pytest.mark.parametrize("target", [["tool/__main__.py"], ["tool"], ["-m", "tool"]])
def test_the_script_sees_what_it_sees_under_python(target):
    write("tool/__main__.py", DESCRIBE)
    words = [*target, "--help", "--", "--name", "a b", "*", "-m"]
    status, output, errors = finish(RUN, *words)
    assert (status, output) == finish(PYTHON, *words)[:2]
    assert status == 3
    assert "typed False" in output
    assert "nothing was recorded" in errors


def test_the_environments_own_sitecustomize_still_runs(monkeypatch, tmp_path):
    write("site/sitecustomize.py", "MARK = 'mine'")
    write("show.py", "import sitecustomize; print(sitecustomize.MARK)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    assert finish(RUN, "show.py")[:2] == (0, "mine\n")


@pytest.mark.parametrize("options", [[], ["--serve", "--port", "0"]])
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGUSR1, 5), (signal.SIGTERM, -15), (signal.SIGINT, -2)]
)
def test_a_signal_reaches_the_script_and_decides_its_end(options, number, status):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("ready", flush=True)
        time.sleep(100)
    """
    write("wait.py", script)
    with start(RUN, *options, "wait.py") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(60) == status


def test_the_verdict_names_the_line_and_the_results_are_those_of_python(store):
    write("train.py", MODEL, "import os; os.chdir('/'); print([step() for _ in range(40)])")
    options = ["--store", "runs.db", "--project", "trials", "--stats", "every=20"]
    status, output, errors = finish(RUN, *options, "train.py")
    assert (status, output) == finish(PYTHON, "train.py")[:2]
    assert "train.py:12 | loss = nn.functional.cross_entropy(" in errors
    assert errors.endswith(f"To open the dashboard, run: dashtrain serve {store.parent / 'runs.db'}\n")
    reader = dashtrain.read("runs.db")
    (session,) = rows(reader.sessions())
    assert (session["name"], session["project"], session["status"]) == ("train", "trials", "finished")
    assert set(reader.tensors(session["id"], "gradients")["step"]) == {0, 20}


@pytest.mark.parametrize(
    "fault",
    [
        "nn.functional.cross_entropy(model(torch.randn(4, 8)), torch.zeros(3).long())",
        "model(torch.randn(4, 8)) @ torch.randn(3)",
        "model(torch.randn(4, 8)).backward()",
    ],
    ids=["in a function", "in an operator", "in backward"],
)
def test_a_crash_has_pythons_own_traceback_and_is_in_the_verdict(fault):
    write("train.py", MODEL, f"step()\ntry:\n    {fault}\nfinally:\n    torch.optim.SGD([])")
    status, _, errors = finish(RUN, "train.py")
    plain_status, _, plain_errors = finish(PYTHON, "train.py")
    assert status == plain_status == 1
    assert plain_errors in errors
    assert "CRITICAL crash" in errors


def test_the_command_starts_the_script_without_loading_what_records():
    write("train.py", "")
    _, _, errors = finish([*PYTHON, "-X", "importtime", *RUN[1:]], "--name", "first", "train.py")
    modules = set(re.findall(r"\| +(\S+)\n", errors))
    assert "click" in modules
    assert not modules & {"numpy", "psutil", "sqlite3", "flask", "dashtrain.session"}


@pytest.mark.parametrize(
    ("change", "processes"),
    [
        ("", 0),
        ("sys.stderr.close()", 0),
        ("import numpy, warnings; numpy.seterr(all='raise'); warnings.simplefilter('error')", 0),
        ("sys.modules['dashtrain.reader'] = None", 1),
    ],
)
def test_the_verdict_needs_a_new_process_only_if_the_script_has_broken_its_own(change, processes, tmp_path):
    script = """
        import sys, dashtrain
        sys.addaudithook(lambda event, args: event == "subprocess.Popen" and print(args[1]))
        dashtrain.init(id="first").log(loss=1)
    """
    write("train.py", script, f"\n{change}")
    status, output, errors = finish(RUN, "train.py", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert status == 0
    assert errors.count("dashtrain: Session first") == 1
    assert output.count("--verdict-of") == processes
    assert not list(tmp_path.glob("dashtrain-run-*"))


def test_a_verdict_that_hangs_does_not_keep_the_job_from_ending():
    script = """
        import threading, dashtrain, dashtrain.attach.ending, dashtrain.attach.verdicts
        dashtrain.attach.ending.VERDICT_SECONDS = 0.01
        dashtrain.attach.verdicts.read = lambda store: threading.Event().wait()
        dashtrain.init().log(loss=1)
    """
    write("train.py", script)
    status, _, errors = finish(RUN, "train.py")
    assert status == 0
    assert "the verdict is not ready" in errors


def test_the_verdict_does_not_offer_a_store_that_could_not_be_written(tmp_path, capsys):
    print_verdicts([ListedSession(str(tmp_path / "missing.db"), "first", None)])
    errors = capsys.readouterr().err
    assert "dashtrain sync" in errors
    assert "dashtrain serve" not in errors


def test_serve_shows_the_job_while_it_runs_and_ends_with_it():
    write("train.py", MODEL, "step(); input(); raise SystemExit(4)")
    with start(RUN, "--serve", "--port", "0", "--id", "live", "train.py") as process:
        url = re.search(r"http://\S+", process.stderr.readline()).group()
        eventually(lambda: "live" in str(fetch(f"{url}train/sessions/all")), seconds=120)
        output, errors = process.communicate("\n", timeout=120)
    assert (process.returncode, output) == (4, "")
    assert "dashtrain: Session train (live)" in errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["train"], "There is no script or program called train"),
        (["job.sh"], "dashtrain run bash job.sh"),
        (["--name", " ", "train.py"], "name must be text"),
        (["--stats", "evry=3", "train.py"], "The names are: every"),
        (["--stats", "every=0", "train.py"], "every"),
        (["--serve", "--store", "http://127.0.0.1:1", "train.py"], "--serve needs a store file"),
    ],
)
def test_a_wrong_command_is_refused_before_the_script_starts(words, message):
    write("job.sh", "echo started")
    write("train.py", "print('started')")
    status, output, errors = finish(RUN, *words)
    assert status != 0
    assert output == ""
    assert message in errors


def test_a_python_without_dashtrain_runs_the_script_and_says_so(monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path(dashtrain.__file__).parent.parent))
    write("train.py", "print('trained')")
    hide_checkout = ["env", f"PYTHONPATH={Path(dashtrain.__file__).parent / 'attach' / 'site'}"]
    status, output, errors = finish(RUN, *hide_checkout, "other/bin/python", "train.py")
    assert (status, output) == (0, "trained\n")
    assert "dashtrain is not installed for" in errors


RANKS = """
    import os, sys
    import torch
    import torch.distributed as distributed
    from torch import nn

    def train(rank, method):
        distributed.init_process_group("gloo", init_method=method, rank=rank, world_size=2)
        torch.manual_seed(rank)
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(20):
            inputs = torch.randn(16, 8)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), inputs[:, :1]).backward()
            optimizer.step()
        distributed.destroy_process_group()

    if __name__ == "__main__":
        if "RANK" in os.environ:
            train(int(os.environ["RANK"]), "env://")
        else:
            torch.multiprocessing.spawn(train, (f"file://{os.getcwd()}/meeting",), nprocs=2)
"""
ACCELERATE = """
    import torch
    from accelerate import Accelerator
    from torch import nn

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Linear(8, 1)
    loader = torch.utils.data.DataLoader(torch.randn(1280, 8), 16, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for inputs in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), inputs[:, :1]))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()
"""


@pytest.mark.distributed
@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "accelerate"])
def test_all_ranks_record_into_one_session_with_one_verdict(launcher):
    from tests.helpers import free_port

    write("train.py", ACCELERATE if launcher == "accelerate" else RANKS)
    port = str(free_port())
    words = {
        "torchrun": ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"],
        "spawn": [],
        "accelerate": [
            "accelerate",
            "launch",
            "--multi_gpu",
            "--num_processes=2",
            "--main_process_port",
            port,
        ],
    }[launcher]
    status, _, errors = finish(RUN, *words, "train.py")
    assert status == 0, errors
    assert errors.count("dashtrain: Session train") == 1
    reader = dashtrain.read()
    (session,) = rows(reader.sessions())
    assert (session["name"], session["status"], session["workers"]) == ("train", "finished", 2)
    for worker in ("0", "1"):
        assert list(reader.scalars(session["id"], "loss", worker=worker)["step"]) == list(range(20))
    assert set(reader.tensors(session["id"], "gradients")["name"]) == {"weight", "bias"}
    assert not rows(reader.findings(session["id"]))
