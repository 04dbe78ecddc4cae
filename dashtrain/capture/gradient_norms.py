"""Works out the global gradient norm of each step, before clipping, and whether the step was clipped."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dashtrain.capture import clip_hook
from dashtrain.capture.norms import Number, combine, is_part, is_readable, measure_norm
from dashtrain.capture.step_hooks import WatchedOptimizer
from dashtrain.capture.step_internals import count_dispatch_modes
from dashtrain.core import clipping_internals, internals
from dashtrain.core.clipping_internals import FLAT_SHARD_MARK, ClipArguments
from dashtrain.core.step_series import CLIPPED, GRADIENT_NORM
from dashtrain.kernels import is_capturing
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.step_series import StepSeries
from dashtrain.recording.values import as_number

MAX_CLIPS = 4096  # Between two backward passes. A job may clip each parameter by itself.
_MEASURING_LIMIT = 1e6  # A job that clips at this limit or more only wants to know the norm.


@dataclass(eq=False, slots=True)
class _Part:
    """Some of a step's gradients: those of one call that clips, or those of one optimizer."""

    norm: Number | None  # It is None if the gradients cannot be read.
    # It is False if the norm covers only this process's shards, or if a clip may have gone unseen.
    is_recordable: bool
    gradient_ids: frozenset[int] = frozenset()
    was_clipped: Number | None = None  # It is 1 or 0, or None if the job does not clip these gradients.
    is_unscaled: bool = False


class GradientNorms:
    """Records the series `gradient_norm` and `clipped`.

    The norm of a step covers the gradients of each watched optimizer that steps in it. If the job clips by
    the L2 norm, torch has computed that norm already, and no gradient is read again.
    """

    def __init__(self, recorder: Recorder, *, records_clipping: bool) -> None:
        self.scaler: torch.amp.GradScaler | None = None
        self._recorder = recorder
        self._norm_series = StepSeries(recorder, GRADIENT_NORM)
        self._clipped_series = StepSeries(recorder, CLIPPED) if records_clipping else None
        self.clips: list[_Part] = []  # Those since the latest backward pass.
        self._clipped_ids: set[int] = set()
        self._are_clips_spent = False  # Whether a step has ended since the latest clip.
        self._norm_type: float | None = None  # That of a norm which torch has just computed.
        self._job_clips = False
        self._open_parts: dict[WatchedOptimizer, list[_Part]] = {}
        self._completed_parts: dict[WatchedOptimizer, list[_Part]] = {}
        self._completed_step: int | None = None
        self._overflow: Number | None = None  # Whether a fused optimizer skips the open step.
        self._sees_clipping = clip_hook.listen(self)

    def close(self) -> None:
        clip_hook.stop_listening(self)

    def forget_clips(self) -> None:
        """Call this when there are new gradients."""
        self.clips.clear()
        self._clipped_ids.clear()
        self._are_clips_spent = False

    def on_clip(self, gradients: list[torch.Tensor], arguments: ClipArguments) -> None:
        if arguments.max_norm is None and arguments.clip_value is None:
            self._norm_type = arguments.norm_type
            return
        try:
            if self._are_clips_spent:
                self.forget_clips()
            if len(self.clips) < MAX_CLIPS and not is_capturing():
                with internals.outside_dispatch_modes():
                    self._add_clip(gradients, arguments)
        except Exception as error:
            self._recorder.faults.failed("watching the clipping of gradients", error)
        self._norm_type = None

    def _add_clip(self, gradients: list[torch.Tensor], arguments: ClipArguments) -> None:
        gradient_ids = frozenset(map(id, gradients))
        given_norm = _read_given_norm(arguments.total_norm)
        if given_norm is not None and self._norm_type == 2 and self._clipped_ids.isdisjoint(gradient_ids):
            clip = _Part(given_norm, is_recordable=True)
        else:  # An earlier clip has the norm of the gradients that it has changed.
            clip = _measure_part([tensor for tensor in gradients if id(tensor) not in self._clipped_ids])
        clip.gradient_ids = gradient_ids
        if self._clipped_series:
            clip.was_clipped = _judge_clip(gradients, arguments, given_norm)
        if self.scaler and (scale := clipping_internals.scale_of_gradients(self.scaler)) is not None:
            _unscale(clip, as_number(scale))
        self.clips.append(clip)
        self._clipped_ids |= gradient_ids

    def on_gradients(self, optimizer: WatchedOptimizer, *, is_counting: bool) -> Number | None:
        """Return the norm of an optimizer's gradients, or of this process's shards. None means unknown."""
        stepper = optimizer.stepper
        if stepper.steps_copies:  # The model's gradients have been freed, or are not yet reduced.
            return None
        is_late = not is_counting and optimizer.steps_first is False
        if self._are_clips_spent and not is_late:
            self.forget_clips()
        if count_dispatch_modes():
            with internals.outside_dispatch_modes():
                parts = self._find_parts(stepper.param_groups())
        else:
            parts = self._find_parts(stepper.param_groups())
        # A fused optimizer gets gradients that are still scaled, and skips an overflow by itself.
        overflow = stepper.attribute("found_inf")
        if overflow is not None:
            overflow = as_number(overflow)
            if is_counting:
                self._overflow = overflow
            if (scale := stepper.attribute("grad_scale")) is not None:
                for part in parts:
                    _unscale(part, as_number(scale))
        if not is_late:
            self._open_parts[optimizer] = parts
        elif self._completed_parts and self._completed_step is not None:
            self._completed_parts[optimizer] = parts
            self._record(self._completed_step, self._completed_parts, overflow)
        return parts[0].norm if len(parts) == 1 else _join_norms(parts)

    def _find_parts(self, groups: list[Any]) -> list[_Part]:
        """Return the clips that have reached these parameters, and a part for the other gradients."""
        gradients = {}
        is_flat_shard = False
        for group in groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    gradients[id(gradient)] = gradient
            if group["params"] and hasattr(group["params"][0], FLAT_SHARD_MARK):
                is_flat_shard = True
        parts = []
        if self.clips:
            parts = [clip for clip in self.clips if not clip.gradient_ids.isdisjoint(gradients)]
            for key in self._clipped_ids:
                gradients.pop(key, None)
        if gradients:
            rest = _measure_part(list(gradients.values()))
            if not self._sees_clipping or clip_hook.is_clipping_compiled():
                rest.is_recordable = False
            parts.append(rest)
        if is_flat_shard:
            for part in parts:
                part.is_recordable = False
        return parts

    def end_step(self, step: int) -> None:
        self._completed_step = step
        self._completed_parts = self._open_parts
        self._open_parts = {}
        self._are_clips_spent = bool(self.clips)
        if self._completed_parts:
            self._record(step, self._completed_parts, self._overflow)
        self._overflow = None

    def _record(
        self, step: int, parts_by_optimizer: dict[WatchedOptimizer, list[_Part]], overflow: Number | None
    ) -> None:
        parts: list[_Part] = []
        for own_parts in parts_by_optimizer.values():
            parts += own_parts
        if len(parts_by_optimizer) > 1:
            parts = list(dict.fromkeys(parts))  # One clip may cover the gradients of several optimizers.
        is_known = bool(parts)
        flags = []
        for part in parts:
            is_known = is_known and part.is_recordable
            if part.was_clipped is not None:
                flags.append(part.was_clipped)
        now = self._recorder.now()
        if is_known:
            norm = parts[0].norm if len(parts) == 1 else _join_norms(parts)
            _add_unless_skipped(self._norm_series, step, now, norm, overflow)
        if self._clipped_series and (flags or (self._job_clips and is_known)):
            self._job_clips = True
            was_clipped = flags[0] if len(flags) == 1 else combine(_any_flag, flags)
            _add_unless_skipped(self._clipped_series, step, now, was_clipped, overflow)


