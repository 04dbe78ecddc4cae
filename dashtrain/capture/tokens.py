"""Counts the tokens that a model is trained on."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from dashtrain.capture.models import WatchedModels
from dashtrain.capture.norms import Number, combine, is_readable
from dashtrain.core import internals
from dashtrain.core.step_series import TOKENS_PER_SECOND
from dashtrain.kernels import hide_from_dispatch_modes, is_capturing
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.step_series import StepSeries
from dashtrain.recording.values import as_number

MAX_PASSES_PER_STEP = 4096
_ID_TYPES = (torch.int64, torch.int32)
# These are the usual names of the argument. The first is also that of a key in a batch.
_ID_NAMES = ("input_ids", "tokens", "idx", "src")
_MIN_SECONDS = 1e-9


class TokenCounter:
    """Records the series `tokens_per_second`, for a model that has an embedding and is given token ids."""

    def __init__(self, recorder: Recorder, models: WatchedModels) -> None:
        self.counts: list[Number] = []  # One for each training pass of the open step.
        self.has_embedding = False
        self._recorder = recorder
        self._models = models
        self._series = StepSeries(recorder, TOKENS_PER_SECOND)
        self._step_began_at: float | None = None

    def on_training_pass(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Count the tokens of an outermost call in train mode. Call this only if `has_embedding`."""
        if len(self.counts) >= MAX_PASSES_PER_STEP:
            return
        count = _count_tokens(args, kwargs)
        if count is not None:
            if self._step_began_at is None:
                self._step_began_at = time.perf_counter()
            self.counts.append(count)

    def end_step(self, step: int) -> None:
        """Record a step that had tokens. Its time runs from the end of the last step that had any."""
        assert self._step_began_at is not None
        now = time.perf_counter()
        seconds = max(now - self._step_began_at, _MIN_SECONDS)
        self._series.add(step, self._recorder.now(), combine(partial(_rate, seconds), self.counts))
        self._step_began_at = now
        self.counts = []

    def look_for_embedding(self) -> None:
        """Call this when a model has been added."""
        modules = (node.module() for model in self._models for node in model.nodes)
        self.has_embedding = any(map(_is_embedding, modules))


def _is_embedding(module: nn.Module | None) -> bool:
    """Libraries for tensor parallelism have embeddings of their own, with the same attribute."""
    return isinstance(module, nn.Embedding) or "num_embeddings" in getattr(module, "__dict__", ())


def _count_tokens(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Number | None:
    """Return the number of ids in the input, without padding. Return None if the input holds no ids."""
    ids = args[0] if args else None
    if not isinstance(ids, torch.Tensor):
        if isinstance(ids, Mapping):
            kwargs = ids
        ids = next((kwargs[name] for name in _ID_NAMES if name in kwargs), None)
    if not isinstance(ids, torch.Tensor) or ids.dtype not in _ID_TYPES or ids.ndim != 2:
        return None
    mask = kwargs.get("attention_mask")
    if type(mask) is not torch.Tensor or not _marks_padding(mask, ids):
        return float(ids.numel())
    with hide_from_dispatch_modes():
        return as_number(torch.count_nonzero(mask))


def _marks_padding(mask: torch.Tensor, ids: torch.Tensor) -> bool:
    """A mask of floats may be one that is added to the attention logits, in which 0 stands for a token."""
    if ids.is_nested or mask.shape != ids.shape or mask.is_floating_point():
        return False
    return is_readable(mask) and not is_capturing() and not internals.is_in_transform()


def _rate(seconds: float, *counts: float) -> float:
    return sum(counts) / seconds
