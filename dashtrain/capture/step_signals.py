"""Measures the signals that are recorded at every step."""

import torch

from dashtrain.capture.gradient_norms import GradientNorms
from dashtrain.capture.models import WatchedModels
from dashtrain.capture.norms import Number
from dashtrain.capture.step_hooks import WatchedOptimizer
from dashtrain.capture.tokens import TokenCounter
from dashtrain.core.step_series import CLIPPED, GRADIENT_NORM, TOKENS_PER_SECOND
from dashtrain.recording.recorder import Recorder
from dashtrain.recording.reports.norm_jumps import NORM_BURST_STEPS, NormJumps
from dashtrain.recording.step_series import is_series_on


class StepSignals:
    """Passes the events of a step on to what measures the gradient norm and what counts the tokens."""

    def __init__(self, recorder: Recorder, models: WatchedModels) -> None:
        self.has_norm_jumped = False  # If it has, the open step may have become due for a report.
        self._recorder = recorder
        self._jumps = NormJumps()
        stats = recorder.stats
        self._norms: GradientNorms | None = None
        if is_series_on(stats, GRADIENT_NORM):
            self._norms = GradientNorms(recorder, records_clipping=is_series_on(stats, CLIPPED))
        self.tokens = TokenCounter(recorder, models) if is_series_on(stats, TOKENS_PER_SECOND) else None

    def set_scaler(self, scaler: torch.amp.GradScaler) -> None:
        if self._norms:
            self._norms.scaler = scaler

    def on_new_model(self) -> None:
        if self.tokens:
            self.tokens.look_for_embedding()

    def on_backward(self) -> None:
        if self._norms and self._norms.clips:
            self._norms.forget_clips()

    def on_gradients(self, optimizer: WatchedOptimizer, *, is_counting: bool) -> Number | None:
        """Return the norm of the gradients that an optimizer is about to use, or None if it is unknown.

        For sharded gradients that the job does not clip, it is the norm of this process's shards.
        """
        norm = self._norms.on_gradients(optimizer, is_counting=is_counting) if self._norms else None
        self.has_norm_jumped = is_counting and norm is not None and self._jumps.add(norm)
        if self.has_norm_jumped:
            self._start_burst()
        return norm

    def _start_burst(self) -> None:
        schedule = self._recorder.schedule
        step = self._recorder.clock.open_step
        last_step = step + NORM_BURST_STEPS - 1
        if not (schedule.due(last_step) and schedule.due(last_step + 1)):  # A longer burst must go on.
            schedule.burst(step, NORM_BURST_STEPS)

    def end_step(self, step: int) -> None:
        """Handle the end of a step, also of one that the loss scaler has skipped."""
        if self._norms:
            self._norms.end_step(step)
        if self.tokens and self.tokens.counts:
            self.tokens.end_step(step)

    def close(self) -> None:
        """Remove all hooks."""
        if self._norms:
            self._norms.close()
