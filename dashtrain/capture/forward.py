"""Watches forward passes, on report steps only.

The hooks are process-wide, and ignore modules that are not watched. Hooks on the modules themselves would be
copied by `pickle`, `deepcopy` and `torch.jit.script`.
"""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from dashtrain.capture import compiling
from dashtrain.capture.calls import Call, CallLog
from dashtrain.capture.modules import SCRIPT_MODULE, Node
from dashtrain.capture.outputs import Axes, has_values, tensors_in
from dashtrain.capture.probes import PROBES
from dashtrain.capture.probing import ModuleCall, find_first_output, probe_call, select_probes
from dashtrain.capture.step_internals import backward_pass_id, is_traced
from dashtrain.capture.tracing import Value
from dashtrain.capture.transformer.observer import Scope, TransformerObserver, list_wanted_kinds
from dashtrain.core import internals
from dashtrain.core.records import Kind
from dashtrain.kernels import is_capturing
from dashtrain.recording.config import adds_container
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.reports.drafts import MAX_MICRO_BATCHES, Draft

# The tensors inside a module's input or output, each with its place there, as `tensors_in` gives them.
PlacedTensors = list[tuple[str, torch.Tensor]]

# An agent may act thousands of times with gradients on, before its next update. These passes stand for all.
MAX_PASSES_PER_BACKWARD = MAX_MICRO_BATCHES // 2


class _Watched(NamedTuple):
    """A watched module's node, with the call log of its model."""

    node: Node
    log: CallLog


@dataclass(slots=True)
class _OpenCall:
    """A call of a module that has not returned yet."""

    node: Node
    log: CallLog
    frame_id: int
    is_training: bool
    input_shape: tuple[int, ...] | None = None
    inputs: list[Value] = field(default_factory=list)
    keywords: Mapping[str, Any] | None = None  # They are only kept for probes.
    has_called_others: bool = False
    scope: Scope | None = None  # It is set if the signals of transformers are being measured.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.open_calls: list[_OpenCall] = []
        self.is_probing = False  # The modules that a probe calls are not part of the job's forward pass.


