"""Hands the arguments of each outermost call to everything that needs them."""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn

from dashtrain.capture.nan_origin.finder import NanFinder
from dashtrain.capture.nan_origin.tape import find_call_place
from dashtrain.capture.outputs import tensors_in
from dashtrain.capture.step_signals import StepSignals
from dashtrain.recording.recorder import Recorder


class TrainingPasses:
    """Listens to `OuterCalls`, and in a process that has compiled to `CompiledCalls`."""

    def __init__(self, recorder: Recorder, signals: StepSignals, finder: NanFinder) -> None:
        self._shapes = recorder.observations.batch_shapes
        self._signals = signals
        self._finder = finder
        self._tape = finder.tape
        self.on_call_end: Callable[[Any], None] = finder.tape.end_module

    @property
    def follows_other_modules(self) -> bool:
        return self._tape.mode.is_on_stack

    def on_call_begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], frame: FrameType
    ) -> None:
        if self._finder.is_enabled:
            self._finder.on_call_begin(module, args, kwargs, frame)
        if not (module.training and torch.is_grad_enabled()):
            return
        if len(args) == 1 and not kwargs and type(args[0]) is torch.Tensor and not args[0].is_nested:
            self._shapes.add((tuple(args[0].shape),))  # This is the usual case.
        else:
            tensors = [tensor for _, tensor in tensors_in((args, kwargs)) if not tensor.is_nested]
            self._shapes.add(tuple([tuple(tensor.shape) for tensor in tensors]))
        tokens = self._signals.tokens
        if tokens and tokens.has_embedding:
            tokens.on_training_pass(args, kwargs)

    def on_other_call_begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], frame: FrameType
    ) -> None:
        self._tape.begin_module(module, args, kwargs, find_call_place(frame))

    def on_endless_call(self) -> None:
        self._tape.pause()

    def on_compiled_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.on_call_begin(module, args, kwargs, sys._getframe())
