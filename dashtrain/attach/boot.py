"""Prepares a Python process of `dashtrain run`, before the script's first line.

It only waits for the script's imports. A process that never trains or logs, such as a launcher or a data
loader's worker, loads nothing more and opens no session.
"""

import atexit
import os
from functools import partial
from typing import Any

from dashtrain.attach import tracebacks, triggers
from dashtrain.attach.ending import print_verdict
from dashtrain.attach.environment import (
    REPORTER_VARIABLE,
    ListedSession,
    RunSettings,
    SessionList,
    name_program,
)
from dashtrain.attach.frameworks.injection import INJECTIONS
from dashtrain.attach.pools import end_trainings_with_tasks
from dashtrain.compat.mirrors import MIRRORS
from dashtrain.startup import provenance
from dashtrain.startup.imports import when_imported


def start() -> None:
    """Begin to record this process, if `dashtrain run` has started it or one of its ancestors."""
    settings = RunSettings.read()
    if settings is None:
        return
    # The first Python of a job prints the verdict. That is the script itself, or a launcher of ranks.
    reporter = os.environ.setdefault(REPORTER_VARIABLE, str(os.getpid()))
    sessions = SessionList.of(settings, reporter)
    if reporter == str(os.getpid()):
        # Exit functions run in reverse order, so this one runs after the sessions have finished.
        atexit.register(print_verdict, settings, sessions, os.getpid())
    when_imported("dashtrain.session", partial(_list_opened_sessions, sessions))
    when_imported("dashtrain.shared_session", partial(_configure_shared_session, settings))
    tracebacks.install()
    provenance.install()
    attach_on_import()


def attach_on_import() -> None:
    """Record each framework that the process imports."""
    when_imported("torch", triggers.install)
    when_imported("multiprocessing.pool", end_trainings_with_tasks)
    for module_name, inject in INJECTIONS.items():
        when_imported(module_name, inject)
    for module_name, mirror in MIRRORS.items():
        when_imported(module_name, mirror)


def _list_opened_sessions(sessions: SessionList, session_module: Any) -> None:
    def add(session: Any) -> None:
        recorder = session._recorder
        sessions.add(ListedSession(str(recorder.place), session.id, recorder.origin.name))

    session_module.opening_listeners.append(add)


def _configure_shared_session(settings: RunSettings, shared_module: Any) -> None:
    from dashtrain.recording.config import StatsConfig

    shared = shared_module.SHARED
    shared.is_attached = True
    shared.name_by_default = name_program
    shared.overrides["stats"] = StatsConfig(**settings.stats)
    if settings.name:
        shared.overrides["name"] = settings.name
