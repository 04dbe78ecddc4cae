"""Statements over many rows at once.

`executemany` gives up the interpreter lock for every row, and beside a busy training thread each return can
take 5 ms. One statement with many rows gives it up once.
"""

import sqlite3
from collections.abc import Sequence
from itertools import chain

from dashtrain.store.connection import Connection

_MAX_ROWS = 2048


def execute_rows(connection: Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    """Run `sql`, whose `{rows}` stands for a VALUES list, until every row is used."""
    if not rows:
        return
    row = f"({','.join('?' * len(rows[0]))})"
    most = min(_MAX_ROWS, connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0]))
    start = 0
    while start < len(rows):
        # Powers of two, so that a few prepared statements serve every batch.
        count = 1 << (min(most, len(rows) - start).bit_length() - 1)
        values = tuple(chain.from_iterable(rows[start : start + count]))
        connection.execute(sql.format(rows="VALUES " + ",".join([row] * count)), values)
        start += count
