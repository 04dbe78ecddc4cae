"""A small least-recently-used cache whose entries have sizes, and may expire when nobody uses them."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

VIEW_IDLE_SECONDS = 120  # What was cached for a page is dropped after this long without use.
JOB_IDLE_SECONDS = 900  # The same for what a server keeps about a job, which costs more to work out again.

_EXPIRING_CACHES: "WeakSet[LruCache[Any]]" = WeakSet()
_EXPIRING_CACHES_LOCK = threading.Lock()


class LruCache(Generic[T]):
    """A cache that drops the least recently used entries when their sizes add up to more than `capacity`.

    An entry that was not used for `idle_seconds` is dropped by the next `put` or `drop_idle_entries`.
    Several threads may use a cache at once.
    """

    def __init__(self, capacity: int, idle_seconds: float = math.inf) -> None:
        self._free_space = capacity
        self._idle_seconds = idle_seconds
        # Each value has its size, and the time of its last use.
        self._entries: OrderedDict[Hashable, tuple[T, int, float]] = OrderedDict()
        self._lock = threading.Lock()
        if idle_seconds < math.inf:
            with _EXPIRING_CACHES_LOCK:
                _EXPIRING_CACHES.add(self)

    def get(self, key: Hashable) -> T | None:
        """Return the value and mark it as recently used. Return None if the key is absent."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            value, size, _used_at = self._entries[key]
            self._entries[key] = value, size, time.monotonic()
            return value

    def forget(self, key: Hashable) -> None:
        """Remove the entry, if there is one."""
        with self._lock:
            self._remove(key)

    def put(self, key: Hashable, value: T, size: int = 1) -> None:
        """Add or replace an entry. An entry that is larger than the whole cache is not kept."""
        with self._lock:
            self._remove(key)
            self._entries[key] = value, size, time.monotonic()
            self._free_space -= size
        self.trim()

    def trim(self) -> None:
        """Drop the entries that are idle, or for which there is no room."""
        with self._lock:
            earliest_use = time.monotonic() - self._idle_seconds
            while self._entries:
                oldest_key, (_value, _size, used_at) = next(iter(self._entries.items()))
                if self._free_space >= 0 and used_at >= earliest_use:
                    return
                self._remove(oldest_key)

    def _remove(self, key: Hashable) -> None:
        if key in self._entries:
            _value, size, _used_at = self._entries.pop(key)
            self._free_space += size


def drop_idle_entries() -> None:
    """Drop the idle entries of all caches of this process, also of those that nobody writes to any more."""
    with _EXPIRING_CACHES_LOCK:
        caches = list(_EXPIRING_CACHES)
    for cache in caches:
        cache.trim()
