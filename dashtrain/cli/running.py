"""The command `dashtrain run`.

The command's process is replaced by the job's, so whatever it imports is paid for twice. The modules that
need NumPy are therefore imported only by the options that use them.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import click

from dashtrain.attach.environment import (
    NOTHING_RECORDED,
    PROCESS_VARIABLE,
    REPORTER_VARIABLE,
    RunSettings,
    SessionList,
)
from dashtrain.cli.options import store_option
from dashtrain.core.names import parse_name
from dashtrain.errors import ArgumentError, DashtrainError, is_disabled
from dashtrain.settings import Settings
from dashtrain.startup.omissions import read_omitted_parts
from dashtrain.transport.address import locate

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz")
# A terminal sends its own signals, such as that of Ctrl-C, to the job too. Only these must be passed on.
_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS_THAT_PYTHON_IGNORES = ("SIGPIPE", "SIGXFSZ")
_SIGNAL_EXIT_BASE = 128  # A shell shows the end by signal N as this exit code plus N.


@click.command(context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS]")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@store_option
@click.option("--name", help="The session's name. The default is the name of the run or of the script.")
@click.option("--project", help="A name that groups related sessions. The default is DASHTRAIN_PROJECT.")
@click.option("--id", "session_id", help="The id of a session to continue, or to give to a new one.")
@click.option(
    "--stats",
    "stats_settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Set a field of StatsConfig, as in --stats every=10 --stats nan_origin=false.",
)
@click.option("--serve", "serves", is_flag=True, help="Show the dashboard while the script runs.")
@click.option("--port", envvar="DASHTRAIN_PORT", default=str(Settings.port), help="The port for --serve.")
@click.option("--verdict-of", hidden=True)
def run(
    words: tuple[str, ...],
    is_module: bool,
    store: str | None,
    name: str | None,
    project: str | None,
    session_id: str | None,
    stats_settings: tuple[str, ...],
    serves: bool,
    port: Any,
    verdict_of: str | None,
) -> None:
    """Run a training script unchanged, record it, and print the verdict.

    SCRIPT is a Python file, or a program that starts Python, such as torchrun or accelerate. The options of
    dashtrain go before it, and all that follows it goes to the script.

    \b
    dashtrain run train.py --epochs 3
    dashtrain run --serve -m package.train
    dashtrain run torchrun --nproc-per-node 4 train.py
    """
    if verdict_of is not None:
        _print_verdicts(SessionList(verdict_of), url=None)
        return
    if not words:
        raise click.UsageError("Name a script, as in: dashtrain run train.py")
    command = _make_command(words, is_module=is_module)
    if is_disabled():
        _become(command, os.environ)
    # A wrong value is refused here, before the script starts.
    parse_name("id", session_id, "DASHTRAIN_SESSION")
    parse_name("name", name)
    parse_name("project", project, "DASHTRAIN_PROJECT")
    read_omitted_parts()
    place = locate(store)
    list_prefix = str(Path(tempfile.gettempdir(), f"dashtrain-run-{os.urandom(8).hex()}"))
    settings = RunSettings(sys.executable, list_prefix, name, _parse_stats(stats_settings))
    variables = os.environ | settings.as_variables()
    variables.pop(REPORTER_VARIABLE, None)
    variables["DASHTRAIN_STORE"] = str(place)  # A path is absolute, since a script may change its folder.
    if project:
        variables["DASHTRAIN_PROJECT"] = project
    if session_id:
        variables["DASHTRAIN_SESSION"] = session_id

    if serves:
        if not isinstance(place, Path):
            raise ArgumentError(f"--serve needs a store file. This job is shown by its server, {place.url}")
        _run_beside_dashboard(command, variables, settings, place, Settings(port=port))
    if os.name == "nt":  # Windows cannot put one program in the place of another.
        _exit_like(_supervise(command, variables, settings, url=None))
    _become(command, variables | {PROCESS_VARIABLE: str(os.getpid())})


def _make_command(words: Sequence[str], *, is_module: bool) -> list[str]:
    target, *arguments = words
    if is_module:
        return [sys.executable, "-m", target, *arguments]
    path = Path(target)
    if target == "-" or path.suffix in _PYTHON_SUFFIXES or (path / "__main__.py").is_file():
        return [sys.executable, target, *arguments]
    # The programs of dashtrain's own environment are found even if that environment is not activated.
    folders = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if program := shutil.which(target, path=folders) or shutil.which(str(path.absolute())):
        return [program, *arguments]
    if path.is_file():
        raise DashtrainError(
            f"{target} is neither a Python file nor a program. Say what runs it, as in: "
            f"dashtrain run bash {target}"
        )
    raise DashtrainError(f"There is no script or program called {target}. For a module, put -m before it.")


def _parse_stats(settings: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of `StatsConfig`. A value is read as JSON if it can be, and otherwise as text."""
    if not settings:
        return {}
    from dashtrain.recording.config import StatsConfig

    names = [field.name for field in fields(StatsConfig) if field.name != "custom_rules"]
    arguments = {}
    for setting in settings:
        name, has_value, text = setting.partition("=")
        if name not in names or not has_value:
            raise ArgumentError(
                f"--stats takes NAME=VALUE, not {setting!r}. The names are: {', '.join(names)}."
            )
        try:
            arguments[name] = json.loads(text)
        except ValueError:
            arguments[name] = text
    StatsConfig(**arguments)  # A wrong value is refused here, before the script starts.
    return arguments


