"""One file into a store. It is read twice, so that a fault anywhere in it leaves the store as it was."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from dashtrain.diagnosis.examination import Examination
from dashtrain.errors import BatchRefused, NotFound, Unreadable
from dashtrain.importers.entries import Entry, Source, Value
from dashtrain.importers.formats import open_log
from dashtrain.names import storable
from dashtrain.records import MAX_STEP, Batch, Facts, Origin, Points, Record, Report
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import explained
from dashtrain.store.writing import StoreWriter
from dashtrain.transport.checks import check_batch
from dashtrain.transport.client import AnyWriter

_VALUES_AT_ONCE = 20_000
_LATEST = "latest"  # Among a worker's sources, the writer of its latest attempt.
_GONE_BACK = "values are of a step that had been passed; of two at one step, the later counts"


@dataclass
class Outcome:
    """Of one worker. The file has `count` values and reports, of which `known` were stored before."""

    origin: Origin
    sources: dict[str, Any]  # By file, the count and the digest of what has been imported, and its writer.
    count: int = 0
    known: int = 0
    first: float | None = None
    last: float | None = None
    digest: Any = field(default_factory=hashlib.sha256)
    passed: dict[str, tuple[int, int]] = field(default_factory=dict)  # By scalar, the range of its steps.


class Importer:
    """Takes files in the order in which they were written."""

    def __init__(self, writer: AnyWriter) -> None:
        self._writer = writer
        self._sources: dict[str, dict[str, Any]] = {}  # By the writer of a worker's first attempt.

    def take(self, source: Source, on_progress: Callable[[float], None]) -> list[Outcome]:
        """If the file begins with what was imported from it before, only the rest is written."""
        key, outcomes = _hashed(os.fsencode(source.path)), dict[str, Outcome]()
        try:
            changed, read = source.path.stat().st_mtime, open_log(source)
            for batch in _batches(self._surveyed(read(), source, key, outcomes), changed):
                check_batch(batch)
                on_progress(source.done / 2)
            new = {
                name: each
                for name, each in outcomes.items()
                if each.count > each.known or key not in each.sources
            }
            for each in new.values():
                _choose_attempt(each, source, key)
            notes = source.notes.copy()
            for batch in _batches(_unknown(read(), new), changed) if new else ():
                self._send(new[batch.origin.writer], batch.records, changed)
                on_progress(0.5 + source.done / 2)
            source.notes = notes
        except OSError as error:
            raise Unreadable(f"It cannot be read: {error.strerror}.") from error
        except BatchRefused as error:
            raise Unreadable(str(error)) from error
        for each in new.values():
            each.sources[key] = [each.count, each.digest.hexdigest(), each.origin.writer]
            each.origin = replace(each.origin, writer=each.sources[_LATEST])
            self._send(each, [Facts.of("sources", each.sources)], changed)
            if isinstance(self._writer, StoreWriter):
                with explained(self._writer.place):
                    Examination(each.origin).look(self._writer.open(), is_last=True)
        return list(outcomes.values())

    def _surveyed(
        self, entries: Iterator[Entry], source: Source, key: str, outcomes: dict[str, Outcome]
    ) -> Iterator[Entry]:
        for origin, item in entries:
            if (own := outcomes.get(origin.writer)) is None:
                own = outcomes[origin.writer] = Outcome(origin, self._sources_of(origin))
            if _counts(item):
                own.count += 1
                own.digest.update(
                    repr(item).encode(errors="replace")
                    if isinstance(item, Value)
                    else msgspec.msgpack.encode(item)
                )
                if (
                    (mark := own.sources.get(key))
                    and mark[0] == own.count
                    and mark[1] == own.digest.hexdigest()
                ):
                    own.known = own.count
                if at := getattr(item, "time", None):
                    own.first, own.last = min(at, own.first or at), max(at, own.last or at)
            if isinstance(item, Value):
                low, high = own.passed.get(item.name, (MAX_STEP + 1, -1))
                own.passed[item.name] = min(low, item.step), max(high, item.step)
                if low <= item.step <= high:
                    source.notes[_GONE_BACK] += 1
            yield origin, item

    def _sources_of(self, origin: Origin) -> dict[str, Any]:
        """A server is not asked. It is sent everything again, which changes nothing that it has."""
        if origin.writer not in self._sources:
            self._sources[origin.writer] = found = {_LATEST: origin.writer}
            if isinstance(self._writer, StoreWriter):
                with suppress(NotFound), Catalog([self._writer.place]).open(origin.session) as session:
                    found |= session.worker(origin.worker).read_facts("sources")
        return self._sources[origin.writer]

    def _send(self, outcome: Outcome, records: list[Record], changed: float) -> None:
        origin = replace(outcome.origin, started=outcome.origin.started or outcome.first or changed)
        batch = Batch(origin, 0, records, "finished", updated=outcome.last or changed)
        append_as_newest(self._writer.append, batch)


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _counts(item: Value | Record) -> bool:
    return isinstance(item, Value | Report) or (isinstance(item, Points) and item.family == "scalar")


def _choose_attempt(outcome: Outcome, source: Source, key: str) -> None:
    """What a file takes back leaves the charts, and stays stored as an earlier attempt."""
    mark, writer, start = outcome.sources.get(key), outcome.sources[_LATEST], None
    if mark is None:
        start = source.resumes_at
    elif source.is_whole and mark[0] and not outcome.known:
        start = 0
        source.notes["file was written anew; what it held before is kept as an earlier attempt"] = 1
    else:
        writer = mark[2]
    if start is not None:
        writer = outcome.sources[_LATEST] = _hashed(f"{writer} {key}".encode())
    outcome.origin = replace(outcome.origin, writer=writer, start_step=start or outcome.origin.start_step)


def _unknown(entries: Iterator[Entry], outcomes: dict[str, Outcome]) -> Iterator[Entry]:
    """No further than the first reading went: the file may have grown since."""
    seen = dict.fromkeys(outcomes, 0)
    for origin, item in entries:
        if own := outcomes.get(origin.writer):
            seen[origin.writer] += _counts(item)
            if isinstance(item, Facts) or own.known < seen[origin.writer] <= own.count:
                yield origin, item


def _batches(entries: Iterator[Entry], changed: float) -> Iterator[Batch]:
    """A value that has no time of its own gets that of the file's last change."""
    held: dict[str, tuple[Origin, dict[object, Record]]] = {}
    size = 0
    for origin, item in entries:
        records = (held.get(origin.writer) or held.setdefault(origin.writer, (origin, {})))[1]
        if isinstance(item, Value):
            points = records.get(item.name) or records.setdefault(
                item.name, Points("scalar", storable(item.name))
            )
            assert isinstance(points, Points)
            points.steps.append(item.step)
            points.times.append(changed if item.time is None else item.time)
            points.values.append(item.value)
        else:
            records[(item.section,) if isinstance(item, Facts) else size] = item
        size += 1 + (sum(len(each.cells) for each in item.tables) // 8 if isinstance(item, Report) else 0)
        if size >= _VALUES_AT_ONCE:
            yield from (Batch(origin, 0, list(records.values())) for origin, records in held.values())
            held, size = {}, 0
    yield from (Batch(origin, 0, list(records.values())) for origin, records in held.values())


def append_as_newest(append: Callable[[Batch], int], batch: Batch) -> None:
    """For records that change nothing if they come twice, and so need no sequence of their own."""
    sequence = time.time_ns() // 1000
    while (stored := append(replace(batch, sequence=sequence))) > sequence:  # The clock was set back.
        sequence = stored + 1
