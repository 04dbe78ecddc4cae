"""Turning what users log into numbers."""

import math
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from dashtrain.errors import ArgumentError
from dashtrain.kernels import Later, Pending, is_torch
from dashtrain.records import MAX_STEP

MAX_DEPTH = 32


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
