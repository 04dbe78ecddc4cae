"""Checks that go wrong in every way, for the tests of the worker."""

import os
import subprocess
import sys
import threading

from dashtrain.doctor.results import Result
from dashtrain.errors import StoreError, warn


def name_process():
    print('{"status": "failed", "detail": "A library prints this."}', flush=True)
    return Result("ok", str(os.getpid()))


def start_helper():
    helper = subprocess.Popen([sys.executable, "-c", "import threading; threading.Event().wait(600)"])
    return Result("ok", str(helper.pid))


def hang():
    threading.Event().wait()


def abort():
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def leave():
    print("last words", file=sys.stderr, flush=True)
    os._exit(3)


def divide():
    return 1 / 0


def refuse():
    raise StoreError("The cause. The cure.")


def complain():
    warn("a kernel failed.")
    return Result("ok", "All is well.")
