"""Diagnosing the job from the writer thread, and keeping the store's cache of findings up to date."""

import time

import msgspec

from dashtrain.diagnosis.diagnoser import Diagnoser
from dashtrain.diagnosis.findings import Finding
from dashtrain.diagnosis.team import seen_from, team_findings, together
from dashtrain.diagnosis.verdicts import cache_key, finished
from dashtrain.errors import StoreError
from dashtrain.recording.announcer import Announcer
from dashtrain.recording.delivery import Delivery
from dashtrain.records import Origin, Points, Record, Report
from dashtrain.rules import Choices, changed_thresholds
from dashtrain.store import diagnoses
from dashtrain.store.connection import Connection, explained, transaction
from dashtrain.store.sessions import WorkerRow, list_workers
from dashtrain.store.worker_data import WorkerData

PERIOD_SECONDS, LONGEST_PERIOD_SECONDS = 2.0, 10.0
_LOOKING_SHARE = 0.001  # Of the time. It lengthens the period.
_SLICE_SECONDS = 0.1  # At a time, so that commits keep their pace while a resumed job's history is read.
_CLOSING_SECONDS = 5.0
_REWRITE_SHARE = 0.002  # Of the time, for starting again because an earlier step was written anew.


class Examiner:
    def __init__(self, origin: Origin, delivery: Delivery, choices: Choices, announcer: Announcer) -> None:
        self._origin, self._delivery, self._choices, self._announcer = origin, delivery, choices, announcer
        self._diagnoser = Diagnoser(changed_thresholds(choices))
        self._began = time.monotonic()
        self._next_look = self._began + PERIOD_SECONDS
        self._spent = 0.0  # On the present diagnoser.
        self._is_stale = self._is_behind = self._has_failed = False
        self._saved = "[]", (0, "")
        self._team: list[Finding] = []
        self._next_team_look = 0.0

    def note(self, records: list[Record]) -> None:
        """Of what is being stored."""
        cursor = self._diagnoser.cursor
        for each in records:
            if isinstance(each, Report):
                self._is_stale |= each.step <= cursor
            elif isinstance(each, Points) and each.family != "system" and each.steps:
                self._is_stale |= min(each.steps) <= cursor

    def look(self, *, is_last: bool) -> None:
        """Does nothing if it is not yet time, or while the store has trouble."""
        now = time.monotonic()
        if (
            self._has_failed
            or not self._delivery.caught_up
            or not (is_last or self._is_behind or now >= self._next_look)
        ):
            return
        affordable = _CLOSING_SECONDS / 2 if is_last else _REWRITE_SHARE * (now - self._began)
        if self._is_stale and self._spent < affordable:
            self._diagnoser = Diagnoser(changed_thresholds(self._choices))
            self._began, self._spent, self._is_stale = now, 0.0, False
        try:
            with self._delivery.busy, explained(self._delivery.store.path):
                if connection := self._delivery.store.connection:
                    self._look(connection, is_last)
        except StoreError:  # Delivery meets the same trouble, and reports it.
            pass
        except Exception:
            self._has_failed = True  # It would fail again at every look.
            raise
        spent = time.monotonic() - now
        self._spent += spent
        self._next_look = (
            now + spent + min(max(spent / _LOOKING_SHARE, PERIOD_SECONDS), LONGEST_PERIOD_SECONDS)
        )

    def _look(self, connection: Connection, is_last: bool) -> None:
        workers = list_workers(connection, self._origin.session)
        row = next((each for each in workers if each.name == self._origin.worker), None)
        if row is None or row.last_step is None:
            return
        data = WorkerData(connection, row)
        mark = data.read_progress_mark()
        until, seconds = (row.last_step, _CLOSING_SECONDS) if is_last else (row.last_step - 1, _SLICE_SECONDS)
        self._is_behind = not self._diagnoser.advance(data, until, seconds)
        if self._is_behind:
            return
        raw = self._diagnoser.findings(data)
        findings, text = finished(raw, row.name, self._choices), msgspec.json.encode(raw).decode()
        findings = together(findings, self._look_at_team(connection, workers, is_last))
        self._announcer.tell(findings, is_last=is_last)
        headline = (findings[0].rank, findings[0].rule) if findings else (0, "")
        if is_last or (text, headline) != self._saved or data.read_diagnosis() is None:
            with transaction(connection):
                diagnoses.write_diagnosis(
                    connection,
                    row.key,
                    row.attempt,
                    cache_key(self._choices),
                    text,
                    headline,
                    mark if is_last and not self._is_stale else None,
                )
            self._saved = text, headline

    def _look_at_team(self, connection: Connection, workers: list[WorkerRow], is_last: bool) -> list[Finding]:
        """Left to the first rank, and the rarer the more workers there are."""
        if not self._origin.rank and (is_last or time.monotonic() >= self._next_team_look):
            began = time.thread_time()
            ranked = sorted(workers, key=lambda row: (row.rank is None, row.rank))
            self._team = seen_from(self._origin.worker, team_findings(connection, ranked, self._choices))
            self._next_team_look = time.monotonic() + (time.thread_time() - began) / _LOOKING_SHARE
        return self._team
