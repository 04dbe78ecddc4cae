"""Java's object serialization, read as data: no class is looked up, and nothing is run.

An object becomes a dict of its fields, a map a dict, a list or an array of objects a list, an array of
numbers a NumPy array, and a constant of an enumeration its name.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dashtrain.importers.dl4j.cursor import Cursor

MAGIC = b"\xac\xed\x00\x05"
MAX_DEPTH = 48
_FIRST_HANDLE = 0x7E0000
_NULL, _REFERENCE, _CLASS, _OBJECT, _STRING, _ARRAY = range(0x70, 0x76)
_BLOCK, _END, _LONG_BLOCK, _LONG_STRING, _ENUM = 0x77, 0x78, 0x7A, 0x7C, 0x7E
_PRIMITIVES = {"B": "b", "Z": "?", "C": "H", "S": "h", "I": "i", "J": "q", "F": "f", "D": "d"}
_BOXES = {f"java.lang.{name}" for name in ("Double", "Float", "Integer", "Long", "Boolean")}


@dataclass
class _Class:
    name: str
    writes_more: bool = False
    fields: list[tuple[str, str]] = field(default_factory=list)
    lineage: "list[_Class]" = field(
        default_factory=list
    )  # From the topmost superclass. Empty until it is whole.


def read_object(data: bytes) -> Any:
    cursor = Cursor(data, ">")
    if cursor.take(4) != MAGIC:
        raise cursor.error("it is not Java's serialization")
    return _Stream(cursor).item(0)


class _Stream:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._handles: list[Any] = []

    def item(self, depth: int, tag: int | None = None) -> Any:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise cursor.error(f"its nesting is over the limit of {MAX_DEPTH} levels")
        tag = cursor.value("B") if tag is None else tag
        if tag == _NULL:
            return None
        if tag == _REFERENCE:
            if not 0 <= (handle := cursor.value("i") - _FIRST_HANDLE) < len(self._handles):
                raise cursor.error("it refers to an object that it does not hold")
            return self._handles[handle]
        if tag in (_STRING, _LONG_STRING):
            self._handles.append(text := self._text("H" if tag == _STRING else "q"))
            return text
        if tag == _CLASS:
            return self._described(depth + 1)
        if tag not in (_OBJECT, _ARRAY, _ENUM):
            raise cursor.error(f"0x{tag:02x} starts no item")
        kind = self._class(self.item(depth + 1))
        # A reference from inside the item gives None, so no result holds itself.
        handle = len(self._handles)
        self._handles.append(None)
        read = {_OBJECT: self._object, _ARRAY: self._array, _ENUM: lambda _, depth: self.item(depth)}[tag]
        self._handles[handle] = read(kind, depth + 1)
        return self._handles[handle]

    def _text(self, size: str = "H") -> str:
        """Modified UTF-8 writes NUL in two bytes, and a character beyond U+FFFF as its two surrogates."""
        data = self._cursor.take(self._cursor.value(size)).replace(b"\xc0\x80", b"\0")
        try:
            return (
                data.decode("utf-8", "surrogatepass")
                .encode("utf-16", "surrogatepass")
                .decode("utf-16", "replace")
            )
        except UnicodeDecodeError as error:
            raise self._cursor.error("a text is not UTF-8") from error

    def _class(self, found: Any) -> _Class:
        if not isinstance(found, _Class) or not 0 < len(found.lineage) <= MAX_DEPTH:
            raise self._cursor.error("a class's description is missing, or has too many superclasses")
        return found

    def _described(self, depth: int) -> _Class:
        cursor = self._cursor
        self._handles.append(kind := _Class(self._text()))
        _version, flags, count = cursor.values("qBH")
        kind.writes_more = bool(flags & 1)
        for _ in range(count):
            kind.fields.append((code := chr(cursor.value("B")), self._text()))
            if code in "L[":
                self.item(depth)
            elif code not in _PRIMITIVES:
                raise cursor.error(f"{code!r} is no type of a field")
        self._more(depth)
        parent = self.item(depth)
        kind.lineage = [*([] if parent is None else self._class(parent).lineage), kind]
        return kind

    def _more(self, depth: int) -> list[Any]:
        """The items up to the end mark, without the raw blocks among them."""
        cursor, found = self._cursor, []
        while (tag := cursor.value("B")) != _END:
            if tag in (_BLOCK, _LONG_BLOCK):
                cursor.take(cursor.value("B" if tag == _BLOCK else "i"))
            else:
                found.append(self.item(depth, tag))
        return found

    def _object(self, kind: _Class, depth: int) -> Any:
        fields, more = {}, []
        for each in kind.lineage:
            for code, name in each.fields:
                fields[name] = self.item(depth) if code in "L[" else self._cursor.value(_PRIMITIVES[code])
            more += self._more(depth) if each.writes_more else []
        names = {each.name for each in kind.lineage}
        if "java.util.HashMap" in names:
            return {
                key: value for key, value in zip(more[::2], more[1::2], strict=False) if isinstance(key, str)
            }
        if "java.util.ArrayList" in names:
            return more
        return fields.get("value") if kind.name in _BOXES else fields

    def _array(self, kind: _Class, depth: int) -> Any:
        self._cursor.require(length := self._cursor.value("i"))
        if (code := _PRIMITIVES.get(kind.name[1:2])) is None:
            return [self.item(depth) for _ in range(length)]
        dtype = np.dtype(f">{code}")
        return np.frombuffer(self._cursor.take(length * dtype.itemsize), dtype)
