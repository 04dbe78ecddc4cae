"""The entries of a tape. Each call refers to the calls that made its arguments, and not to their tensors."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from dashtrain.capture.replay.random_state import RandomState
from dashtrain.core import internals
from dashtrain.recording.source_lines import Place

Autocast: TypeAlias = tuple[tuple[str, torch.dtype], ...]  # Each device type that has it on, with its dtype.


@dataclass(slots=True, eq=False)
class Kept:
    """A tensor that the tape holds, such as a batch. It is the job's own tensor, and not a copy."""

    tensor: torch.Tensor
    version: int
    requires_grad: bool

    @property
    def is_unchanged(self) -> bool:
        """Whether nothing has written to the tensor since it was kept."""
        _, version = internals.base_and_version(self.tensor)
        return version == self.version


@dataclass(slots=True, eq=False)
class Call:
    """One call of a module or of a torch function. In its arguments, a `Source` stands for each tensor."""

    number: int
    callee: "Callable[..., Any] | weakref.ref[nn.Module]"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    is_grad_enabled: bool
    autocast: Autocast
    random_state: RandomState | None = None  # Only a module's call has the fields from here on.
    outputs: list[Kept] | None = None  # They are only kept if they are small.

    @property
    def is_module(self) -> bool:
        return isinstance(self.callee, weakref.ref)

    def iter_sources(self) -> Iterator["Source"]:
        return iter_sources((self.args, self.kwargs))


class Result(NamedTuple):
    """One of the tensors that a call has returned."""

    call: Call
    position: int


Source: TypeAlias = Kept | Result


def iter_sources(value: object) -> Iterator[Source]:
    if isinstance(value, Kept | Result):
        yield value
    elif type(value) in (tuple, list):
        for member in value:  # type: ignore[attr-defined]
            yield from iter_sources(member)
    elif type(value) is dict:
        yield from iter_sources(list(value.values()))


def list_calls_behind(last_calls: list[Call]) -> list[Call]:
    """Return these calls and all that they depend on, in the order in which the job made them."""
    found = set(last_calls)
    waiting = list(last_calls)
    while waiting:
        for source in waiting.pop().iter_sources():
            if isinstance(source, Result) and source.call not in found:
                found.add(source.call)
                waiting.append(source.call)
    return sorted(found, key=lambda call: call.number)


class Pass(NamedTuple):
    """What led to one loss."""

    loss: Result | None  # It is None if the tape has not seen how the loss was made.
    calls: list[Call]  # What is replayed if there is no loss.
