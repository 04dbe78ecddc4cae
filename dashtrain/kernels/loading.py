"""Loads an optional back end on its own thread, and switches it off with one warning if it fails."""

import atexit
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dashtrain.errors import is_strict, log_caught, warn

_WAIT_SECONDS = 20.0


class Backend:
    """An optional back end, such as llvmlite or Triton. The plain kernels are used until it has loaded.

    `load` imports and compiles the back end, and `get` returns its result. Loading starts when the work
    that `get` has been called for would cost the plain kernels `worth_seconds` in total.
    """

    def __init__(self, package: str, load: Callable[[], Any], *, worth_seconds: float = 0) -> None:
        # The loader holds this lock while it runs the package's code. A fork at that time would leave the
        # child with locks that nobody releases, and an exit could crash, so both wait for the lock.
        self.busy = threading.Lock()
        self.package = package
        self._load = load
        self._seconds_until_load = worth_seconds
        self._loaded: Any = None
        self._thread: threading.Thread | None = None
        self._has_failed = False
        self._is_paused = False
        self._is_bypassed = False
        atexit.register(self._pause)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._pause, after_in_parent=self._resume, after_in_child=self._restart
            )

    def get(self, work_seconds: float = 0, patience_seconds: float = 0) -> Any:
        """Return the back end, for work that would take the plain kernels `work_seconds`.

        Return None if it is not installed, has failed, or is still loading after `patience_seconds`.
        """
        if self._is_bypassed:
            return None
        if self._loaded is not None:
            return self._loaded
        self._seconds_until_load -= work_seconds
        if self._thread is None and self._seconds_until_load <= 0:
            self._thread = threading.Thread(target=self._run, name=f"dashtrain-{self.package}", daemon=True)
            self._thread.start()
        if patience_seconds and self._thread and self._thread.is_alive():
            self._thread.join(patience_seconds)
        return self._loaded

    def wait(self) -> Any:
        """Load the back end now and wait for it. Tests and benchmarks use this."""
        self.get(max(self._seconds_until_load, 0))
        assert self._thread
        self._thread.join()
        return self._loaded

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Let the plain kernels do the work in this block, so that `dashtrain doctor` can check them too."""
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = False

    def fail(self, error: Exception) -> None:
        """Switch the back end off. In strict mode the error is raised."""
        self._loaded = None
        if not self._has_failed:
            self._has_failed = True
            if is_strict():
                raise error
            log_caught(f"using the {self.package} kernels", error)
            warn(
                f"the {self.package} kernels failed ({type(error).__name__}: {str(error)[:200]}). "
                f"Reports go on with slower ones. Upgrading {self.package} may help."
            )

    def _run(self) -> None:
        try:
            if importlib.util.find_spec(self.package):
                with self.busy:
                    self._loaded = self._load()
        except Exception as error:
            self.fail(error)

    def _pause(self) -> None:
        if threading.current_thread() is not self._thread and not self._is_paused:
            self._is_paused = self.busy.acquire(timeout=_WAIT_SECONDS)

    def _resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.busy.release()

    def _restart(self) -> None:
        """Let a forked child start its own loader thread, since it does not inherit one."""
        self._resume()
        if self._loaded is None and not self._has_failed:
            self._thread = None
