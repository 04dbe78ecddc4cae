"""Declares the range of each field that a server or an import accepts.

Each struct here mirrors one in `core/records.py`, and lists the fields that have a range. The ranges are not
declared on the records themselves, because msgspec applies them whenever it decodes, and only then. A job
decodes its spool, and must still deliver the rest of a batch that has one value out of range. An import
builds its records without decoding them, and must be checked all the same.
"""

import sys
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from dashtrain.core.media import MAX_CAPTION
from dashtrain.core.records import (
    MAX_CHUNK_LINES,
    MAX_COLUMNS,
    MAX_KIND_LENGTH,
    MAX_KINDS_PER_REPORT,
    MAX_LINE_CHARACTERS,
    MAX_STEP,
)
from dashtrain.errors import BatchRefused, TooLarge

MAX_NAME_LENGTH = 2000  # A job's own limit is lower, but it applies before characters are escaped.
MAX_RECORDS = 100_000
MAX_UNIX_TIME = 2e11  # This is in the year 8307.
MAX_DURATION_SECONDS = 1e9

Count = Annotated[int, Meta(ge=0, le=MAX_STEP)]  # A step has this range too.
UnixTime = Annotated[float, Meta(ge=-MAX_UNIX_TIME, le=MAX_UNIX_TIME)]
Duration = Annotated[float, Meta(ge=0, le=MAX_DURATION_SECONDS)]
Rate = Annotated[float, Meta(ge=0, le=1e30)]
Sample = Annotated[float, Meta(gt=-1e100, lt=1e100)]
NonEmptyText = Annotated[str, Meta(min_length=1)]


class OriginLimits(Struct):
    writer: NonEmptyText
    session: NonEmptyText
    worker: NonEmptyText
    rank: Count | None
    process: Count
    started: UnixTime
    start_step: Count


class BatchLimits(Struct):
    origin: OriginLimits
    sequence: Count
    last_step: Count | None
    dropped: Count
    updated: UnixTime | None
    media_budget: Count | None


class PointsLimits(Struct):
    """The limits of a logged scalar, whose values may be anything, including NaN and infinity."""

    name: NonEmptyText
    steps: list[Count]
    times: list[UnixTime]
    job_steps: dict[Count, Count] | None


class SampleLimits(PointsLimits):
    """The limits of a series that dashtrain measures itself, whose values must be finite."""

    values: list[Sample]


class LayoutLimits(Struct):
    names: Annotated[tuple[str, ...], Meta(min_length=1)]
    shapes: tuple[tuple[Count, ...], ...]
    columns: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_COLUMNS)]


class TableLimits(Struct):
    kind: Annotated[str, Meta(min_length=1, max_length=MAX_KIND_LENGTH)]


class ReportLimits(Struct):
    step: Count
    time: UnixTime
    tables: Annotated[list[TableLimits], Meta(max_length=MAX_KINDS_PER_REPORT)]
    cost: Duration
    runtime: Duration | None
    examples: Count | None
    examples_per_second: Rate | None
    steps_per_second: Rate | None


class TimingBlockLimits(Struct):
    first_step: Count
    last_step: Count
    examples: Count
    empty: Count


_LineText = Annotated[str, Meta(max_length=MAX_LINE_CHARACTERS)]
_ConsoleLine = tuple[UnixTime, Literal["stdout", "stderr"], Count | None, _LineText]


class ConsoleLimits(Struct):
    number: Count
    first_line: Count
    lines: Annotated[list[_ConsoleLine], Meta(max_length=MAX_CHUNK_LINES)]
    drops: tuple[Count, Count] | None


_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class DetailsLimits(Struct):
    caption: Annotated[str, Meta(max_length=MAX_CAPTION)]
    width: Count | None
    height: Count | None
    seconds: Duration | None
    nonfinite: Count
    stretched_from: tuple[_Finite, _Finite] | None
    left_out: Count


class ContentLimits(Struct):
    details: DetailsLimits


class BlobLimits(Struct):
    name: NonEmptyText
    step: Count
    time: UnixTime
    content: ContentLimits
    index: Count
    version: Count
    job_step: Count | None


def check_ranges(value: Struct, limits: type[Struct], where: str) -> None:
    """Raise `BatchRefused` if a field of `value` is out of range. `where` names `value` in the message."""
    try:
        msgspec.convert(value, limits, from_attributes=True)
    except msgspec.ValidationError as error:
        raise make_refusal(where, error) from error


def check_names(names: Sequence[str]) -> None:
    """Raise `TooLarge` if a name is too long, and `BatchRefused` if one holds a NUL character.

    The length is not a `Meta` range, because a limit on size must be answered with the HTTP status 413.
    """
    if max(map(len, names), default=0) > MAX_NAME_LENGTH:
        raise TooLarge(f"A name's length is over the limit of {MAX_NAME_LENGTH:,} characters.")
    require("\0" not in "".join(names), "a name holds NUL")


def require(condition: object, problem: str) -> None:
    """Raise `BatchRefused`, with `problem` as its cause, unless the condition is true."""
    if not condition:
        raise BatchRefused(f"The batch is not valid: {problem}.")


def make_refusal(where: str, error: Exception) -> BatchRefused:
    """Return a refusal that quotes the start of a library's error."""
    return BatchRefused(f"The batch is not valid, in {where}: {error!s:.200}.")
