"""Turns what users log into numbers and media."""

import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from operator import countOf
from typing import Any, TypeAlias

import numpy as np

from dashtrain.core.loss_names import training_loss
from dashtrain.core.media import Medium
from dashtrain.core.names import MAX_NAME_LENGTH, escape_for_sqlite
from dashtrain.core.records import MAX_STEP
from dashtrain.errors import ArgumentError
from dashtrain.kernels import Later, Pending, hide_from_dispatch_modes, is_capturing, is_torch
from dashtrain.recording.faults import Faults

MAX_DEPTH = 32
MAX_NESTED = 200_000  # The most entries in the nested mappings of one call, or in one reported tree.
MAX_SCALAR_NAMES = 10_000
MAX_MEDIA_NAMES = 10_000
_MAX_EPOCH_SECONDS = 1e11  # A larger time is most likely in milliseconds.
_SHOWN_NAME_CHARACTERS = 80
_MANY_VALUES = 8  # From this size on, checking a whole mapping at once is faster than a loop.

Number: TypeAlias = float | Later[float]
Numbers: TypeAlias = dict[str, Number]
Media: TypeAlias = dict[str, list[Medium]]
# It returns the media that a logged value stands for, or None if the value is no medium.
FindMedia: TypeAlias = Callable[[Any], list[Medium] | None]


def check_nesting(container: object, ancestor_ids: Sequence[int], entries_left: int) -> None:
    """Raise `ArgumentError` if a nested container holds itself or goes past a limit.

    `ancestor_ids` has the ids of the containers that hold this one.
    """
    if id(container) in ancestor_ids:
        raise ArgumentError("it contains itself")
    if len(ancestor_ids) >= MAX_DEPTH:
        raise ArgumentError(f"it is nested over {MAX_DEPTH} levels deep")
    if entries_left < 0:
        raise ArgumentError(f"one call takes at most {MAX_NESTED:,} nested entries")


class ScalarReader:
    """Turns logged mappings into names, numbers and media. It warns of a wrong entry and keeps the rest."""

    def __init__(self, faults: Faults, find_media: FindMedia) -> None:
        self._find_media = find_media
        self._media_names: set[str] = set()
        self.loss_name: str | None = None  # The name that the diagnosis takes as the training loss so far.
        self._faults = faults
        self._stored_names: dict[str, str] = {}  # The storable form of each name that was logged.
        self._plain_names: set[str] = set()  # Those of them that are stored as they are.

    def read(self, values: Mapping[Any, Any]) -> tuple[Numbers, Media]:
        """Return the numbers and the media by name. Nested mappings give names like `a/b`.

        Any thread may call this.
        """
        if len(values) >= _MANY_VALUES:
            copy = dict(values)
            size = len(copy)
            are_floats = countOf(map(type, copy.values()), float) == size
            if are_floats and countOf(map(type, copy), str) == size and self._plain_names.issuperset(copy):
                return copy, {}
        numbers: Numbers = {}
        media: Media = {}
        self._read_into(numbers, media, values, "", (), MAX_NESTED)
        return numbers, media

    def has_name(self, name: str | None) -> bool:
        """Return whether a scalar of this name has been logged."""
        return name in self._stored_names

    def _read_into(
        self,
        numbers: Numbers,
        media: Media,
        values: Mapping[Any, Any],
        prefix: str,
        ancestor_ids: tuple[int, ...],
        entries_left: int,
    ) -> int:
        """Add the values to `numbers` or `media`. Return how many more nested entries may be read."""
        for key, value in values.items():
            name = key if type(key) is str and not prefix else f"{prefix}{key}"
            try:
                if type(value) is float:  # The most common case comes first, and needs no conversion.
                    numbers[self._stored_names.get(name) or self._add_name(name)] = value
                elif hasattr(value, "keys") and isinstance(value, Mapping):  # `hasattr` is the faster test.
                    entries_left -= len(value)
                    check_nesting(value, ancestor_ids, entries_left)
                    inner_ids = (*ancestor_ids, id(value))
                    entries_left = self._read_into(numbers, media, value, f"{name}/", inner_ids, entries_left)
                else:
                    try:
                        number = as_number(value)
                    except ArgumentError as problem:
                        if self._add_media(media, name, value):
                            continue
                        if name not in self._stored_names:
                            self._add_name(name)
                        raise ArgumentError(f"{problem}{_suggest_medium(value)}") from None
                    numbers[self._stored_names.get(name) or self._add_name(name)] = number
            except (ArgumentError, OverflowError) as error:
                # Names that were refused share one warning, since there may be any number of them.
                cause = name if name in self._stored_names else str(error)
                message = f"{name[:_SHOWN_NAME_CHARACTERS]!r} was not logged: {str(error).rstrip('.')}."
                self._faults.warn(f"log {cause}", message, dropped=1)
        return entries_left

    def _add_media(self, media: Media, name: str, value: object) -> bool:
        """Add a value that is no number to `media`. Return False if it is no medium either."""
        try:
            found = self._find_media(value)
        except ArgumentError:
            raise
        except Exception as error:  # The scalars of the same call must still be logged.
            self._faults.failed(f"logging {name[:_SHOWN_NAME_CHARACTERS]!r}", error)
            return True
        if found and name not in self._media_names:
            _check_length(name)
            if len(self._media_names) >= MAX_MEDIA_NAMES:
                raise ArgumentError(f"media have at most {MAX_MEDIA_NAMES} names; keep the step out of them")
            self._media_names.add(name)
        if found:
            media[escape_for_sqlite(name)] = found
        return found is not None

    def _add_name(self, name: str) -> str:
        """Check a new name against the limits, and return its storable form."""
        _check_length(name)
        if len(self._stored_names) >= MAX_SCALAR_NAMES:
            raise ArgumentError(f"a worker logs at most {MAX_SCALAR_NAMES} names; keep the step out of them")
        self.loss_name = training_loss([name, self.loss_name or ""])
        stored_name = self._stored_names.setdefault(name, escape_for_sqlite(name))
        if stored_name == name:
            self._plain_names.add(name)
        return stored_name


