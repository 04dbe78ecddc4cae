"""Defines the records that travel from a job to a store, and the packed form of their arrays.

The field names and the tags are part of the wire format and of the spool's format, so they must not change.
The ranges that a server accepts for each field are in `transport/limits.py`.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, assert_never, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from dashtrain.core.media import Content

BATCH_VERSION = 1
MAX_STEP = 2**53 - 1  # This is the largest integer that JSON and a browser keep exact.
MAX_BINS = 1000
# A writer whose id starts with this prefix sends no heartbeat, and never says that it has ended.
DL4J_WRITER = "dl4j-"
MAX_NOTE = 10_000  # The most characters in a note.
MAX_TAG = 50  # The most characters in a tag.
MAX_TAGS = 20  # The most tags on one session.
MAX_LINE_CHARACTERS = 4000  # A longer line of the console is cut.
MAX_CHUNK_LINES = 1000
RATE_JUMP = 2.5  # A learning rate that grows by this factor at once has jumped.

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]

Kind: TypeAlias = Literal["parameters", "gradients", "updates", "activations"]
KINDS: tuple[Kind, ...] = get_args(Kind)
# The name of a tensor table: one of `KINDS`, "learning_rates", or any other name of 1 to `MAX_KIND_LENGTH`
# characters. The store and the wire format treat all kinds alike.
TableKind: TypeAlias = str
MAX_KIND_LENGTH = 64
MAX_KINDS_PER_REPORT = 32
MAX_COLUMNS = 128  # The most statistics that one tensor table can hold.
# A "scalar" is logged by the user, a "system" sample measures the machine, and a "rate" is the throughput.
PointsFamily: TypeAlias = Literal["scalar", "system", "rate"]
Status: TypeAlias = Literal["running", "finished", "failed", "stopped"]
# A new section also needs a schema in `transport/fact_checks.py`.
Section: TypeAlias = Literal[
    "config",
    "model",
    "hardware",
    "software",
    "graph",
    "absent",
    "waits",
    "second_pass",
    "rules",
    "replicas",
    "labels",
    "course",
    "sources",
    "findings",
    "inspection",
    "nan_origins",
    "incidents",
    "invocation",
    "git",
    "packages",
    "axes",
]


class Bins(NamedTuple):
    """A histogram with bins of equal width from `low` to `high`. The last bin includes `high`."""

    low: float
    high: float
    counts: Integers

    @property
    def edges(self) -> Floats:
        """The edges of the bins. There is one more edge than there are counts."""
        return bin_edges(self.low, self.high, len(self.counts))


def bin_edges(low: float, high: float, bins: int) -> Floats:
    """Return the `bins + 1` edges of equal bins from `low` to `high`."""
    if math.isinf(high - low):  # The width overflows, so compute with halves.
        return 2 * np.linspace(low / 2, high / 2, bins + 1)
    return np.linspace(low, high, bins + 1)


class Layout(msgspec.Struct, frozen=True, cache_hash=True, weakref=True):
    """Names the tensors and the statistics of a packed table. The first three fields run in parallel."""

    names: tuple[str, ...]
    layers: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # An activation's shape is empty, because it depends on the batch.
    columns: tuple[str, ...]  # The names of the statistics.


class TensorTable(msgspec.Struct, frozen=True):
    """The statistics of one kind at one step."""

    kind: TableKind
    layout: Layout
    cells: bytes  # See `pack_cells`.
    histograms: bytes | None = None  # See `pack_histograms`.


class Report(msgspec.Struct, frozen=True, tag="report"):
    """The tensor statistics of one step. A second report of that step is merged in, by tensor name."""

    step: int
    time: float
    tables: list[TensorTable] = []
    cost: float = 0.0  # The seconds that it took to make this report.
    skipped: bool = False  # Whether the optimizer skipped its update in this step.
    runtime: float | None = None  # The seconds of training so far.
    examples: int | None = None  # The number of examples so far.
    examples_per_second: float | None = None
    steps_per_second: float | None = None
    metadata: str | None = None  # This is JSON text.
    metadata_type: str | None = None


class Points(msgspec.Struct, frozen=True, tag="points"):
    """Some values of one series. The steps of a system series are Unix times in milliseconds.

    A scalar may have its own counter, such as tokens. Then `steps` holds its counts, and `job_steps` gives
    the job's step for each count. A record that has only `job_steps` corrects the steps of earlier values.
    Older servers ignore that field.
    """

    family: PointsFamily
    name: str
    steps: list[int] = []
    times: list[float] = []
    values: list[float] = []
    job_steps: dict[int, int] | None = None

    def list_job_steps(self) -> list[int]:
        """Return the job's step of each value. A count whose step is not given stands for itself."""
        if not self.job_steps:
            return self.steps
        return list(map(self.job_steps.get, self.steps, self.steps))


class Facts(msgspec.Struct, frozen=True, tag="facts"):
    """A JSON document that describes the run. It replaces this attempt's earlier one of that section."""

    section: Section
    json: str

    @classmethod
    def of(cls, section: Section, value: object) -> "Facts":
        """Return a record that holds `value` as JSON."""
        return cls(section, msgspec.json.encode(value).decode())


