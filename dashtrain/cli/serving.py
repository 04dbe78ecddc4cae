"""The commands that serve the dashboard: `dashtrain serve` and `demo`."""

import gc
import logging
import os
import signal
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dashtrain.cli.options import with_settings
from dashtrain.errors import DashtrainError
from dashtrain.server.heap import use_single_heap
from dashtrain.settings import Settings, store_path
from dashtrain.store.catalog import Catalog

if TYPE_CHECKING:
    from dashtrain.dashboard.serving import Server

_MIN_TYPO_SIMILARITY = 0.8
_INTERRUPT_POLL_SECONDS = 0.5


@click.command()
@click.argument("stores", nargs=-1, metavar="[STORE]...")
@with_settings
def serve(stores: tuple[str, ...], **settings: Any) -> None:
    """Serve the dashboard for one or more stores.

    The default STORE is DASHTRAIN_STORE, or else ./dashtrain.db.
    """
    use_single_heap()
    if stores:
        _warn_of_mistyped_command(stores[0])
        paths = [store_path(store) for store in stores]
    else:
        paths = [store_path(None)]
    server = create_server(paths, Settings(**settings))
    for path in paths:
        remark = "" if path.exists() else " (not there yet; shown when it appears)"
        click.echo(f"Store: {path}{remark}")
    for problem in Catalog(paths).survey().problems:
        click.echo(f"Warning: {problem}", err=True)
    gc.freeze()  # Otherwise each full collection walks through all imported modules, which takes 0.1 s.
    server.run()


@click.command()
@click.option(
    "--store",
    default="dashtrain-demo.db",
    envvar="DASHTRAIN_STORE",
    show_default=True,
    help="The store file to record into.",
)
@click.option(
    "--steps",
    default=600,
    type=click.IntRange(20),
    show_default=True,
    help="The number of training steps per network.",
)
@click.option(
    "--delay",
    default=0.1,
    type=click.FloatRange(0, 60),
    show_default=True,
    help="The pause between two steps, in seconds.",
)
@click.option("--serve/--no-serve", "serves", default=True, help="Whether to serve the dashboard too.")
@click.option(
    "--recorded",
    is_flag=True,
    help="Train nothing, and open a recording of the demo in the browser. This needs no torch.",
)
@with_settings
def demo(store: str, steps: int, delay: float, serves: bool, recorded: bool, **settings: Any) -> None:
    """Train four small networks, and show them live.

    The networks learn to read the handwritten digits that come with scikit-learn.
    """
    if recorded:
        _refuse_training_options()
        _show_recording(Settings(**settings))
        return
    missing_modules = [name for name in ("torch", "sklearn") if find_spec(name) is None]
    if missing_modules:
        raise DashtrainError(
            f"The demo needs {' and '.join(missing_modules)}. Run: pip install torch scikit-learn\n"
            "To see a recording of it without them, run: dashtrain demo --recorded"
        )
    path = store_path(store)
    server_thread = None
    if serves:
        server = create_server([path], Settings(**settings))
        server_thread = threading.Thread(target=server.run, daemon=True)
        server_thread.start()
    from dashtrain.cli.demo import train_all  # This imports torch, so it comes after the server's start.

    click.echo(f"Training four networks into {path}")
    for line in train_all(path, steps=steps, delay=delay):
        click.echo(line)
    if server_thread:
        click.echo("Training is done. The dashboard stays up until you press Ctrl-C.")
        wait_for_interrupt(server_thread)


def _refuse_training_options() -> None:
    context = click.get_current_context()
    for name, flag in {
        "store": "--store",
        "steps": "--steps",
        "delay": "--delay",
        "serves": "--no-serve",
    }.items():
        if context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--recorded trains nothing and keeps no store, so leave out {flag}.")


def _show_recording(settings: Settings) -> None:
    """Serve the recording from a temporary store, which is deleted when the server ends."""
    from dashtrain.cli.recorded_demo import restore

    with tempfile.TemporaryDirectory(prefix="dashtrain-demo-", ignore_cleanup_errors=True) as folder:
        store = Path(folder).resolve() / "demo.db"
        restore(store)
        server = create_server([store], settings)
        click.echo(
            "It shows a recording of four trainings, of which three have a problem. End it with Ctrl-C."
        )
        # Without a display, Python would start a text browser in this terminal.
        if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            threading.Thread(target=webbrowser.open, args=(server.url,), daemon=True).start()
        server.run()


def wait_for_interrupt(server_thread: threading.Thread) -> None:
    with suppress(KeyboardInterrupt):
        while server_thread.is_alive():
            server_thread.join(_INTERRUPT_POLL_SECONDS)  # Without a timeout, Windows ignores Ctrl-C.


def _warn_of_mistyped_command(store: str) -> None:
    """Warn if a store's name looks like a command. `serve` is the default, so it receives such typos."""
    if Path(store).exists():
        return
    commands = getattr(click.get_current_context().find_root().command, "commands", [])
    if matches := get_close_matches(store, commands, n=1, cutoff=_MIN_TYPO_SIMILARITY):
        click.echo(f"Warning: {store} is taken for a store. Did you mean `dashtrain {matches[0]}`?", err=True)


def create_server(stores: Sequence[Path], settings: Settings, *, echo_to_errors: bool = False) -> "Server":
    """Open the port, print how to reach and sign in to the server, and return it. It does not run yet."""
    from dashtrain.dashboard.app import create_app
    from dashtrain.dashboard.serving import Server
    from dashtrain.server.middleware import REQUEST_LOG

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger(REQUEST_LOG).setLevel(logging.INFO)
    app = create_app(stores, settings)
    server = Server(app, settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # A normal exit lets running requests finish.
    click.echo(f"dashtrain is at {server.url}", err=echo_to_errors)
    if settings.needs_sign_in:
        if token := app._keys.create_first_token():
            click.echo(f"Sign in with this admin token, which is shown only now: {token}", err=echo_to_errors)
    elif not settings.is_private:
        click.echo(
            "Warning: sign-in is off. Whoever reaches this address can see and change everything.", err=True
        )
    return server
