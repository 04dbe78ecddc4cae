"""The `dashtrain` command."""

import json
import math
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click_default_group import DefaultGroup

from dashtrain.errors import DashtrainError, NotFound, StoreError
from dashtrain.names import printable
from dashtrain.reader import read
from dashtrain.recording.spool import deliver_leftover, list_leftovers
from dashtrain.settings import Settings, store_path
from dashtrain.store.catalog import Catalog
from dashtrain.store.writing import StoreWriter

if TYPE_CHECKING:
    from dashtrain.web.serving import Server


class _Commands(DefaultGroup):  # type: ignore[misc]
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except DashtrainError as error:
            raise click.ClickException(str(error)) from error


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """A flag and a `DASHTRAIN_` variable for each setting. `Settings` does the checking."""
    for setting in reversed(fields(Settings)):
        command = click.option(
            f"--{setting.name.replace('_', '-')}",
            envvar=f"DASHTRAIN_{setting.name.upper()}",
            default=str(setting.default),
            metavar="TEXT" if isinstance(setting.default, str) else "NUMBER",
            show_default=True,
            help=setting.metadata["help"],
        )(command)
    return command


@click.group(cls=_Commands, default="serve", default_if_no_args=True)
@click.version_option(package_name="dashtrain")
def main() -> None:
    """See what happens inside a neural network while it trains. With no command, it serves."""


@main.command()
@click.argument("stores", nargs=-1, metavar="[STORE]...")
@_with_settings
def serve(stores: tuple[str, ...], **settings: Any) -> None:
    """Serve the dashboard over some stores (default: ./dashtrain.db)."""
    paths = [store_path(store) for store in stores] or [store_path(None)]
    server = _start(paths, Settings(**settings))
    for path in paths:
        click.echo(f"Store: {path}" + ("" if path.exists() else " (not there yet; shown when it appears)"))
    for problem in Catalog(paths).survey().problems:
        click.echo(f"Warning: {problem}", err=True)
    server.run()


@main.command()
@click.option(
    "--store",
    default="dashtrain-demo.db",
    envvar="DASHTRAIN_STORE",
    show_default=True,
    help="Where to record.",
)
@click.option(
    "--steps", default=600, type=click.IntRange(20), show_default=True, help="Steps for each network."
)
@click.option(
    "--delay", default=0.1, type=click.FloatRange(0, 60), show_default=True, help="Seconds between steps."
)
@click.option("--serve/--no-serve", "serving", default=True, help="Whether to serve the dashboard too.")
@_with_settings
def demo(store: str, steps: int, delay: float, serving: bool, **settings: Any) -> None:
    """Train three small networks on handwritten digits, and show them live."""
    if missing := [name for name in ("torch", "sklearn") if find_spec(name) is None]:
        raise DashtrainError(f"The demo needs {' and '.join(missing)}. Run: pip install torch scikit-learn")
    path = store_path(store)
    thread = None
    if serving:
        thread = threading.Thread(target=_start([path], Settings(**settings)).run, daemon=True)
        thread.start()
    from dashtrain.demo import train_all

    click.echo(f"Training three networks into {path}")
    for line in train_all(path, steps=steps, delay=delay):
        click.echo(line)
    if thread:
        click.echo("Training is done. The dashboard stays up until you press Ctrl-C.")
        try:
            while thread.is_alive():
                thread.join(0.5)  # With a timeout, or Ctrl-C would not get through on Windows.
        except KeyboardInterrupt:
            return


@main.command()
@click.argument("session", required=False)
@click.option("--store", help="The store to read (default: DASHTRAIN_STORE, then ./dashtrain.db).")
@click.option("--rules", envvar="DASHTRAIN_RULES", help="Such as dead_units=off,saturation=0.9.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def check(session: str | None, store: str | None, rules: str | None, as_json: bool) -> None:
    """Print the findings of a session (default: the latest).

    Exits with 1 if one is critical, and with 2 if the session cannot be read.
    """
    try:
        reader = read(store)
        if session is None and not len(ids := reader.sessions()["id"]):
            raise NotFound(f"{store_path(store)} holds no session yet.")
        session = ids[-1] if session is None else session
        table = reader.findings(session, rules=rules)
    except DashtrainError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)
    rows = [
        dict(zip(table, values, strict=True))
        for values in zip(*(each.tolist() for each in table.values()), strict=True)
    ]
    for row in rows:
        row["end_step"] = None if math.isnan(row["end_step"]) else int(row["end_step"])
    click.echo(json.dumps(rows, indent=2) if as_json else _as_text(session, rows))
    sys.exit(1 if "critical" in table["severity"] else 0)


def _as_text(session: str, findings: list[dict[str, Any]]) -> str:
    lines = [f"Session {session}" + ("" if findings else ": no findings.")]
    several = len({row["worker"] for row in findings}) > 1
    for row in findings:
        if row["cause"]:
            lines.append(f"  Led to {row['rule']}: {row['message']}")
        else:
            where = f" on worker {row['worker']}" if several else ""
            lines += [
                "",
                f"{row['severity'].upper()} {row['rule']}{where}",
                f"  {row['message']}",
                f"  {row['advice']}",
            ]
    return "\n".join(map(printable, lines))


@main.command()
def sync() -> None:
    """Store the records that ended jobs had to leave in the spool."""
    leftovers, failures = list(list_leftovers()), 0
    for folder, store in leftovers:
        try:
            with closing(StoreWriter(store)) as writer:
                click.echo(f"Stored {deliver_leftover(folder, writer)} batches in {store}")
        except StoreError as error:
            failures += 1
            click.echo(f"Still waiting in {folder}: {error}", err=True)
    if not leftovers:
        click.echo("Nothing is waiting.")
    sys.exit(1 if failures else 0)


def _start(stores: Sequence[Path], settings: Settings) -> "Server":
    from dashtrain.web.app import create_app
    from dashtrain.web.serving import Server

    server = Server(create_app(stores, settings), settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # So that requests under way are answered.
    click.echo(f"dashtrain is at {server.address}")
    return server
