"""Stands in for hundreds of jobs, because real ones would take the cores that the server needs.

A simulated job sends the batches of a real job, over a connection of its own, and pauses as the server asks.
It saves the work that the server never sees: logging, measuring, and compressing equal tables again.
"""

import http.client
import secrets
import struct
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

import dashtrain
from benchmarks import stores
from dashtrain.core.records import Batch, Facts, Origin, Points, Record, Report
from dashtrain.recording.process import system
from dashtrain.store.catalog import Catalog
from dashtrain.store.replay import replay
from dashtrain.transport import wire
from dashtrain.transport.writers.server import MAX_SECONDS_BETWEEN_BATCHES, SECONDS_BETWEEN_BATCHES

STEP_SECONDS, SCALARS, REPORT_STEPS, LAYERS = 0.1, 20, 100, 150
NAMES = ["loss", *(f"metric/{index}" for index in range(1, SCALARS))]
STATS = dashtrain.StatsConfig(rules=dict.fromkeys(("not_learning", "memory_growth"), "off"))
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"


def value_at(step: int) -> float:
    return float(1 / (1 + step) ** 0.2)


def _deflate(data: bytes, mode: int = zlib.Z_FULL_FLUSH) -> bytes:
    """Pieces that end with a full flush can be joined into one stream."""
    stream = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    return stream.compress(data) + stream.flush(mode)


class Template:
    """The records that all jobs have in common. Its facts and system samples come from a real session."""

    def __init__(self, folder: Path) -> None:
        self.graph, (report, _) = stores.report_batches(LAYERS, range(1))
        assert isinstance(report, Report)
        self.report = report
        path = folder / f"template-{secrets.token_hex(4)}.db"
        with warnings.catch_warnings(action="ignore"), dashtrain.init(store=path, stats=STATS) as session:
            session.flush()
            time.sleep(0.2)  # The load is measured between two samples.
        with Catalog([path]).open(session.id) as stored:
            records = [record for batch in replay(stored) for record in batch.records]
        self.facts = [record for record in records if isinstance(record, Facts)]
        self.samples = [record for record in records if isinstance(record, Points)]
        self._tables = msgspec.msgpack.encode(report.tables)
        self._deflated_tables = _deflate(self._tables)

    def encode(self, batch: Batch) -> bytes:
        """Return a body that unpacks to the same batch as that of `wire.encode`."""
        mark = secrets.token_bytes(16)
        records = [
            replace(record, tables=cast(Any, msgspec.Raw(mark))) if isinstance(record, Report) else record
            for record in batch.records
        ]
        pieces = msgspec.msgpack.encode(replace(batch, records=records)).split(mark)
        packed = self._tables.join(pieces)
        deflated = self._deflated_tables.join(
            [*map(_deflate, pieces[:-1]), _deflate(pieces[-1], zlib.Z_FINISH)]
        )
        return _GZIP_HEADER + deflated + struct.pack("<II", zlib.crc32(packed), len(packed))


class Outcome(NamedTuple):
    oldest_seconds: float  # The highest age that the job's newest stored value has reached.
    retries: int


class SimulatedJob:
    """Makes the batches of one job, which takes `steps` steps from the Unix time `began` on."""

    def __init__(self, template: Template, number: int, steps: int, began: float) -> None:
        self.began = began
        self.ends_at = began + steps * STEP_SECONDS
        self.next_step = 0
        self.origin = Origin(
            secrets.token_hex(16), f"job{number}", None, None, "0", None, "host", 1, began, 0
        )
        self._template = template
        self._number = number
        self._steps = steps
        self._sequence = 0
        self._next_sample_at = began

    @property
    def has_ended(self) -> bool:
        return self.next_step == self._steps

    def make_body(self, now: float) -> bytes:
        """Return the next batch, with all that the job has logged until this Unix time."""
        end = (
            self._steps
            if now >= self.ends_at
            else min(int((now - self.began) / STEP_SECONDS), self._steps - 1)
        )
        records = [*self._make_training_records(list(range(self.next_step, end))), *self._make_samples(now)]
        follows = self._sequence or -1
        if self._sequence == 0:
            records = [*self._template.facts, *self._template.graph, *records]
        self._sequence += 1
        self.next_step = end
        batch = Batch(
            self.origin,
            self._sequence,
            records,
            "finished" if self.has_ended else "running",
            follows=follows,
            counts_hidden=self.has_ended,
            shows_finding_text=True,
        )
        return self._template.encode(batch)

    def _make_training_records(self, steps: list[int]) -> Iterator[Record]:
        times = [self.began + step * STEP_SECONDS for step in steps]
        values = list(map(value_at, steps))
        for step, logged_at in zip(steps, times, strict=True):
            if (step + self._number) % REPORT_STEPS == 0:
                yield replace(self._template.report, step=step, time=logged_at)
        if steps:
            yield from (Points("scalar", name, steps, times, values) for name in NAMES)

    def _make_samples(self, now: float) -> Iterator[Record]:
        if now < self._next_sample_at and now < self.ends_at:
            return
        is_early = now - self.began < system.EARLY_PHASE_SECONDS
        self._next_sample_at = now + (
            system.EARLY_PERIOD_SECONDS if is_early else system.LATER_PERIOD_SECONDS
        )
        for sample in self._template.samples:
            yield Points("system", sample.name, [int(now * 1000)], [now], sample.values[-1:])

    def run(self, url: str, token: str) -> Outcome:
        """Send the job's batches in real time. A batch is sent again until the server has confirmed it."""
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=10)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": wire.MEDIA_TYPE}
        retries = 0

        def ask(route: str, body: bytes | None = None) -> bytes:
            nonlocal retries
            give_up_at = time.monotonic() + 60
            while time.monotonic() < give_up_at:
                try:
                    connection.request("POST" if body else "GET", wire.API + route, body, headers)
                    response = connection.getresponse()
                    answer = response.read()
                    if response.status == 200:
                        return answer
                    assert response.status == 503, answer
                except (OSError, http.client.HTTPException):
                    connection.close()
                retries += 1
                time.sleep(SECONDS_BETWEEN_BATCHES)
            raise TimeoutError(f"The server has not answered {self.origin.session} for a minute.")

        time.sleep(max(self.began - time.time(), 0))
        ask("/batches")
        ask(f"/progress?session={self.origin.session}&worker=0&lockstep=0")
        oldest_seconds = 0.0
        while not self.has_ended:
            round_began_at = time.time()
            newest_stored_at = self.began + max(self.next_step - 1, 0) * STEP_SECONDS
            receipt = msgspec.json.decode(ask("/batches", self.make_body(round_began_at)), type=wire.Receipt)
            oldest_seconds = max(oldest_seconds, time.time() - newest_stored_at)
            time.sleep(max(min(round_began_at + obey(receipt), self.ends_at) - time.time(), 0))
        connection.close()
        return Outcome(oldest_seconds, retries)


def obey(receipt: wire.Receipt) -> float:
    """Return the seconds between two batches, as `ServerWriter` chooses them."""
    return max(SECONDS_BETWEEN_BATCHES, min(receipt.pause, MAX_SECONDS_BETWEEN_BATCHES))
