"""Diagnoses a worker while it records, and keeps the store's cache of findings up to date.

The process that writes the worker's batches does this: the job itself, or the server that receives them.
"""

import time
import zlib
from typing import TypeAlias

import msgspec

from dashtrain.core.findings import Finding
from dashtrain.core.lru_cache import LruCache
from dashtrain.core.records import Facts, Origin, Points, Record, Report
from dashtrain.diagnosis.causes import arrange, merge_by_severity
from dashtrain.diagnosis.choices import Choices, cache_key, changed_thresholds, muted_rules
from dashtrain.diagnosis.custom.stored import read_custom_findings
from dashtrain.diagnosis.engine import Engine
from dashtrain.diagnosis.failures import FailureHandler, FailureLog
from dashtrain.diagnosis.incidents.judging import add_incidents, judge_incidents
from dashtrain.diagnosis.registry import find_rule
from dashtrain.diagnosis.team import Team, TeamEngine, select_for_worker
from dashtrain.store import diagnoses
from dashtrain.store.connection import Connection, transaction
from dashtrain.store.sessions.read import WorkerRow, list_workers
from dashtrain.store.worker_data import WorkerData

PERIOD_SECONDS = 2.0
LONGEST_PERIOD_SECONDS = 10.0
CLOSING_SECONDS = 5.0  # The time that the last update may take.
MAX_HANDOVERS = 16
_UPDATE_TIME_SHARE = 0.001  # If updates take more than this share of the time, the period gets longer.
_RESTART_TIME_SHARE = 0.002  # The share of the time for starting again after an earlier step was rewritten.
_SLICE_SECONDS = 0.1  # A resumed job's history is read in slices this long, so that commits keep their pace.
_NO_HEADLINE = (0, "")

# The engines of attempts that have ended, for the attempts that resume them. A key holds the writer of the
# attempt that ended, the progress mark of its worker, and the cache key.
Handovers: TypeAlias = LruCache[Engine]


