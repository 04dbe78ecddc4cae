"""Gives the values of any column for any sessions, and sorts by them. The index keeps what was read."""

import math
import re
from collections.abc import Callable, Iterable, Set
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dashtrain.core.findings import SEVERITIES
from dashtrain.core.loss_names import is_loss, likely_loss
from dashtrain.core.records import Floats, Integers, Labels
from dashtrain.query.configs import FlatConfig, flatten_config
from dashtrain.query.sweeps import columns
from dashtrain.query.sweeps.columns import CONFIG, STATISTICS, Column
from dashtrain.store.diagnoses import Headline
from dashtrain.store.sessions import summaries
from dashtrain.store.sessions.index import SessionIndex

Mask: TypeAlias = NDArray[np.bool_]
Objects: TypeAlias = NDArray[Any]

# A verdict is stored as its position here.
VERDICTS = ("unjudged", "clean", "warning", "critical")
UNJUDGED, CLEAN, WARNING, CRITICAL = range(len(VERDICTS))

MAX_TEXT_CHARACTERS = 200  # A config value is compared and searched up to this length.
_CRITICAL_LEVEL = SEVERITIES.index("critical")
_DIGITS = re.compile(r"[0-9]+")
_PADDED_DIGITS = 24
_ABSENT = object()
_NO_LABELS = Labels()
_NO_JUDGEMENT = summaries.Judgement(None, False, False)
# A summary is 1 if the metric was logged, followed by its last, lowest and highest value.
_SUMMARY = np.dtype((np.float64, 4))
_NOT_LOGGED = (0.0, math.nan, math.nan, math.nan)


class Values(NamedTuple):
    """The values of one column, for some sessions."""

    numbers: Floats  # NaN where the value is a text, or is missing.
    texts: Objects  # None where the value is a number, or is missing.
    is_missing: Mask
    # The value is a metric that has ended as NaN or infinite, or belongs to a session that has diverged.
    is_diverged: Mask

    @property
    def is_number(self) -> Mask:
        """Where the value is a number that can be compared with the others."""
        return np.isfinite(self.numbers) & ~self.is_diverged


class _Config(NamedTuple):
    """A flat config. Sessions that have the same keys share `places`, which saves most of the memory."""

    places: dict[str, int]
    values: tuple[Any, ...]


