"""Tries out what a store needs from a file system, on a store of its own."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from dashtrain.errors import StoreError
from dashtrain.store.connection import explaining_errors, open_for_writing, transaction

SQLITE_VERSION = sqlite3.sqlite_version
# Within one process, SQLite keeps its own list of locks. So only a second process tests the file system.
_SECOND_PROCESS = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
try:
    print(connection.execute("SELECT count(*) FROM trial").fetchone()[0])
    connection.execute("BEGIN IMMEDIATE")
    print("free")
except sqlite3.OperationalError as error:
    print("locked" if error.sqlite_errorname == "SQLITE_BUSY" else error)
"""


class Trial(NamedTuple):
    """What a file system has done for a store."""

    uses_wal: bool
    shares_commits: bool  # Another process has read what this one had committed.
    holds_locks: bool  # Another process could not write during this one's transaction.


def try_out(path: Path) -> Trial:
    """Create a store at `path`, and use it from two processes. Raises `StoreError` if that fails."""
    with explaining_errors(path), closing(open_for_writing(path, timeout=0)) as connection:
        (journal,) = connection.execute("PRAGMA journal_mode").fetchone()
        connection.execute("CREATE TABLE trial AS SELECT 1")
        with transaction(connection):
            lines = _ask_second_process(path)
    if lines[-1:] not in (["locked"], ["free"]):
        raise StoreError(
            f"A second process cannot use a store here ({' '.join(lines)}). Choose another disk."
        )
    return Trial(journal == "wal", shares_commits=lines[0] == "1", holds_locks=lines[-1] == "locked")


def _ask_second_process(path: Path) -> list[str]:
    process = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _SECOND_PROCESS, path],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return process.stdout.splitlines() + process.stderr.splitlines()[-1:]
