"""Several stores seen as one list of sessions."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dashtrain.errors import NotFound, StoreError, StoreMissing
from dashtrain.names import natural_key, storable
from dashtrain.store import sessions
from dashtrain.store.connection import Connection, reading
from dashtrain.store.sessions import Pulse, Revisions, SessionRow, WorkerRow
from dashtrain.store.worker_data import WorkerData

T = TypeVar("T")


@dataclass(frozen=True)
class Survey:
    """A cheap look at every store. Equal surveys mean an equal list of sessions."""

    paths: tuple[Path, ...]
    pulses: tuple[Pulse, ...]
    problems: tuple[str, ...]  # One per store that cannot be read. One that does not exist yet is no problem.

    @property
    def newest(self) -> str | None:
        """The id of the session that started last."""
        started = [(pulse.newest_started, pulse.newest) for pulse in self.pulses if pulse.newest]
        return max(started)[1] if started else None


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

    def list_sessions(self) -> list[SessionRow]:
        """Oldest first, from the stores that can be read."""
        lists, _ = self._ask_each(sessions.list_sessions)
        by_id = {row.id: row for rows in reversed(lists) for row in rows}
        return sorted(by_id.values(), key=lambda row: (row.started, row.id))

    def survey(self) -> Survey:
        pulses, problems = self._ask_each(sessions.read_pulse)
        return Survey(self._paths, tuple(pulses), tuple(map(str, problems)))

    @contextmanager
    def open(self, session: str) -> Iterator[SessionData]:
        for path in self._paths:
            row = None
            try:
                with reading(path) as connection:
                    if row := sessions.find_session(connection, storable(session)):
                        yield self._session(connection, row)
                        return
            except StoreError:
                if row:  # Trouble with the session's own store is the caller's to hear.
                    raise
        raise NotFound(f"There is no session {session!r}. Pick one from the list of sessions.")

    def each_session(self) -> Iterator[SessionData]:
        """Store by store, each opened once. A session is valid until the next is asked for."""
        seen: set[str] = set()
        for path in self._paths:
            with suppress(StoreError), reading(path) as connection:
                for row in sessions.list_sessions(connection):
                    if row.id not in seen:
                        seen.add(row.id)
                        yield self._session(connection, row)

    def _session(self, connection: Connection, row: SessionRow) -> SessionData:
        return SessionData(connection, row, self._indexed(row.id, sessions.list_workers(connection, row.id)))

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
