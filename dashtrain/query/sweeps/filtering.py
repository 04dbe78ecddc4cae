"""Finds the sessions that match a filter."""

import difflib
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from dashtrain.core.numerals import Translator
from dashtrain.core.records import Floats
from dashtrain.core.translatable import N_
from dashtrain.query.sweeps import columns
from dashtrain.query.sweeps.columns import CONFIG, LAST, Column
from dashtrain.query.sweeps.table import VERDICTS, Mask, SessionTable, Values
from dashtrain.query.sweeps.terms import FilterError, Term, Value, quote, split_terms
from dashtrain.store.diagnoses import Headline

MISSING = "missing"
DIVERGED = "diverged"
STATUSES = ("running", "finished", "failed", "stopped", "lost")
_DIVERGED_WORDS = (DIVERGED, "nan", "inf")
_BEST_PREFIX = "best."
_FILTERED_BUILT_INS = (columns.NAME, columns.PROJECT, columns.LOSS, columns.STEP)
# A rate that went through float32 is stored as 0.003000000026, and must still equal 0.003.
_RELATIVE_TOLERANCE = 1e-7
_MAX_PROBLEMS = 3
_MAX_QUOTED_CHARACTERS = 60
_MAX_SUGGESTIONS = 3
_MAX_NAMES_COMPARED = 2000


class Wording(NamedTuple):
    """Gives the texts that a viewer sees in the table, so that a word finds them in any language."""

    status: Callable[[str], str]
    headline: Callable[[Headline], str]


class Condition(NamedTuple):
    """A term that was understood, and the sessions for which it holds."""

    source: str
    column: Column | None  # This is None unless the term compares the values of a column.
    holds: Mask


class Filter:
    """A filter, applied to all sessions. A term that cannot be understood is left out, and is a problem."""

    def __init__(self, table: SessionTable, text: str, wording: Wording) -> None:
        self._table = table
        self._everything = table.index.everything
        self._wording = wording
        terms, self.problems = split_terms(text)
        self.conditions: list[Condition] = []
        for term in terms:
            try:
                column, holds = self._evaluate(term)
            except FilterError as error:
                self.problems.append((term.source, error))
            else:
                self.conditions.append(Condition(term.source, column, ~holds if term.is_negated else holds))

    def find_matches(self, *, except_on: Iterable[Column] = ()) -> Mask:
        """Tell which sessions meet all conditions, apart from the conditions on some columns."""
        ignored = set(except_on)
        matches = np.ones(len(self._everything), bool)
        for condition in self.conditions:
            if condition.column not in ignored:
                matches &= condition.holds
        return matches

    def describe_problems(self, _: Translator) -> list[str]:
        """Say of the first few terms that were left out why they were."""
        texts = []
        for term, error in self.problems[:_MAX_PROBLEMS]:
            quoted = term if len(term) <= _MAX_QUOTED_CHARACTERS else f"{term[:_MAX_QUOTED_CHARACTERS]}…"
            ignored = _("The filter ignores “{term}”.").format(term=quoted)
            texts.append(f"{ignored} {_(error.message).format(**error.details)}")
        return texts

    def _evaluate(self, term: Term) -> tuple[Column | None, Mask]:
        if not term.operator:
            return None, self._search(term.key.casefold())
        by_word = {
            "tag": self._have_tag,
            "note": self._have_in_note,
            "status": self._have_status,
            "verdict": self._have_verdict,
        }
        if match_word := by_word.get(term.key.casefold()):
            if term.operator != "=":
                raise FilterError(N_("Compare {key} with = or !=."), key=term.key)
            return None, np.any([match_word(value.text.casefold()) for value in term.values], axis=0)
        column = self._find_column(term.key)
        try:
            return self._compare_column(column, term)
        except FilterError:
            if column.kind or term.key not in self._table.config_keys:
                raise
            return self._compare_column(Column(CONFIG, term.key), term)  # Such as `loss=focal`.

    def _compare_column(self, column: Column, term: Term) -> tuple[Column, Mask]:
        values = self._table.read_values(column, self._everything)
        if term.operator == "=":
            return column, np.any([_equal(column, values, value) for value in term.values], axis=0)
        return column, _compare(column, values, term)

    def _search(self, word: str) -> Mask:
        found = self._table.find_word(word, self._everything)
        for status in STATUSES:
            if word in self._wording.status(status).casefold():
                found |= self._have_status(status)
        found |= self._have_headline(lambda headline: word in self._wording.headline(headline).casefold())
        return found

    def _have_tag(self, tag: str) -> Mask:
        all_labels = self._table.read_labels(self._everything)
        return np.array(
            [bool(labels.tags) and tag in map(str.casefold, labels.tags) for labels in all_labels], bool
        )

    def _have_in_note(self, text: str) -> Mask:
        return np.array(
            [text in labels.note.casefold() for labels in self._table.read_labels(self._everything)], bool
        )

    def _have_status(self, word: str) -> Mask:
        for status in STATUSES:
            if word in (status, self._wording.status(status).casefold()):
                has_status: Mask = self._table.read_values(columns.STATUS, self._everything).texts == status
                return has_status
        raise FilterError(N_("A status is one of: {choices}."), choices=", ".join(STATUSES))

    def _have_verdict(self, word: str) -> Mask:
        if word == DIVERGED:
            return self._table.find_diverged(self._everything)
        if word in VERDICTS:
            has_verdict: Mask = self._table.read_verdicts(self._everything) == VERDICTS.index(word)
            return has_verdict
        found = self._have_headline(
            lambda headline: word in (headline.rule.casefold(), self._wording.headline(headline).casefold())
        )
        if not found.any():
            raise FilterError(
                N_("A verdict is one of {choices}, or the worst finding of some session."),
                choices=", ".join((*VERDICTS, DIVERGED)),
            )
        return found

    def _have_headline(self, is_wanted: Callable[[Headline], bool]) -> Mask:
        positions = self._table.find_with_headline(self._everything)
        headlines = self._table.read_headlines(positions)
        wanted = {headline for headline in set(headlines) if headline and is_wanted(headline)}
        found = np.zeros(len(self._everything), bool)
        found[positions] = [headline in wanted for headline in headlines]
        return found

    def _find_column(self, key: str) -> Column:
        """A config key wins over a metric of the same name, because `lr` is often both."""
        if Column("", key.casefold()) in _FILTERED_BUILT_INS:
            return Column("", key.casefold())
        table = self._table
        explicit = Column.parse(key)
        if explicit and explicit.kind == CONFIG:
            if name := _find_name(explicit.name, table.config_keys):
                return Column(CONFIG, name)
        elif explicit and explicit.kind:
            if name := _find_name(explicit.name, table.metric_names):
                return Column(explicit.kind, name)
        elif key.startswith(_BEST_PREFIX) and (
            name := _find_name(key[len(_BEST_PREFIX) :], table.metric_names)
        ):
            return Column.best_of(name)
        if (
            key not in table.config_keys
            and key in table.metric_names
            and not _list_alike(key, table.config_keys)
        ):
            return Column(LAST, key)
        if name := _find_name(key, table.config_keys):
            return Column(CONFIG, name)
        if name := _find_name(key, table.metric_names):
            return Column(LAST, name)
        if _parse_number(key) is not None:
            raise FilterError(N_("Put the key first. Write a range as lr=0.001..0.01."))
        raise self._describe_unknown(explicit.name if explicit else key)

    def _describe_unknown(self, key: str) -> FilterError:
        names = list(dict.fromkeys([*self._table.config_keys, *self._table.metric_names]))[
            :_MAX_NAMES_COMPARED
        ]
        if similar := difflib.get_close_matches(key, names, _MAX_SUGGESTIONS):
            message = N_("No session has a config key or a metric “{key}”. Did you mean {names}?")
            return FilterError(message, key=key, names=", ".join(map(quote, similar)))
        return FilterError(N_("No session has a config key or a metric “{key}”."), key=key)


