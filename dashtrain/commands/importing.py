"""`dashtrain import`."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from dashtrain.commands.options import store_option
from dashtrain.commands.output import progress
from dashtrain.errors import DashtrainError, NotALog, Unreadable
from dashtrain.importers.formats import find_files
from dashtrain.importers.importing import Importer
from dashtrain.names import printable
from dashtrain.transport.address import locate
from dashtrain.transport.client import writer_for


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
@store_option
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where a table leaves it open."
)
def import_logs(paths: Sequence[Path], store: str | None, decimal: str | None) -> None:
    """Import logs of TensorBoard, DL4J, Hugging Face, Lightning or Keras. Run it again to add what is new.

    Exits with 1 if a file cannot be read. Nothing of that file is imported.
    """
    sources, taken, others, failures = find_files(paths, decimal), 0, 0, 0
    with closing(writer_for(locate(store))) as writer:
        importer = Importer(writer)
        for source in sources:
            try:
                with progress(
                    printable(source.path.name)[:40], shown=source.path.stat().st_size > 2**20
                ) as reach:
                    outcomes = importer.take(source, reach)
            except Unreadable as error:
                if isinstance(error, NotALog) and not source.is_named:
                    others += 1
                else:
                    failures += 1
                    click.echo(printable(f"{source.path}: not imported. {error}"), err=True)
                continue
            taken += 1
            if not outcomes:
                click.echo(printable(f"{source.path}: no scalars or histograms yet"))
            for each in outcomes:
                added = f"{each.count - each.known:,} records" if each.count > each.known else "nothing new"
                click.echo(printable(f"{source.path}: {added} for {each.origin.name or each.origin.session}"))
            for note, count in sorted(source.notes.items()):
                click.echo(printable(f"  {count:,} {note}"))
    if others:
        click.echo(f"{others:,} other files were passed over. Name one to be told why.")
    if not taken and not failures:
        raise DashtrainError("No log was found there.")
    sys.exit(1 if failures else 0)
