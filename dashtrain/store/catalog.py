"""Presents several stores as one list of sessions."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dashtrain.core.lru_cache import VIEW_IDLE_SECONDS
from dashtrain.core.names import escape_for_sqlite, natural_key
from dashtrain.core.records import Labels
from dashtrain.errors import NotFound, StoreError, StoreMissing
from dashtrain.store.connection import Connection, reading
from dashtrain.store.glances import Glances
from dashtrain.store.sessions import labels
from dashtrain.store.sessions import read as sessions
from dashtrain.store.sessions.index import SessionIndex
from dashtrain.store.sessions.listing import read_listing, read_newest
from dashtrain.store.sessions.read import Revisions, SessionRow, StoreFingerprint, WorkerRow
from dashtrain.store.tensors.histories import RowCache
from dashtrain.store.worker_data import WorkerData

T = TypeVar("T")

CACHE_BYTES = 48 * 2**20
# A file's modification time can be this coarse, so a newer file may change again without a new time.
_FILE_TIME_RESOLUTION_SECONDS = 2.0
# A stamp expires after this long, because a worker becomes `lost` without any write, and because a network
# file system may report old times.
_STAMP_SECONDS = 5
_MAX_WORKERS_IN_MESSAGE = 10


@dataclass(frozen=True)
class Survey:
    """A cheap summary of every store. If two surveys are equal, the list of sessions has not changed."""

    paths: tuple[Path, ...]
    fingerprints: tuple[StoreFingerprint, ...]
    # There is a message for each store that cannot be read. A store that does not exist yet has none.
    problems: tuple[str, ...]

    @property
    def live_attempts(self) -> int:
        """The number of workers that are running."""
        return sum(store.live_attempts for store in self.fingerprints)

    @property
    def newest(self) -> str | None:
        """The id of the session that started last, or None if there are no sessions."""
        candidates = [
            (store.newest_started, store.newest_session)
            for store in self.fingerprints
            if store.newest_session
        ]
        if not candidates:
            return None
        _, session = max(candidates)
        return session


@dataclass(frozen=True)
class SessionData:
    """A snapshot of one session. It is valid only inside the `with` block of `Catalog.open`."""

    connection: Connection
    row: SessionRow
    workers: dict[int, WorkerRow]  # The keys are the workers' indices, in order.
    # This cache key differs between sessions that have the same id, in another store or in a recreated file.
    identity: Hashable
    cache: RowCache
    path: Path

    def read_revisions(self) -> Revisions:
        """Return the counters that rise when the session is written to."""
        return sessions.read_revisions(self.connection, self.row.id)

    def worker(
        self, worker: str | int | None = None, attempt: int | None = None, *, whole: bool = True
    ) -> WorkerData:
        """Return the data of the worker with this name, or else with this index. The default is the first.

        `WorkerView` explains `attempt` and `whole`. Raises `NotFound` if there is no such worker or attempt.
        """
        row = self._find_worker(worker)
        if attempt is not None:
            if attempt not in range(row.attempt + 1):
                raise NotFound(f"There is no attempt {attempt!r}. Pick one from 0 to {row.attempt}.")
            attempt = int(attempt)  # SQLite would bind a NumPy integer as bytes.
        return WorkerData(self.connection, row, attempt, (self.cache, self.identity), whole=whole)

    def _find_worker(self, worker: str | int | None) -> WorkerRow:
        for row in self.workers.values():
            if worker is None or row.name == worker:
                return row
        for index, row in self.workers.items():
            if str(index) == str(worker):
                return row
        names = ", ".join(repr(row.name) for row in list(self.workers.values())[:_MAX_WORKERS_IN_MESSAGE])
        raise NotFound(f"Session {self.row.id!r} has no worker {worker!r}. Pick one of {names}.")


class Catalog:
    """Reads the sessions of several stores. Threads may share it, and it holds no lock between calls.

    If two stores have the same session id, the first store wins. A store that cannot be read is skipped,
    unless the catalog is `strict`, in which case the error is raised.
    """

    def __init__(self, paths: Iterable[Path], *, strict: bool = False) -> None:
        self._strict = strict
        self._paths = tuple(dict.fromkeys(paths))
        self._lock = threading.Lock()
        self._checked_inodes: dict[Path, int] = {}
        self._glances: dict[Path, Glances] = {}
        self._row_cache = RowCache(CACHE_BYTES, VIEW_IDLE_SECONDS)
        self._worker_indices: dict[str, dict[str, int]] = {}  # The keys are session ids, then worker names.
        self._index_lock = threading.Lock()
        self._index = SessionIndex({}, self._open_store)
        self._index_stamp: Hashable | None = None

    @property
    def paths(self) -> tuple[Path, ...]:
        """The attached stores, in order."""
        return self._paths

    @property
    def first(self) -> Path:
        """The store that receives batches and holds the tokens."""
        paths = self._paths  # It is read only once, because another thread may detach a store.
        if not paths:
            raise StoreMissing("No store is attached. Attach one.")
        return paths[0]

    def attach(self, path: Path) -> None:
        """Add a store after the others, unless it is attached already."""
        with self._lock:
            self._paths = tuple(dict.fromkeys((*self._paths, path)))

    def detach(self, path: Path) -> None:
        """Stop reading a store. The file is not changed."""
        with self._lock:
            self._paths = tuple(attached for attached in self._paths if attached != path)

    def list_sessions(self) -> list[SessionRow]:
        """Return the sessions of all stores, oldest first."""

        def read_by_id(connection: Connection) -> dict[str, SessionRow]:
            return {row.id: row for row in sessions.list_sessions(connection)}

        return sorted(self._merge_by_session(read_by_id).values(), key=lambda row: (row.started, row.id))

    def find_newest(self) -> str | None:
        """Return the id of the session that started last. This costs less than a whole `survey`."""
        candidates, _ = self._read_all(sessions.find_newest)
        _started, session = max(filter(None, candidates), default=(0, None))
        return session

    def has(self, session: str) -> bool:
        """Return True if any store has a session with this id."""
        rows, _ = self._read_all(
            lambda connection: sessions.find_session(connection, escape_for_sqlite(session))
        )
        return any(rows)

    def list_labels(self) -> dict[str, Labels]:
        """Return the note and the tags by session id, for the sessions that have any."""
        return self._merge_by_session(labels.list_labels)

    def read_index(self, *, exact: bool = False) -> SessionIndex:
        """Return the sessions of all stores, with all that is known of those that have not changed.

        A server uses this where `list_sessions` would read thousands of sessions for every request.
        Unless it is `exact`, the index may show a few seconds late that a session has become lost.
        """
        self.free_unused_index()
        with self._index_lock:
            stamp = self.stamp()
            if exact or stamp is None or stamp != self._index_stamp:
                older = self._index.listings
                listings, _ = self._read_by_path(
                    lambda path, connection: read_listing(connection, older.get(path))
                )
                index = SessionIndex(listings, self._open_store)
                index.take_over(self._index)
                self._index = index
                self._index_stamp = stamp
            return self._index

    def free_unused_index(self) -> None:
        """Free those columns of the index that nobody has asked for in a while."""
        self._index.drop_unused_columns()

    def read_index_of_newest(self, count: int) -> SessionIndex:
        """Return an index of only this many of each store's newest sessions. Nothing of it is kept."""
        listings, _ = self._read_by_path(lambda _path, connection: read_newest(connection, count))
        return SessionIndex(listings, self._open_store)

    def stamp(self, look_inside: Callable[[Connection], Hashable] | None = None) -> Hashable | None:
        """Return a value that stays equal only while no store changes. This opens no connection.

        The result is None if a file was written too recently to tell. With `look_inside`, such a store is
        read instead, and only a change in that function's result counts as a change.
        """
        now = time.time()
        parts: list[Hashable] = [self._paths]
        for path in self._paths:
            part = _stamp_files(path, now)
            if part is None and look_inside is not None:
                part = self._glance(path, look_inside)
            if part is None:
                return None
            parts.append(part)
        return tuple(parts)

    def _glance(self, path: Path, look_inside: Callable[[Connection], Hashable]) -> Hashable | None:
        inode = self._checked_inodes.get(path)
        if inode is None:
            return None
        glances = self._glances.get(path)
        if glances is None or glances.inode != inode:
            glances = self._glances[path] = Glances(path, inode)
        try:
            return inode, glances.read(look_inside)
        except StoreError:
            return None

    def survey(self) -> Survey:
        """Return a cheap summary of every store."""
        fingerprints, problems = self._read_all(sessions.read_fingerprint)
        return Survey(self._paths, tuple(fingerprints), tuple(map(str, problems)))

    @contextmanager
    def open(self, session: str) -> Iterator[SessionData]:
        """Give a snapshot of the session with this id. Raises `NotFound` if no store has it."""
        for path in self._paths:
            row = None
            try:
                with reading(path, self._checked_inodes) as connection:
                    row = sessions.find_session(connection, escape_for_sqlite(session))
                    if row is not None:
                        yield self._make_session_data(path, connection, row)
                        return
            except StoreError:
                if row is not None or self._strict:  # An error in the session's own store is never skipped.
                    raise
        raise NotFound(f"There is no session {session!r}. Pick one from the list of sessions.")

    @contextmanager
    def open_many(self, session_ids: list[str]) -> Iterator[list[SessionData]]:
        """Give snapshots of those of these sessions that exist, in order. Each store is opened only once."""
        opened: dict[str, SessionData] = {}
        with ExitStack() as stack:
            for path in self._paths:
                if opened.keys() >= set(session_ids):
                    break
                try:
                    connection = stack.enter_context(reading(path, self._checked_inodes))
                except StoreError:
                    if self._strict:
                        raise
                    continue
                for session in session_ids:
                    if session not in opened and (row := sessions.find_session(connection, session)):
                        opened[session] = self._make_session_data(path, connection, row)
            yield [opened[session] for session in session_ids if session in opened]

    def iter_sessions(self) -> Iterator[SessionData]:
        """Yield every session, opening each store once. A session is valid until the next one is read."""
        seen_ids: set[str] = set()
        for path in self._paths:
            with suppress(StoreError), reading(path, self._checked_inodes) as connection:
                for row in sessions.list_sessions(connection):
                    if row.id not in seen_ids:
                        seen_ids.add(row.id)
                        yield self._make_session_data(path, connection, row)

    def _make_session_data(self, path: Path, connection: Connection, row: SessionRow) -> SessionData:
        workers = self._index_workers(row.id, sessions.list_workers(connection, row.id))
        return SessionData(connection, row, workers, (path, row.id, row.started), self._row_cache, path)

    def _read_all(self, read: Callable[[Connection], T]) -> tuple[list[T], list[StoreError]]:
        """Call `read` on every store. Return the results, and the errors of the stores that exist."""
        results, problems = self._read_by_path(lambda _path, connection: read(connection))
        return list(results.values()), problems

    def _open_store(self, path: Path) -> AbstractContextManager[Connection]:
        return reading(path, self._checked_inodes)

    def _read_by_path(self, read: Callable[[Path, Connection], T]) -> tuple[dict[Path, T], list[StoreError]]:
        results = {}
        problems = []
        for path in self._paths:
            try:
                with reading(path, self._checked_inodes) as connection:
                    results[path] = read(path, connection)
            except StoreError as error:
                if self._strict:
                    raise
                if not isinstance(error, StoreMissing):
                    problems.append(error)
        return results, problems

    def _merge_by_session(self, read: Callable[[Connection], dict[str, T]]) -> dict[str, T]:
        results, _ = self._read_all(read)
        merged: dict[str, T] = {}
        for result in reversed(results):  # The first store is merged last, so that it wins.
            merged |= result
        return merged

    def _index_workers(self, session: str, workers: list[WorkerRow]) -> dict[int, WorkerRow]:
        """Return the workers by index, in order. A worker keeps its index for the life of the catalog.

        The index is the rank. Workers without a rank are numbered in natural order when they are first seen.
        """
        with self._lock:
            indices = self._worker_indices.setdefault(session, {})
            used_indices = set(indices.values())
            new_workers = [row for row in workers if row.name not in indices]
            for row in sorted(
                new_workers, key=lambda row: (row.rank is None, row.rank, natural_key(row.name))
            ):
                index = row.rank
                if index is None or index in used_indices:
                    index = max(used_indices, default=-1) + 1
                indices[row.name] = index
                used_indices.add(index)
            return dict(sorted((indices[row.name], row) for row in workers))


def _stamp_files(store: Path, now: float) -> Hashable | None:
    """Return the state of a store's files, or None if one of them was written too recently to tell."""
    parts: list[Hashable] = [now // _STAMP_SECONDS]
    for file in (store, store.with_name(f"{store.name}-wal")):
        try:
            status = file.stat()
        except OSError:
            continue
        if status.st_size == 0:
            continue
        if abs(now - status.st_mtime) < _FILE_TIME_RESOLUTION_SECONDS:
            return None
        parts.append((file.name, status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(parts)
