"""`dashtrain check`."""

import json
import math
import sys
from typing import Any

import click

from dashtrain.commands.options import store_option
from dashtrain.errors import DashtrainError, NotFound
from dashtrain.names import printable
from dashtrain.reader import read
from dashtrain.transport.address import locate


@click.command()
@click.argument("session", required=False)
@store_option
@click.option("--rules", envvar="DASHTRAIN_RULES", help="Such as dead_units=off,saturation=0.9.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def check(session: str | None, store: str | None, rules: str | None, as_json: bool) -> None:
    """Print the findings of a session (default: the latest).

    Exits with 1 if one is critical, and with 2 if the session cannot be read.
    """
    try:
        reader = read(store)
        if session is None and not len(ids := reader.sessions()["id"]):
            raise NotFound(f"{locate(store)} holds no session yet.")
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
