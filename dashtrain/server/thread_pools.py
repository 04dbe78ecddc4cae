"""Gives batches their own threads in waitress, so that a page never queues behind them."""

import time
from typing import Any

from waitress.task import ThreadedTaskDispatcher
from waitress.utilities import Error

from dashtrain.server.intake import MAX_GROUP_BATCHES
from dashtrain.transport import wire

BATCH_THREADS = 2 * MAX_GROUP_BATCHES  # The next group fills while one is stored.
# A job gives up after 10 seconds, and sends its batch again. If an overloaded server still worked through
# the requests that were given up, its queue would only grow, and no job would ever get an answer.
MAX_QUEUED_SECONDS = 7.0


class _Overloaded(Error):
    code = 503
    reason = "Service Unavailable"


class _QueuedBatch:
    """A task for waitress, which is turned away unread if it has waited too long for a thread."""

    def __init__(self, connection: Any, queued: set[Any]) -> None:
        queued.add(connection)
        self._queued = queued
        self._connection = connection
        self._queued_at = time.monotonic()

    def service(self) -> None:
        self._queued.discard(self._connection)
        if time.monotonic() - self._queued_at > MAX_QUEUED_SECONDS:
            self._connection.requests[0].error = _Overloaded(
                "The server is busy with other batches. Try again."
            )
        self._connection.service()

    def cancel(self) -> None:
        self._connection.cancel()


class ThreadPools:
    """Takes the place of waitress's one pool of threads."""

    def __init__(self, usual_pool: ThreadedTaskDispatcher) -> None:
        self.queued: set[Any] = set()  # The connections whose batches wait for a thread.
        self._usual_pool = usual_pool
        self._batch_pool: Any = ThreadedTaskDispatcher()

    @property
    def has_threads(self) -> bool:
        """Whether any thread is left, which after `shut_down` means that it is stuck."""
        return bool(self._usual_pool.threads or self._batch_pool.threads)

    def add_task(self, connection: Any) -> None:
        """Queue the connection's next request. Waitress calls this method."""
        request = connection.requests[0]
        if request.error or request.command != "POST" or not request.path.endswith(f"{wire.API}/batches"):
            self._usual_pool.add_task(connection)
            return
        if not self._batch_pool.threads:
            self._batch_pool.set_thread_count(BATCH_THREADS)
        self._batch_pool.add_task(_QueuedBatch(connection, self.queued))

    def shut_down(self) -> None:
        """End the threads, after the requests that they have begun."""
        self._batch_pool.shutdown()
        self._usual_pool.shutdown()
