"""Carries what a drop-in has translated into a session, which it opens as late as it can."""

import os
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dashtrain.compat.guards import warn_once
from dashtrain.compat.histograms import HistogramLog
from dashtrain.core.compat_internals import is_called_by_framework_logger
from dashtrain.core.lru_cache import LruCache
from dashtrain.core.media import Medium
from dashtrain.errors import ArgumentError, is_disabled
from dashtrain.importers.tensorboard.histograms import Histogram
from dashtrain.recording.process.launch import launcher_rank, steps_in_lockstep
from dashtrain.recording.values import MAX_MEDIA_NAMES, MAX_SCALAR_NAMES, as_number
from dashtrain.session import Session
from dashtrain.shared_session import SHARED

_REMEMBERED_SESSIONS = 100


@dataclass
class SessionNotes:
    """What all drop-ins remember about one session."""

    # By the name of a scalar: the library that has logged it first, and its latest value there.
    latest: dict[str, tuple[str, float]] = field(default_factory=dict)
    library_by_medium: dict[str, str] = field(default_factory=dict)  # The first to log each name.
    prefix_by_folder: dict[str, str] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    histograms: HistogramLog = field(default_factory=HistogramLog)


_notes_by_session: LruCache[SessionNotes] = LruCache(_REMEMBERED_SESSIONS)
# A session that is opened again is a new object, and must be told its axes again.
_axes_by_session: "weakref.WeakKeyDictionary[Session, dict[str, str]]" = weakref.WeakKeyDictionary()


def get_notes(session: Session) -> SessionNotes:
    key = (session.id, os.getpid())
    notes = _notes_by_session.get(key)
    if notes is None:
        notes = SessionNotes()
        _notes_by_session.put(key, notes)
    return notes


def forget_notes(session_id: str | None) -> None:
    _notes_by_session.forget((session_id, os.getpid()))


def _set_axis(session: Session, name: str, axis: str) -> None:
    declared = _axes_by_session.setdefault(session, {})
    if declared.get(name) != axis:
        declared[name] = axis
        session.set_axis(name, axis)


def read_number(value: Any) -> float:
    """Return one real number as a float, or raise `ArgumentError`. Like the real libraries, this waits."""
    try:
        number = as_number(value)
    except OverflowError as error:
        raise ArgumentError("it is too large for a float") from error
    return number() if callable(number) else number


def shares_session_with_ranks() -> bool:
    """Return whether `dashtrain run` gives several ranks one session, whose id no single rank may choose."""
    if not SHARED.is_attached:
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
    return steps_in_lockstep() or (is_child and launcher_rank() is not None)


class Channel:
    """Records into the shared session. A subclass may choose another session.

    Attributes:
        library: The name of the library whose calls arrive here.
        is_mirror: Whether the calls also reach the real library. What cannot be recorded is then not lost,
            so it gives no warning.
        is_off: Whether the script has switched its logging off.
        session_id: The id of the session that was written to last, or that the next one will have.
    """

    def __init__(self, library: str, *, is_mirror: bool = False, is_off: bool = False) -> None:
        self.library = library
        self.is_mirror = is_mirror
        self.is_off = is_off
        self.session_id: str | None = None
        self._process = os.getpid()
        self._has_written = False

    @property
    def is_in_child(self) -> bool:
        """Whether this is a copy in another process than the one that made the channel."""
        return self._process != os.getpid()

    def takes_call(self) -> bool:
        """Return whether the call that is under way should be recorded.

        Under `dashtrain run`, a callback already records all that a framework sends to its own loggers.
        """
        if self.is_off or is_disabled():
            return False
        return not (SHARED.is_attached and is_called_by_framework_logger())

    def warn(self, cause: str, message: str) -> None:
        if not (self.is_mirror or self.is_off):
            warn_once(cause, message)

    def open(self) -> Session:
        """Return the session to record into, and open it if necessary."""
        session = SHARED.find()
        if session is None:
            session = self._open_in_child() if self.is_in_child else SHARED.get()
        self.session_id = session.id
        self._has_written = True
        return session

    def _open_in_child(self) -> Session:
        """Join the parent's session as a further worker."""
        if self.session_id is None or shares_session_with_ranks():
            return SHARED.get()
        SHARED.describe(id=self.session_id)
        is_rank = launcher_rank() is not None and not self._has_written  # The parent is the worker 0.
        return SHARED.get(worker=None if is_rank else f"process {os.getpid()}")

    def close(self, error: BaseException | None = None) -> None:
        """Say that a writer has no more values for now."""

    def name_tag(self, tag: str, count: int | None) -> str:
        """Return the name that a writer's tag has in the session."""
        return tag

    def is_stepped_by_model(self) -> bool:
        """Return whether the session's steps are those of a model, and not the script's own counts."""
        recorder = self.open()._recorder
        return recorder is not None and recorder.clock.is_watched

    def add_config(self, config: Mapping[str, Any]) -> None:
        SHARED.add_config(config)

    def log(
        self,
        numbers: Mapping[str, float],
        count: int | None,
        time: Any = None,
        axes: Mapping[str, str] | None = None,
        *,
        replaces: bool = False,
    ) -> None:
        """Record scalars at the script's own `count`. `axes` names the scalar that each is drawn over.

        Values of one name and count are averaged, unless the later one `replaces` the earlier.
        """
        session = self.open()
        latest = get_notes(session).latest
        values = {}
        for name, number in numbers.items():
            stored_name = self._choose_name(name, number, latest)
            if stored_name is None:
                continue
            values[stored_name] = number
            if axes and name in axes:
                _set_axis(session, stored_name, SHARED.find_free_name(axes[name]))
        if values:
            session._log_counted(values, count, time, replaces=replaces)

    def _choose_name(self, name: str, number: float, latest: dict[str, tuple[str, float]]) -> str | None:
        """Return the name to store a value under, or None if another library has just logged that value."""
        library, latest_number = latest.get(name, (self.library, number))
        if library != self.library:
            return None if repr(number) == repr(latest_number) else f"{self.library}/{name}"
        if len(latest) < MAX_SCALAR_NAMES or name in latest:
            latest[name] = (library, number)
        return SHARED.find_free_name(name)

    def when_session_is_known(self, log_media: Callable[[], None]) -> None:
        """Call a function that logs media, as soon as it is clear which session they belong to."""
        log_media()

    def log_media(
        self, name: str, media: list[Medium], count: int | None, time: Any = None, *, replaces: bool = False
    ) -> None:
        """Record media at the script's own `count`, beside those of that count or in their place."""
        session = self.open()
        libraries = get_notes(session).library_by_medium
        if len(libraries) < MAX_MEDIA_NAMES:
            libraries.setdefault(name, self.library)
        is_taken = libraries.get(name, self.library) != self.library
        session._log_counted(
            {f"{self.library}/{name}" if is_taken else name: media}, count, time, replaces=replaces
        )

    def warn_of_skipped(self, kind: str, name: str) -> None:
        """Warn once that something such as "meshes" cannot be stored."""
        if self.takes_call():
            self.warn(kind, f"{kind} are not recorded, such as {name!r:.80}. The script goes on.")

    def takes_tensor_statistics(self) -> bool:
        """Return whether histograms become tensor statistics. Beside a watched model's, they are media."""
        if SHARED.is_attached and "torch" in sys.modules:
            return False
        return not (SHARED.find() and self.is_stepped_by_model())

    def add_histogram(self, name: str, histogram: Histogram, count: int, time: object = None) -> None:
        session = self.open()
        if recorder := session._recorder:
            get_notes(session).histograms.add(recorder, name, histogram, count, time)
