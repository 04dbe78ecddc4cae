"""Turns the calls on a tape into entries that refer to each other, so that no intermediate tensor is kept."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from dashtrain.capture.nan_origin.calls import Autocast, Call, Kept, Pass, Result, Source
from dashtrain.capture.outputs import tensors_in
from dashtrain.capture.replay.random_state import RandomState
from dashtrain.core import internals, replay_internals
from dashtrain.recording.source_lines import Place

# These limits hold from one backward pass to the next.
MAX_CALLS = 500
MAX_MODULE_CALLS = 64
MAX_PASSES = 64  # Of one step, this many micro-batches are kept.
MAX_TENSORS = 10_000
MAX_KEPT_OUTPUT_ELEMENTS = 2**20
# If all results of a step have more elements than this, the tape never holds on to them.
MAX_WAITING_ELEMENTS = 2**20
_MAX_ARGUMENT_DEPTH = 4
_MAX_ARGUMENT_MEMBERS = 1000

# Where a call was made, whether gradients were enabled, and the state of autocast.
Setting: TypeAlias = tuple[Place, bool, Autocast]


class Entries:
    """The passes of one step.

    Attributes:
        passes: The passes that have had their backward pass.
        module_calls: The calls of modules since the last backward pass.
        function_calls: The calls of torch functions since the last backward pass.
        last_scalar: The latest single number since then that needs a gradient. It may be the loss.
    """

    def __init__(self, max_bytes: float) -> None:
        """`max_bytes` limits the size of the batches that are kept from earlier passes of a step."""
        self._max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        """Let go of every tensor."""
        self.passes: deque[Pass] = deque(maxlen=MAX_PASSES)
        self.module_calls: list[Call] = []
        self.function_calls: list[Call] = []
        self.last_scalar: tuple[torch.Tensor, Result] | None = None
        # The key is the id of a tensor. A weak reference shows that the id has not passed to another tensor.
        # A tensor that the tape holds needs none, and torch could not swap a parameter that has one.
        self._sources: dict[int, tuple[weakref.ref[torch.Tensor] | None, Source]] = {}
        self._open_call: Call | None = None
        self._kept: list[Kept] = []
        self._kept_bytes = 0
        self._result_elements = 0
        self._has_mutable_container = False
        self._call_count = 0
        self._last_allowed_call = MAX_CALLS

    @property
    def has_room(self) -> bool:
        """Whether another function may be added before the next backward pass."""
        return self._call_count < self._last_allowed_call

    def list_places_that_can_wait(self) -> set[Place]:
        """Return the lines of the trained modules' calls, if these entries could have been made later.

        They could if the results are small, and if the job changes nothing that it has passed to a call.
        """
        if self._has_mutable_container or self._result_elements > MAX_WAITING_ELEMENTS:
            return set()
        if not all(kept.is_unchanged for kept in self._kept):
            return set()
        return {call.place for taped in self.passes for call in taped.calls}

    def begin_module(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        setting: Setting,
        random_state: RandomState,
    ) -> None:
        is_full = len(self.module_calls) >= MAX_MODULE_CALLS or len(self._sources) >= MAX_TENSORS
        if is_full or (self._kept_bytes > self._max_bytes and not self.module_calls):
            self.clear()
        call = self._make_call(weakref.ref(module), args, kwargs, setting)
        call.random_state = random_state
        self.module_calls.append(call)
        self._open_call = call

    def end_module(self, output: Any) -> None:
        """Add the output of the call that `begin_module` was last told of."""
        call = self._open_call
        if call is None:
            return
        self._open_call = None
        tensors = [tensor for _, tensor in tensors_in(output)]
        is_small = sum([tensor.numel() for tensor in tensors]) <= MAX_KEPT_OUTPUT_ELEMENTS
        if is_small and self._kept_bytes <= self._max_bytes:
            call.outputs = [self._keep(tensor) for tensor in tensors]
        if not isinstance(output, torch.Tensor | tuple):
            self._has_mutable_container = True
        self._add_results(call, tensors)

    def add_function(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        setting: Setting,
        result: Any,
    ) -> None:
        """Add a call of a torch function, if it has made or changed a tensor."""
        tensors = list_results(result)
        if tensors:
            call = self._make_call(function, args, kwargs, setting)
            self.function_calls.append(call)
            self._add_results(call, tensors)

    def end_pass(self, loss: torch.Tensor) -> None:
        """Add that the job calls `backward` on a tensor."""
        reference, source = self._sources.get(id(loss), (None, None))
        result = source if isinstance(source, Result) and reference and reference() is loss else None
        self.passes.append(Pass(result, self.module_calls))
        self.module_calls = []
        self.function_calls = []
        self.last_scalar = None
        self._last_allowed_call = self._call_count + MAX_CALLS

    def _make_call(
        self, callee: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], setting: Setting
    ) -> Call:
        self._call_count += 1
        taped_args = self._replace_tensors(args, 0)
        taped_kwargs = self._replace_tensors(dict(kwargs), 0) if kwargs else {}
        return Call(self._call_count, callee, taped_args, taped_kwargs, *setting)

    def _add_results(self, call: Call, tensors: list[torch.Tensor]) -> None:
        for position, tensor in enumerate(tensors):
            result = Result(call, position)
            self._sources[id(tensor)] = (weakref.ref(tensor), result)
            element_count = tensor.numel()
            self._result_elements += element_count
            if tensor.requires_grad and element_count == 1 and type(tensor) is torch.Tensor:
                with replay_internals.unseen():
                    self.last_scalar = (tensor.detach(), result)

    def _replace_tensors(self, container: Any, depth: int) -> Any:
        """Return a copy of a tuple, list or dict, with a `Source` in the place of each tensor."""
        is_dict = type(container) is dict
        if depth and type(container) is not tuple:
            self._has_mutable_container = True
        members = []
        for member in container.values() if is_dict else container:
            if isinstance(member, torch.Tensor):
                known = self._sources.get(id(member))
                if known is None or (known[0] is not None and known[0]() is not member):
                    kept = self._keep(member)
                    known = (None if kept.tensor is member else weakref.ref(member), kept)
                    self._sources[id(member)] = known
                members.append(known[1])
            elif type(member) in (tuple, list, dict) and _can_look_inside(member, depth):
                members.append(self._replace_tensors(member, depth + 1))
            else:
                members.append(member)
        return dict(zip(container, members, strict=True)) if is_dict else type(container)(members)

    def _keep(self, tensor: torch.Tensor) -> Kept:
        requires_grad = tensor.requires_grad
        if not tensor.is_leaf:  # Its graph must not live longer because of us.
            with replay_internals.unseen():
                tensor = tensor.detach()
        _, version = internals.base_and_version(tensor)
        kept = Kept(tensor, version, requires_grad)
        if not isinstance(tensor, nn.Parameter):
            self._kept_bytes += tensor.numel() * tensor.element_size()
            self._kept.append(kept)
        return kept


def list_results(result: object) -> list[torch.Tensor]:
    """Return the tensors that a torch function has returned."""
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, tuple | list) and result and isinstance(result[0], torch.Tensor):
        return [member for member in result if isinstance(member, torch.Tensor)]
    return []


def _can_look_inside(container: Any, depth: int) -> bool:
    return depth < _MAX_ARGUMENT_DEPTH and len(container) <= _MAX_ARGUMENT_MEMBERS
