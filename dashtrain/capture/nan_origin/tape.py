"""Notes at every step how the loss is computed, so that it can be computed again.

A module's call is one entry, however much happens inside it. From the end of such a call to the backward
pass, a function mode notes each torch function. That is the job's own loss code, and it is usually short.

Nearly every tape is thrown away unread. So the calls of a pass wait as plain notes, and become entries only
when they are read. A note holds the call's own tensors, so this is done only where an earlier step has shown
that those are small, and that the job does not change them.
"""

import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from dashtrain.capture import compiling
from dashtrain.capture.inspection.function_mode import FunctionWatcher, find_caller
from dashtrain.capture.nan_origin.calls import Autocast
from dashtrain.capture.nan_origin.entries import Entries
from dashtrain.capture.replay.random_state import RandomState
from dashtrain.capture.step_internals import is_any_autocast_enabled, is_traced
from dashtrain.core.inspection_internals import DROPPED_ARGUMENTS, dropped_keywords
from dashtrain.recording.faults import Faults
from dashtrain.recording.source_lines import Place

MAX_WAITING_NOTES = 100
STEPS_BETWEEN_CHECKS = 200  # After these, one step makes its entries at once, to see whether notes may wait.

_AUTOCAST_DEVICES = ("cpu", "cuda")
_TENSOR_ATTRIBUTES = frozenset({"T", "mT", "data", "real", "imag"})  # Other attributes lead to no loss.
_SPECIAL_NAMES = frozenset({"__get__", "__set__", "__setitem__", *DROPPED_ARGUMENTS})
_RESULT_TYPES = (torch.Tensor, tuple, list)
_SKIPPED_FOLDERS = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parents[1]) + os.sep)

_tapes: "weakref.WeakSet[Tape]" = weakref.WeakSet()


class Tape:
    """Holds the passes of the open step. Only the training thread may call it."""

    def __init__(self, max_bytes: float, faults: Faults) -> None:
        """`max_bytes` limits the size of the batches that are kept from earlier passes of a step."""
        self.devices: tuple[torch.device, ...] = ()  # The devices whose random state a replay needs.
        self.mode = _TapeMode(self)
        self.faults = faults
        self._entries = Entries(max_bytes)
        self._has_entries = False
        self._notes: list[tuple[Any, ...]] = []  # Each is a method of `Entries`, and its arguments.
        self._notes_may_wait = False
        self._places_that_can_wait: set[Place] = set()
        self._steps_until_check = 0
        self._is_call_open = False
        _tapes.add(self)

    def begin_module(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], place: Place
    ) -> None:
        """Note the start of a module's call. A pass without gradients only counts inside the loss code."""
        is_in_loss_code = self.mode.is_listening
        if self.mode.is_on_stack:
            self.pause()
        if self._notes:  # They may keep a graph alive, whose memory the new pass needs.
            self.read()
        is_grad_enabled = torch.is_grad_enabled()
        self._is_call_open = is_in_loss_code or is_grad_enabled
        if not self._is_call_open:
            return
        setting = (place, is_grad_enabled, _read_autocast() if is_any_autocast_enabled() else ())
        self._notes.append((Entries.begin_module, module, args, kwargs, setting, RandomState(self.devices)))
        self._notes_may_wait = place in self._places_that_can_wait
        if not self._notes_may_wait:
            self.read()

    def end_module(self, output: Any) -> None:
        """Note the end of the call that `begin_module` was told of, and listen to the code after it."""
        if not self._is_call_open:
            return
        self._is_call_open = False
        self._notes.append((Entries.end_module, output))
        if self._notes_may_wait or self.read().has_room:
            self.mode.enter()
            self.mode.is_listening = self.mode.is_on_stack

    def add_function(
        self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any, place: Place
    ) -> None:
        """Note a call of a torch function."""
        setting = (place, torch.is_grad_enabled(), _read_autocast() if is_any_autocast_enabled() else ())
        self._notes.append((Entries.add_function, function, args, kwargs, setting, result))
        if not self._notes_may_wait or len(self._notes) >= MAX_WAITING_NOTES:
            self.mode.is_listening = self.read().has_room

    def end_pass(self, loss: torch.Tensor) -> None:
        """Note that the job calls `backward` on a tensor."""
        self.pause()
        self._notes.append((Entries.end_pass, loss))
        if not self._notes_may_wait:
            self.read()

    def read(self) -> Entries:
        """Return the entries of the open step. The rest of the pass under way is entered at once."""
        notes = self._notes
        self._notes = []
        self._notes_may_wait = False
        self._has_entries = True
        was_listening = self.mode.is_listening
        self.mode.is_listening = False  # Our own calls of torch do not belong on the tape.
        for method, *arguments in notes:
            method(self._entries, *arguments)
        self.mode.is_listening = was_listening
        return self._entries

    def pause(self) -> None:
        """Stop listening to functions until a module's call has ended."""
        self.mode.is_listening = False
        if self.mode.is_on_stack:
            self.mode.leave()

    def clear(self) -> None:
        """Let go of every tensor, because the step has ended."""
        if self.mode.is_on_stack:
            self.pause()
        self._is_call_open = False
        self._notes_may_wait = False
        self._notes = []
        self._steps_until_check -= 1
        if self._steps_until_check == 0:
            self._places_that_can_wait = set()
        elif self._steps_until_check < 0 and self._entries.passes:
            self._places_that_can_wait = self._entries.list_places_that_can_wait()
            self._steps_until_check = STEPS_BETWEEN_CHECKS
        if self._has_entries:
            self._has_entries = False
            self._entries.clear()


def find_call_place(frame: FrameType) -> Place:
    """Return the first line outside torch and dashtrain, from this frame outwards. It may be a library's."""
    while frame.f_code.co_filename.startswith(_SKIPPED_FOLDERS) and frame.f_back:
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno or 0)


class _TapeMode(FunctionWatcher):
    """Passes every call on unchanged, and then notes it on the tape."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(None)
        self._tape = weakref.proxy(tape)

    @compiling.never_compiled_alone
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        keywords = kwargs or {}
        name = getattr(function, "__name__", "")
        is_special = name in _SPECIAL_NAMES
        if is_special and name in DROPPED_ARGUMENTS:
            keywords = dropped_keywords(function, find_caller()) | keywords
        result = function(*args, **keywords)
        if not self.is_listening or (is_special and _leads_to_no_loss(name, function)):
            return result
        try:
            if not is_traced():
                changed = args[0] if name == "__setitem__" else result
                if isinstance(changed, _RESULT_TYPES):
                    place = find_call_place(sys._getframe(1))
                    self._tape.add_function(function, args, keywords, changed, place)
        except Exception as error:
            self.is_listening = False
            self._tape.faults.failed("noting the computation of the loss", error, dropped=0)
        return result


def _leads_to_no_loss(name: str, function: Any) -> bool:
    """Return whether the function sets an attribute of a tensor, or reads one that is no tensor."""
    if name == "__get__":
        attribute = getattr(function, "__self__", None)
        return getattr(attribute, "__name__", "") not in _TENSOR_ATTRIBUTES
    return name == "__set__"


def _read_autocast() -> Autocast:
    enabled = [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def _clear_all() -> None:
    """A process that is forked in the loss code would keep the mode for its whole life."""
    for tape in _tapes:
        tape.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clear_all)
