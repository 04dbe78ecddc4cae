"""Train one part of the corpus, and score the diagnosis on it."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import click
import torch

from benchmarks.corpus.cases import PARTS, list_cases
from benchmarks.corpus.changes import Truth
from benchmarks.corpus.scoring import Score, score


@click.command()
@click.argument("part", type=click.Choice(PARTS))
@click.option("--seed", default=0, help="Another one gives other sizes, weights, batches and steps.")
@click.option("--keep", type=Path, help="A folder for the store. Cases that it holds are not trained again.")
def main(part: str, seed: int, keep: Path | None) -> None:
    """Print each case that is not wholly right, and the totals."""
    torch.set_num_threads(1)
    healthy: list[Score] = []
    faulty: list[Score] = []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        store = folder / "corpus.db"
        for case in list_cases(part, seed):
            if not (note := folder / f"{case.name}.json").exists():
                with contextlib.redirect_stderr(io.StringIO()):
                    note.write_text(json.dumps(case.train(store)))
            truth = (fields := json.loads(note.read_text())) and Truth(*fields)
            result = score(store, case.name, truth)
            (faulty if truth else healthy).append(result)
            if not all(result[1:]):
                trouble = (
                    "false alarm"
                    if not truth
                    else "missed"
                    if not result.is_named
                    else "late"
                    if not result.is_on_time
                    else "not first"
                )
                found = "; ".join(f"{each.rule} at {each.step} ({each.severity})" for each in result.findings)
                click.echo(
                    f"{case.name}: {trouble}. Found: {found or 'nothing'}"
                    + (f". Planted at {truth.step}" if truth else "")
                )
    click.echo(
        f"Healthy jobs that never had a warning: {sum(each.is_named for each in healthy)} of {len(healthy)}"
    )
    for index, what in enumerate(
        ("named with the right rule and layer", "with the right onset too", "given as the first finding"), 1
    ):
        click.echo(f"Faults {what}: {sum(bool(each[index]) for each in faulty)} of {len(faulty)}")


if __name__ == "__main__":
    main()