class SessionTable:
    """The columns of all sessions. Each method takes positions in the index, and answers in their order."""

    def __init__(self, index: SessionIndex, muted_rules: Set[str] = frozenset()) -> None:
        self.index = index
        self._muted_rules = frozenset(muted_rules)

    @cached_property
    def config_keys(self) -> list[str]:
        """The keys that any session's config has."""

        def read_keys(positions: Integers) -> list[Iterable[str]]:
            return [config.places for config in self._read_configs(positions).tolist()]

        return self._join_names("config", self.index.everything, read_keys)

    @cached_property
    def metric_names(self) -> list[str]:
        """The scalars that any session has logged."""
        return self.list_metric_names(self.index.everything)

    def list_metric_names(self, positions: Integers) -> list[str]:
        """Return the scalars that any of these sessions has logged."""
        return self._join_names("scalars", positions, self._read_scalar_names)

    def has_metric(self, name: str, positions: Integers) -> Mask:
        """Tell which sessions have a scalar of this name."""
        return np.array([name in names for names in self._read_scalar_names(positions).tolist()], bool)

    def read_configs(self, positions: Integers) -> list[FlatConfig]:
        return [dict(zip(*config, strict=True)) for config in self._read_configs(positions).tolist()]

    def read_labels(self, positions: Integers) -> list[Labels]:
        read = partial(self.index.read, read=summaries.read_labels, default=_NO_LABELS)
        labels: list[Labels] = self.index.cache("labels", positions, read).tolist()
        return labels

    def read_loss_names(self, positions: Integers) -> list[str]:
        """Return the scalar that each session's overview shows as its loss."""
        return [_choose_loss(names) for names in self._read_scalar_names(positions).tolist()]

    def read_headlines(self, positions: Integers) -> list[Headline | None]:
        """Return each session's most severe finding, or None if it has none that is shown."""

        def compute(unknown: Integers) -> Iterable[Headline | None]:
            for headline, *_ in self._read_judgements(unknown):
                yield None if headline is None or headline.rule in self._muted_rules else headline

        name = ("headline", self._muted_rules)
        headlines: list[Headline | None] = self.index.cache(name, positions, compute).tolist()
        return headlines

    def read_verdicts(self, positions: Integers) -> Integers:
        """Return each session's verdict, as its position in `VERDICTS`."""

        def compute(unknown: Integers) -> Iterable[int]:
            names = self._read_scalar_names(unknown)
            facts = zip(self.read_headlines(unknown), self._read_judgements(unknown), names, strict=True)
            for headline, judgement, scalars in facts:
                if headline:
                    yield CRITICAL if headline.severity_level == _CRITICAL_LEVEL else WARNING
                elif judgement.is_diagnosed and (judgement.has_more_than_scalars or _has_loss(scalars)):
                    yield CLEAN
                else:
                    yield UNJUDGED

        return self.index.cache(("verdict", self._muted_rules), positions, compute, np.int8)

    def find_diverged(self, positions: Integers) -> Mask:
        """Tell which sessions have a loss that ended as NaN or infinite, or left its course for good."""

        def compute(unknown: Integers) -> Mask:
            is_logged, last = self._read_losses(unknown).T[:2]
            is_diverged: Mask = (is_logged == 1) & ~np.isfinite(last)
            if "divergence" not in self._muted_rules:
                is_diverged |= self.index.read(unknown, summaries.find_diverged, False)
            return is_diverged

        return self.index.cache(("diverged", self._muted_rules), positions, compute, bool)

    def find_with_headline(self, positions: Integers) -> Integers:
        """Return those of these sessions that have a finding which is shown."""

        def compute(unknown: Integers) -> Iterable[bool]:
            return map(bool, self.read_headlines(unknown))

        has_headline: Mask = self.index.cache(("has headline", self._muted_rules), positions, compute, bool)
        return positions[has_headline]

    def find_word(self, word: str, positions: Integers) -> Mask:
        """Tell which sessions have a lower-case word in their search texts."""

        def compute(unknown: Integers) -> Iterable[bool]:
            return [word in text for text in self._read_search_texts(unknown)]

        return self.index.cache(("has word", word), positions, compute, bool)

    def _read_search_texts(self, positions: Integers) -> list[str]:
        """Return each session's id, name, project, note, tags and config values, in lower case."""

        def compute(unknown: Integers) -> Iterable[str]:
            for id, name, project, labels, config in zip(
                self.index.ids[unknown].tolist(),
                self.index.read_names(unknown),
                self.index.read(unknown, summaries.read_projects, ""),
                self.read_labels(unknown),
                self._read_configs(unknown),
                strict=True,
            ):
                values = dict.fromkeys(map(_as_text, config.values))
                texts = (id, name, project, labels.note, *labels.tags, *values)
                yield "\n".join(texts).casefold()

        texts: list[str] = self.index.cache("search", positions, compute).tolist()
        return texts

    def read_values(self, column: Column, positions: Integers) -> Values:
        """Return the values of any column."""
        if column.is_metric:
            return self._read_metric_values(column, positions)
        no_session = np.zeros(len(positions), bool)
        no_texts = np.full(len(positions), None)
        if column == columns.FINDING:
            verdicts = self.read_verdicts(positions)
            return Values(verdicts.astype(np.float64), no_texts, no_session, no_session)

        # A name is a text even if it has only digits. In a config, YAML leaves `1e-3` as a text.
        may_be_number = column.kind == CONFIG or column in (columns.STEP, columns.STARTED)

        def compute_numbers(unknown: Integers) -> Iterable[float]:
            if not may_be_number:
                return np.full(len(unknown), math.nan)
            return map(_as_number, self._read_raw(column, unknown))

        def compute_texts(unknown: Integers) -> Iterable[str | None]:
            numbers = self.index.cache(("number", column), unknown, compute_numbers, np.float64)
            for value, number in zip(self._read_raw(column, unknown), numbers.tolist(), strict=True):
                yield _as_text(value) if value is not _ABSENT and math.isnan(number) else None

        numbers = self.index.cache(("number", column), positions, compute_numbers, np.float64)
        is_missing = np.isnan(numbers)
        texts = no_texts
        texts[is_missing] = self.index.cache(("text", column), positions[is_missing], compute_texts)
        is_missing[is_missing] = np.equal(texts[is_missing], np.array(None))
        return Values(numbers, texts, is_missing, no_session)

    def sort(self, positions: Integers, column: Column, *, descending: bool) -> Integers:
        """Return the positions in order. Sessions that have equal values stay in the order that they have.

        In both directions, numbers come first, then texts, then diverged sessions, and then missing values.
        """
        if column == columns.STARTED:
            return np.sort(positions) if descending else np.sort(positions)[::-1]
        values = self.read_values(column, positions)
        sign = -1 if descending else 1
        by_number = [
            positions[mask][np.argsort(sign * values.numbers[mask], kind="stable")]
            for mask in (values.is_number, values.is_diverged)
        ]
        with_text = positions[~(values.is_number | values.is_diverged | values.is_missing)]

        def compute_keys(unknown: Integers) -> Iterable[str]:
            return map(make_sort_key, self.read_values(column, unknown).texts.tolist())

        keys = self.index.cache(("sort key", column), with_text, compute_keys).tolist()
        text_order = np.array(sorted(range(len(keys)), key=keys.__getitem__, reverse=descending), np.int64)
        return np.concatenate(
            [by_number[0], with_text[text_order], by_number[1], positions[values.is_missing]]
        )

    def _join_names(
        self, kind: str, positions: Integers, read_names: Callable[[Integers], Iterable[Iterable[str]]]
    ) -> list[str]:
        """Return the names that any of these sessions has, in the order of their first appearance.

        Most sessions have the same names as others. Hashes find those without a loop in Python.
        """

        def compute_hashes(unknown: Integers) -> Iterable[int]:
            all_names = list(read_names(unknown))
            distinct = {id(names): names for names in all_names}
            hashes_by_id = {key: hash(tuple(names)) for key, names in distinct.items()}
            return [hashes_by_id[id(names)] for names in all_names]

        hashes = self.index.cache(("hash of names", kind), positions, compute_hashes, np.int64)
        _hashes, firsts = np.unique(hashes, return_index=True)
        return list({name: None for names in read_names(positions[np.sort(firsts)]) for name in names})

    def _read_raw(self, column: Column, positions: Integers) -> list[Any]:
        """Return the stored values of a column that is no metric, with `_ABSENT` where there is none."""
        if column.kind == CONFIG:
            key = column.name
            configs = self._read_configs(positions).tolist()
            return [values[places[key]] if key in places else _ABSENT for places, values in configs]
        if column == columns.NAME:
            return self.index.read_names(positions)
        field = "last_step" if column == columns.STEP else column.name
        values = [getattr(row, field) for row in self.index.read_rows(positions)]
        return [_ABSENT if value is None else value for value in values]

    def _read_metric_values(self, column: Column, positions: Integers) -> Values:
        if column == columns.LOSS:
            summary = self._read_losses(positions)
        else:
            summary = self._read_metric(column.name, positions)
        is_logged = summary[:, 0] == 1
        has_ended_badly = ~np.isfinite(summary[:, 1]) | self.find_diverged(positions)
        numbers = summary[:, 1 + STATISTICS.index(column.kind or columns.LAST)]
        # A session may diverge before it logs its first validation metric.
        is_diverged = has_ended_badly & (is_logged | self.find_diverged(positions))
        return Values(numbers, np.full(len(positions), None), ~is_logged & ~is_diverged, is_diverged)

    def _read_metric(self, name: str, positions: Integers) -> Floats:
        return self.index.cache(("metric", name), positions, partial(self._summarise, name), _SUMMARY)

    def _summarise(self, name: str, positions: Integers) -> list[tuple[float, ...]]:
        read = partial(summaries.read_metric, name=name)
        results: list[summaries.MetricSummary | None] = self.index.read(positions, read, None)
        return [_NOT_LOGGED if result is None else (1.0, *result) for result in results]

    def _read_losses(self, positions: Integers) -> Floats:
        """Return summaries without the extremes, because the column of the loss shows only its last value."""

        def compute(unknown: Integers) -> Floats:
            names = np.array(self.read_loss_names(unknown), object)
            losses = np.full((len(unknown), len(_NOT_LOGGED)), math.nan)
            for name in set(names.tolist()):
                read = partial(summaries.read_last_values, name=name)
                values: list[float | None] = self.index.read(unknown[names == name], read, None)
                losses[names == name, :2] = [(0, math.nan) if last is None else (1, last) for last in values]
            return losses

        return self.index.cache("loss", positions, compute, _SUMMARY)

    def _read_scalar_names(self, positions: Integers) -> Objects:
        no_names: tuple[str, ...] = ()
        read = partial(self.index.read, read=summaries.read_scalar_names, default=no_names)
        return self.index.cache("scalar names", positions, read)

    def _read_judgements(self, positions: Integers) -> Objects:
        read = partial(self.index.read, read=summaries.read_judgements, default=_NO_JUDGEMENT)
        return self.index.cache("judgement", positions, read)

    def _read_configs(self, positions: Integers) -> Objects:
        def compute(unknown: Integers) -> Iterable[_Config]:
            places_by_keys: dict[tuple[str, ...], dict[str, int]] = {}
            shared_texts: dict[str, str] = {}
            no_config: dict[str, Any] = {}
            for config in map(flatten_config, self.index.read(unknown, summaries.read_configs, no_config)):
                keys = tuple(config)
                if keys not in places_by_keys:
                    places_by_keys[keys] = {key: place for place, key in enumerate(keys)}
                values = [
                    shared_texts.setdefault(value, value) if isinstance(value, str) else value
                    for value in config.values()
                ]
                yield _Config(places_by_keys[keys], tuple(values))

        return self.index.cache("config", positions, compute)


def make_sort_key(text: str) -> str:
    """Return a text that sorts `trial-2` before `trial-10`. Texts compare much faster than lists do."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(_PADDED_DIGITS), text.casefold())


def _as_number(value: Any) -> float:
    """Return NaN for anything but a finite number, or a text that spells one."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return math.nan
    if isinstance(value, str) and "_" in value:  # Python would read the date `2024_05_01` as one number.
        return math.nan
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def _as_text(value: Any) -> str:
    return str(value)[:MAX_TEXT_CHARACTERS]


_choose_loss = lru_cache(maxsize=64)(likely_loss)


@lru_cache(maxsize=64)
def _has_loss(names: tuple[str, ...]) -> bool:
    return any(map(is_loss, names))
