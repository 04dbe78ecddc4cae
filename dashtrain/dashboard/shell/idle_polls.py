"""Answers a poll that finds nothing new before Dash sees it. Dash's own work would be most of its cost."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import flask
import msgspec
from dash import Dash

from dashtrain.core.lru_cache import VIEW_IDLE_SECONDS, LruCache
from dashtrain.dashboard.i18n import LANGUAGE_COOKIE, ZONE_COOKIE
from dashtrain.dashboard.view import View
from dashtrain.server.auth.roles import visitor

_MAX_REMEMBERED_VIEWS = 1024
_CALLBACK_PATH = "/_dash-update-component"


class _Search(msgspec.Struct):
    value: str | None = None


class _Seen(msgspec.Struct):
    value: list[int | None] | None = None


class _Poll(msgspec.Struct):
    """The parts that matter here of a request for the callback of `register_polling`."""

    output: str
    inputs: tuple[object, _Search]
    state: tuple[_Seen]


class _Answer(NamedTuple):
    stamp: Hashable
    version: int


class IdlePolls:
    """Remembers, for each view that is being polled, its last version and the stamp of the stores then."""

    def __init__(self) -> None:
        self._stamp_readers: dict[str, Callable[[View], Hashable | None]] = {}  # By the callback's id.
        self._answers = LruCache[_Answer](_MAX_REMEMBERED_VIEWS, VIEW_IDLE_SECONDS)

    @staticmethod
    def of(app: Dash) -> "IdlePolls":
        """Return the app's one instance. It sees a request only after the check of access."""
        if __name__ not in app.server.extensions:
            app.server.extensions[__name__] = idle_polls = IdlePolls()
            app.server.before_request(idle_polls._answer_if_idle)
        instance: IdlePolls = app.server.extensions[__name__]
        return instance

    def add(self, callback_id: str, read_stamp: Callable[[View], Hashable | None]) -> None:
        """Answer the idle polls for this callback from now on."""
        self._stamp_readers[callback_id] = read_stamp

    def remember(self, version: int) -> None:
        """Note the version that the callback has found for the current request."""
        key, stamp = flask.g.get("poll", (None, None))
        if stamp is not None:
            self._answers.put(key, _Answer(stamp, version))

    @staticmethod
    def ask_again() -> None:
        """Let the viewer's next poll reach the callback, because the current answer is not up to date."""
        flask.g.pop("poll", None)

    def _answer_if_idle(self) -> flask.Response | None:
        request = flask.request
        if request.path != _CALLBACK_PATH:
            return None
        try:
            poll = msgspec.convert(request.get_json(silent=True), _Poll)
        except msgspec.ValidationError:
            return None
        read_stamp = self._stamp_readers.get(poll.output)
        if read_stamp is None:
            return None
        _tick, search = poll.inputs
        (seen,) = poll.state
        # These decide the viewer's language and time zone, and are cheaper to read than to interpret.
        locale = (
            *map(request.cookies.get, (LANGUAGE_COOKIE, ZONE_COOKIE)),
            request.headers.get("Accept-Language"),
        )
        # A request may be large, so only its hash is kept.
        key = hash((poll.output, search.value, locale, visitor()))
        # The stamp is read before the page's data, so a write between the two only costs one more refresh.
        stamp = read_stamp(View.parse(search.value))
        if seen.value and self._answers.get(key) == (stamp, seen.value[0]):
            return flask.Response(status=204)
        flask.g.poll = key, stamp
        return None
