"""Puts a recording of the demo into a store, so that the dashboard can show it without torch.

The recording holds the batches that a job would send, because every later release must accept those, whatever
its store looks like. It holds no findings: the rules make them when it is restored.
`scripts/record_demo.py` makes the recording.
"""

import lzma
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from dashtrain.core.records import Batch, Points, Record, Report, Spans
from dashtrain.core.spans import SPAN
from dashtrain.diagnosis.live import LiveDiagnosis
from dashtrain.transport import wire
from dashtrain.transport.writers import writer_for

RECORDING = Path(__file__).with_name("demo.msgpack.xz")


def restore(store: Path) -> None:
    """Write the recording into a new store as if the training had just ended, and diagnose it."""
    batches = move_to(read_batches(RECORDING), end=time.time())
    with closing(writer_for(store)) as writer:
        for batch in batches:
            writer.append(batch)
        for origin in {batch.origin for batch in batches}:  # A job does this at its end too.
            writer.take_findings(partial(LiveDiagnosis(origin).update, is_last=True))


def read_batches(file: Path) -> list[Batch]:
    """Read a recording. Each batch passes the same checks as one that reaches a server."""
    packed_batches = msgspec.msgpack.decode(lzma.decompress(file.read_bytes()), type=list[msgspec.Raw])
    return [wire.decode(bytes(packed)).batch for packed in packed_batches]


def move_to(batches: Sequence[Batch], *, end: float) -> list[Batch]:
    """Move all times by whole seconds, so that the last session ends just before the Unix time `end`."""
    seconds = int((end - max(_find_end(batch) for batch in batches)) // 1)
    return [
        replace(
            batch,
            origin=replace(batch.origin, started=batch.origin.started + seconds),
            updated=_find_end(batch) + seconds,
            records=[_move_record(record, seconds) for record in batch.records],
        )
        for batch in batches
    ]


def _find_end(batch: Batch) -> float:
    assert batch.updated is not None, "A batch that is copied from a store has this time."
    return batch.updated


def _move_record(record: Record, seconds: int) -> Record:
    match record:
        case Report():
            return replace(record, time=record.time + seconds)
        case Points():
            steps = record.steps
            if record.family == "system":  # Their steps are Unix times in milliseconds.
                steps = [step + 1000 * seconds for step in steps]
            return replace(record, steps=steps, times=[each + seconds for each in record.times])
        case Spans():
            spans = np.frombuffer(record.packed, SPAN).copy()
            spans["start"] += seconds
            return replace(record, packed=spans.tobytes())
        case _:  # The recording has no other record with a time.
            return record
