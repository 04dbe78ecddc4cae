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
    if rows:
        execute_cells(connection, sql, list(chain.from_iterable(rows)), len(rows[0]))


def execute_cells(connection: Connection, sql: str, cells: Sequence[object], width: int) -> None:
    """The same for rows that lie end to end, which spares a tuple for each."""
    row = f"({','.join('?' * width)})"
    most = min(_MAX_ROWS, connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width)
    start = 0
    while start < len(cells):
        # Powers of two, so that a few prepared statements serve every batch.
        count = 1 << (min(most, (len(cells) - start) // width).bit_length() - 1)
        values = cells[start : start + count * width]
        connection.execute(sql.format(rows="VALUES " + ",".join([row] * count)), values)
        start += len(values)
