"""Scalars out of rows:

Lightning's and Keras's CSV, Hugging Face's `trainer_state.json`, and our own export.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from dashtrain.errors import NotALog, Unreadable
from dashtrain.importers import numbers
from dashtrain.importers.entries import Entry, Source, Value
from dashtrain.importers.texts import Text
from dashtrain.names import live_cell
from dashtrain.records import MAX_STEP, Facts

MAX_COLUMNS = 10_000
# Headings, in lower case and without spaces or punctuation, the best first.
_STEPS = ("step", "globalstep", "trainerglobalstep", "steps", "iteration", "iter")
_TIMES = ("time", "walltime", "timestamp")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([.,][0-9]{3})+")
_NAMES = ("name", "tag", "metric", "key")


def read_rows(source: Source) -> Iterator[Entry]:
    text = Text(source)
    columns, folder = _Columns(text, source), source.path.parent
    # Each of a Trainer's checkpoints holds the same job's history up to its step.
    place = (
        source.path
        if not text.about
        else folder.parent
        if re.fullmatch(r"checkpoint-\d+", folder.name)
        else folder
    )
    origin = lru_cache(4096)(lambda session, worker: source.origin(place, session, worker))
    if config := {
        name: value for name, value in text.about.items() if isinstance(value, bool | int | float | str)
    }:
        yield origin(None, "0"), Facts.of("config", config)
    for index, (line, row) in enumerate(text.rows()):
        if (step := columns.step_of(row, index, line)) is None:
            source.notes["rows without a step were skipped"] += 1
            continue
        who = (row.get(column) for column in (columns.session, columns.worker))
        session, worker = (None if each is None else live_cell(str(each)) for each in who)
        own = origin(session, worker or "0")
        yield from ((own, value) for value in columns.values_of(row, step, line))


def _simple(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


class _Columns:
    """What a first reading of all rows shows: which column is what, and the decimal mark."""

    def __init__(self, text: Text, source: Source) -> None:
        self._numeric: dict[str, bool] = {}  # Whether it holds any number.
        marks: dict[str | None, tuple[int, str]] = {}
        self._has_plain_steps = False
        epochs_rise, epoch = True, -1.0
        for line, row in text.rows():
            for name, cell in row.items():
                if isinstance(cell, str):
                    if not self._numeric.get(name):
                        self._numeric[name] = numbers.looks_numeric(cell)
                    if _role(name) == "step":
                        self._has_plain_steps |= cell.isdigit()
                    elif ("," in cell or "." in cell) and _role(name) != "other":
                        marks.setdefault(numbers.decimal_mark(cell), (line, cell))
                else:
                    self._numeric[name] = self._numeric.get(name) or type(cell) in (int, float)
                if (
                    _role(name) == "epoch"
                    and (found := numbers.parse(str(cell).replace(",", "."), ".")) is not None
                ):
                    epochs_rise, epoch = epochs_rise and found > epoch and found.is_integer(), found
            if len(self._numeric) > MAX_COLUMNS:
                raise Unreadable(f"It is over the limit of {MAX_COLUMNS:,} columns.")
        named = {_simple(name): name for name in reversed(self._numeric)}

        def first(choices: tuple[str, ...]) -> str:
            return next((named[each] for each in choices if each in named), "")

        self._step, self._time = first((*_STEPS, *["epoch"] * epochs_rise)), first(_TIMES)
        self._name, self._value = (
            (first(_NAMES), named["value"]) if "value" in named and first(_NAMES) else ("", "")
        )
        self.session, self.worker = (
            named.get(each, "") if self._value else "" for each in ("session", "worker")
        )
        if {"session", "worker"} <= named.keys() and not (self._value and self._step):
            raise NotALog(
                "Of dashtrain's exports only the scalars can be imported. `dashtrain sync` copies a "
                "whole store."
            )
        if not source.is_named and not first((*_STEPS, "epoch")):
            raise NotALog("It has no column for the step or the epoch.")
        if not any(is_numeric for name, is_numeric in self._numeric.items() if name != self._step):
            raise NotALog("It holds no column of numbers, beside any steps.")
        self._mark = source.decimal or _decimal_mark(marks)
        self._special = {self._step, self._name, self.session, self.worker}
        for name in self._numeric.keys() - self._special - {self._time}:
            if not self._numeric[name]:
                source.notes[f"column without numbers was left out: {name[:100]}"] = 1

    def step_of(self, row: dict[str, Any], index: int, line: int) -> int | None:
        """None for a row such as a total."""
        if not self._step:
            return index
        cell = row.get(self._step)
        if isinstance(cell, str) and self._has_plain_steps and _THOUSANDS.fullmatch(cell):
            cell = re.sub("[.,]", "", cell)  # Beside 0 or 500, a step of 1.000 is a thousand.
        step = cell if isinstance(cell, int | float) else numbers.parse_any(str(cell), self._mark)
        if step is not None and not (0 <= step <= MAX_STEP and step == int(step)):
            raise Unreadable(f"Line {line} has the step {cell!r}. Steps must be whole numbers from 0.")
        return None if step is None else int(step)

    def values_of(self, row: dict[str, Any], step: int, line: int) -> Iterator[Value]:
        cell = row.get(self._time)
        time = numbers.as_seconds(numbers.parse_any(str(cell), self._mark) or cell) if self._time else None
        for column, cell in row.items():
            if self._value and column != self._value:
                continue
            if column in self._special or not self._numeric.get(column) or (column == self._time and time):
                continue
            if (value := self._number(cell, column, line)) is not None:
                yield Value(
                    live_cell(str(row.get(self._name, column))) if self._value else column, step, time, value
                )

    def _number(self, cell: Any, column: str, line: int) -> float | None:
        if isinstance(cell, int | float):
            return float(str(cell + 0))  # By way of text, where an integer that is too large gives infinity.
        if not isinstance(cell, str) or cell.strip().casefold() in numbers.ABSENT:
            return None
        if (value := numbers.parse_any(cell, self._mark)) is None:
            raise Unreadable(
                f"Line {line} has {cell[:50]!r} among the numbers of {column!r}. Mend or empty that cell."
            )
        return value


@lru_cache(MAX_COLUMNS)
def _role(heading: str) -> str:
    simple = _simple(heading)
    if simple in _STEPS:
        return "step"
    return "epoch" if simple == "epoch" else "other" if simple in (*_NAMES, "session", "worker") else "value"


def _decimal_mark(marks: dict[str | None, tuple[int, str]]) -> str:
    """A point is a decimal mark unless the file says otherwise. A comma needs the file to say so."""
    sure = [mark for mark in ".," if mark in marks]
    doubtful = marks.get("?,") or (marks.get("?.") if sure else None)
    if doubtful and len(sure) != 1:
        raise Unreadable(
            f"In line {doubtful[0]}, the mark in {doubtful[1]!r} may be a decimal one or separate thousands. "
            "Say which mark is the decimal one: --decimal , or --decimal ."
        )
    return sure[0] if sure else "."