class Labels(msgspec.Struct, frozen=True):
    """The note and the tags that people have given to a session."""

    note: Annotated[str, msgspec.Meta(max_length=MAX_NOTE)] = ""
    tags: Annotated[
        list[Annotated[str, msgspec.Meta(max_length=MAX_TAG)]], msgspec.Meta(max_length=MAX_TAGS)
    ] = []


class Spans(msgspec.Struct, frozen=True, tag="spans"):
    """Timed phases, as a packed array of `spans.SPAN`. If possible, one record has all spans of a step."""

    names: list[str]
    packed: bytes


class TimingBlock(msgspec.Struct, frozen=True, array_like=True):
    """The summary of the spans in a range of steps."""

    first_step: int
    last_step: int
    examples: int
    empty: int  # The number of tasks that got no data.
    bins: bytes  # A packed array of `store.spans.rollup.BIN`.


class SpanSummary(msgspec.Struct, frozen=True, tag="span summary"):
    """The summary of a worker's spans in a store that is being copied. It replaces the receiver's summary."""

    names: list[str]
    blocks: list[TimingBlock]


# The time, the stream, the step and the text. A line has no step if it came before its session opened.
ConsoleLine: TypeAlias = tuple[float, str, int | None, str]


class ConsoleChunk(msgspec.Struct, frozen=True, tag="console"):
    """Lines that the job has printed one after another. It replaces this attempt's chunk of that number."""

    number: int
    first_line: int  # The number of lines that the attempt has printed before these.
    lines: list[ConsoleLine]
    # The chunks from the first number to just before the second are deleted, to keep within the limit.
    drops: tuple[int, int] | None = None


class Blob(msgspec.Struct, frozen=True, tag="blob"):
    """One medium, of any kind. The media of one name and step are numbered by `index`.

    Within an attempt, a record replaces the one with its index, and all of its name and step that have a
    lower `version`. A store keeps the last `MAX_ITEMS` indices.
    """

    name: str
    step: int  # This may be a count of a script's own counter, such as epochs.
    time: float
    content: Content
    digest: str  # See `digest_of`.
    index: int = 0
    version: int = 0
    job_step: int | None = None  # The job's step, which decides what a resume replaces. None means `step`.

    @classmethod
    def of(
        cls,
        name: str,
        step: int,
        time: float,
        content: Content,
        *,
        index: int = 0,
        version: int = 0,
        job_step: int | None = None,
    ) -> "Blob":
        """Return a record with the digest of its content."""
        return cls(name, step, time, content, digest_of(content.data), index, version, job_step)


def digest_of(data: bytes) -> str:
    """Return the key under which a store keeps these bytes: their SHA-256, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


# `store/families.py` says how to add a type.
Record: TypeAlias = Report | Points | Facts | Spans | SpanSummary | ConsoleChunk | Blob


class Origin(msgspec.Struct, frozen=True):
    """Identifies an attempt. Every batch repeats it, so the first to arrive can create the attempt."""

    writer: str  # This id is random, and different for each attempt.
    session: str
    name: str | None
    project: str | None
    worker: str
    rank: int | None
    host: str
    process: int
    started: float
    start_step: int


class Batch(msgspec.Struct, frozen=True):
    """Records that are stored in one transaction.

    A writer's sequence numbers rise, so a store recognises a batch that is delivered twice, and ignores it.
    """

    origin: Origin
    sequence: int
    records: list[Record] = []
    status: Status = "running"
    last_step: int | None = None
    dropped: int = 0  # The number of values and reports that this attempt has lost so far.
    version: int = BATCH_VERSION
    updated: float | None = None  # For a session that is copied or imported, the time when it last changed.
    # The batch comes from a spool or a copy, so attempts that began after its own may be stored already.
    is_late: bool = False
    # More batches with this sequence number follow. A part may hold only records that are `is_repeatable`.
    is_part: bool = False
    # The last sequence number that the store should have from this writer, or -1 for none. A store that has
    # a different number stores nothing, and replies with that number. Older servers ignore this field.
    follows: int | None = None
    # The job is still running, and asks the store to count as lost the records that a later attempt hides.
    # Older servers ignore this field.
    counts_hidden: bool = False
    # The job shows a finding's own text, so the reply may name rules that the job does not know.
    shows_finding_text: bool = False
    # The batch holds only media, and travels beside its writer's other batches. It is stored whenever it
    # arrives, and changes no status. See `make_media_batch`.
    is_unordered: bool = False
    # The store thins out the session's media if they take more bytes than this.
    media_budget: int | None = None


def make_media_batch(origin: Origin, blobs: Sequence[Blob], budget_bytes: int | None) -> Batch:
    """Return an unordered batch. To an older server it is a part of a batch that is stored already."""
    return Batch(origin, 0, list(blobs), is_part=True, is_unordered=True, media_budget=budget_bytes)


def count_records(batch: Batch) -> int:
    """Return the number of logged values and reports in a batch, which is how a job counts its losses."""
    count = 0
    for record in batch.records:
        match record:
            case Points():
                if record.family == "scalar":
                    count += len(record.steps)
            case Report():
                count += 1
            case Facts() | Spans() | SpanSummary() | ConsoleChunk() | Blob():
                pass
            case _:
                assert_never(record)
    return count


def is_repeatable(record: Record) -> bool:
    """Return True if storing the record twice gives the same result as storing it once."""
    match record:
        case Points() | Report() | Facts() | ConsoleChunk() | Blob():
            return True
        case Spans() | SpanSummary():
            # Spans are added to sums, and a summary must stay in the same batch as the spans that it covers.
            return False
        case _:
            assert_never(record)


class Vertex(msgspec.Struct, frozen=True):
    """A vertex of a model's graph, which is an input or one call of a layer."""

    name: str
    type: str
    parent: str | None = None
    parameters: list[str] = []
    info: dict[str, Any] = {}


