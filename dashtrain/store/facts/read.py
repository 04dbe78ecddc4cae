"""Reads one worker's facts."""

import json
from functools import cached_property
from typing import Any

import msgspec

from dashtrain.core.inspection import Inspection
from dashtrain.core.records import Graph, Section
from dashtrain.store.diagnoses import MAX_ATTEMPTS_WITH_FINDINGS
from dashtrain.store.facts.inspections import InspectedAttempt, merge_attempts
from dashtrain.store.worker_view import WorkerView


class FactsReader(WorkerView):
    """The part of `WorkerData` that reads facts."""

    def read_facts(self, section: Section) -> dict[str, Any]:
        """Return a section from the latest attempt that stored it, or an empty dict if no attempt did."""
        facts: dict[str, Any] = json.loads(self._read_section(section))
        return facts

    def read_graph(self) -> Graph:
        """Return the model's graph, which is empty if none was stored."""
        return msgspec.json.decode(self._read_section("graph"), type=Graph)

    def _read_section(self, section: Section) -> str:
        row = self._query(
            """SELECT json FROM _facts WHERE worker = :worker AND section = :section
               AND attempt <= coalesce(:attempt, attempt) ORDER BY attempt DESC LIMIT 1""",
            section=section,
        ).fetchone()
        return str(row[0]) if row else "{}"

    def read_inspection(self) -> Inspection:
        """Return what inspection has observed in all attempts. It is empty if the job had no inspection."""
        return self._inspection

    @cached_property
    def _inspection(self) -> Inspection:
        """Every rule of inspection asks for this, so it is read only once."""
        # An attempt that has trained has a report: of its first step, or of its last parameters.
        reports = "SELECT 1 FROM _reports r WHERE r.worker = :worker AND r.step >= a.start_step"
        rows = self._query(
            f"""SELECT start_step, EXISTS ({reports} AND r.attempt = a.number),
                    EXISTS ({reports} AND r.attempt <= a.number), coalesce(json, '{{}}')
                FROM _attempts a
                LEFT JOIN _facts f ON f.worker = a.worker AND section = 'inspection' AND f.attempt = a.number
                WHERE a.worker = :worker AND number = coalesce(:attempt, number)
                ORDER BY number DESC LIMIT {MAX_ATTEMPTS_WITH_FINDINGS}"""
        ).fetchall()
        attempts = []
        for start_step, has_trained, takes_over, text in reversed(rows):
            inspection = msgspec.json.decode(text, type=Inspection)
            attempts.append(InspectedAttempt(start_step, bool(has_trained), bool(takes_over), inspection))
        return merge_attempts(attempts)

    def read_facts_stamp(self) -> object:
        """Return a cheap cache key that changes when the section "graph" or "model" is stored again."""
        return self._query(
            "SELECT rowid, length(json) FROM _facts WHERE worker = :worker AND section IN ('graph', 'model')"
        ).fetchall()
