"""Keeps the list of all sessions in memory, so that a request reads only the sessions that have changed.

The index knows each session's id and a mark that changes with every write. Everything else is a column, which
is filled only for the sessions that somebody asks for. A newer index takes over the values of the sessions
whose marks are the same.
"""

import sys
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from dashtrain.core.records import Integers
from dashtrain.store.connection import Connection, explaining_errors
from dashtrain.store.sessions.listing import MARK_ROWS, ROW_ID, STARTED, Listing
from dashtrain.store.sessions.read import SessionRow
from dashtrain.store.sessions.summaries import read_names, read_rows

T = TypeVar("T")
OpenStore: TypeAlias = Callable[[Path], AbstractContextManager[Connection]]

MAX_COLUMN_BYTES = 128 * 2**20  # For all columns together. The least recently used ones are dropped first.
UNUSED_COLUMN_SECONDS = 600  # A column that nobody has asked for during this time is dropped.
_SESSIONS_PER_READ = 4000  # This bounds the memory that filling a column needs for a moment.
_MEASURED_VALUES = 8  # The size of this many values of each read stands for all of them.
_STORE = MARK_ROWS  # The index adds this row to the marks of the listings.


@dataclass
class _Column:
    values: NDArray[Any]
    is_known: NDArray[np.bool_]
    bytes_per_object: float = 0.0  # The mean size of the Python objects that the values refer to.
    used_at: float = 0.0  # On the monotonic clock.

    def count_bytes(self) -> int:
        if not self.bytes_per_object:
            return self.values.nbytes
        return self.values.nbytes + round(self.bytes_per_object * int(np.count_nonzero(self.is_known)))


class _KeptConnections(threading.local):
    """The connections of a thread that is inside `SessionIndex.keeping_stores_open`."""

    stack: ExitStack | None = None
    by_store: dict[int, Connection]


class SessionIndex:
    """The sessions of some stores at one moment, newest first. Threads may share it.

    A session is referred to by its position in `ids`. If two stores have the same id, the first store wins.
    """

    def __init__(self, listings: Mapping[Path, Listing], open_store: OpenStore) -> None:
        self.listings = listings
        self._paths = tuple(listings)
        self._kept = _KeptConnections()
        self._open_store = open_store
        self._columns: OrderedDict[Hashable, _Column] = OrderedDict()
        self._lock = threading.RLock()  # A column may be computed from other columns.
        self.ids, self._marks = _merge(list(listings.values()))
        self.everything = np.arange(len(self.ids))

    @property
    def version(self) -> int:
        """A checksum that changes when a session is added, deleted or written to, or becomes lost."""
        return zlib.crc32(self._marks.tobytes(), zlib.crc32(ascii(self._paths).encode()))

    def take_over(self, older: "SessionIndex") -> None:
        """Copy from an older index what it knows of the sessions that have not changed since."""
        if older._paths != self._paths or not len(older.ids):
            return
        old_positions = _find(older._number_rows(), self._number_rows())
        is_same = (older._marks.take(old_positions, axis=1) == self._marks).all(axis=0)
        # SQLite gives a deleted session's row id to the next session.
        is_same &= older.ids[old_positions] == self.ids
        with older._lock:
            for name, column in older._columns.items():
                is_known = column.is_known.take(old_positions) & is_same
                values = column.values.take(old_positions, axis=0)
                self._columns[name] = _Column(values, is_known, column.bytes_per_object, column.used_at)

    def drop_unused_columns(self) -> None:
        """Free the columns that nobody has asked for in `UNUSED_COLUMN_SECONDS`. This never waits."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            earliest = time.monotonic() - UNUSED_COLUMN_SECONDS
            while self._columns and next(iter(self._columns.values())).used_at <= earliest:
                self._columns.popitem(last=False)
        finally:
            self._lock.release()

    @contextmanager
    def keeping_stores_open(self) -> Iterator[None]:
        """Let all reads of this thread in the block share one connection to each store."""
        with ExitStack() as self._kept.stack:
            self._kept.by_store = {}
            try:
                yield
            finally:
                self._kept.stack = None

    def list_oldest_first(self) -> Integers:
        """Return all positions in the order of `Catalog.list_sessions`: by the start, and then by the id."""
        starts = self._marks[STARTED]
        if np.diff(starts).all():
            return self.everything[::-1]
        keys = list(zip(starts.tolist(), self.ids.tolist(), strict=True))
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    def read_names(self, positions: Integers) -> list[str]:
        """Return the names of these sessions. This is much cheaper than their rows."""

        def compute(unknown: Integers) -> Iterable[str]:
            for id, name in zip(self.ids[unknown], self.read(unknown, read_names, None), strict=True):
                yield id if name is None else name

        names: list[str] = self.cache("name", positions, compute).tolist()
        return names

    def read_rows(self, positions: Integers) -> list[SessionRow]:
        """Return the rows of these sessions."""

        def compute(unknown: Integers) -> Iterable[SessionRow]:
            for position, row in zip(unknown, self.read(unknown, read_rows, None), strict=True):
                yield row or self._make_row_of_deleted_session(position)

        rows: list[SessionRow] = self.cache("row", positions, compute).tolist()
        return rows

    def read(
        self, positions: Integers, read: Callable[[Connection, Sequence[int]], Mapping[int, T]], default: T
    ) -> list[T]:
        """Call a function of `summaries` for these sessions, and return the results in their order."""
        row_ids = self._marks[ROW_ID, positions]
        stores = self._marks[_STORE, positions]
        results = {}
        for store in set(stores.tolist()):
            with self._connect(store) as connection:
                results[store] = read(connection, np.sort(row_ids[stores == store]).tolist())
        places = zip(stores.tolist(), row_ids.tolist(), strict=True)
        return [results[store].get(row_id, default) for store, row_id in places]

    def cache(
        self,
        name: Hashable,
        positions: Integers,
        compute: Callable[[Integers], Iterable[Any]],
        dtype: DTypeLike = object,
    ) -> NDArray[Any]:
        """Return a column's values for these sessions. `compute` gets the positions that are not known yet.

        A value must depend only on the column's name and on what its own session has stored.
        """
        with self._lock:
            column = self._columns.get(name)
            if column is None:
                column = _Column(np.empty(len(self.ids), dtype), np.zeros(len(self.ids), bool))
            unknown = positions[~column.is_known.take(positions)]
            for start in range(0, len(unknown), _SESSIONS_PER_READ):
                some = unknown[start : start + _SESSIONS_PER_READ]
                _fill(column, some, np.fromiter(compute(some), dtype, len(some)))
            has_grown = len(unknown) > 0 or name not in self._columns
            column.used_at = time.monotonic()
            self._columns[name] = column
            self._columns.move_to_end(name)
            if has_grown:
                self._drop_columns_over_limit()
            return column.values.take(positions, axis=0)

    def count_bytes(self) -> int:
        """Estimate the memory of the columns."""
        with self._lock:
            return sum(column.count_bytes() for column in self._columns.values())

    @contextmanager
    def _connect(self, store: int) -> Iterator[Connection]:
        """A connection is always opened after the listing, so no value is older than its session's marks."""
        kept = self._kept
        if kept.stack is None:
            with self._open_store(self._paths[store]) as connection:
                yield connection
            return
        if store not in kept.by_store:
            kept.by_store[store] = kept.stack.enter_context(self._open_store(self._paths[store]))
        with explaining_errors(self._paths[store]):
            yield kept.by_store[store]

    def _number_rows(self) -> Integers:
        """Return a number for each session that differs between rows and between stores."""
        numbers: Integers = self._marks[ROW_ID] * len(self._paths) + self._marks[_STORE]
        return numbers

    def _drop_columns_over_limit(self) -> None:
        name, newest = next(reversed(self._columns.items()))
        if newest.count_bytes() > MAX_COLUMN_BYTES:  # It cannot be kept, so it must not push others out.
            del self._columns[name]
        while self.count_bytes() > MAX_COLUMN_BYTES:
            self._columns.popitem(last=False)

    def _make_row_of_deleted_session(self, position: int) -> SessionRow:
        """The session was deleted after this index was made. The next index no longer lists it."""
        started = int(self._marks[STARTED, position]) / 1e6
        return SessionRow(self.ids[position], self.ids[position], None, "finished", started, started, None, 0)


