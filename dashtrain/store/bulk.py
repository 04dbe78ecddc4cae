"""Runs one SQL statement over many rows at once.

`executemany` releases the GIL for every row. Beside a busy training thread, getting the GIL back can take
5 ms each time. One statement with many rows releases the GIL only once.
"""

import sqlite3
from collections.abc import Sequence
from itertools import chain

from dashtrain.store.connection import Connection

_MAX_ROWS_PER_STATEMENT = 2048
_MAX_CELLS_PER_STATEMENT = 10_240  # Preparing a statement takes about a microsecond for each cell.


def execute_rows(connection: Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    """Run `sql` as often as is needed to use all rows. In `sql`, `{rows}` stands for a VALUES list."""
    if rows:
        execute_cells(connection, sql, list(chain.from_iterable(rows)), len(rows[0]))


def execute_cells(connection: Connection, sql: str, cells: Sequence[object], width: int) -> None:
    """Do what `execute_rows` does, for a flat list with `width` cells in each row. That saves the tuples."""
    placeholders = f"({','.join('?' * width)})"
    max_cells = min(_MAX_CELLS_PER_STATEMENT, connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER))
    max_rows = min(_MAX_ROWS_PER_STATEMENT, max_cells // width)
    start = 0
    while start < len(cells):
        possible_rows = min(max_rows, (len(cells) - start) // width)
        # Round down to a power of two, so that a few prepared statements serve every batch.
        row_count = 1 << (possible_rows.bit_length() - 1)
        values = cells[start : start + row_count * width]
        connection.execute(sql.format(rows="VALUES " + ",".join([placeholders] * row_count)), values)
        start += len(values)
