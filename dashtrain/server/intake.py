"""Queues the batches that arrive together, so that they share one commit and its flushes to the disk."""

import threading
from collections import deque
from concurrent.futures import Future, wait
from typing import NamedTuple

from dashtrain.errors import StoreLocked
from dashtrain.server import ingest
from dashtrain.server.work_lock import heavy_work_lock
from dashtrain.settings import Settings
from dashtrain.transport import wire

# These limits bound the memory of the unpacked batches, and the time for which the store is locked.
MAX_GROUP_BATCHES = 16
MAX_GROUP_BYTES = 4 * 2**20  # The batch that passes this size is the last one of its group.


class _Request(NamedTuple):
    receipt: Future[wire.Receipt]
    body: bytes


class Intake:
    """Takes the bodies of requests from any thread, and stores them in order on a thread of its own.

    A batch never waits for company. A group is whatever has arrived during the commit before it.
    """

    def __init__(self, destination: ingest.Ingest, settings: Settings) -> None:
        self._destination = destination
        self._settings = settings
        self._waiting: deque[_Request] = deque()
        self._has_news = threading.Condition()
        self._is_running = False

    def receive(self, body: bytes) -> wire.Receipt:
        """Return the receipt once the batch is committed, or raise the reason why it is not stored."""
        request = _Request(Future(), body)
        with self._has_news:
            self._waiting.append(request)
            self._has_news.notify()
            if not self._is_running:
                threading.Thread(target=self._run, name="dashtrain-intake", daemon=True).start()
                self._is_running = True
        wait([request.receipt], timeout=ingest.WAIT_SECONDS)
        with self._has_news:
            if request in self._waiting:
                self._waiting.remove(request)
                raise StoreLocked("The server is busy with other batches. Try again.")
        return request.receipt.result()

    def _run(self) -> None:
        while True:
            with self._has_news:
                if not self._has_news.wait_for(lambda: self._waiting, ingest.IDLE_SECONDS):
                    self._is_running = False
                    return
            self._store_group()

    def _store_group(self) -> None:
        with heavy_work_lock(goes_next=True):
            group = self._unpack_group()
        if not group:
            return
        batches = [decoded.batch for decoded in group.values()]
        try:
            outcomes = self._destination.take_together(batches, self._settings.max_media_mb * 2**20)
        except Exception as error:
            outcomes = [error] * len(batches)
        for (receipt, decoded), outcome in zip(group.items(), outcomes, strict=True):
            if isinstance(outcome, Exception):
                receipt.set_exception(outcome)
            else:
                outcome.left_out += decoded.left_out
                receipt.set_result(outcome)

    def _unpack_group(self) -> dict[Future[wire.Receipt], wire.DecodedBatch]:
        """Take the oldest requests from the queue. One that is not valid gets its answer at once."""
        group = {}
        group_bytes = 0
        for _ in range(MAX_GROUP_BATCHES):
            with self._has_news:
                if not self._waiting or group_bytes >= MAX_GROUP_BYTES:
                    break
                receipt, body = self._waiting.popleft()
            try:
                packed = wire.decompress(body, self._settings.max_batch_mb * 2**20)
                group_bytes += len(packed)
                group[receipt] = wire.decode(packed)
            except Exception as error:
                receipt.set_exception(error)
        return group