class ForwardObserver:
    """Adds activations and the forward probes' values to the current draft, and logs calls for the graph."""

    def __init__(
        self, recorder: Recorder, logs: list[CallLog], current_draft: Callable[[], Draft | None]
    ) -> None:
        self.logs = logs
        self.examples: int | None = None  # The number of examples in this step's training passes.
        self.saw_training = False
        self.compiled = False
        self.probes = select_probes(PROBES.forward, recorder.stats)
        self._passes_since_backward = 0
        self._recorder = recorder
        self._current_draft = current_draft
        self._undo: list[Callable[[], None]] = []
        self._watched: dict[int, _Watched] | None = None  # The key is the id of a module.
        self._thread = _ThreadState()
        self._axes = Axes()
        self._transformers = TransformerObserver(recorder.stats, current_draft)
        self._follows_transformers = bool(list_wanted_kinds(recorder.stats))
        self._attention_absence: str | None = None
        self._is_eager = recorder.stats.eager_reports and compiling.Eager.is_possible
        if recorder.stats.eager_reports and not self._is_eager:
            recorder.faults.warn("eager", "eager_reports needs torch 2.6 or later, so it is ignored.")

    def arm(self) -> None:
        """Install the hooks, unless they are installed already or would disturb compiled code."""
        self._watched = None
        if self._undo or not can_watch_forward():
            return
        if self._is_eager:
            compiling.Eager.acquire()
            self._undo.append(compiling.Eager.release)
        elif self.compiled or compiling.has_compiled():
            self.compiled = True
            return
        else:
            compiling.listen(self)
        compiling.silence_hook_warning()
        self._undo.append(register_module_forward_pre_hook(self._on_enter).remove)
        self._undo.append(register_module_forward_hook(self._on_exit).remove)
        if self._follows_transformers:
            self._undo.append(register_module_forward_hook(self._after_any_call, always_call=True).remove)
            self._undo.append(self._transformers.stop)

    def disarm(self) -> None:
        """Remove the hooks."""
        while self._undo:
            self._undo.pop()()

    def on_compile(self) -> None:
        """Stop watching for good, because the job has begun to compile."""
        self.compiled = True
        self.disarm()
        if draft := self._current_draft():  # Part of a forward pass would be mistaken for all of it.
            draft.discard_forward_passes()

    def end_passes(self) -> None:
        self._passes_since_backward = 0
        for log in self.logs:
            log.end_pass()

    def reset(self) -> None:
        """Forget what the step that has ended has shown."""
        self.examples = None
        self._passes_since_backward = 0
        self._thread = _ThreadState()
        self._axes = Axes()
        if self._attention_absence != self._transformers.attention_absence:
            self._attention_absence = self._transformers.attention_absence
            self._recorder.explain_absence(cast(Kind, "attention"), self._attention_absence)

    def _find(self, module: nn.Module) -> _Watched | None:
        """Return the module's node, if the module is watched and this is a real call of it."""
        if self._watched is None:  # This is done as late as possible, since the job may change its model.
            watched_by_id: dict[int, _Watched] = {}
            for log in self.logs:
                log.model.refresh()
                watched_by_id |= {id(node.module()): _Watched(node, log) for node in log.model.nodes}
            self._watched = watched_by_id
        watched = self._watched.get(id(module))
        if watched is None or watched.node.module() is not module or self._thread.is_probing:
            return None
        if is_real_forward() and self._recorder.process == os.getpid():
            return watched
        return None

    @compiling.uncompiled
    def _on_enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        try:
            watched = self._find(module)
            draft = self._current_draft() if watched else None
            if watched and draft:
                with draft.working("watching a forward pass"):
                    self._enter(draft, watched, module, args)
            else:
                self._transformers.pause()
        except Exception as error:
            self._recorder.faults.failed("watching a forward pass", error)

    @compiling.uncompiled
    def _on_exit(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        try:
            watched = self._find(module) if self._thread.open_calls else None
            draft = self._current_draft() if watched else None
            if watched and draft:
                with draft.working("watching a forward pass"):
                    self._exit(draft, watched.node, module, args, output)
                if self._passes_since_backward >= MAX_PASSES_PER_BACKWARD and not self._thread.open_calls:
                    self.examples = None  # The passes that follow are not counted.
                    self.disarm()
        except Exception as error:
            self._recorder.faults.failed("watching a forward pass", error)

    @compiling.uncompiled
    def _after_any_call(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Torch also calls this hook if the module has raised an error."""
        try:
            self._transformers.after_any_call(module, output)
        except Exception as error:
            self._recorder.faults.failed("watching a forward pass", error)

    def _enter(self, draft: Draft, watched: _Watched, module: nn.Module, args: tuple[Any, ...]) -> None:
        node, log = watched
        stack = self._thread.open_calls
        frame = internals.find_module_call()
        may_start_anew = stack and (node.parent is None or node is stack[0].node)
        if may_start_anew and not _is_inside(frame, stack[0].frame_id):
            stack.clear()  # An exception has ended those calls.
        call = _OpenCall(node, log, id(frame), stack[0].is_training if stack else _is_training(module))
        if stack:
            stack[-1].has_called_others = True
        is_outermost = not any(outer.log is log for outer in stack)
        stack.append(call)
        if not call.is_training:
            self._transformers.stop()
            return
        self.saw_training = True
        if self._follows_transformers:
            outer_scope = stack[-2].scope if len(stack) > 1 else None
            call.scope = self._transformers.enter(node, module, outer_scope)
        if self.probes:
            call.keywords = _keywords_of(frame)
        begins_pass = is_outermost and (log.first_module in (None, node.name) or node.parent is None)
        if begins_pass:
            self._passes_since_backward += 1
            log.begin_pass(node.name)
        elif log.tracer is None:
            return
        inputs = tensors_in({**dict(enumerate(args)), **_keywords_of(frame)})
        if begins_pass:
            self._record_inputs(draft, log, inputs)
        if log.tracer:
            call.inputs = [log.tracer.resolve(tensor) for _, tensor in inputs]
            call.input_shape = _first_shape(inputs)

    def _record_inputs(self, draft: Draft, log: CallLog, inputs: PlacedTensors) -> None:
        shape = _first_shape(inputs)
        if shape and log is self.logs[0]:
            self.examples = shape[0] if self.examples is None else self.examples + shape[0]
        name = log.model.add_prefix("input")
        if any(node.name == name for node in log.model.nodes):
            name = log.model.add_prefix("(input)")
        for index, (place, tensor) in enumerate(inputs):
            vertex = name + place if len(inputs) > 1 else name
            log.add_call(vertex, Call(None, None, _first_shape([(place, tensor)])))
            if log.tracer:
                # Token ids are often passed again as the labels. The edges then start at the first name.
                is_repeat = any(tensor is earlier for _, earlier in inputs[:index])
                log.tracer.add_call(vertex, [], [] if is_repeat else [tensor])
            if has_values(tensor):
                draft.add("activations", vertex, vertex, tensor, **self._axes.of(None, place, tensor))

    def _exit(self, draft: Draft, node: Node, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        stack = self._thread.open_calls
        if not any(call.node is node for call in stack):
            return
        call = stack.pop()
        while call.node is not node:  # An exception that the model caught has ended that call.
            call = stack.pop()
        if not call.is_training:
            return
        log = call.log
        outputs = tensors_in(output)
        # A scripted model is no layer, although the calls inside it cannot be seen.
        is_layer = not call.has_called_others and not (node.parent is None and is_scripted(module))
        vertex = log.name_call(node.name)
        if is_layer:
            log.model.seen_as_layer.add(node.name)
            log.add_call(vertex, Call(node.name, call.input_shape, _first_shape(outputs)))
            if log.tracer:
                log.tracer.add_call(vertex, call.inputs, [tensor for _, tensor in outputs])
        else:
            log.model.seen_as_container.add(node.name)
        if is_layer or is_scripted(module) or adds_container(self._recorder.stats, node.name):
            for place, tensor in outputs:
                if has_values(tensor):
                    unit_options = self._axes.of(module, place, tensor)
                    draft.add("activations", vertex + place, vertex, tensor, **unit_options)
        if call.keywords is not None:
            place, first_output = find_first_output(outputs)
            module_call = ModuleCall(vertex, module, args, call.keywords, output, first_output, is_layer)
            self._thread.is_probing = True
            try:
                probe_call(draft, self.probes, module_call, vertex + place)
            finally:
                self._thread.is_probing = False
        if call.scope:
            self._transformers.exit(draft, call.scope, vertex, output)


def is_scripted(module: nn.Module | None) -> bool:
    """Return whether the module is TorchScript with modules inside, whose calls no hook can see."""
    return module is not None and isinstance(module, SCRIPT_MODULE) and any(module.children())


def can_watch_forward() -> bool:
    """Return whether this torch lets a hook recognize a real forward pass, and measure it unnoticed."""
    needed = internals.backward_pass_id, internals.is_in_transform, internals.outside_dispatch_modes
    return all(function.works for function in needed)


def is_real_forward() -> bool:
    """Return False in a checkpoint's recomputation, a `torch.func` transform, a trace or a graph capture."""
    return not (is_traced() or backward_pass_id() != internals.NOT_IN_BACKWARD or is_capturing())


def _is_training(module: nn.Module) -> bool:
    # A reentrant checkpoint turns off both modes of differentiation. `no_grad` only turns off backward mode.
    in_checkpoint = not internals.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
    return module.training and (torch.is_grad_enabled() or in_checkpoint)


def _is_inside(frame: FrameType | None, outer_frame_id: int) -> bool:
    """Return whether the module call with this frame id is among the callers of `frame`."""
    caller = frame.f_back if frame else None
    while caller:
        if id(caller) == outer_frame_id and internals.is_module_call(caller):
            return True
        caller = caller.f_back
    return False


def _keywords_of(frame: FrameType | None) -> Mapping[str, Any]:
    return internals.keywords_of_call(frame) if frame else {}


def _first_shape(tensors: PlacedTensors) -> tuple[int, ...] | None:
    if not tensors:
        return None
    _, tensor = tensors[0]
    return None if tensor.is_nested else tuple(tensor.shape)