def _read_given_norm(total_norm: Any) -> Number | None:
    """Return the norm that torch clips by, unless it is not there yet, or reading it needs a collective."""
    if isinstance(total_norm, torch.Tensor) and is_readable(total_norm) and not is_part(total_norm):
        return as_number(total_norm)
    return None


def _measure_part(gradients: list[torch.Tensor]) -> _Part:
    return _Part(measure_norm(gradients), is_recordable=not _has_shards(gradients))


def _has_shards(gradients: list[torch.Tensor]) -> bool:
    if set(map(type, gradients)) <= {torch.Tensor}:
        return False
    return any(map(is_part, gradients))


def _judge_clip(
    gradients: list[torch.Tensor], arguments: ClipArguments, given_norm: Number | None
) -> Number | None:
    """Return 1 if the call is about to change a gradient, and otherwise 0. None means that it is unknown."""
    if arguments.clip_value is not None:
        limit = arguments.clip_value
        order: float | None = math.inf
    else:
        assert arguments.max_norm is not None
        limit, order = arguments.max_norm, arguments.norm_type
    if limit >= _MEASURING_LIMIT:
        return None
    size = given_norm
    if size is None and order is not None and not _has_shards(gradients):
        size = measure_norm(gradients, order)
    return None if size is None else combine(partial(_exceeds, limit), [size])


def _exceeds(limit: float, size: float) -> float:
    return 0.0 if size <= limit else 1.0


def _any_flag(*flags: float) -> float:
    return max(flags, default=0.0)


def _unscale(part: _Part, scale: Number) -> None:
    if part.norm is not None and not part.is_unscaled:
        part.norm = combine(_divide, [part.norm, scale])
        part.is_unscaled = True


def _divide(norm: float, scale: float) -> float:
    return norm / scale if scale > 0 else math.nan  # A scale that has been halved for long becomes 0.


def _join_norms(parts: list[_Part]) -> Number | None:
    norms = [part.norm for part in parts if part.norm is not None]
    if not parts or len(norms) < len(parts):
        return None
    norm: Number = combine(math.hypot, norms)
    return norm


def _add_unless_skipped(
    series: StepSeries, step: int, time: float, value: Number | None, overflow: Number | None
) -> None:
    """A step that the loss scaler skips is no fault, and its gradients are never used. It gets no point."""
    if value is not None and overflow is not None:
        value = combine(_drop_if_skipped, [value, overflow])
    if value is not None:
        series.add(step, time, value)


def _drop_if_skipped(value: float, overflow: float) -> float | None:
    return None if overflow else value
