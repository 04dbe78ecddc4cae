"""Notices the outermost calls of modules, with their arguments, at every step.

A process-wide hook waits for a call. While a call that it has taken is running, that hook is removed, so the
modules inside keep their fast path and cost nothing. A hook on the called module then shows the call's end.
"""

import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from dashtrain.capture import compiling
from dashtrain.capture.forward import can_watch_forward, is_real_forward
from dashtrain.capture.models import WatchedModels
from dashtrain.capture.step_internals import get_forward_hooks
from dashtrain.core import internals
from dashtrain.recording.recorder import Recorder

# After this many calls of other modules, such as a loader's transforms, the hook waits for the next step.
MAX_OTHER_CALLS = 10_000
# In eval mode these modules have a fast path, which rounds differently. A hook on them can switch it off.
MODULES_WITH_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MAX_KNOWN_MODULES = 100
_GLOBALS_OF_MODULE_CALLS = vars(nn.modules.module)


class _OtherModule(NamedTuple):
    """A module that is not watched, such as a loss function, a teacher or a wrapper."""

    reference: "weakref.ref[nn.Module]"
    has_parameters: bool
    holds_watched_module: bool


class CallListener(Protocol):
    """What `OuterCalls` calls, always on the training thread."""

    @property
    def follows_other_modules(self) -> bool:
        """Whether the listener now wants to hear of modules that are not watched."""

    def on_call_begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], frame: FrameType
    ) -> None:
        """Handle the start of an outermost call of a watched module. `frame` is torch's, inside the call."""

    def on_other_call_begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], frame: FrameType
    ) -> None:
        """Handle the start of a call of a module that has parameters, and is not watched."""

    def on_call_end(self, output: Any, /) -> None:
        """Handle the end of either kind of call. This is not called if the module raises an error."""

    def on_endless_call(self) -> None:
        """Handle the start of a call whose end is not shown, such as a wrapper's or a traced one."""


class OuterCalls:
    """Tells a listener about each outermost call of a watched module, until the process compiles."""

    def __init__(self, recorder: Recorder, listener: CallListener) -> None:
        self.thread = threading.get_ident()  # The caller keeps this equal to the training thread's id.
        self._recorder = recorder
        self._listener = listener
        global_hooks = internals.hook_table(None)
        self._entry_hooks: dict[int, Any] = OrderedDict() if global_hooks is None else global_hooks
        self._exit_hooks: dict[int, Any] | None = None  # The hook table of the module that is being called.
        self._hook_id = RemovableHandle(self._entry_hooks).id
        self._exit_hook = compiling.TemporaryHook(self._on_exit)
        self._modules_by_id: dict[int, weakref.ref[nn.Module]] = {}
        self._other_modules: dict[int, _OtherModule] = {}  # By id.
        self._other_calls_left = 0
        self._read_keywords = internals.keywords_of_call.without_guard()
        self.is_enabled = global_hooks is not None and can_watch_forward()

    def watch(self, models: WatchedModels) -> None:
        """Follow the modules that these models have now."""
        self._modules_by_id = {id(node.module()): node.module for model in models for node in model.nodes}
        self._other_modules.clear()
        compiling.listen(self)
        if compiling.has_compiled():
            self.close()

    def arm(self) -> None:
        """Forget the call under way, if any, and wait for the next one."""
        if self._exit_hooks is not None:
            self._exit_hooks.pop(self._hook_id, None)
            self._exit_hooks = None
        if self.is_enabled:
            self._other_calls_left = MAX_OTHER_CALLS
            self._entry_hooks[self._hook_id] = self._on_enter

    def close(self) -> None:
        """Remove both hooks for good."""
        self.is_enabled = False
        self._entry_hooks.pop(self._hook_id, None)
        self.arm()

    def on_compile(self) -> None:
        self.close()

    @compiling.never_compiled_alone
    def _on_enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self.thread:
            return
        try:
            reference = self._modules_by_id.get(id(module))
            is_watched = reference is not None and reference() is module
            if not is_watched and not self._listener.follows_other_modules:
                self._other_calls_left -= 1
                if self._other_calls_left <= 0:
                    self._entry_hooks.pop(self._hook_id, None)
                return
            if self._recorder.process != os.getpid() or not is_real_forward():
                self._listener.on_endless_call()
                return
            other = None if is_watched else self._describe_other(module)
            if other and not other.has_parameters:
                return
            has_fast_path = not module.training and isinstance(module, MODULES_WITH_FAST_PATH)
            frame: FrameType | None = sys._getframe(1)
            if frame and frame.f_globals is not _GLOBALS_OF_MODULE_CALLS:
                frame = internals.find_module_call()
            if frame is None or has_fast_path or (other and other.holds_watched_module):
                self._listener.on_endless_call()
                return
            del self._entry_hooks[self._hook_id]
            self._exit_hooks = get_forward_hooks(module)
            self._exit_hooks[self._hook_id] = self._exit_hook
            begin = self._listener.on_call_begin if is_watched else self._listener.on_other_call_begin
            begin(module, args, self._read_keywords(frame), frame)
        except Exception as error:
            self._recorder.faults.failed("watching a forward pass", error)

    @compiling.never_compiled_alone
    def _on_exit(self, module: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self.thread:
            return
        try:
            self.arm()
            self._listener.on_call_end(output)
        except Exception as error:
            self._recorder.faults.failed("watching a forward pass", error)

    def _describe_other(self, module: nn.Module) -> _OtherModule:
        other = self._other_modules.get(id(module))
        if other is None or other.reference() is not module:
            other = _OtherModule(
                weakref.ref(module),
                has_parameters=next(module.parameters(), None) is not None,
                holds_watched_module=any(id(inner) in self._modules_by_id for inner in module.modules()),
            )
            if len(self._other_modules) < _MAX_KNOWN_MODULES:
                self._other_modules[id(module)] = other
        return other
