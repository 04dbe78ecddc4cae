"""Runs checks in a child process, and turns its crash or hang into a result.

The parent writes one request as a line of JSON, and the child answers with one line. One child runs many
checks, because importing torch takes seconds.
"""

import faulthandler
import json
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple

import psutil

from dashtrain.doctor.results import REPORT_IT, Result
from dashtrain.errors import DashtrainError, DashtrainWarning

MAX_TRACE_LINES = 20
_EXIT_SECONDS = 5.0
_STACK_SECONDS = 1.0  # The child prints its stack this long before the parent gives up.
_ORPHAN_SECONDS = 300  # If its parent was killed, a hung child ends itself this long after its time is up.
_MAX_READ_BYTES = 2**16
_SERVE = "from dashtrain.doctor.worker import serve; serve()"


class _Request(NamedTuple):
    check: str  # A function's name, such as "dashtrain.doctor.storage:check_store".
    arguments: dict[str, Any]
    seconds: float


class Worker:
    """Runs checks one after another. After a crash or a hang, the next check gets a new process."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        # The child must import the same dashtrain, also from a clone that is not installed.
        self._environment = {**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._child: _Child | None = None

    def run(self, check: str, seconds: float, **arguments: Any) -> Result:
        """Call the function that `check` names, and wait at most `seconds` for its result."""
        try:
            if self._child is None:
                self._child = _Child(self._environment)
        except OSError as error:
            return Result(
                "failed", f"No process can be started: {error}.", "Check the limits on processes, and TMPDIR."
            )
        result = self._child.ask(_Request(check, arguments, seconds))
        if result.trace or not self._child.is_idle:  # After an error, a GPU may refuse all further work.
            self.close()
        return result

    def close(self) -> None:
        """End the child process, with all the processes that it has started."""
        if self._child:
            self._child.kill()
            self._child = None


class _Child:
    """One process that runs `serve`."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.is_idle = True
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = psutil.Popen(
            [sys.executable, "-P", "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=environment,
        )
        self._answers: queue.SimpleQueue[Result | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_answers, args=(self._process.stdout,), daemon=True).start()

    def ask(self, request: _Request) -> Result:
        self.is_idle = False
        output_start = self._output.seek(0, os.SEEK_END)
        with suppress(OSError):  # If the process has ended, the missing answer says so.
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
            self._process.stdin.flush()
        try:
            result = self._answers.get(timeout=request.seconds)
        except queue.Empty:
            return Result(
                "failed",
                f"It did not end within {request.seconds:g} s.",
                f"If the machine is busy or its disk is slow, raise --timeout. Otherwise: {REPORT_IT}",
                self._read_trace(output_start),
            )
        if result is None:
            cause = f"Its process ended {self._describe_end()}."
            return Result("failed", cause, REPORT_IT, self._read_trace(output_start))
        self.is_idle = True
        return result

    def kill(self) -> None:
        with suppress(psutil.Error):
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.Error):
                    process.kill()
            # A process that waits for a lost network disk may not end at all.
            self._process.wait(_EXIT_SECONDS)
        with suppress(OSError):
            self._process.stdin.close()
        self._output.close()

    def _read_answers(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with suppress(ValueError, TypeError):  # A start-up hook of Python may have printed a line.
                    self._answers.put(Result(**json.loads(line)))
        self._answers.put(None)

    def _describe_end(self) -> str:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except psutil.TimeoutExpired:
            status = None
        if status is None:
            return "without an answer"
        if status < 0:
            return f"with the signal {-status} ({signal.strsignal(-status)})"
        return f"with the status {status:d}"

    def _read_trace(self, start: int) -> str:
        """Return the most telling lines of what the process has printed since the offset `start`."""
        self._output.seek(max(start, self._output.seek(0, os.SEEK_END) - _MAX_READ_BYTES))
        text = self._output.read().decode(errors="replace")
        # `faulthandler` prints the main thread last, and the innermost call of each thread first.
        _, heading, stack = text.rpartition("(most recent call first):\n")
        if heading:
            return "\n".join(stack.partition("\n\n")[0].splitlines()[:MAX_TRACE_LINES])
        return "\n".join(text.splitlines()[-MAX_TRACE_LINES:])


def serve() -> None:
    """Answer the requests on standard input until it ends. This is all that the child process does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C, the parent ends this process.
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a library prints must not get between the answers.
    faulthandler.enable()
    set_alarm = getattr(signal, "alarm", lambda _: None)  # Windows has no alarm.
    for line in sys.stdin.buffer:
        request = _Request(*json.loads(line))
        faulthandler.dump_traceback_later(max(request.seconds - _STACK_SECONDS, request.seconds / 2))
        set_alarm(int(request.seconds) + _ORPHAN_SECONDS)
        result = run_check(request.check, **request.arguments)
        set_alarm(0)
        faulthandler.cancel_dump_traceback_later()
        answers.write(f"\n{json.dumps(result._asdict())}\n".encode())


def run_check(check: str, **arguments: Any) -> Result:
    """Run a check in this process. An error fails it, and so does a warning from dashtrain."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DashtrainWarning)
        try:
            result: Result = pkgutil.resolve_name(check)(**arguments)
        except DashtrainError as error:  # Its message names the cause and the cure.
            result = Result("failed", str(error))
        except Exception as error:
            trace = "\n".join(traceback.format_exc().splitlines()[-MAX_TRACE_LINES:])
            return Result("failed", f"It raised {type(error).__name__}: {error}", REPORT_IT, trace)
    for warning in caught:
        if issubclass(warning.category, DashtrainWarning):
            message = str(warning.message).removeprefix("dashtrain: ")
            return Result("failed", f"A job would get this warning: {message}")
    return result