def _suggest_medium(value: object) -> str:
    """Return a further sentence that says how to log a value that is no number, or an empty text."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, str):
        return ". To log a text, wrap it in dashtrain.Text"
    if hasattr(value, "columns") or isinstance(first, Mapping):
        return ". To log a table, wrap it in dashtrain.Table"
    if getattr(value, "ndim", 0):
        return ". Log its mean, or wrap it in dashtrain.Image or dashtrain.Histogram"
    return ""


def _check_length(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ArgumentError(f"a name must have 1 to {MAX_NAME_LENGTH} characters")


def as_number(value: Any) -> float | Later[float]:
    """Return one real number as a float, or raise `ArgumentError` for anything else.

    This never waits for a device. For a value on a device, it returns a function that gives the float later.
    """
    if is_torch(value):
        if value.numel() == 1 and not value.is_complex():
            if value.is_cpu and type(value).__name__ == "Tensor":  # A subclass may have no memory of its own.
                return float(value.item())
            if value.is_meta:
                raise ArgumentError("it is on the meta device, where tensors have no values")
            if is_capturing():
                raise ArgumentError(
                    "it has no value while a CUDA graph is captured. Log it after each replay"
                )
            from dashtrain.kernels.torch_kernel import copy_to_host, local_values

            with hide_from_dispatch_modes():
                host_copy = copy_to_host(local_values(value))
            return Pending(lambda: float(host_copy().item()), host_copy.is_ready)
    elif isinstance(value, Real | Decimal | np.bool_):
        return float(value)
    elif isinstance(value, Pending):
        return value
    elif hasattr(value, "__array__") and hasattr(value, "shape") and math.prod(value.shape) == 1:
        # A JAX array may still be being computed. It is immutable, so it can safely be read later.
        if hasattr(value, "copy_to_host_async"):
            value.copy_to_host_async()
            return Pending(lambda: float(np.asarray(value).item()), value.is_ready)
        item = np.asarray(value).item()
        if isinstance(item, Real):
            return float(item)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise ArgumentError(f"it is a {type(value).__name__}{shape}, not one real number")


def is_pending(number: float | Later[float]) -> bool:
    """Return whether reading this number might wait for a device."""
    if isinstance(number, Pending):
        return not number.is_ready()
    return callable(number)


def as_integer(value: Any, argument_name: str) -> int:
    """Return a step or a count as an int. It may be a number of Python, NumPy or a framework."""
    if type(value) is int and 0 <= value <= MAX_STEP:
        return value
    if not isinstance(value, str | bytes | bool):
        try:
            integer = int(value)
            if 0 <= integer <= MAX_STEP and integer == value:
                return integer
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise ArgumentError(f"{argument_name} must be a whole number from 0 to 2**53 - 1, not {value!r}.")


def as_name(value: object, argument_name: str) -> str:
    """Return a scalar's name, or a glob of names, in the form in which it is stored."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME_LENGTH:
        raise ArgumentError(
            f"{argument_name} must be text of 1 to {MAX_NAME_LENGTH} characters, not {value!r:.80}."
        )
    return escape_for_sqlite(value)


def as_time(value: Any) -> float:
    """Return a number or a `datetime` as seconds since 1970."""
    seconds = value.timestamp() if hasattr(value, "timestamp") else value
    if isinstance(seconds, Real) and 0 <= float(seconds) < _MAX_EPOCH_SECONDS:
        return float(seconds)
    raise ArgumentError(f"time must be in seconds since 1970, as time.time() gives it, not {value!r}.")
