"""Shows on which tensor the job calls `backward`. Torch has no hook for that, so the method is wrapped."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from dashtrain.core import internals


class BackwardListener(Protocol):
    """What the wrapper calls. These methods must not raise, and must be hidden from the compiler."""

    def before_backward(self, loss: torch.Tensor, gradient: object) -> None:
        """`gradient` is the first argument of `backward`, which most jobs leave at None."""

    def after_backward(self) -> None:
        """This is not called if the backward pass raises an error."""


class _Wrapper:
    """Puts a function in the place of `Tensor.backward`, for as long as it has listeners."""

    def __init__(self) -> None:
        self.listeners: tuple[BackwardListener, ...] = ()
        self._function: Callable[..., Any] | None = None
        # A function mode or a tensor subclass calls the method a second time, from inside the first call.
        self._threads_in_backward: set[int] = set()

    def install(self) -> bool:
        """Wrap the method if that has not been done. Return whether the compiler ignores the wrapper."""
        if self._function is None:
            self._function = self._wrap(torch.Tensor.backward)
            torch.Tensor.backward = self._function  # type: ignore[method-assign]
        return internals.skip_frame_only(self._function)

    def uninstall(self) -> None:
        if self._function is torch.Tensor.backward:  # Otherwise someone has wrapped ours, and still calls it.
            torch.Tensor.backward = self._function.__wrapped__  # type: ignore[method-assign, attr-defined]
            self._function = None

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def backward(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            if thread in self._threads_in_backward:
                return original(tensor, *args, **kwargs)
            listeners = self.listeners
            for listener in listeners:
                listener.before_backward(tensor, args[0] if args else kwargs.get("gradient"))
            try:
                self._threads_in_backward.add(thread)
                result = original(tensor, *args, **kwargs)
            finally:
                self._threads_in_backward.discard(thread)
            for listener in listeners:
                listener.after_backward()
            return result

        return backward


_wrapper = _Wrapper()


def add_listener(listener: BackwardListener) -> bool:
    """Tell the listener about each call of `Tensor.backward`. Return whether that is safe under compiling.

    The newest listener comes first. So a session's tape has stopped before `dashtrain run` reads the loss.
    """
    if listener not in _wrapper.listeners:
        _wrapper.listeners = (listener, *_wrapper.listeners)
    return _wrapper.install()


def remove_listener(listener: BackwardListener) -> None:
    _wrapper.listeners = tuple(other for other in _wrapper.listeners if other is not listener)
    if not _wrapper.listeners:
        _wrapper.uninstall()
