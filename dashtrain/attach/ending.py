"""Prints the verdict when the first Python of a job of `dashtrain run` exits."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from dashtrain.attach.environment import (
    NOTHING_RECORDED,
    PROCESS_VARIABLE,
    SETTINGS_VARIABLE,
    RunSettings,
    SessionList,
)
from dashtrain.errors import print_to_console

VERDICT_SECONDS = 60  # The longest time that the end of a job waits for its verdict.
_STANDARD_ERROR = 2


def print_verdict(settings: RunSettings, sessions: SessionList, reporter_id: int) -> None:
    """Print the verdict on the listed sessions, if this is the process `reporter_id`.

    A process that has recorded has the code for that at hand, while a new one needs half a second to load it.
    A new one is still used after any error, since the script may have changed anything in this process.
    """
    if os.getpid() != reporter_id:  # This is a forked child.
        return
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The script may have closed or replaced the stream.
            stream.flush()
    if not Path(sessions.path).exists():
        # A shell script may run many small Python programs, and these should stay silent.
        if os.environ.get(PROCESS_VARIABLE) == str(reporter_id):
            print_to_console(NOTHING_RECORDED)
        return
    try:
        if not ("dashtrain.session" in sys.modules and _print_in_this_process(sessions)):
            _print_in_new_process(settings, sessions)
    except (OSError, KeyboardInterrupt):
        print_to_console("dashtrain: the verdict is not ready. To see it, run: dashtrain check")
    with suppress(OSError):
        sessions.remove()


def _print_in_this_process(sessions: SessionList) -> bool:
    """Return False if that has failed. The store is read on a thread, which may be left hanging."""
    verdicts: list[str] = []

    def read_verdicts() -> None:
        with suppress(Exception):
            from dashtrain.attach.verdicts import format_verdicts

            verdicts.append(format_verdicts(sessions.read()))

    thread = threading.Thread(target=read_verdicts, name="dashtrain-verdict", daemon=True)
    with suppress(RuntimeError):  # In some versions of Python 3.12, no thread can start at exit.
        thread.start()
        thread.join(VERDICT_SECONDS)
    if thread.is_alive():
        raise TimeoutError
    if not verdicts:
        return False
    encoding = getattr(sys.__stderr__, "encoding", None)
    with open(_STANDARD_ERROR, "w", encoding=encoding, errors="backslashreplace", closefd=False) as console:
        print(verdicts[0], file=console)
    return True


def _print_in_new_process(settings: RunSettings, sessions: SessionList) -> None:
    import subprocess

    command = [settings.python, "-P", "-m", "dashtrain", "run", "--verdict-of", sessions.path]
    variables = os.environ | {SETTINGS_VARIABLE: ""}
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, env=variables, timeout=VERDICT_SECONDS, check=False)
    except subprocess.TimeoutExpired as error:
        raise TimeoutError from error
