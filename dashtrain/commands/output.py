"""Text for a terminal."""

from collections.abc import Sequence
from datetime import datetime

import click

from dashtrain.names import printable


def day(seconds: float | None) -> str:
    return "" if seconds is None else f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def show_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[each.upper() for each in headings]]
    lines += [[printable("" if each is None else str(each)) for each in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
