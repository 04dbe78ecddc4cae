"""Several stores seen as one list of sessions."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dashtrain.errors import NotFound, StoreError, StoreMissing
from dashtrain.names import natural_key, storable
from dashtrain.store import sessions
from dashtrain.store.connection import Connection, reading
from dashtrain.store.sessions import Revisions, SessionRow, WorkerRow
from dashtrain.store.worker_data import WorkerData

T = TypeVar("T")


@dataclass(frozen=True)
class Listing:
    sessions: list[SessionRow]  # Oldest first.
    problems: list[StoreError]  # One per store that cannot be read. A missing store is no problem.


@dataclass(frozen=True)
class SessionData:
    """One session at one moment. Valid inside `Catalog.open`."""

    connection: Connection
    row: SessionRow
    workers: dict[int, WorkerRow]  # By index, in order.

    def read_revisions(self) -> Revisions:
        return sessions.read_revisions(self.connection, self.row.id)

    def worker(self, worker: str | int | None = None, attempt: int | None = None) -> WorkerData:
        """By name, else by index; the first by default."""
        if worker is None:
            found = list(self.workers.values())
        else:
            found = [row for row in self.workers.values() if row.name == worker]
            found += [row for index, row in self.workers.items() if str(index) == str(worker)]
        if not found:
            names = ", ".join(repr(row.name) for row in list(self.workers.values())[:10])
            raise NotFound(f"Session {self.row.id!r} has no worker {worker!r}. Pick one of {names}.")
        if attempt is not None and attempt not in range(found[0].attempt + 1):
            raise NotFound(f"There is no attempt {attempt!r}. Pick one from 0 to {found[0].attempt}.")
        return WorkerData(self.connection, found[0], None if attempt is None else int(attempt))


class Catalog:
    """Safe to share between threads, and holds no file open. The first store wins on a repeated id."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = tuple(dict.fromkeys(paths))
        self._lock = threading.Lock()
        self._indices: dict[str, dict[str, int]] = {}

    @property
    def paths(self) -> tuple[Path, ...]:
        return self._paths

    def attach(self, path: Path) -> None:
        with self._lock:
            self._paths = tuple(dict.fromkeys((*self._paths, path)))

    def detach(self, path: Path) -> None:
        with self._lock:
            self._paths = tuple(each for each in self._paths if each != path)

    def list_sessions(self) -> Listing:
        lists, problems = self._ask_each(sessions.list_sessions)
        by_id = {row.id: row for rows in reversed(lists) for row in rows}
        return Listing(sorted(by_id.values(), key=lambda row: (row.started, row.id)), problems)

    def find_newest(self) -> str | None:
        """The id of the session that started last."""
        found = [each for each in self._ask_each(sessions.find_newest)[0] if each]
        return max(found)[1] if found else None

    @contextmanager
    def open(self, session: str) -> Iterator[SessionData]:
        for path in self._paths:
            row = None
            try:
                with reading(path) as connection:
                    if row := sessions.find_session(connection, storable(session)):
                        workers = self._indexed(row.id, sessions.list_workers(connection, row.id))
                        yield SessionData(connection, row, workers)
                        return
            except StoreError:
                if row:  # Trouble with the session's own store is the caller's to hear.
                    raise
        raise NotFound(f"There is no session {session!r}. Pick one from the list of sessions.")

    def _ask_each(self, ask: Callable[[Connection], T]) -> tuple[list[T], list[StoreError]]:
        answers, problems = [], []
        for path in self._paths:
            try:
                with reading(path) as connection:
                    answers.append(ask(connection))
            except StoreMissing:
                continue
            except StoreError as error:
                problems.append(error)
        return answers, problems

    def _indexed(self, session: str, workers: list[WorkerRow]) -> dict[int, WorkerRow]:
        """The index is the rank. Workers without one are numbered in natural order as they are first seen."""
        with self._lock:
            indices = self._indices.setdefault(session, {})
            taken = set(indices.values())
            new = [row for row in workers if row.name not in indices]
            for row in sorted(new, key=lambda row: (row.rank is None, row.rank, natural_key(row.name))):
                index = row.rank
                if index is None or index in taken:
                    index = max(taken, default=-1) + 1
                indices[row.name] = index
                taken.add(index)
            return dict(sorted((indices[row.name], row) for row in workers))
