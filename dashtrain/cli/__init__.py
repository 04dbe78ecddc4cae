"""The `dashtrain` command. The modules of this package define its subcommands."""

from importlib import import_module
from typing import Any

import click
from click_default_group import DefaultGroup

from dashtrain.cli.output import escape_unwritable_characters
from dashtrain.errors import DashtrainError

# For each command, its module in this package and its function. Only the module of the command that runs is
# imported, because every job of `dashtrain run` pays for this start.
_COMMANDS = {
    "backup": ("maintenance", "backup"),
    "check": ("verdicts", "check"),
    "demo": ("serving", "demo"),
    "diff": ("diffing", "diff"),
    "doctor": ("examining", "doctor"),
    "export": ("reading", "export"),
    "import": ("importing", "import_logs"),
    "list": ("reading", "list_sessions"),
    "prune": ("maintenance", "prune"),
    "report": ("reading", "report"),
    "run": ("running", "run"),
    "serve": ("serving", "serve"),
    "sync": ("syncing", "sync"),
    "token": ("tokens", "token"),
}


class _CommandGroup(DefaultGroup):  # type: ignore[misc]
    """Loads commands, prepares the output streams, and prints a `DashtrainError` without a traceback."""

    def list_commands(self, context: click.Context | None) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> Any:
        module, function = _COMMANDS.get(name, _COMMANDS[self.default_cmd_name])
        self.add_command(getattr(import_module(f"{__name__}.{module}"), function))
        return super().get_command(context, name)

    def main(self, *arguments: Any, **options: Any) -> Any:
        escape_unwritable_characters()
        return super().main(*arguments, **options)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except DashtrainError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_CommandGroup, default="serve", default_if_no_args=True)
@click.version_option(package_name="dashtrain")
def main() -> None:
    """See what happens inside a neural network while it trains.

    Without a command, dashtrain serves the dashboard.
    """
