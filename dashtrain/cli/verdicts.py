"""The verdict in the console: the command `dashtrain check`, and the end of `dashtrain run`."""

import json
import sys
import textwrap
from collections.abc import Sequence

import click

from dashtrain.attach.environment import ListedSession
from dashtrain.attach.verdicts import (
    describe_clean_session,
    format_findings,
    format_verdicts,
    read_coverage,
    read_findings,
)
from dashtrain.cli.options import store_option
from dashtrain.core.names import make_printable
from dashtrain.diagnosis.coverage import Coverage
from dashtrain.diagnosis.coverage_wording import count_checks, group_by_reason
from dashtrain.errors import DashtrainError, NotFound
from dashtrain.reader import read
from dashtrain.transport.address import locate

_EXIT_CRITICAL_FINDING = 1
_EXIT_UNREADABLE = 2
_LINE_WIDTH = 100


@click.command()
@click.argument("session", required=False)
@store_option
@click.option(
    "--rules",
    envvar="DASHTRAIN_RULES",
    help="Switch rules off or change their thresholds, as in dead_units=off,saturation=0.9.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as a JSON list.")
def check(session: str | None, store: str | None, rules: str | None, as_json: bool) -> None:
    """Print the findings of a session, and which checks could not run.

    SESSION is an id or a name, and the default is the latest session. The exit code is 1 if a finding is
    critical, and 2 if the session cannot be read.
    """
    try:
        if session is None:
            session = find_latest_session(store)
        findings = read_findings(store, session, rules)
        coverage = read_coverage(store, session, rules)
    except DashtrainError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(_EXIT_UNREADABLE)
    if as_json:
        click.echo(json.dumps(findings, indent=2))
        if not findings and coverage and not coverage.has_judged_training:
            click.echo(make_printable(describe_clean_session(session, coverage)), err=True)
    else:
        lines = format_findings(session, findings, coverage) + _format_coverage(coverage)
        click.echo("\n".join(map(make_printable, lines)))
    is_critical = any(finding["severity"] == "critical" for finding in findings)
    sys.exit(_EXIT_CRITICAL_FINDING if is_critical else 0)


def print_verdicts(sessions: Sequence[ListedSession], dashboard_url: str | None = None) -> None:
    """Print the verdicts on the sessions of a job, and how to see them. Standard output is the job's."""
    click.echo(format_verdicts(sessions, dashboard_url), err=True)


def _format_coverage(coverage: Coverage | None) -> list[str]:
    if coverage is None:
        return ["", "The server runs an older dashtrain, which does not say which checks ran."]
    rules_by_reason = group_by_reason(coverage)
    lines = ["", count_checks(coverage) + (" These did not:" if rules_by_reason else "")]
    for reason, rules in rules_by_reason.items():
        text = f"{', '.join(rules)}: {reason}"
        lines += textwrap.wrap(text, _LINE_WIDTH, initial_indent="  ", subsequent_indent="    ")
    return lines


def find_latest_session(store: str | None) -> str:
    session_ids = read(store).sessions()["id"]
    if len(session_ids) == 0:
        raise NotFound(f"{locate(store)} holds no session yet.")
    return str(session_ids[-1])
