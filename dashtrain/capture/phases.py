"""Marks where each forward pass begins and ends, at every step, with only two hook calls.

A process-wide hook waits for the first training call of a watched module. It then removes itself, so that the
modules inside keep their fast path, and leaves an exit hook on that module for this one call. The same hook
tells inspection about passes that come from a new place in the code, as those of a validation do.
"""

import functools
import os
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from dashtrain.capture import compiling
from dashtrain.capture.inspection.passes import EXTRA_PASS, PassLog
from dashtrain.capture.models import WatchedModels
from dashtrain.capture.modules import iter_wrappers
from dashtrain.capture.step_internals import backward_pass_id, get_forward_hooks
from dashtrain.core import internals
from dashtrain.core.spans import FORWARD, SYNC
from dashtrain.kernels import is_capturing
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.timing.marks import Stamp

# The entry hook gives up on a step after this many calls of other modules, such as a loader's transforms.
_MAX_OTHER_CALLS = 1000
# A call in evaluation counts as this many, so that an evaluation does not pay for the hook for long.
_EVALUATION_CALL_WEIGHT = 5
_GLOBALS_OF_MODULE_CALLS = vars(nn.modules.module)


class ForwardTimer:
    """Marks the forward phase on the timeline.

    It also passes each `DistributedDataParallel` that the job calls to `on_ddp_call`.
    """

    def __init__(self, recorder: Recorder, on_ddp_call: Callable[[DistributedDataParallel], None]) -> None:
        self._recorder = recorder
        self._timeline = recorder.timeline
        self._on_ddp_call = on_ddp_call
        global_hooks = internals.hook_table(None)
        self._entry_hooks: dict[int, Any] = OrderedDict() if global_hooks is None else global_hooks
        self._exit_hooks: dict[int, Any] | None = None  # The hook table of the module that is being called.
        self._hook_id = RemovableHandle(self._entry_hooks).id
        self._exit_hook = compiling.TemporaryHook(self._on_exit)
        self._modules_by_id: dict[int, weakref.ref[nn.Module]] = {}
        self._wrappers: list[weakref.ref[nn.Module]] = []
        self._other_calls_left = 0
        self.passes = PassLog(lambda *_: None)  # The inspector puts its own log here.
        self._has_compiled = compiling.bind_has_compiled()
        self._is_timing = recorder.stats.performance
        self._is_enabled = self._is_timing or recorder.stats.inspection
        needed_internals = (internals.hook_table, internals.backward_pass_id, internals.call_after_backward)
        if self._is_enabled and not all(function.works for function in needed_internals):
            self._give_up()

    def add_wrappers_of(self, model: nn.Module) -> None:
        """Remember a `DataParallel` around the model. It calls copies, so its own call must be timed."""
        for wrapper in iter_wrappers(model):
            if isinstance(wrapper, nn.DataParallel):
                self._wrappers.append(weakref.ref(wrapper))

    def watch(self, models: WatchedModels) -> None:
        """Time the modules that these models have now, on the device that they are on now."""
        self._modules_by_id = {id(wrapper()): wrapper for wrapper in self._wrappers}
        for model in models:
            self._modules_by_id |= {id(node.module()): node.module for node in model.nodes}
        device = next((tensor.device for tensor in models.iter_tensors() if tensor.is_cuda), None)
        if device is None or not self._is_timing:
            self._timeline.make_stamp = time.perf_counter
        else:
            self._timeline.make_stamp = functools.partial(_make_device_stamp, device)
        compiling.listen(self)

    def arm(self) -> None:
        """Remove the exit hook, and wait for the next forward pass unless the hooks are off."""
        if self._exit_hooks is not None:
            self._exit_hooks.pop(self._hook_id, None)
            self._exit_hooks = None
        if not self._is_enabled:
            return
        if self._has_compiled():
            self._give_up()
        else:
            self._other_calls_left = _MAX_OTHER_CALLS
            self._entry_hooks[self._hook_id] = self._on_enter

    def close(self) -> None:
        """Remove both hooks for good."""
        self._is_enabled = False
        self._entry_hooks.pop(self._hook_id, None)
        self.arm()

    def on_compile(self) -> None:
        self._give_up()

    def _give_up(self) -> None:
        """Stop using hooks. From now on, all time before the backward pass counts as the forward phase."""
        self._timeline.default_phase = FORWARD
        self.close()

    @compiling.never_compiled_alone
    def _on_enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        try:
            reference = self._modules_by_id.get(id(module))
            if reference is None or reference() is not module:
                self._other_calls_left -= 1
                if isinstance(module, DistributedDataParallel) and self._is_timing:
                    self._on_enter_ddp(module)
            elif backward_pass_id() != internals.NOT_IN_BACKWARD:
                # Activation checkpointing is repeating the forward pass. Wait until the backward pass ends.
                self._entry_hooks.pop(self._hook_id, None)
                internals.call_after_backward(self.arm)
            else:  # The rest is not split into methods, because each call would slow every step down.
                passes = self.passes
                is_training = module.training and torch.is_grad_enabled()
                if is_training and self._recorder.process == os.getpid():
                    self._entry_hooks.pop(self._hook_id, None)
                    self._exit_hooks = get_forward_hooks(module)
                    self._exit_hooks[self._hook_id] = self._exit_hook
                    if self._is_timing:
                        self._timeline.begin_forward()
                    passes.training_count += 1
                    if args and isinstance(args[0], torch.Tensor):
                        passes.last_training_input = weakref.ref(args[0])
                else:
                    self._other_calls_left -= _EVALUATION_CALL_WEIGHT
                    passes.other_count += 1
                if passes.is_listening and (is_training or passes.other_count == 1):
                    caller = sys._getframe(1)
                    if caller.f_code is compiling.WRAPPER_CODE:
                        caller = sys._getframe(2)
                    while caller.f_globals is _GLOBALS_OF_MODULE_CALLS and caller.f_back:
                        caller = caller.f_back
                    site = (id(caller.f_code), caller.f_lineno, is_training)
                    is_extra = is_training and passes.training_count == passes.usual_training_count + 1
                    if is_extra and site in passes.known_sites:
                        site = EXTRA_PASS
                    if site not in passes.known_sites:
                        passes.on_new_site(site, module, args)
            if self._other_calls_left <= 0:
                self._entry_hooks.pop(self._hook_id, None)
        except Exception as error:
            self._recorder.faults.failed("timing a forward pass", error)

    def _on_enter_ddp(self, wrapper: DistributedDataParallel) -> None:
        """Mark the sync phase. Before its module runs, the wrapper may wait for the first rank's buffers."""
        self._on_ddp_call(wrapper)
        if id(wrapper.module) in self._modules_by_id and wrapper.training and torch.is_grad_enabled():
            self._timeline.begin(SYNC)

    @compiling.never_compiled_alone
    def _on_exit(self, module: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_compiling():
            return
        try:
            if self._is_timing:
                self._timeline.end_forward()
            self.arm()
        except Exception as error:
            self._recorder.faults.failed("timing a forward pass", error)


def _make_device_stamp(device: torch.device) -> Stamp:
    """Return the host's time with a CUDA event, or the time alone if no event can be recorded now."""
    now = time.perf_counter()
    if is_capturing():
        return now
    try:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
    except RuntimeError:  # The device has failed. The job's own next call will raise that error.
        return now
    return now, event
