"""Decodes a batch, but not those layouts of its reports that this process has decoded before.

A report repeats the names and shapes of all its tensors. Turning them into objects, checking them and finding
them in the store would take longer than storing the report's numbers.
"""

from typing import Any, Union, get_args
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import asdict, replace

from dashtrain.core.records import Batch, Layout, Record, Report, TensorTable
from dashtrain.store.tensors.layouts import share_layout

# The diagnosis of a running job keeps its layouts alive, and so keeps them in here.
_LAYOUTS_BY_MESSAGEPACK: WeakValueDictionary[bytes, Layout] = WeakValueDictionary()


def _with_field(struct: Any, name: str, field: tuple[Any, ...]) -> Any:
    """Return a subclass that decodes one field differently. `field` is its type, and any default."""
    tag = struct.__struct_config__.tag
    return msgspec.defstruct(struct.__name__, [(name, *field)], bases=(struct,), tag=tag)  # type: ignore[list-item]


_RawTable = _with_field(TensorTable, "layout", (msgspec.Raw,))
_RawReport = _with_field(Report, "tables", (list[_RawTable], []))  # type: ignore[valid-type]
_RAW_RECORDS = tuple(_RawReport if record is Report else record for record in get_args(Record))
_RawBatch = _with_field(Batch, "records", (list[Union[_RAW_RECORDS]], []))  # type: ignore[valid-type]  # noqa: UP007


def decode_batch(packed: bytes) -> Batch:
    """Return what `msgspec.msgpack.decode` returns for the type `Batch`, or raise its errors."""
    raw_batch = msgspec.msgpack.decode(packed, type=_RawBatch)
    records = [_finish(record) if type(record) is _RawReport else record for record in raw_batch.records]
    return Batch(**asdict(replace(raw_batch, records=records)))


def _finish(raw_report: Any) -> Report:
    report = Report(**asdict(raw_report))
    tables = [
        replace(TensorTable(**asdict(table)), layout=_decode_layout(bytes(table.layout)))
        for table in raw_report.tables
    ]
    return replace(report, tables=tables)


def _decode_layout(packed: bytes) -> Layout:
    layout = _LAYOUTS_BY_MESSAGEPACK.get(packed)
    if layout is None:
        layout = _LAYOUTS_BY_MESSAGEPACK[packed] = share_layout(msgspec.msgpack.decode(packed, type=Layout))
    return layout