class Edge(msgspec.Struct, frozen=True):
    """Says that the output of the vertex named `source` goes into the vertex named `target`."""

    source: str
    target: str
    inferred: bool = False


class Group(msgspec.Struct, frozen=True):
    """A module that holds other modules."""

    name: str
    type: str
    parent: str | None = None


class Graph(msgspec.Struct, frozen=True):
    """A model's graph. The vertices are in topological order, with the inputs first."""

    vertices: list[Vertex] = []
    edges: list[Edge] = []
    groups: list[Group] = []


INPUT_TYPE = "Input"  # The `type` of a vertex that is an input.


def pack_cells(cells: Floats) -> bytes:
    """Pack cells as little-endian float64, which keeps counts exact. The last axes are (columns, tensors)."""
    return cells.astype("<f8", copy=False).tobytes()


def unpack_cells(packed: bytes, layout: Layout) -> Floats:
    """Return a read-only array of (rows, columns, tensors). A report has one row, and an envelope has two."""
    return np.frombuffer(packed, "<f8").reshape(-1, len(layout.columns), len(layout.names))


# Packed histograms have four parts, and all numbers are little-endian:
#   1. One byte, which is the width of a count in bytes: 1, 2, 4 or 8.
#   2. For each tensor, its number of bins as uint16. It is 0 for a tensor without a histogram.
#   3. For each tensor, `low` and `high` as float64.
#   4. The counts of all tensors, as unsigned integers of that width.
_WIDTH_BYTES = 1
_SIZE_BYTES = 2
_BOUNDS_BYTES = 16


class HistogramHeader(NamedTuple):
    """The first three parts of packed histograms."""

    count_bytes: int
    sizes: NDArray[np.uint16]  # The number of bins for each tensor.
    bounds: Floats  # A row of `low` and `high` for each tensor.
    length_bytes: int  # The counts begin at this offset.


def unpack_histogram_header(packed: bytes, tensors: int) -> HistogramHeader:
    """Return the header of the histograms of this many tensors. Raises `ValueError` if it is cut off."""
    bounds_offset = _WIDTH_BYTES + _SIZE_BYTES * tensors
    sizes = np.frombuffer(packed, "<u2", count=tensors, offset=_WIDTH_BYTES)
    bounds = np.frombuffer(packed, "<f8", count=2 * tensors, offset=bounds_offset).reshape(-1, 2)
    return HistogramHeader(packed[0], sizes, bounds, bounds_offset + _BOUNDS_BYTES * tensors)


def pack_histograms(histograms: Sequence[Bins | None]) -> bytes:
    """Pack one histogram, or None, for each tensor of a table."""
    sizes = np.array([0 if bins is None else len(bins.counts) for bins in histograms], "<u2")
    bounds = np.array([(0, 0) if bins is None else (bins.low, bins.high) for bins in histograms], "<f8")
    count_arrays = [bins.counts for bins in histograms if bins is not None]
    counts = np.concatenate(count_arrays) if count_arrays else np.zeros(0, np.int64)
    width = np.min_scalar_type(counts.max(initial=0)).itemsize
    return bytes([width]) + sizes.tobytes() + bounds.tobytes() + counts.astype(f"<u{width}").tobytes()


def unpack_histograms(packed: bytes, tensors: int) -> list[Bins | None]:
    """Return a histogram, or None, for each of this many tensors."""
    header = unpack_histogram_header(packed, tensors)
    counts = np.frombuffer(packed, f"<u{header.count_bytes}", offset=header.length_bytes).astype(np.int64)
    histograms: list[Bins | None] = []
    start = 0
    for (low, high), size in zip(header.bounds.tolist(), header.sizes.tolist(), strict=True):
        histograms.append(Bins(low, high, counts[start : start + size]) if size else None)
        start += size
    return histograms


def unpack_histogram(packed: bytes, tensors: int, index: int) -> Bins | None:
    """Return the histogram of the tensor at `index`, or None, without unpacking the others."""
    header = unpack_histogram_header(packed, tensors)
    size = int(header.sizes[index])
    if size == 0:
        return None
    low, high = header.bounds[index].tolist()
    offset = header.length_bytes + header.count_bytes * int(header.sizes[:index].sum())
    counts = np.frombuffer(packed, f"<u{header.count_bytes}", count=size, offset=offset)
    return Bins(low, high, counts.astype(np.int64))
