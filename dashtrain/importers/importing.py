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
from dashtrain.importers.formats import read_entries
from dashtrain.names import storable
from dashtrain.records import Batch, Facts, Origin, Points, Record, Report
from dashtrain.store.catalog import Catalog
from dashtrain.store.connection import explained
from dashtrain.store.writing import StoreWriter
from dashtrain.transport.checks import check_batch
from dashtrain.transport.client import AnyWriter

_VALUES_AT_ONCE = 20_000


@dataclass
class Outcome:
    """Of one worker.

    `count` is of its values and reports in the file, of which `known` were stored before.
    """

    origin: Origin
    earlier: dict[str, Any]  # By file, the count and the digest of what has been imported from it.
    count: int = 0
    known: int = 0
    first: float | None = None
    last: float | None = None
    digest: Any = field(default_factory=hashlib.sha256)


def import_file(source: Source, writer: AnyWriter, on_progress: Callable[[float], None]) -> list[Outcome]:
    """If the file begins with what was imported from it before, only the rest is written."""
    key, outcomes = hashlib.sha256(os.fsencode(source.path)).hexdigest()[:16], dict[str, Outcome]()
    try:
        changed = source.path.stat().st_mtime
        for batch in _batches(_surveyed(source, key, writer, outcomes), changed):
            check_batch(batch)
            on_progress(source.done / 2)
        notes = source.notes.copy()
        if new := {
            name: each
            for name, each in outcomes.items()
            if each.count > each.known or key not in each.earlier
        }:
            for batch in _batches(_unknown(source, new), changed):
                _send(writer, new[batch.origin.writer], batch.records, changed)
                on_progress(0.5 + source.done / 2)
        source.notes = notes
    except OSError as error:
        raise Unreadable(f"It cannot be read: {error.strerror}.") from error
    except BatchRefused as error:
        raise Unreadable(str(error)) from error
    for each in new.values():
        _send(
            writer,
            each,
            [Facts.of("sources", each.earlier | {key: [each.count, each.digest.hexdigest()]})],
            changed,
        )
        if isinstance(writer, StoreWriter):
            with explained(writer.place):
                Examination(each.origin).look(writer.open(), is_last=True)
    return list(outcomes.values())


def _counts(item: Value | Record) -> bool:
    return isinstance(item, Value | Report) or (isinstance(item, Points) and item.family == "scalar")


def _surveyed(source: Source, key: str, writer: AnyWriter, outcomes: dict[str, Outcome]) -> Iterator[Entry]:
    for origin, item in read_entries(source):
        own = outcomes.get(origin.writer) or outcomes.setdefault(
            origin.writer, Outcome(origin, _earlier(writer, origin))
        )
        if _counts(item):
            own.count += 1
            own.digest.update(
                repr(item).encode(errors="replace")
                if isinstance(item, Value)
                else msgspec.msgpack.encode(item)
            )
            if (mark := own.earlier.get(key)) and mark[0] == own.count and mark[1] == own.digest.hexdigest():
                own.known = own.count
            if at := getattr(item, "time", None):
                own.first, own.last = min(at, own.first or at), max(at, own.last or at)
        yield origin, item


def _earlier(writer: AnyWriter, origin: Origin) -> dict[str, Any]:
    """A server is not asked. It is sent everything again, which changes nothing that it has."""
    if isinstance(writer, StoreWriter):
        with suppress(NotFound), Catalog([writer.place]).open(origin.session) as session:
            return session.worker(origin.worker).read_facts("sources")
    return {}


def _unknown(source: Source, outcomes: dict[str, Outcome]) -> Iterator[Entry]:
    """No further than the first reading went: the file may have grown since."""
    seen = dict.fromkeys(outcomes, 0)
    for origin, item in read_entries(source):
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


def _send(writer: AnyWriter, outcome: Outcome, records: list[Record], changed: float) -> None:
    origin = replace(outcome.origin, started=outcome.origin.started or outcome.first or changed)
    append_as_newest(writer.append, Batch(origin, 0, records, "finished", updated=outcome.last or changed))


def append_as_newest(append: Callable[[Batch], int], batch: Batch) -> None:
    """For records that change nothing if they come twice, and so need no sequence of their own."""
    sequence = time.time_ns() // 1000
    while (stored := append(replace(batch, sequence=sequence))) > sequence:  # The clock was set back.
        sequence = stored + 1