def _become(command: list[str], variables: Mapping[str, str]) -> NoReturn:
    """Replace this process with the job. So its process id, streams, signals and exit code are its own."""
    if os.name == "nt":
        sys.exit(subprocess.call(command, env=variables))
    for name in _SIGNALS_THAT_PYTHON_IGNORES:
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execve(command[0], command, variables)
    except OSError as error:
        raise _describe_failed_start(command, error) from error


def _run_beside_dashboard(
    command: list[str], variables: dict[str, str], settings: RunSettings, store: Path, options: Settings
) -> NoReturn:
    from dashtrain.cli.serving import create_server, wait_for_interrupt

    server = create_server([store], options, echo_to_errors=True)
    server_thread = threading.Thread(target=server.run, daemon=True)
    server_thread.start()
    exit_code = _supervise(command, variables, settings, url=server.url)
    if sys.stderr.isatty() and exit_code >= 0:  # A script or a scheduler must get its exit code at once.
        click.echo("The dashboard stays up until you press Ctrl-C.", err=True)
        wait_for_interrupt(server_thread)
    _exit_like(exit_code)


def _supervise(command: list[str], variables: dict[str, str], settings: RunSettings, url: str | None) -> int:
    """Run the job as a child, and print its verdict. Return its exit code, or minus its fatal signal."""
    reporter = str(os.getpid())
    try:
        job = subprocess.Popen(command, env=variables | {REPORTER_VARIABLE: reporter}, close_fds=False)
    except OSError as error:
        raise _describe_failed_start(command, error) from error
    earlier_handlers = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: _pass_on_interrupt(job))}
    for name in _FORWARDED_SIGNALS:
        if number := getattr(signal, name, None):
            earlier_handlers[number] = signal.signal(number, lambda caught, _: job.send_signal(caught))
    exit_code = job.wait()
    for number, handler in earlier_handlers.items():
        signal.signal(number, handler)
    _print_verdicts(SessionList.of(settings, reporter), url if sys.stderr.isatty() else None)
    return exit_code


def _print_verdicts(session_list: SessionList, url: str | None) -> None:
    from dashtrain.cli.verdicts import print_verdicts

    sessions = session_list.read()
    session_list.remove()
    if sessions:
        print_verdicts(sessions, url)
    else:
        click.echo(NOTHING_RECORDED, err=True)


def _pass_on_interrupt(job: subprocess.Popen[bytes]) -> None:
    """In the foreground of a terminal, the job has got the interrupt too. A second one could cut its end."""
    if os.name == "nt":
        return
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            if os.tcgetpgrp(stream.fileno()) == os.getpgrp():
                return
    job.send_signal(signal.SIGINT)


def _exit_like(exit_code: int) -> NoReturn:
    if exit_code < 0:
        with suppress(OSError):  # SIGKILL can have no handler.
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
        sys.exit(_SIGNAL_EXIT_BASE - exit_code)
    sys.exit(exit_code)


def _describe_failed_start(command: list[str], error: OSError) -> DashtrainError:
    return DashtrainError(
        f"{command[0]} cannot be started: {error.strerror}. If it is a script, say what runs it, as in: "
        f"dashtrain run bash {command[0]}"
    )
