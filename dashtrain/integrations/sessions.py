"""What the callbacks share: when their session opens, resumes and ends."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from dashtrain.errors import ArgumentError
from dashtrain.recording.fetching import count_examples
from dashtrain.recording.lifecycle import status_after
from dashtrain.recording.plain import plain
from dashtrain.recording.recorder import Recorder
from dashtrain.session import Session, check_init_arguments, init

Hook = TypeVar("Hook", bound=Callable[..., None])


class SessionCallback:
    """Steps are the framework's, so a job that goes on from a step goes on in the same session."""

    def __init__(self, **init_arguments: Any) -> None:
        known = inspect.signature(init).parameters
        if unknown := init_arguments.keys() - known:
            raise ArgumentError(f"DashtrainCallback takes {', '.join(known)}; not {min(unknown)}.")
        check_init_arguments(**init_arguments)
        super().__init__()
        self._arguments = {name: value for name, value in init_arguments.items() if value is not None}
        self._session: Session | None = None

    @property
    def session(self) -> Session | None:
        """The latest session, for `log` and `batch`. None until training starts."""
        return self._session

    @property
    def _recorder(self) -> Recorder | None:
        """None unless a session is open."""
        return self._session._recorder if self._session else None

    def _open(self, step: int, settings: Mapping[str, Any], *, resumed: str | None = None) -> Session:
        """`resumed` is the id that a checkpoint carried. The user's `config` goes over `settings`."""
        self._close(None)
        if step and self._session:
            resumed = resumed or self._session.id
        given = plain(self._arguments.get("config", {}))
        config = {**settings, **(given if isinstance(given, dict) else {"value": given})}
        arguments: dict[str, Any] = {"id": resumed, "start_step": step, **self._arguments, "config": config}
        self._session = init(**arguments)
        return self._session

    def _close(self, error: BaseException | None) -> None:
        if self._session:
            self._session._finish(status_after(error))

    def _await_data(self) -> None:
        """From now until `_got_data`. If this comes again first, the framework was doing something else."""
        if recorder := self._recorder:
            recorder.timeline.begin_fetch()

    def _got_data(self, batch: Any = None) -> None:
        if recorder := self._recorder:
            recorder.timeline.end_fetch(count_examples(batch))

    def _await_no_data(self) -> None:
        if recorder := self._recorder:
            recorder.timeline.cancel_fetch()

    def _log_evaluation(self, values: Mapping[str, Any], step: int) -> None:
        """An evaluation after training has ended is added to that training's session."""
        if self._session is None or not values:
            return
        if self._recorder:
            self._session.log(values, step=step)
            return
        arguments: dict[str, Any] = {
            **self._arguments,
            "id": self._session.id,
            "start_step": None,
            "config": None,
        }
        with init(**arguments) as session:
            session.log(values, step=step)


def guarded(hook: Hook) -> Hook:
    """A hook that runs only while a session is open, and never raises into the framework."""

    @functools.wraps(hook)
    def run(self: SessionCallback, *args: Any, **kwargs: Any) -> None:
        if recorder := self._recorder:
            try:
                hook(self, *args, **kwargs)
            except Exception as error:
                recorder.faults.failed(f"the callback's {hook.__name__}", error)

    return cast(Hook, run)
