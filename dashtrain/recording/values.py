"""Turning what users log into numbers."""

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from dashtrain.errors import ArgumentError
from dashtrain.kernels import Later, Pending, is_torch
from dashtrain.names import MAX_NAME_LENGTH, storable
from dashtrain.recording.faults import Faults
from dashtrain.records import MAX_STEP

MAX_DEPTH = 32
MAX_SCALAR_NAMES = 10_000


class ScalarReader:
    """From what is logged to storable names and numbers. One that is wrong costs only itself."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._names: dict[str, str] = {}

    def read(
        self, values: Mapping[Any, Any], prefix: str = "", depth: int = 0
    ) -> dict[str, float | Later[float]]:
        """Nested mappings become `a/b`."""
        numbers: dict[str, float | Later[float]] = {}
        for given, value in values.items():
            key = given if type(given) is str and not prefix else f"{prefix}{given}"
            try:
                if type(value) is float:
                    numbers[self._names.get(key) or self._admit(key)] = value
                elif hasattr(value, "keys") and isinstance(value, Mapping) and depth < MAX_DEPTH:
                    numbers |= self.read(value, f"{key}/", depth + 1)
                else:
                    name = self._names.get(key) or self._admit(key)
                    numbers[name] = as_number(value)
            except (ArgumentError, OverflowError) as error:
                cause = key if key in self._names else "names"
                self._faults.warn(f"log {cause}", f"{key[:80]!r} was not logged: {error}.", dropped=1)
        return numbers

    def _admit(self, key: str) -> str:
        if not 0 < len(key) <= MAX_NAME_LENGTH:
            raise ArgumentError(f"a name must have 1 to {MAX_NAME_LENGTH} characters")
        if len(self._names) >= MAX_SCALAR_NAMES:
            raise ArgumentError(f"a worker logs at most {MAX_SCALAR_NAMES} names; keep the step out of them")
        return self._names.setdefault(key, storable(key))


def as_number(value: Any) -> float | Later[float]:
    """A value on a device is not waited for. Raises `ArgumentError` for anything but one real number."""
    if is_torch(value):
        if value.numel() == 1 and not value.is_complex():
            if value.is_cpu and not hasattr(value, "to_local"):
                return float(value.item())
            from dashtrain.kernels.torch_kernel import fetch, local

            later = fetch(local(value))
            return Pending(lambda: float(later().item()), later.is_ready)
    elif isinstance(value, Real | Decimal | np.bool_):
        return float(value)
    elif hasattr(value, "__array__") and math.prod(getattr(value, "shape", (2,))) == 1:
        if hasattr(value, "copy_to_host_async"):  # JAX: immutable, and perhaps still being computed.
            value.copy_to_host_async()
            return Pending(lambda: float(np.asarray(value).item()), value.is_ready)
        if isinstance(item := np.asarray(value).item(), Real):
            return float(item)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise ArgumentError(f"it is a {type(value).__name__}{shape}, not one real number")


def is_pending(number: float | Later[float]) -> bool:
    """Whether reading it might wait for a device."""
    return callable(number) and not (isinstance(number, Pending) and number.is_ready())


def as_whole(value: Any, what: str) -> int:
    """A step or a count, from a Python, NumPy or framework number."""
    if type(value) is int and 0 <= value <= MAX_STEP:
        return value
    try:
        if not isinstance(value, str | bytes | bool) and 0 <= int(value) <= MAX_STEP and int(value) == value:
            return int(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise ArgumentError(f"{what} must be a whole number from 0 to 2**53 - 1, not {value!r}.")


def as_time(value: Any) -> float:
    """Epoch seconds, from a number or a `datetime`."""
    seconds = value.timestamp() if hasattr(value, "timestamp") else value
    if isinstance(seconds, Real) and 0 <= float(seconds) < 1e11:
        return float(seconds)
    raise ArgumentError(f"time must be in seconds since 1970, as time.time() gives it, not {value!r}.")
