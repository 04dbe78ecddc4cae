"""Reading bytes that nobody vouches for."""

import struct
from typing import Any

from dashtrain.errors import Unreadable


class Cursor:
    """Each length is checked against the bytes that are left before anything is made of it."""

    def __init__(self, data: bytes, order: str) -> None:
        self._data, self._order, self._at = data, order, 0

    def take(self, size: int) -> bytes:
        self.require(size)
        self._at += size
        return self._data[self._at - size : self._at]

    def require(self, size: int) -> None:
        if not 0 <= size <= len(self._data) - self._at:
            raise self.error(f"it names {size:,} bytes where {len(self._data) - self._at:,} are left")

    def values(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(self._order + form, self.take(struct.calcsize(self._order + form)))

    def value(self, form: str) -> Any:
        return self.values(form)[0]

    def error(self, what: str) -> Unreadable:
        return Unreadable(f"A DL4J record is damaged or cut off at byte {self._at:,}: {what}.")
