"""Runs the calls of a tape again, on copies, and finds the origin of the bad values that they give."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from dashtrain.capture.inspection.graph import MAX_NODES, list_nodes
from dashtrain.capture.nan_origin.arguments import (
    find_batch_size,
    format_path,
    iter_named_arguments,
    list_tensors_of_argument,
    name_argument,
)
from dashtrain.capture.nan_origin.calls import Call, Kept, Pass, Result, list_calls_behind
from dashtrain.capture.nan_origin.entries import list_results
from dashtrain.capture.nan_origin.rewinding import Rewinding
from dashtrain.capture.nan_origin.tracking import Tracker, name_function
from dashtrain.capture.nan_origin.values import find_fault
from dashtrain.capture.outputs import tensors_in
from dashtrain.capture.replay.copies import CannotReplay, Copier
from dashtrain.capture.replay.guard import guard_replay
from dashtrain.capture.replay.outside_state import OutsideState
from dashtrain.core.nan_origin import NanOrigin
from dashtrain.errors import log_caught


class Names(NamedTuple):
    """The names of the watched modules, and those of their parameters and buffers, by id."""

    modules: Mapping[int, str]
    tensors: Mapping[int, tuple[str, str]]  # The tensor's name, and its module's.


class _OriginFound(Exception):
    """Ends the backward pass of a replay."""


class Replay:
    """One replay of one pass. Errors of the job's code end it, and never leave this class.

    Attributes:
        is_whole: Whether everything that led to the loss has run again, forward and backward.
        has_run_modules: Whether all calls of modules have run again.
    """

    def __init__(
        self, taped: Pass, names: Names, *, can_run_modules: bool, rewinding: Rewinding | None = None
    ) -> None:
        """If the weights have changed since the pass, the modules cannot run, and their outputs stand in."""
        self._rewinding = rewinding
        self.is_whole = False
        self.has_run_modules = can_run_modules
        self._loss = taped.loss
        self._calls = list_calls_behind([taped.loss.call] if taped.loss else taped.calls)
        self._names = names
        self._can_run_modules = can_run_modules
        self._copier = Copier()
        self._outside_state = OutsideState(self._copier)
        self._layer_names: dict[int, str] = {}  # By the id of a module's copy.
        self._tracker = Tracker(find_batch_size(self._calls), self._layer_names)
        self._kept_copies: dict[Kept, torch.Tensor] = {}
        self._results: dict[Call, list[torch.Tensor]] = {}
        self._seen_tensor_ids: set[int] = set()
        self._first_data_fault: NanOrigin | None = None
        self._gradient_origin: NanOrigin | None = None

    def find_origin(self, *, with_backward: bool) -> NanOrigin | None:
        """Return where the bad values of the loss or the gradients came from, if the replay shows it."""
        if not self._calls:
            return None
        for call in self._calls:
            self._try_call(call)
        ends = self._list_ends()
        if ends is None:  # Without a way to the loss, the data is all that can be blamed.
            return self._first_data_fault
        for tensor in ends:
            if origin := self._tracker.find_origin(tensor):
                return origin
        if with_backward:
            self._try_backward(ends)
        return self._gradient_origin or (None if self.is_whole else self._first_data_fault)

    def find_latest_origin(self) -> NanOrigin | None:
        """Return the origin of the last bad value of a pass that has raised an error."""
        for call in self._calls:
            self._try_call(call)
        return self._tracker.latest_origin or self._first_data_fault

    def plan_rewinding(self) -> Rewinding:
        """Return how a second replay can undo what the job's own pass has done to its modules."""
        return Rewinding(self._copier.modules)

    def __enter__(self) -> "Replay":
        return self

    def __exit__(self, *error: object) -> None:
        """Undo what the job's code has done to its globals, and free the activations."""
        self._outside_state.restore()
        self._results.clear()
        self._kept_copies.clear()
        self._copier = Copier()

    def _list_ends(self) -> list[torch.Tensor] | None:
        """Return the loss, or else the outputs of the last module. A model's own loss stands for them all."""
        results = self._results.get(self._calls[-1])
        if results is None:
            return None
        if self._loss:
            return results[self._loss.position : self._loss.position + 1] or None
        return [tensor for tensor in results if tensor.numel() == 1 and tensor.requires_grad] or results

    def _try_call(self, call: Call) -> None:
        try:
            args, kwargs = self._restore((call.args, call.kwargs))
            callee: Any = call.callee() if isinstance(call.callee, weakref.ref) else call.callee
            self._look_at_arguments(call, callee, args, kwargs)
            if not call.is_module:
                result = self._run(call, callee, args, kwargs)
                self._results[call] = list_results(args[0] if result is None else result)
            elif self._can_run_modules:
                output = self._run(call, self._copy_module(callee), args, kwargs)
                self._results[call] = [tensor for _, tensor in tensors_in(output)]
        except (Exception, SystemExit) as error:
            log_caught("replaying a call", error)
        if call.is_module and not self._matches_job(call):
            self.has_run_modules = False
            self._use_kept_outputs(call)

    def _restore(self, value: Any) -> Any:
        """Return the arguments of a call, with the replay's tensors in the places of the sources."""
        if isinstance(value, Result):
            return self._results[value.call][value.position]
        if isinstance(value, Kept):
            if value not in self._kept_copies:
                duplicate = self._copier.copy(value.tensor)
                # The job may change a result in place, which autograd does not allow for a leaf.
                is_result = value.requires_grad and not duplicate.requires_grad
                self._kept_copies[value] = _as_result(duplicate) if is_result else duplicate
            return self._kept_copies[value]
        if type(value) in (tuple, list):
            return type(value)(map(self._restore, value))
        if type(value) is dict:
            return {key: self._restore(member) for key, member in value.items()}
        return self._copier.copy(value)

    def _look_at_arguments(self, call: Call, callee: Any, args: Any, kwargs: Any) -> None:
        """Begin a trail at each argument that came from outside the tape and is not finite."""
        kept_by_copy = {id(duplicate): kept for kept, duplicate in self._kept_copies.items()}
        for results in self._results.values():
            self._seen_tensor_ids.update(map(id, results))
        for name, value in iter_named_arguments(callee, args, kwargs):
            for path, tensor in list_tensors_of_argument(value):
                kept = kept_by_copy.get(id(tensor))
                if id(tensor) in self._seen_tensor_ids or (kept and id(kept.tensor) in self._names.tensors):
                    continue
                self._seen_tensor_ids.add(id(tensor))
                self._tracker.add_batch_tensor(tensor)
                if (kept is None or kept.is_unchanged) and (fault := find_fault(tensor)):
                    origin = NanOrigin(
                        step=0,
                        kind="data",
                        value=fault.worst_value,
                        operation=type(callee).__name__ if call.is_module else name_function(callee),
                        source=call.place.read(),
                        tensor=name_argument(name + format_path(path), kept),
                    )
                    self._tracker.add_fault(tensor, origin)
                    self._first_data_fault = self._first_data_fault or self._tracker.find_origin(tensor)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        known_count = len(self._copier.modules)
        duplicate = self._copier.copy(module)
        for inner, original in self._copier.modules[known_count:]:
            self._outside_state.add_code_of(original)
            if self._rewinding:
                self._rewinding.apply(inner, original, self._copier.shared_storages)
            if id(original) in self._names.modules:
                self._layer_names[id(inner)] = self._names.modules[id(original)]
        if self._outside_state.has_iterator:
            raise CannotReplay("iterator")
        return duplicate

    def _look_at_stored_tensors(self) -> None:
        """Begin a trail at each parameter or buffer that is not finite."""
        for duplicate, original in self._copier.tensors:
            if id(duplicate) in self._seen_tensor_ids or id(original) not in self._names.tensors:
                continue
            self._seen_tensor_ids.add(id(duplicate))
            fault = find_fault(duplicate)
            if fault and fault.worst_value != "-inf":
                name, layer = self._names.tensors[id(original)]
                origin = NanOrigin(step=0, kind="stored", value=fault.worst_value, tensor=name, layer=layer)
                self._tracker.add_fault(duplicate, origin)

    def _run(self, call: Call, callee: Any, args: Any, kwargs: Any) -> Any:
        self._look_at_stored_tensors()
        self._tracker.place = call.place
        with ExitStack() as stack:
            self._enter_tracking(stack)
            stack.enter_context(torch.set_grad_enabled(call.is_grad_enabled))
            for device_type, dtype in call.autocast:
                stack.enter_context(torch.autocast(device_type, dtype))
            if call.random_state:
                call.random_state.restore()
            return callee(*args, **kwargs)

    def _enter_tracking(self, stack: ExitStack) -> None:
        stack.enter_context(guard_replay(self._copier, self._tracker.run, keeps_random_streams=False))
        stack.enter_context(register_module_forward_pre_hook(self._tracker.on_module_begin))
        stack.enter_context(register_module_forward_hook(self._tracker.on_module_end, always_call=True))
        stack.enter_context(self._tracker.function_names)
        for device_type in {"cpu", *(tensor.device.type for tensor, _ in self._copier.tensors)}:
            if torch.amp.is_autocast_available(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))

    def _matches_job(self, call: Call) -> bool:
        """Return False if a module has not run again, or has not given the bad values that the job got."""
        if call not in self._results:
            return False
        for kept, result in zip(call.outputs or [], self._results[call], strict=False):
            if kept.is_unchanged and find_fault(kept.tensor) and not find_fault(result):
                return False
        return True

    def _use_kept_outputs(self, call: Call) -> None:
        self._results.pop(call, None)
        if call.outputs is None or not all(kept.is_unchanged for kept in call.outputs):
            return
        module = call.callee() if isinstance(call.callee, weakref.ref) else None
        self._results[call] = [self._restore(kept) for kept in call.outputs]
        for output in self._results[call]:
            self._tracker.add_batch_tensor(output)
            if fault := find_fault(output):
                origin = NanOrigin(
                    step=0,
                    kind="output",
                    value=fault.worst_value,
                    operation=type(module).__name__,
                    layer=self._names.modules.get(id(module), ""),
                    source=call.place.read(),
                )
                self._tracker.add_fault(output, self._first_data_fault or origin)

    def _try_backward(self, ends: list[torch.Tensor]) -> None:
        roots = [tensor for tensor in ends if tensor.requires_grad]
        checked = self._list_checked_tensors()
        try:
            for tensor in checked:
                tensor.register_hook(self._check_gradient)
                if tensor.is_leaf:
                    tensor.register_post_accumulate_grad_hook(_drop_gradient)
            # Reentrant checkpoints refuse `inputs`, so it is only given where it is needed.
            inputs = checked if self._reaches_other_leaves(roots) else None
            with ExitStack() as stack:
                self._enter_tracking(stack)
                gradients = [self._make_gradient(root) for root in roots]
                torch.autograd.backward(roots, gradients, inputs=inputs)
            self.is_whole = self.has_run_modules and self._loss is not None
        except _OriginFound:
            pass
        except Exception as error:
            log_caught("replaying a backward pass", error)

    def _list_checked_tensors(self) -> list[torch.Tensor]:
        """Return the parameters, and the outputs that stand in for a module."""
        tensors: list[torch.Tensor] = []
        tensors += [tensor for tensor, _ in self._copier.tensors if isinstance(tensor, nn.Parameter)]
        if not self.has_run_modules:
            for call in self._calls:
                tensors += self._results.get(call, []) if call.is_module else []
        return [tensor for tensor in tensors if tensor.requires_grad]

    def _reaches_other_leaves(self, roots: list[torch.Tensor]) -> bool:
        """Return whether the graph may lead to a parameter of the job, which may be in a global."""
        own_ids = {id(tensor) for tensor, _ in self._copier.tensors}
        nodes = list_nodes(root.grad_fn for root in roots)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        return len(nodes) >= MAX_NODES or any(id(leaf) not in own_ids for leaf in leaves)

    def _make_gradient(self, root: torch.Tensor) -> torch.Tensor:
        gradient = torch.full_like(root, 1 / root.numel())
        self._tracker.add_batch_tensor(gradient)
        return gradient

    def _check_gradient(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and (origin := self._tracker.find_origin(gradient)):
            self._gradient_origin = origin
            raise _OriginFound


def _drop_gradient(parameter: torch.Tensor) -> None:
    """The job's own gradients are still in memory, and a second set might not fit."""
    parameter.grad = None


def _as_result(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return tensor.detach().requires_grad_().clone()