class LiveDiagnosis:
    """The diagnosis of one attempt of one worker. It is updated from time to time while the attempt runs."""

    def __init__(
        self,
        origin: Origin,
        closing_seconds: float = CLOSING_SECONDS,
        handovers: Handovers | None = None,
        on_failure: FailureHandler | None = None,
    ) -> None:
        """With `handovers`, a resumed job continues with the engine of the attempt before it."""
        self._origin = origin
        self._closing_seconds = closing_seconds
        self._handovers = handovers
        self._on_failure = on_failure or FailureLog()
        self._lowest_step = origin.start_step  # The lowest that this attempt has written or superseded.

        self._engine: Engine | None = None
        self._engine_started_at = time.monotonic()
        self._engine_seconds = 0.0  # The time that updates with the present engine have taken.
        self._next_update_at = self._engine_started_at + PERIOD_SECONDS
        self._updated_at = self._engine_started_at
        # Each job's first wait differs, so that jobs that start together are not always due together.
        self._share_of_min_period = zlib.crc32(origin.writer.encode()) / 2**32
        self._is_stale = False  # Whether a step that the engine has seen was written again.
        self._is_behind = False  # Whether the engine is still reading the history.
        self._has_failed = False
        self._saved = "[]", _NO_HEADLINE

        self._team_engine = TeamEngine(self._on_failure)
        self._team_findings: list[Finding] = []
        self._next_team_update_at = 0.0
        self._has_incident_news = False

    def invalidate_if_rewritten(self, records: list[Record]) -> None:
        """Mark the diagnosis as stale if these records change steps that it has seen already."""
        cursor = self._engine.cursor if self._engine else -1
        if holds_incidents(records):
            self._has_incident_news = True
        for record in records:
            if isinstance(record, Report):
                step = record.step
            elif isinstance(record, Points) and record.family != "system" and record.steps:
                step = min(record.list_job_steps())
            elif isinstance(record, Points) and record.job_steps:
                step = 0  # Earlier values get other steps.
            else:
                continue
            if step <= cursor:
                self._is_stale = True
            self._lowest_step = min(self._lowest_step, step)

    def is_due(self, *, is_last: bool, min_period_seconds: float = 0.0) -> bool:
        """Return whether it is time for an update. `min_period_seconds` delays no urgent update."""
        if self._has_failed:
            return False
        is_urgent = is_last or self._is_behind or self._has_incident_news
        return is_urgent or time.monotonic() >= max(
            self._next_update_at, self._updated_at + self._share_of_min_period * min_period_seconds
        )

    def update(self, connection: Connection, *, is_last: bool) -> list[Finding] | None:
        """Update the diagnosis and the store's cache, and return the arranged findings.

        Return None if there is nothing to diagnose yet, or if a long history is still being read.
        """
        started_at = time.monotonic()
        if self._is_stale and self._can_afford_restart(started_at, is_last):
            self._engine = None
            self._engine_started_at = started_at
            self._engine_seconds = 0.0
            self._is_stale = False
        try:
            return self._diagnose(connection, is_last)
        except Exception as error:
            # Trouble with the store passes. Any other error would come again at every update.
            self._has_failed = not isinstance(error, connection.OperationalError)
            raise
        finally:
            seconds = time.monotonic() - started_at
            self._engine_seconds += seconds
            period = min(max(seconds / _UPDATE_TIME_SHARE, PERIOD_SECONDS), LONGEST_PERIOD_SECONDS)
            self._next_update_at = started_at + seconds + period
            self._updated_at = started_at
            self._share_of_min_period = 1.0

    def _can_afford_restart(self, now: float, is_last: bool) -> bool:
        if is_last:
            return self._engine_seconds < self._closing_seconds / 2
        return self._engine_seconds < _RESTART_TIME_SHARE * (now - self._engine_started_at)

    def _diagnose(self, connection: Connection, is_last: bool) -> list[Finding] | None:
        workers = list_workers(connection, self._origin.session)
        row = next((worker for worker in workers if worker.name == self._origin.worker), None)
        if row is None:
            return None
        data = WorkerData(connection, row)
        choices = data.read_facts("rules")
        incidents = self._judge_incidents(connection, workers, choices, is_last)
        # A bug or a crash can be seen before the first step is complete.
        if row.last_step is None and not incidents and not data.read_inspection().observations:
            return None
        last_step = -1 if row.last_step is None else row.last_step
        progress_mark = data.read_progress_mark()
        if self._engine is None:
            self._engine = self._create_engine(connection, choices)
        engine = self._engine
        if is_last:
            self._is_behind = not engine.advance(data, last_step, self._closing_seconds)
        else:  # The newest step may still change.
            self._is_behind = not engine.advance(data, last_step - 1, _SLICE_SECONDS)
        if self._is_behind:  # A job that is ending cannot wait for its history to be read.
            return incidents if any(finding.is_serious for finding in incidents) else None

        built_in = engine.findings(data)
        own = arrange([*built_in, *read_custom_findings(connection, row)], muted_rules(choices))
        self._update_team_findings(connection, workers, choices, is_last)
        findings = add_incidents(merge_by_severity(own, self._team_findings), incidents)

        for_headline = findings
        if is_last and self._origin.rank and all(worker.status != "running" for worker in workers):
            # Rank 0 compares the workers, but it may have ended before the others' records were stored.
            for_headline = merge_by_severity(findings, self._compare_workers(connection, workers, choices))
        headline = (for_headline[0].severity_level, for_headline[0].rule) if for_headline else _NO_HEADLINE

        # If a rule has failed, the cache stays incomplete, so that a reader tries that rule again.
        is_complete = is_last and not self._is_stale and not engine.has_failed_rules
        if len(workers) > 1 or self._origin.rank is not None:
            is_complete = is_complete and not any(map(_waits_for_other_workers, built_in))
        text = msgspec.json.encode(built_in).decode()
        if is_last or (text, headline) != self._saved or data.read_diagnosis() is None:
            complete_at = progress_mark if is_complete else None
            with transaction(connection):
                diagnoses.write_diagnosis(
                    connection, row.key, row.attempt, cache_key(choices), text, headline, complete_at
                )
            self._saved = text, headline
        if is_complete and self._handovers is not None and not any(map(_is_about_one_attempt, built_in)):
            self._handovers.put((self._origin.writer, progress_mark, cache_key(choices)), engine)
        return findings

    def _judge_incidents(
        self, connection: Connection, workers: list[WorkerRow], choices: Choices, is_last: bool
    ) -> list[Finding]:
        """The first rank that still runs does this at every update, and any other one only as it ends."""
        has_news = self._has_incident_news
        self._has_incident_news = False
        own_rank = self._origin.rank or 0
        is_first = not any(
            row.status == "running" and row.rank is not None and row.rank < own_rank for row in workers
        )
        if not (is_first or is_last or (has_news and _has_ending(connection, workers, self._origin.worker))):
            return []
        # This worker is alive, even if it was suspended and has not yet stored a heartbeat since.
        workers = [
            row._replace(status="running")
            if row.name == self._origin.worker and row.status == "lost"
            else row
            for row in workers
        ]
        return judge_incidents(connection, self._origin.session, workers, muted_rules(choices))

    def _create_engine(self, connection: Connection, choices: Choices) -> Engine:
        """Return the engine of the previous attempt if none of its steps has changed, or else a new one."""
        if self._handovers is not None:
            previous = diagnoses.read_previous_attempt(connection, self._origin.writer)
            if previous:
                key = previous.writer, previous.progress_mark, cache_key(choices)
                engine = self._handovers.get(key)
                self._handovers.forget(key)
                if engine and engine.cursor < self._lowest_step:
                    engine.on_failure = self._on_failure
                    return engine
        return Engine(changed_thresholds(choices), self._on_failure)

    def _update_team_findings(
        self, connection: Connection, workers: list[WorkerRow], choices: Choices, is_last: bool
    ) -> None:
        """Only rank 0 compares the workers. The longer that takes, the less often it is done."""
        if self._origin.rank or not (is_last or time.monotonic() >= self._next_team_update_at):
            return
        cpu_time_before = time.thread_time()
        self._team_findings = self._compare_workers(connection, workers, choices)
        cpu_seconds = time.thread_time() - cpu_time_before
        self._next_team_update_at = time.monotonic() + cpu_seconds / _UPDATE_TIME_SHARE

    def _compare_workers(
        self, connection: Connection, workers: list[WorkerRow], choices: Choices
    ) -> list[Finding]:
        by_rank = sorted(workers, key=lambda row: (row.rank is None, row.rank))
        team_findings = self._team_engine.findings(Team(connection, by_rank), choices)
        return select_for_worker(self._origin.worker, team_findings)


def holds_incidents(records: list[Record]) -> bool:
    return any(isinstance(record, Facts) and record.section == "incidents" for record in records)


def _has_ending(connection: Connection, workers: list[WorkerRow], worker: str) -> bool:
    row = next(row for row in workers if row.name == worker)
    return bool(WorkerData(connection, row).read_facts("incidents").get("endings"))


def _waits_for_other_workers(finding: Finding) -> bool:
    rule = find_rule(finding)
    return rule is not None and rule.waits_for_other_workers(finding)


def _is_about_one_attempt(finding: Finding) -> bool:
    rule = find_rule(finding)
    return rule is not None and rule.is_about_one_attempt
