"""The commands that read a store: `dashtrain list`, `export` and `report`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
from click.core import ParameterSource

from dashtrain.attach.verdicts import step_or_none
from dashtrain.cli.options import store_option
from dashtrain.cli.output import STANDARD_OUTPUT, format_time, open_output, progress_bar, show_table
from dashtrain.cli.verdicts import find_latest_session
from dashtrain.errors import ArgumentError
from dashtrain.query.tables.columns import Table, length, objects
from dashtrain.query.tables.export import as_csv, as_json_lines, columns_of, parts, questions
from dashtrain.query.tables.from_stores import WORKER_TABLES, Question, find_among
from dashtrain.query.tables.media_files import MediaFiles
from dashtrain.reader import open_source, read
from dashtrain.settings import store_path

MEDIA_INDEX = "media.csv"


@click.command("list")
@store_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
def list_sessions(store: str | None, as_json: bool) -> None:
    """List the sessions, oldest first."""
    table = read(store).sessions()
    if as_json:
        # JSON's escapes are ASCII, so they mean the same in every code page.
        click.echo("".join(as_json_lines(list(table), [table], ensure_ascii=True)), nl=False)
        return
    table["last_step"] = objects(map(step_or_none, table["last_step"]))
    table["started"] = objects(map(format_time, table["started"]))
    table["tags"] = objects(map(", ".join, table["tags"]))
    headings = ("id", "name", "project", "status", "last_step", "workers", "started", "tags")
    columns = [table[heading] for heading in headings]
    show_table(headings, list(zip(*columns, strict=True)))


@click.command()
@click.argument("sessions", nargs=-1, metavar="[SESSION]...")
@store_option
@click.option(
    "--table",
    type=click.Choice([*WORKER_TABLES, "spans", "findings", "workers"]),
    default="scalars",
    show_default=True,
    help="The table to export.",
)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["csv", "jsonl"]),
    help="The default is jsonl if the name of the output ends in json or jsonl, and otherwise csv.",
)
@click.option(
    "-o",
    "--output",
    default=STANDARD_OUTPUT,
    type=click.Path(dir_okay=False, allow_dash=True),
    help="The file to write. The default is standard output.",
)
@click.option(
    "--media",
    "media_folder",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help=f"Write the logged media as files into this folder, and their table as {MEDIA_INDEX}.",
)
def export(
    sessions: Sequence[str],
    store: str | None,
    table: str,
    file_format: str | None,
    output: str,
    media_folder: Path | None,
) -> None:
    """Write a table as CSV or JSON Lines, or the media as files.

    The output has every stored row of all workers. A SESSION is an id or a name, and the default is all
    sessions.
    """
    if media_folder is not None:
        is_table_chosen = click.get_current_context().get_parameter_source("table") != ParameterSource.DEFAULT
        if is_table_chosen and table != "media":
            raise ArgumentError(f"--media exports the table media. Export {table} with a second command.")
        table = "media"
        media_folder = media_folder.expanduser()
    source = open_source(store)
    session_table = source.table("sessions", Question())
    last_steps = dict(zip(session_table["id"], np.nan_to_num(session_table["last_step"]), strict=True))
    names = dict(zip(session_table["id"], session_table["name"], strict=True))
    session_ids = list(names)
    if sessions:
        session_ids = [
            find_among(session, session_table["id"], session_table["name"]) for session in sessions
        ]
    queries: list[Question] = []
    for session_id in session_ids:
        queries += questions(source, table, Question(session_id))

    columns = columns_of(table)
    read_parts: Callable[[Question, str], Iterator[Table]] = partial(parts, source, table)
    if media_folder is not None:
        files = MediaFiles(source, media_folder)
        columns = (*columns, "file")
        read_parts = files.write
        if output == STANDARD_OUTPUT:
            output = str(media_folder / (f"media.{file_format}" if file_format else MEDIA_INDEX))

    def read_pages(set_progress: Callable[[float], None]) -> Iterator[Table]:
        for finished_queries, query in enumerate(queries):
            total_rows = source.record("size", query).get(table)
            written_rows = 0
            for page in read_parts(query, names[query.session]):
                yield page
                written_rows += length(page)
                if total_rows:
                    fraction = written_rows / total_rows
                else:  # The store does not count the rows of this table, so the steps give an estimate.
                    fraction = _highest_step(page) / (last_steps[query.session] + 1)
                set_progress((finished_queries + min(fraction, 1)) / len(queries))
        set_progress(1)

    if file_format is None:
        file_format = "jsonl" if output.lower().endswith(("json", "jsonl")) else "csv"
    format_pages = as_json_lines if file_format == "jsonl" else as_csv
    writes_to_terminal = output == STANDARD_OUTPUT and sys.stdout.isatty()
    with (
        open_output(output, store) as file,
        progress_bar(table, shown=not writes_to_terminal) as set_progress,
    ):
        for text in format_pages(columns, read_pages(set_progress)):
            file.write(text.encode())
    if media_folder is not None:
        click.echo(f"Wrote {files.count:,} media to {media_folder}. {output} lists them.", err=True)


@click.command()
@click.argument("session", required=False)
@store_option
@click.option(
    "-o",
    "--output",
    default="report.html",
    show_default=True,
    type=click.Path(dir_okay=False),
    help="The file to write.",
)
@click.option("--worker", help="The worker to show. The default is the first worker.")
@click.option(
    "--language",
    type=click.Choice(["en", "de", "ja", "ko", "ru", "zh"]),
    default="en",
    show_default=True,
    help="The language of the report.",
)
def report(session: str | None, store: str | None, output: str, worker: str | None, language: str) -> None:
    """Write a session's findings and charts to an HTML file.

    The file can be opened without a server. SESSION is an id or a name, and the default is the latest
    session.
    """
    from dashtrain.dashboard.report import render_report

    path = store_path(store)
    if session is None:
        session = find_latest_session(store)
    page = render_report(path, session, worker=worker, language=language)
    with open_output(output, store) as file:
        file.write(page.encode())
    click.echo(f"Wrote {output}. It holds the session's config and its host's name.", err=True)


def _highest_step(page: Table) -> float:
    return float(np.nanmax(page["step"], initial=0)) if "step" in page else 0.0
