"""Run benchmarks, each in a process of its own, and print their figures."""

import os
import subprocess
import sys
import tempfile

import click

NAMES = (
    "reports",
    "gpu",
    "scalars",
    "many_scalars",
    "media",
    "overhead",
    "background",
    "inspection",
    "transformer_signals",
    "keras_overhead",
    "browser",
    "metrics_page",
    "tasks",
    "server",
    "sweeps",
    "workers",
    "hosted",
    "memory",
)
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "SE_OFFLINE": "true",
    "SE_AVOID_STATS": "true",
    "DO_NOT_TRACK": "1",
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option(
    "--scale", multiple=True, type=float, default=(1, 10), help="Sizes to run; 1 and 10 by default."
)
def main(names: tuple[str, ...], scale: tuple[float, ...]) -> None:
    """Run the named benchmarks, or all."""
    failed = False
    for name in names or NAMES:
        for size in scale:
            click.echo(f"\n{name}, at {size:g} times the usual size")
            with tempfile.TemporaryDirectory() as folder:
                places = dict.fromkeys(("TMPDIR", "TRACKIO_DIR", "WANDB_DIR", "DASHTRAIN_SPOOL"), folder)
                command = [sys.executable, "-m", f"benchmarks.{name}", str(size), folder]
                failed |= bool(subprocess.run(command, env=os.environ | _ENVIRONMENT | places).returncode)
    sys.exit(failed)


if __name__ == "__main__":
    main()
