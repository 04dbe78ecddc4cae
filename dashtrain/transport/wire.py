"""Encodes a batch for the wire, as gzipped MessagePack, and defines the server's reply."""

import gzip
import zlib
from typing import Annotated, NamedTuple, get_args

import msgspec

from dashtrain.core.findings import Finding
from dashtrain.core.media import MEDIA_KINDS
from dashtrain.core.records import BATCH_VERSION, Batch, PointsFamily, Record, Section
from dashtrain.errors import BatchRefused, TooLarge
from dashtrain.transport.checks import check_batch
from dashtrain.transport.layout_reuse import decode_batch
from dashtrain.transport.limits import MAX_RECORDS

API = "/api/v1"
MEDIA_TYPE = "application/vnd.dashtrain.batch"
MAX_LEFT_OUT = 20  # A receipt names at most this many sorts of record that were left out.

_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS  # Adding 16 makes zlib expect a gzip header.
_MAX_BATCH_FIELDS = 100
_RECORD_TAGS = frozenset(record_type.__struct_config__.tag for record_type in get_args(Record))
_SECTIONS = frozenset(get_args(Section))
_POINTS_FAMILIES = frozenset(get_args(PointsFamily))


class Receipt(msgspec.Struct):
    """The server's reply to a batch. It confirms that the batch is committed, unless `is_out_of_step`."""

    sequence: int  # The last sequence number that the server has from this writer.
    time: float  # The Unix time on the server's clock.
    findings: list[Finding] | None = None  # This is None unless the server has just run the diagnosis.
    pause: float = 0.0  # The seconds that a busy server asks the job to wait between batches.
    is_out_of_step: bool = False  # The batch does not follow `sequence`, so it was not stored.
    hidden: int | None = None  # See `StoreWriter.hidden`.
    # The sorts of record that the server does not know, and so did not store, such as "records of the type
    # 'mesh'". It stored the rest of the batch.
    left_out: list[str] = []
    takes_media: bool = False  # Only the reply to a GET says this. Older servers never do.
    has_thinned_media: bool = False  # The batch has put its session over the budget for media.


class DecodedBatch(NamedTuple):
    """A batch that is safe to store and to show."""

    batch: Batch
    left_out: list[str]  # See `Receipt.left_out`.


class _Version(msgspec.Struct):
    version: int = BATCH_VERSION


class _RecordHeader(msgspec.Struct):
    """The fields that say what sort of record this is. Decoding skips the other fields."""

    type: str
    section: msgspec.Raw = msgspec.Raw()
    family: msgspec.Raw = msgspec.Raw()
    content: msgspec.Raw = msgspec.Raw()


class _ContentHeader(msgspec.Struct):
    kind: str


_RawFields = Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=_MAX_BATCH_FIELDS)]
_RawRecords = Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_RECORDS)]


def encode(batch: Batch) -> bytes:
    """Return the body of a request that carries the batch."""
    return gzip.compress(msgspec.msgpack.encode(batch), compresslevel=1, mtime=0)


def decompress(body: bytes, max_bytes: int) -> bytes:
    """Return the MessagePack in a request's body. Raises `TooLarge` as soon as it exceeds `max_bytes`."""
    stream = zlib.decompressobj(_GZIP_WINDOW_BITS)
    try:
        packed = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise BatchRefused(
            f"The body is not gzip ({error}). Send batches with dashtrain's client."
        ) from error
    if len(packed) > max_bytes:
        raise TooLarge(f"Unpacked, the body is over the limit of {max_bytes // 2**20} MiB (max_batch_mb).")
    if not stream.eof or stream.unused_data:
        raise BatchRefused("The body is cut off, or goes on after its end. Send it again.")
    return packed


def decode(packed: bytes) -> DecodedBatch:
    """Decode and check a batch, or raise `BatchRefused`.

    A newer job may send a record type, a section of facts, a family of series or a kind of medium that this
    release does not know. Such records are left out and named in the result. A known sort of
    record must be valid.
    """
    try:
        if msgspec.msgpack.decode(packed, type=_Version).version > BATCH_VERSION:
            raise BatchRefused("These records come from a newer dashtrain. Upgrade the server.")
        decoded = _decode_known_records(packed)
    except RecursionError as error:
        raise BatchRefused("The body's nesting is over the limit: a batch has seven levels.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BatchRefused(f"The body is not a batch: {error!s:.200}.") from error
    check_batch(decoded.batch)
    return decoded


def _decode_known_records(packed: bytes) -> DecodedBatch:
    try:
        return DecodedBatch(decode_batch(packed), [])
    except msgspec.ValidationError:
        # Only a batch that has failed is taken apart, so an ordinary batch is decoded in one pass.
        remainder, left_out = _remove_unknown_records(packed)
        if not left_out:
            raise
    return DecodedBatch(msgspec.msgpack.decode(remainder, type=Batch), left_out)


def _remove_unknown_records(packed: bytes) -> tuple[bytes, list[str]]:
    """Return the encoded batch without its unknown records, and descriptions of those records."""
    fields = msgspec.msgpack.decode(packed, type=_RawFields)
    if "records" not in fields:
        return packed, []
    known_records = []
    left_out = set()
    for record in msgspec.msgpack.decode(fields["records"], type=_RawRecords):
        description = _describe_if_unknown(record)
        if description is None:
            known_records.append(record)
        else:
            left_out.add(description)
    return msgspec.msgpack.encode({**fields, "records": known_records}), sorted(left_out)[:MAX_LEFT_OUT]


def _describe_if_unknown(record: msgspec.Raw) -> str | None:
    """Return None for a known sort of record, and also for one that is too malformed to have a sort."""
    try:
        header = msgspec.msgpack.decode(record, type=_RecordHeader)
        if header.type not in _RECORD_TAGS:
            return f"records of the type {header.type!r:.50}"
        if header.type == "facts":
            section = msgspec.msgpack.decode(header.section, type=str)
            if section not in _SECTIONS:
                return f"facts of the section {section!r:.50}"
        if header.type == "points":
            family = msgspec.msgpack.decode(header.family, type=str)
            if family not in _POINTS_FAMILIES:
                return f"series of the family {family!r:.50}"
        if header.type == "blob":
            kind = msgspec.msgpack.decode(header.content, type=_ContentHeader).kind
            if kind not in MEDIA_KINDS:
                return f"media of the kind {kind!r:.50}"
    except msgspec.DecodeError:
        pass  # Decoding the whole batch fails too, with a message that says where the fault is.
    return None
