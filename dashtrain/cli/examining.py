"""The command `dashtrain doctor`, which checks this installation."""

import sys
import time
from contextlib import closing

import click

from dashtrain.cli.options import store_option
from dashtrain.doctor import report
from dashtrain.doctor.examination import Options, examine

DEFAULT_TIMEOUT_SECONDS = 45
MAX_TIMEOUT_SECONDS = 3600


@click.command()
@store_option
@click.option("--device", help="The device to check: cpu, cuda, cuda:1 or mps. The default is a GPU, if any.")
@click.option("--host", help="The dashboard's host, if you serve it with --host.")
@click.option("--port", help="The dashboard's port, if you serve it with --port.", metavar="NUMBER")
@click.option(
    "--timeout",
    default=DEFAULT_TIMEOUT_SECONDS,
    type=click.IntRange(1, MAX_TIMEOUT_SECONDS),
    show_default=True,
    help="The seconds after which one check counts as hung.",
)
def doctor(store: str | None, device: str | None, host: str | None, port: str | None, timeout: int) -> None:
    """Check this installation, and print a report.

    The checks cover the store, the server, the kernels, and training on your device. They do not change your
    store. The report holds no token, so you can paste it into a bug report. The exit status is 1 if a check
    fails.
    """
    start = time.monotonic()
    click.echo(f"{report.describe_installation()}\n")
    results = []
    with closing(examine(Options(store, host, port, device, timeout))) as checks:
        for title, result in checks:
            click.echo(report.format_result(title, result))
            results.append(result)
    click.echo(f"\n{report.format_summary(results, time.monotonic() - start)}")
    sys.exit(int(any(result.status == "failed" for result in results)))