def _find_name(typed: str, names: list[str]) -> str | None:
    """Return the name as it is typed, or else the only one that differs in case or by a prefix."""
    if typed in names:
        return typed
    alike = _list_alike(typed, names)
    if len(alike) > 1:
        message = N_("“{key}” fits several names. Write one of {names}.")
        raise FilterError(message, key=typed, names=", ".join(map(quote, alike[: 2 * _MAX_SUGGESTIONS])))
    return alike[0] if alike else None


def _list_alike(typed: str, names: list[str]) -> list[str]:
    typed = typed.casefold()
    same = [name for name in names if name.strip().casefold() == typed]
    return same or [name for name in names if name.casefold().endswith((f".{typed}", f"/{typed}"))]


def _equal(column: Column, values: Values, value: Value) -> Mask:
    word = value.text.casefold()
    if not value.is_quoted:
        if word == MISSING:
            return values.is_missing
        if column.is_metric and word in _DIVERGED_WORDS:
            return values.is_diverged
        if ends := _parse_range(word):
            low, high = ends
            return values.is_number & _is_at_least(values.numbers, low) & _is_at_least(-values.numbers, -high)
    number = _parse_number(word)
    if number is None and (column.is_metric or column == columns.STEP):
        raise FilterError(N_("“{value}” is not a number."), value=value.text)
    found = np.zeros(len(values.numbers), bool)
    for text in set(values.texts.tolist()):
        if text is not None and text.casefold() == word:
            found |= values.texts == text
    if number is not None:
        found |= values.is_number & _is_close(values.numbers, number)
    return found


def _compare(column: Column, values: Values, term: Term) -> Mask:
    """A diverged session counts as worse than any number, so it is never found among the good ones."""
    text = ",".join(value.text for value in term.values)
    number = _parse_number(text)
    if number is None:
        raise FilterError(N_("“{value}” is not a number."), value=text)
    if not (values.is_number.any() or values.is_diverged.any() or values.is_missing.all()):
        raise FilterError(N_("The values of {key} are not numbers. Compare them with = or !=."), key=term.key)
    wants_high = term.operator.startswith(">")
    beyond = values.numbers > number if wants_high else values.numbers < number
    is_close = _is_close(values.numbers, number)
    holds = values.is_number & (beyond | is_close if term.operator.endswith("=") else beyond & ~is_close)
    return holds if wants_high == column.prefers_high else holds | values.is_diverged


def _is_close(numbers: Floats, number: float) -> Mask:
    tolerance = 0 if number.is_integer() else _RELATIVE_TOLERANCE * abs(number)
    return (numbers >= number - tolerance) & (numbers <= number + tolerance)


def _is_at_least(numbers: Floats, number: float) -> Mask:
    return (numbers >= number) | _is_close(numbers, number)


def _parse_range(text: str) -> tuple[float, float] | None:
    """Parse `0.1..0.5`. Return None if the text is something else, such as the path `../data`."""
    ends = [_parse_number(end) for end in text.split("..")]
    if len(ends) != 2 or ends[0] is None or ends[1] is None:
        return None
    return min(ends[0], ends[1]), max(ends[0], ends[1])


def _parse_number(text: str) -> float | None:
    text = text.replace("−", "-")
    if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return None
    number = float(text)
    return number if math.isfinite(number) else None
