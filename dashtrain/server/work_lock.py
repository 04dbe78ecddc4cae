"""Makes requests do their heavy work one at a time, in the order in which they have asked.

SQLite and NumPy release the GIL for every row and every call. Threads that use them at the same time pass
the GIL back and forth thousands of times a second, which costs more than the work itself.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

# After this timeout a request runs without the lock, so that one slow page does not block all others.
LOCK_TIMEOUT_SECONDS = 0.5
SLICE_SECONDS = 0.025  # Work that can pause gives up its turn after this long.

# There is one queue for the whole process, because there is only one GIL. Its first entry has the lock. A
# plain lock would not do: the thread that releases it can take it again before any other thread wakes up.
_QUEUE: deque[threading.Event] = deque()
_QUEUE_LOCK = threading.Lock()


class Turn:
    """One request's place in the queue for heavy work."""

    def __init__(self, *, goes_next: bool) -> None:
        self._goes_next = goes_next
        self._has_come = threading.Event()
        self._began_at = 0.0

    def in_slices(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items. Between two of them, queue again if the slice of time is over."""
        for item in items:
            if time.monotonic() - self._began_at > SLICE_SECONDS:
                self._leave()
                self._wait()
            yield item

    def _wait(self) -> None:
        with _QUEUE_LOCK:
            self._has_come.clear()
            _QUEUE.insert(1 if self._goes_next else len(_QUEUE), self._has_come)
            _QUEUE[0].set()
        if not self._has_come.wait(LOCK_TIMEOUT_SECONDS):
            self._leave()
        self._began_at = time.monotonic()

    def _leave(self) -> None:
        with _QUEUE_LOCK:
            if self._has_come in _QUEUE:
                _QUEUE.remove(self._has_come)
            if _QUEUE:
                _QUEUE[0].set()


@contextmanager
def heavy_work_lock(*, goes_next: bool = False) -> Iterator[Turn]:
    """Run the block while no other request does heavy work, or anyway after the timeout.

    Work that `goes_next` waits only for the request that has the lock. Batches are stored in that way, so
    they alternate with pages, and neither can starve the other.
    """
    turn = Turn(goes_next=goes_next)
    try:
        turn._wait()
        yield turn
    finally:
        turn._leave()
