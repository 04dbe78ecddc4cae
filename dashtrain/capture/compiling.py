"""Keeps dashtrain's hooks out of the way of `torch.compile`.

A forward hook that comes and goes makes compiled code recompile at every report, until the compiler gives up
and raises. A compiled function leaves no mark on the model, so the only safe rule is about the whole process:
once it has compiled anything, no forward hook is set while compiled code runs, unless report steps are forced
to run eagerly.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import torch

from dashtrain.core import internals

Hook = TypeVar("Hook", bound=Callable[..., Any])

_HOOK_WARNING_PATTERN = r"Using `torch\.compile\(module\)` when there are global hooks"
# On an older torch, a hidden hook is called through a wrapper with this code, and not directly by its caller.
WRAPPER_CODE = cast(Any, torch.compiler.disable(lambda: None)).__code__


class Listener(Protocol):
    """Something that must remove its hooks before torch compiles."""

    def on_compile(self) -> None: ...


class TemporaryHook(functools.partial[None]):
    """A hook whose pickled copies do nothing and do not need dashtrain.

    Ctrl-C can leave the hook on a model, which the job may then save.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")


_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def uncompiled(function: Hook) -> Hook:
    """Hide a hook from the compiler. Unlike `torch.compiler.disable`, this costs nothing per call."""
    if internals.skip_frames(function, breaks_graph=True):
        return function
    return cast(Hook, torch.compiler.disable(function))


def never_compiled_alone(function: Hook) -> Hook:
    """Keep a hook from being compiled by itself, but let compiled code trace it without a graph break.

    The hook must return at once while torch is compiling.
    """
    if internals.skip_frames(function, breaks_graph=False):
        return function
    return cast(Hook, torch.compiler.disable(function))


def has_compiled() -> bool:
    """Return whether this process has compiled anything, or could do so without telling the listeners."""
    return internals.has_compiled() or not internals.call_before_compiling.works


def bind_has_compiled() -> Callable[[], bool]:
    """Return a function that answers as `has_compiled` does, and is cheap enough for every step."""
    return internals.has_compiled.without_guard() if internals.call_before_compiling.works else has_compiled


def listen(listener: Listener) -> None:
    """Call the listener whenever a compilation is about to start, for as long as the listener exists."""
    _listeners.add(listener)
    silence_hook_warning()
    internals.call_before_compiling(_notify_listeners)


def silence_hook_warning() -> None:
    """Stop torch from warning of process-wide hooks at each compiled call. Ours are never compiled."""
    for _, message, *_ in warnings.filters:
        if getattr(message, "pattern", None) == _HOOK_WARNING_PATTERN:
            return
    warnings.filterwarnings("ignore", _HOOK_WARNING_PATTERN, UserWarning)


@never_compiled_alone
def _notify_listeners(*_: object) -> None:
    """Torch holds a lock meanwhile. If it began to compile a listener, it would wait for that lock."""
    for listener in list(_listeners):
        listener.on_compile()


class Eager:
    """Runs compiled code eagerly while a report step of any session is under way."""

    is_possible = hasattr(torch.compiler, "set_stance")  # Torch has it from version 2.6 on.
    _holder_count = 0
    _stance: Any = None

    @classmethod
    def acquire(cls) -> None:
        if cls._holder_count == 0:
            cls._stance = torch.compiler.set_stance("force_eager")
        cls._holder_count += 1

    @classmethod
    def release(cls) -> None:
        cls._holder_count -= 1
        if cls._holder_count == 0:
            cls._stance.__exit__(None, None, None)
