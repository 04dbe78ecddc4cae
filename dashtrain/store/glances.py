"""Reads a few rows of a store that is being written, cheaply enough for every poll of every viewer.

Opening a store costs ten times as much as such a read, because SQLite parses the schema. But an ordinary
connection that stays open holds the `-wal` and `-shm` files, and a store that replaced this one would inherit
them. Jobs and servers move each commit into the store's own file at once. So the connection that is kept here
reads only that file: it takes no lock, and no other program can notice it.
"""

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from dashtrain.errors import StoreError
from dashtrain.store.connection import Connection, connect_unchecked, on_network_file_system

T = TypeVar("T")

KEEP_SECONDS = 10.0  # A connection is closed at this age, whether it is in use or not.


class Glances:
    """Reads one file, which has proved to be a store. Threads may share it.

    A commit that begins during a read can spoil the result. So use it only to tell whether anything is new.
    """

    def __init__(self, path: Path, inode: int) -> None:
        self.inode = inode
        self._path = path
        self._wal = Path(f"{path}-wal")
        # Windows cannot move an open file, and a network file system may serve old data to it.
        self._may_keep_open = os.name == "posix" and not on_network_file_system(path)
        self._lock = threading.Lock()
        self._kept: Connection | None = None

    def read(self, read_rows: Callable[[Connection], T]) -> T:
        """Return the function's result. Raises `StoreError` if the file is locked, replaced or unreadable."""
        try:
            if self._path.stat().st_ino != self.inode:
                raise StoreError(f"{self._path} has been replaced.")
            if self._may_keep_open and not self._has_commits_in_log():
                with self._lock, suppress(sqlite3.DatabaseError):
                    return self._read_file_alone(read_rows)
            with closing(connect_unchecked(self._path, "mode=rw")) as connection:
                return read_rows(connection)
        except (OSError, sqlite3.DatabaseError) as error:
            raise StoreError(f"{self._path} cannot be read now ({error}).") from error

    def _has_commits_in_log(self) -> bool:
        try:
            return self._wal.stat().st_size > 0
        except FileNotFoundError:
            return False

    def _read_file_alone(self, read_rows: Callable[[Connection], T]) -> T:
        if self._kept is None:
            self._kept = connect_unchecked(self._path, "immutable=1")
            timer = threading.Timer(KEEP_SECONDS, self._close, [self._kept])
            timer.name = "dashtrain-glance"
            timer.daemon = True
            timer.start()
            # SQLite would take the growth of the file for damage. With this, only reading a new page fails.
            self._kept.execute("PRAGMA writable_schema = ON")
        try:
            self._kept.execute("PRAGMA shrink_memory")  # This forgets the pages that were read last time.
            return read_rows(self._kept)
        except sqlite3.DatabaseError:
            self._kept.close()
            self._kept = None
            raise

    def _close(self, connection: Connection) -> None:
        with self._lock:
            connection.close()
            if self._kept is connection:
                self._kept = None
