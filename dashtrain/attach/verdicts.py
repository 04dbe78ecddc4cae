"""Reads the verdict on a session and words it, for the end of `dashtrain run` and for `dashtrain check`."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from dashtrain.attach.environment import ListedSession
from dashtrain.core.names import escape_for_sqlite, make_printable
from dashtrain.diagnosis.choices import parse_choices
from dashtrain.diagnosis.coverage import Coverage
from dashtrain.diagnosis.coverage_wording import describe_clean_result
from dashtrain.diagnosis.incidents.evidence import format_stacks
from dashtrain.diagnosis.wording import find_source_line
from dashtrain.errors import DashtrainError, NotFound
from dashtrain.query.tables.from_stores import Question
from dashtrain.reader import open_source, read
from dashtrain.settings import is_url

MAX_PRINTED_SESSIONS = 20


def format_verdicts(sessions: Sequence[ListedSession], dashboard_url: str | None = None) -> str:
    """Return the verdicts on the sessions of a job, and how to see them."""
    lines = []
    if len(sessions) > MAX_PRINTED_SESSIONS:
        lines += ["", f"dashtrain: these are the last {MAX_PRINTED_SESSIONS} of {len(sessions)} sessions."]
    for store, session, name in sessions[-MAX_PRINTED_SESSIONS:]:
        lines += ["", *_format_verdict(store, session, name)]
    lines.append("")
    for store in dict.fromkeys(session.store for session in sessions):
        lines.append(_say_how_to_open(dashboard_url or store))
    return "\n".join(map(make_printable, lines))


def _format_verdict(store: str, session: str, name: str | None) -> list[str]:
    rules = os.environ.get("DASHTRAIN_RULES")
    try:
        findings = read_findings(store, session, rules)
        coverage = read_coverage(store, session, rules)
    except DashtrainError as error:
        return [f"dashtrain: the verdict on session {session} cannot be read. {error}"]
    title = session if name is None else f"{name} ({session})"
    heading, *details = format_findings(title, findings, coverage)
    return [f"dashtrain: {heading}", *details]


def _say_how_to_open(store: str) -> str:
    if is_url(store):
        return f"The dashboard is at {store}"
    if not Path(store).exists():
        return f"{store} could not be written. When it can be, store the records with: dashtrain sync"
    return f"To open the dashboard, run: dashtrain serve {shlex.quote(store)}"


def read_findings(store: str | None, session: str, rules: str | None) -> list[dict[str, Any]]:
    table = read(store).findings(session, rules=rules)
    columns = [column.tolist() for column in table.values()]
    findings = [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]
    for finding in findings:
        finding["end_step"] = step_or_none(finding["end_step"])
    return findings


def read_coverage(store: str | None, session: str, rules: str | None) -> Coverage | None:
    """Return None if the store is a server that is too old to say which checks ran."""
    question = Question(escape_for_sqlite(session), rules=parse_choices(rules))
    try:
        return msgspec.convert(open_source(store).record("coverage", question), Coverage)
    except NotFound:
        return None


def describe_clean_session(session: str, coverage: Coverage | None) -> str:
    if coverage is None:
        return f"Session {session}: the server has found nothing."
    verdict = describe_clean_result(coverage)
    return f"Session {session}: {verdict[0].lower()}{verdict[1:]}"


def format_findings(session: str, findings: list[dict[str, Any]], coverage: Coverage | None) -> list[str]:
    if not findings:
        return [describe_clean_session(session, coverage)]
    lines = [f"Session {session}"]
    has_several_workers = len({finding["worker"] for finding in findings}) > 1
    for finding in findings:
        if finding["cause"]:
            lines.append(f"  Led to {finding['rule']}: {finding['message']}")
            lines += _format_source(finding)
            if finding["evidence"].get("signal"):  # A worker that was ended shows where it was waiting.
                lines += [f"    {line}" for line in format_stacks(finding["evidence"], is_brief=True)]
            continue
        heading = f"{finding['severity'].upper()} {finding['rule']}"
        if has_several_workers:
            heading += f" on worker {finding['worker']}"
        lines += ["", heading, f"  {finding['message']}", *_format_source(finding)]
        if finding["advice"]:
            lines.append(f"  {finding['advice']}")
        lines += [f"  {line}" for line in format_stacks(finding["evidence"])]
    return lines


def _format_source(finding: dict[str, Any]) -> list[str]:
    source = find_source_line(finding["evidence"])
    return [f"    {source.file}:{source.line} | {source.code}"] if source else []


def step_or_none(step: float) -> int | None:
    """Convert a step from a column of floats, in which NaN means that there is no step."""
    return None if math.isnan(step) else int(step)