def _find(numbers: Integers, wanted: Integers) -> Integers:
    """Return where each wanted number is. For one that is absent, return the position of any other number."""
    order = np.argsort(numbers, kind="stable")
    positions: Integers = order[np.searchsorted(numbers[order], wanted).clip(max=len(numbers) - 1)]
    return positions


def _merge(listings: list[Listing]) -> tuple[NDArray[Any], Integers]:
    """Return the ids and the marks of all stores, newest first. A last row of marks numbers the stores."""
    ids = np.empty(0, object)
    all_marks = [np.zeros((MARK_ROWS + 1, 0), np.int64)]
    for store, listing in enumerate(listings):
        marks = np.vstack([listing.marks, np.full(len(listing.ids), store)])
        if len(ids):
            taken_ids = set(ids.tolist())
            is_new = np.array([id not in taken_ids for id in listing.ids.tolist()], bool)
            marks = marks[:, is_new]
            ids = np.concatenate([ids, listing.ids[is_new]])
        else:
            ids = listing.ids
        all_marks.append(marks)
    marks = np.hstack(all_marks)
    order = np.argsort(marks[STARTED], kind="stable")[::-1]
    return ids[order], marks.take(order, axis=1)


def _fill(column: _Column, positions: Integers, values: NDArray[Any]) -> None:
    if values.dtype == object:
        sample = values[:: max(len(values) // _MEASURED_VALUES, 1)]
        seen: set[int] = set()
        _measure(sample[0], seen)  # What the values share with each other is then not counted for each.
        size = sum(_measure(value, seen) for value in sample[1:]) / max(len(sample) - 1, 1)
        if len(sample) == 1:
            size = column.bytes_per_object or _measure(sample[0], set())
        known = int(np.count_nonzero(column.is_known))
        total = column.bytes_per_object * known + size * len(values)
        column.bytes_per_object = total / (known + len(values))
    column.values[positions] = values
    column.is_known[positions] = True


def _measure(value: object, seen: set[int]) -> int:
    """Return the bytes of a value and of its parts, without the objects whose ids are in `seen`."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    parts: Iterable[object] = ()
    if isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, dict):
        parts = (*value, *value.values())
    elif isinstance(value, msgspec.Struct):
        parts = msgspec.structs.astuple(value)
    return sys.getsizeof(value) + sum(_measure(part, seen) for part in parts)
