"""The boundary between dashtrain's troubles and the training job."""

from collections.abc import Iterator
from contextlib import contextmanager

from dashtrain.errors import warn

MAX_WARNINGS = 50


class Faults:
    """Warns once per cause, and counts the values and reports that were lost."""

    def __init__(self) -> None:
        self.dropped = 0
        self._warned: set[str] = set()

    def warn(self, cause: str, message: str, *, dropped: int = 0) -> None:
        self.dropped += dropped
        if cause in self._warned or len(self._warned) >= MAX_WARNINGS:
            return
        self._warned.add(cause)
        warn(message)

    def failed(self, doing: str, error: Exception, *, dropped: int = 1) -> None:
        """For an error that nothing expected. One cause met in many places still gives one warning."""
        self.warn(
            f"{type(error).__name__}: {str(error)[:40]}",
            f"{doing} failed ({type(error).__name__}: {error}). Training goes on without that record. "
            "StatsConfig can switch off the part that fails; please report this as a bug.",
            dropped=dropped,
        )

    @contextmanager
    def guard(self, doing: str, *, dropped: int = 1) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(doing, error, dropped=dropped)
