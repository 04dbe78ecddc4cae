"""Reads findings: from the store's cache where that is up to date, and otherwise from the history."""

import math
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

import msgspec

from dashtrain.core.findings import Finding
from dashtrain.core.lru_cache import JOB_IDLE_SECONDS, LruCache
from dashtrain.diagnosis.causes import arrange, merge_by_severity
from dashtrain.diagnosis.choices import (
    Choices,
    cache_key,
    changed_thresholds,
    muted_rules,
    unknown_rule_error,
)
from dashtrain.diagnosis.custom.stored import list_custom_rules, read_custom_findings
from dashtrain.diagnosis.engine import Engine
from dashtrain.diagnosis.failures import FailureLog
from dashtrain.diagnosis.incidents.judging import add_incidents, judge_incidents
from dashtrain.diagnosis.registry import built_in_rules
from dashtrain.diagnosis.team import Team, TeamEngine, select_for_worker
from dashtrain.store.catalog import SessionData
from dashtrain.store.spans.read import Timings
from dashtrain.store.worker_data import WorkerData

SLICE_SECONDS = 0.5  # With `may_lag`, one call reads the history for this long.
TEAM_LAG_SECONDS = 3.0
_MAX_KEPT_ENGINES = 64


class WorkerFindings(NamedTuple):
    """The findings of one worker."""

    findings: list[Finding]
    behind_at: int | None = None  # The step that the engine has reached, if it is still reading the history.


class _SharedEngine(NamedTuple):
    engine: Engine
    lock: threading.Lock


class _TeamResult(NamedTuple):
    engine: TeamEngine
    findings: list[Finding]
    revision: int
    computed_at: float


class FindingsCache:
    """Gives the findings of sessions, and keeps what it has computed. Threads can share one instance.

    `choices` override the choices that each job has recorded.

    With `may_lag`, every call returns quickly. A running job's cached findings are used, although they are a
    few seconds old. A long history without cached findings is read a little further at each call.
    """

    def __init__(self, choices: Choices, *, may_lag: bool = False) -> None:
        self.unfinished_calls = 0  # Counts the calls that returned before the history was read to its end.
        self._choices = choices
        self._may_lag = may_lag
        self._failure_log = FailureLog()
        self._engines: LruCache[_SharedEngine] = LruCache(_MAX_KEPT_ENGINES, JOB_IDLE_SECONDS)
        self._team_results: LruCache[_TeamResult] = LruCache(_MAX_KEPT_ENGINES, JOB_IDLE_SECONDS)

    def of_session(self, session: SessionData) -> list[Finding]:
        """Return the findings of all workers. Raise `ArgumentError` if a choice names an unknown rule."""
        self._check_rule_names(session)
        team_findings = self._compare_workers(session, None)
        findings = []
        for row in session.workers.values():
            own = self._read_own(session, session.worker(row.name, whole=False)).findings
            from_team = [finding for finding in team_findings if finding.worker == row.name]
            findings += merge_by_severity(own, from_team)
        return add_incidents(findings, self._judge_incidents(session))

    def of_worker(self, session: SessionData, worker: str) -> WorkerFindings:
        """Return a worker's own findings, and those about other workers that matter to it."""
        own = self._read_own(session, session.worker(worker, whole=False))
        from_team = select_for_worker(worker, self._compare_workers(session, None))
        findings = merge_by_severity(own.findings, from_team)
        return own._replace(findings=add_incidents(findings, self._judge_incidents(session)))

    def of_team(self, session: SessionData, timings: Timings | None = None) -> list[Finding]:
        """Return the crashes and hangs, and the findings of the rules that compare workers.

        `timings` must cover all steps.
        """
        return [*self._judge_incidents(session), *self._compare_workers(session, timings)]

    def _judge_incidents(self, session: SessionData) -> list[Finding]:
        muted = muted_rules(session.worker().read_facts("rules") | self._choices)
        return judge_incidents(session.connection, session.row.id, list(session.workers.values()), muted)

    def _compare_workers(self, session: SessionData, timings: Timings | None) -> list[Finding]:
        revision = session.read_revisions().training
        now = time.monotonic()
        earlier = self._team_results.get(session.identity)
        if earlier:
            may_lag = self._may_lag and session.row.status == "running"
            if earlier.revision == revision or (may_lag and now < earlier.computed_at + TEAM_LAG_SECONDS):
                return earlier.findings
        engine = earlier.engine if earlier else TeamEngine(self._failure_log)
        choices = session.worker().read_facts("rules") | self._choices
        findings = engine.findings(Team(session.connection, list(session.workers.values()), timings), choices)
        self._team_results.put(session.identity, _TeamResult(engine, findings, revision, now))
        return findings

    def _check_rule_names(self, session: SessionData) -> None:
        other_names = self._choices.keys() - built_in_rules().keys()
        if not other_names:
            return
        custom_names: set[str] = set()
        for row in session.workers.values():
            custom_names |= list_custom_rules(session.connection, row)
        if unknown_names := other_names - custom_names:
            raise unknown_rule_error(min(unknown_names), [*built_in_rules(), *custom_names])

    def _read_own(self, session: SessionData, data: WorkerData) -> WorkerFindings:
        """Return the findings of one worker, without those of the rules that compare workers."""
        choices = data.read_facts("rules") | self._choices
        built_in = self._read_built_in(session, data, choices)
        custom = read_custom_findings(session.connection, data.worker)
        return built_in._replace(findings=arrange([*built_in.findings, *custom], muted_rules(choices)))

    def _read_built_in(self, session: SessionData, data: WorkerData, choices: Choices) -> WorkerFindings:
        """Return the findings of the built-in rules, which are not arranged yet."""
        row = data.worker
        is_live = self._may_lag and row.status == "running"
        cached = data.read_diagnosis()
        cached_findings = None
        if cached and cached.key == cache_key(choices):
            cached_findings = msgspec.json.decode(cached.json, type=list[Finding])
            if cached.is_complete or is_live:
                return WorkerFindings(cached_findings)

        until = -1 if row.last_step is None else row.last_step
        if is_live:
            # The newest step of a running job may still change, so an engine that is kept stays behind it.
            until -= 1
        progress_mark = None if is_live else data.read_progress_mark()
        engine, lock = self._get_engine((session.identity, row.key, row.attempt, progress_mark), choices)
        with lock:
            is_done = engine.advance(data, until, SLICE_SECONDS if self._may_lag else math.inf)
            findings = engine.findings(data)
            if is_done:
                return WorkerFindings(findings)
            self.unfinished_calls += 1
            return WorkerFindings(findings if cached_findings is None else cached_findings, engine.cursor)

    def _get_engine(self, key: Hashable, choices: Choices) -> _SharedEngine:
        shared = self._engines.get(key)
        if shared is None:
            engine = Engine(changed_thresholds(choices), self._failure_log)
            shared = _SharedEngine(engine, threading.Lock())
            self._engines.put(key, shared)
        return shared
