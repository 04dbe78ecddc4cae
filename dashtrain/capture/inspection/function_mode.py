"""A `TorchFunctionMode` that is switched on and off from hooks, and not by a `with` block."""

import sys
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from dashtrain.capture import compiling
from dashtrain.capture.step_internals import backward_pass_id, count_function_modes, is_only_function_mode
from dashtrain.core import inspection_internals, internals
from dashtrain.recording.source_lines import is_recording_frame


class FunctionListener(Protocol):
    """What a `FunctionWatcher` calls. These methods must not raise."""

    def before_backward(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any], frame: FrameType
    ) -> None: ...

    def after_function(
        self, name: str, args: tuple[Any, ...], keywords: Mapping[str, Any], result: Any, frame: FrameType
    ) -> None: ...


class FunctionWatcher(TorchFunctionMode):
    """Passes every call on unchanged, and tells a listener about `backward` and the functions in `names`.

    Torch keeps a stack of modes for each thread. While a mode handles a call, it is off that stack. So the
    calls inside a torch function are not seen, and neither is anything inside a backward pass.
    """

    def __init__(self, listener: FunctionListener | None) -> None:
        self.names: Collection[str] = ()
        self.is_listening = False
        self.is_on_stack = False
        self.call_count = 0
        self._listener = listener

    def enter(self) -> None:
        """Enter the mode, unless the job has its own mode, whose exit would then take ours off the stack."""
        if not self.is_on_stack and _can_change_stack() and not (count_function_modes() and has_job_mode()):
            self.__enter__()
            self.is_on_stack = True

    def leave(self) -> None:
        """Leave the mode if that is possible here. Otherwise `is_on_stack` stays True, so try again later."""
        if self.is_on_stack and _can_change_stack():
            self._leave_stack()

    def leave_before_compiling(self) -> None:
        """The compiler is about to copy the stack. With the mode on it, it would compile again later."""
        if self.is_on_stack and backward_pass_id() == internals.NOT_IN_BACKWARD:
            self._leave_stack()

    def _leave_stack(self) -> None:
        if is_only_function_mode(self):
            self.__exit__(None, None, None)
            self.is_on_stack = False
            return
        modes = inspection_internals.function_modes() or []
        if self not in modes:
            return
        modes_above = modes[modes.index(self) + 1 :]
        if all(isinstance(mode, FunctionWatcher) for mode in modes_above):  # They are ours too.
            for mode in (*reversed(modes_above), self):
                mode.__exit__(None, None, None)
            for mode in modes_above:
                mode.__enter__()
            self.is_on_stack = False

    @compiling.never_compiled_alone
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        keywords = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **keywords)
        name = getattr(function, "__name__", "")
        if name in inspection_internals.DROPPED_ARGUMENTS:
            keywords = inspection_internals.dropped_keywords(function, find_caller()) | keywords
        if not self.is_listening or self._listener is None:
            return function(*args, **keywords)
        self.call_count += 1
        if name == "__get__":  # An attribute of a tensor is being read.
            name = getattr(getattr(function, "__self__", None), "__name__", "")
        elif name == "backward":
            self._listener.before_backward(args, keywords, find_caller())
        result = function(*args, **keywords)
        if name in self.names:
            self._listener.after_function(name, args, keywords, result, find_caller())
        return result


def has_job_mode() -> bool:
    """Return whether the job has a function mode of its own on this thread's stack."""
    modes = inspection_internals.function_modes()
    return modes is None or not all(isinstance(mode, FunctionWatcher) for mode in modes)


def find_caller() -> FrameType:
    """Return the frame that has called the torch function. Another of our modes may be in between."""
    frame = sys._getframe(1)
    while (_is_our_mode(frame) or frame.f_code is compiling.WRAPPER_CODE) and frame.f_back:
        frame = frame.f_back
    return frame


def _is_our_mode(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__torch_function__" and is_recording_frame(frame)


def _can_change_stack() -> bool:
    """A backward pass works on a copy of the stack, and so does the compiler."""
    return backward_pass_id() == internals.NOT_IN_BACKWARD and not torch.compiler.is_compiling()
