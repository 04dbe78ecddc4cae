"""Tracks the trend of the training loss, and the excursions in which the loss rose above that trend."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dashtrain.core.loss_names import shows_wandering_loss
from dashtrain.core.records import Floats, Integers
from dashtrain.diagnosis.built_in import Tracker
from dashtrain.diagnosis.window import Series, Window

BLOCK_SIZE = 10  # The loss is judged in blocks of this many values. A block's median is its level.
MAX_SPIKES = 10  # The highest spikes are kept.
_PATIENCE_BLOCKS = 5  # An excursion that lasts this long has stayed.
_EXPLOSION_FACTOR = 20  # A rise by this many times the loss's own scale needs no patience.
_WANDERING_EXPLOSION_FACTOR = 1000  # The same, for a loss that is not meant to fall.
_FIRST_STEP_EXPLOSION_FACTOR = 200
_MAX_HISTORY_POINTS = 256

# A block begins an excursion if its median, or its peak, is far enough above the trend. It must be so in
# units of the noise, and also relative to the trend.
_MEDIAN_NOISE_FACTOR = 5
_MEDIAN_TREND_SHARE = 0.2
_PEAK_NOISE_FACTOR = 12
_PEAK_TREND_SHARE = 0.5

# The share of the way that the trend and the noise move towards a new block.
_FALLING_WEIGHT = 0.7
_RISING_WEIGHT = 0.1
_NOISE_WEIGHT = 0.25

# A rise that loses this many times the threshold's share of the progress has undone the training.
_UNDONE_FACTOR = 2.5
_SETTLED_BLOCKS = 10  # An excursion that is level after this many blocks is the new course of the loss.
_MAX_PLATEAUS = 10
_SETBACK_NOISE_FACTOR = 3
_MIN_CLIMB_SHARE = 0.25  # A value belongs to a climb if it has this share of the height of the next value.


class LossPoint(NamedTuple):
    step: int
    mean: float


@dataclass
class Excursion:
    """A period in which the loss was clearly above its trend."""

    step: int  # The step at which the climb began.
    high_step: int  # The step at which the loss was first clearly high.
    before: float  # The trend when the excursion began.
    margin: float  # A level that is this far above the trend is clearly high.
    scale: float
    peak: float
    last_step: int
    levels: list[float]  # The levels of the latest few blocks.
    blocks: int = 0

    @property
    def height(self) -> float:
        return self.levels[-1] - self.before

    def add_block(self, level: float, peak: float) -> None:
        self.peak = max(self.peak, peak)
        self.levels = [*self.levels[1 - _PATIENCE_BLOCKS :], level]
        self.blocks += 1

    def has_exploded(self, *, wanders: bool) -> bool:
        factor = _WANDERING_EXPLOSION_FACTOR if wanders else _EXPLOSION_FACTOR
        return self.levels[-1] > self.before + factor * self.scale

    @property
    def has_stayed(self) -> bool:
        """Whether the loss has been high for long, and is not on its way back."""
        is_returning = self.levels[0] - self.levels[-1] > 0.2 * self.height
        is_high = min(self.levels) > self.before + self.margin
        return self.blocks >= _PATIENCE_BLOCKS and is_high and not is_returning


def read_training_loss(window: Window) -> Series:
    name = window.training_loss_name
    return window.scalar(name) if name else Series.from_dict({})


class TrainingLoss(Tracker):
    """Gives the rules the trend of the training loss."""

    def __init__(self, thresholds: Mapping[str, float]) -> None:
        self._trend = LossTrend(thresholds["divergence"], thresholds["loss_spike"])
        self._current_trend: LossTrend | None = None
        self._scalar_names: tuple[str, ...] = ()
        self._has_wandering_name = False
        self._has_wandering_model = False

    def observe(self, window: Window) -> None:
        if window.scalar_names != self._scalar_names:
            self._scalar_names = window.scalar_names
            self._has_wandering_name = shows_wandering_loss(window.scalar_names)
        self._has_wandering_model = window.model.has_several_models or window.model.is_agent
        loss = read_training_loss(window)
        is_finite = np.isfinite(loss.values)
        self._trend.add(loss.steps[is_finite], loss.values[is_finite])
        self._current_trend = None

    @property
    def trend(self) -> "LossTrend":
        """The trend up to the newest value."""
        if self._current_trend is None:
            self._current_trend = self._trend.with_unfinished_block()
        return self._current_trend

    @property
    def wanders(self) -> bool:
        """Whether the loss is not meant to fall."""
        return self._has_wandering_model or self._has_wandering_name or self.trend.changes_sign


class LossTrend:
    """Follows a finite loss block by block.

    A block is an array of two rows: the steps and the values. A rise counts by the share of the progress so
    far that it undoes. `lasting_share` is that share for a block's median, and `brief_share` for its peak.
    """

    def __init__(self, lasting_share: float, brief_share: float) -> None:
        self.start = math.nan  # The level at which the loss began.
        self.first_step = 0
        self.history: list[LossPoint] = []  # Means over the whole job. Each covers more blocks as it goes on.
        self.excursion: Excursion | None = None  # The one that is going on now.
        self.spikes: list[Excursion] = []  # The excursions that have ended.
        self.plateaus: list[Excursion] = []  # Those that have settled. The trend goes on from their level.
        # The trend follows a slow rise. So this compares the loss with its best level instead.
        self.setback: Excursion | None = None
        self.changes_sign = False
        self._lasting_share = lasting_share
        self._brief_share = brief_share
        self._trend = math.nan
        self._noise = math.nan
        self._best = math.inf  # The lowest value of the trend.
        self._left_best_at = 0  # The step after the last block that was near that value.
        self._blocks_per_point = 1
        self._pending_sum = 0.0  # The sum of the block means that are not in the history yet.
        self._pending_blocks = 0
        self._unfinished_block: Floats = np.zeros((2, 0))
        self._previous_block: Floats = np.zeros((2, 0))

    def add(self, steps: Integers, values: Floats) -> None:
        points = np.concatenate([self._unfinished_block, [steps, values]], 1)
        in_whole_blocks = points.shape[1] // BLOCK_SIZE * BLOCK_SIZE
        self._add_blocks(points[:, :in_whole_blocks].reshape(2, -1, BLOCK_SIZE))
        self._unfinished_block = points[:, in_whole_blocks:]

    def with_unfinished_block(self) -> "LossTrend":
        """Return a copy that has also judged the newest values, which do not fill a block yet."""
        trend = copy.copy(self)
        trend.excursion = copy.deepcopy(self.excursion)
        trend.setback = copy.deepcopy(self.setback)
        trend.spikes = list(self.spikes)
        trend.plateaus = list(self.plateaus)
        trend.history = list(self.history)
        if self._unfinished_block.size:
            latest_points = np.concatenate([self._previous_block, self._unfinished_block], 1)
            trend._add_blocks(latest_points[:, None, -BLOCK_SIZE:])
        return trend

    def has_undone_training(self, excursion: Excursion) -> bool:
        """Return whether the loss is back near the level at which it began, or above it."""
        return excursion.height > self._measure_undoing_rise(excursion.before)

    def _measure_undoing_rise(self, level: float) -> float:
        undone_share = min(_UNDONE_FACTOR * self._lasting_share, max(self._lasting_share, 1))
        return undone_share * (self.start - level)

    def _add_blocks(self, blocks: Floats) -> None:
        values = blocks[1]
        if not values.size:
            return
        jitters = np.median(np.abs(np.diff(values, prepend=values[:, :1])), 1)
        columns = np.median(values, 1), values.mean(1), values.min(1), values.max(1), jitters
        for position, (level, mean, lowest, peak, jitter) in enumerate(np.column_stack(columns).tolist()):
            block = blocks[:, position]
            if math.isnan(self.start):
                self._begin(block, level, jitter)
            if lowest < 0 < peak and abs(level) < 2 * jitter:
                self.changes_sign = True
            if self.excursion is None:
                self._follow_trend(block, level, peak, jitter)
            if self.excursion is not None:
                self._follow_excursion(self.excursion, block, level, peak, jitter)
            self._end_plateau_if_back(block, level)
            self._follow_setback(block, level, peak, jitter)
            self._add_to_history(block, mean)
            self._previous_block = block

    def _begin(self, block: Floats, level: float, jitter: float) -> None:
        """Set the start. One value is too noisy for that, unless the loss explodes directly after it."""
        steps, values = block
        self.first_step = int(steps[0])
        first_value = float(values[0])
        if 0 < _FIRST_STEP_EXPLOSION_FACTOR * first_value < values[-3:].min():
            self.start = first_value
            self._noise = min(jitter, first_value)
        else:
            self.start = max(first_value, level)
            self._noise = jitter
        self._trend = self.start

    def _follow_trend(self, block: Floats, level: float, peak: float, jitter: float) -> None:
        """Move the trend towards this block, or begin an excursion if the block is too high."""
        trend = self._trend
        noise = self._noise
        progress = self.start - trend
        if not progress > 4 * noise:
            progress = 5 * abs(trend)  # Without clear progress, a rise counts by the loss's own size.
        margin = max(
            _MEDIAN_NOISE_FACTOR * noise, self._lasting_share * progress, _MEDIAN_TREND_SHARE * abs(trend)
        )
        peak_margin = max(
            _PEAK_NOISE_FACTOR * noise, self._brief_share * progress, _PEAK_TREND_SHARE * abs(trend)
        )
        is_high = level > trend + margin
        if is_high or (peak > trend + peak_margin and self._find_new_peak(block) > trend + peak_margin):
            scale = max(abs(self.start), abs(trend), _MEDIAN_NOISE_FACTOR * noise)
            onset, high_step = self._find_onset(block, margin, from_peak=not is_high)
            self.excursion = Excursion(onset, high_step, trend, margin, scale, peak, last_step=0, levels=[])
        else:
            self._trend += (level - trend) * (_FALLING_WEIGHT if level < trend else _RISING_WEIGHT)
            self._noise += (jitter - noise) * _NOISE_WEIGHT

    def _find_new_peak(self, block: Floats) -> float:
        """The unfinished block overlaps the block before it, whose spike must not count twice."""
        return float(block[1, block[0] > self._previous_block[0].max(initial=-1)].max())

    def _follow_excursion(
        self, excursion: Excursion, block: Floats, level: float, peak: float, jitter: float
    ) -> None:
        """Add a block to the excursion, which becomes a spike if the loss has come back."""
        steps, values = block
        halfway = self._trend + excursion.margin / 2
        high_steps = steps[values > halfway]
        if len(high_steps):
            excursion.last_step = int(high_steps[-1])
        excursion.add_block(level, peak)
        if max(level, values[-1]) <= halfway:
            self._add_spike(excursion)
            self.excursion = None
        elif self._has_settled(excursion):
            self.plateaus = [*self.plateaus[: _MAX_PLATEAUS - 1], excursion]
            self.excursion = None
            self._trend = level
            self._noise = jitter

    def _has_settled(self, excursion: Excursion) -> bool:
        if excursion.blocks < _SETTLED_BLOCKS or not excursion.has_stayed:
            return False
        is_climbing = excursion.levels[-1] - excursion.levels[0] > 0.1 * excursion.height
        return not is_climbing and max(excursion.levels) < excursion.before + self._measure_undoing_rise(
            excursion.before
        )

    def _end_plateau_if_back(self, block: Floats, level: float) -> None:
        if self.plateaus and level <= self.plateaus[-1].before + self.plateaus[-1].margin / 2:
            self._add_spike(dataclasses.replace(self.plateaus.pop(), last_step=int(block[0, 0]) - 1))

    def _add_spike(self, excursion: Excursion) -> None:
        highest_first = sorted([*self.spikes, excursion], key=lambda spike: spike.before - spike.peak)
        self.spikes = highest_first[:MAX_SPIKES]

    def _follow_setback(self, block: Floats, level: float, peak: float, jitter: float) -> None:
        """Follow a rise that has undone the training, however slowly. A fine-tune has little to undo."""
        self._best = min(self._best, self._trend)
        best = self._best
        noise = max(self._noise, jitter)
        margin = max(self._measure_undoing_rise(best), self._lasting_share * abs(best))
        if self.setback and level > best + margin / 2:
            self.setback.add_block(level, peak)
        elif level > best + max(margin, _SETBACK_NOISE_FACTOR * noise):
            high_step = int(block[0, 0])
            margin = max(margin, _SETBACK_NOISE_FACTOR * self._noise)
            scale = max(abs(self.start), abs(best), _MEDIAN_NOISE_FACTOR * noise)
            onset = min(self._left_best_at, high_step)
            self.setback = Excursion(onset, high_step, best, margin, scale, peak, 0, [level], blocks=1)
        else:
            self.setback = None
            if level <= best + max(noise, margin / 8):
                self._left_best_at = int(block[0, -1]) + 1

    def _find_onset(self, block: Floats, margin: float, *, from_peak: bool) -> tuple[int, int]:
        """Return the step at which a climb began, and the step at which it was first clearly high.

        With `from_peak`, it is the climb to the block's peak, and otherwise to its first clearly high value.
        """
        earlier = self._previous_block[:, self._previous_block[0] < block[0, 0]]
        steps, values = np.concatenate([earlier, block], 1)
        heights = values - self._trend
        block_heights = heights[earlier.shape[1] :]
        # The limit lies a little under the block's highest value, so at least one value is above it.
        clearly_high = min(margin, block_heights.max()) * 0.999
        position = earlier.shape[1] + int(
            np.argmax(block_heights if from_peak else block_heights > clearly_high)
        )
        while position and heights[position - 1] > clearly_high:
            position -= 1
        high_step = int(steps[position])
        slightly_high = max(3 * self._noise, margin / 4)
        while position and heights[position - 1] > max(slightly_high, _MIN_CLIMB_SHARE * heights[position]):
            position -= 1
        return int(steps[position]), high_step

    def _add_to_history(self, block: Floats, mean: float) -> None:
        self._pending_sum += mean
        self._pending_blocks += 1
        if self._pending_blocks == self._blocks_per_point:
            self.history.append(LossPoint(int(block[0, -1]), self._pending_sum / self._blocks_per_point))
            self._pending_sum = 0.0
            self._pending_blocks = 0
        if len(self.history) == _MAX_HISTORY_POINTS:
            pairs = zip(self.history[::2], self.history[1::2], strict=True)
            self.history = [
                LossPoint(later.step, earlier.mean / 2 + later.mean / 2) for earlier, later in pairs
            ]
            self._blocks_per_point *= 2
