"""Rows out of text as people save it: CSV with any usual separator, JSON Lines, and JSON."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeAlias

from dashtrain.analysis.configs import flat
from dashtrain.errors import NotALog, Unreadable
from dashtrain.importers.entries import Source
from dashtrain.importers.numbers import looks_numeric

Row: TypeAlias = tuple[int, dict[str, Any]]  # With its line, or its place in a list.

MAX_LINE, MAX_JSON_BYTES = 16 * 2**20, 256 * 2**20
_SAMPLE_BYTES, _SAMPLE_LINES = 2**18, 200
_USUAL_HEADING = re.compile(r"^(step|epoch|loss)$", re.IGNORECASE)
_REMARKS = ("#", "//", "```")  # Start a line around JSON.
_SEPARATORS = ";\t,|"  # Of two that fit equally well the first counts, since a comma may be a decimal one.


class Text:
    """Each call of `rows` reads the file again. `about` is what a JSON file says beside its rows."""

    def __init__(self, source: Source) -> None:
        self._source, self._is_unended = source, False
        with source.path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
        self._encoding: str = json.detect_encoding(sample)  # Tells the forms of Unicode apart, in any text.
        try:
            start = codecs.getincrementaldecoder(self._encoding)().decode(sample)
        except UnicodeError:
            self._encoding, start = "cp1252", sample.decode("latin-1")
            source.notes["file was not Unicode, and was read as Windows-1252"] = 1
        if "\0" in start:
            raise NotALog(
                "It is not a log that dashtrain knows. If it is an archive or a workbook, unpack it or "
                "save it as CSV."
            )
        self.about: dict[str, Any] = {}
        self._listed: list[Any] | None = None
        with self._lines() as lines:
            head = [line for line in islice(lines, _SAMPLE_LINES) if line.strip()]
        if not head:
            raise Unreadable("It holds only blank lines.")
        first = next(filter(_is_content, head), "")
        self._is_json = first.lstrip().startswith(("{", "["))
        if self._is_json and not _is_a_row(first):
            self._read_document()

    def rows(self) -> Iterator[Row]:
        if self._listed is not None:
            return (
                (at, flat(each, separator="/"))
                for at, each in enumerate(self._listed, 1)
                if isinstance(each, dict)
            )
        return self._json_lines() if self._is_json else self._table()

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        size = self._source.path.stat().st_size

        def lines(file: io.TextIOWrapper) -> Iterator[str]:
            while line := file.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise NotALog(f"A line is over the limit of {MAX_LINE:,} characters.")
                self._is_unended = not line.endswith(("\n", "\r"))
                self._source.done = raw.tell() / size
                yield line.removeprefix("\ufeff")

        try:
            with (
                self._source.path.open("rb") as raw,
                io.TextIOWrapper(raw, self._encoding, newline="") as file,
            ):
                yield lines(file)
        except UnicodeError as error:
            raise Unreadable(f"It is not {self._encoding} throughout. Save it as UTF-8.") from error

    def _read_document(self) -> None:
        if self._source.path.stat().st_size > MAX_JSON_BYTES:
            raise NotALog(
                f"It is over the limit of {MAX_JSON_BYTES >> 20} MiB for JSON. Write it as JSON Lines."
            )
        try:
            with self._lines() as lines:
                document = json.loads(text := "".join(each if _is_content(each) else "\n" for each in lines))
        except (ValueError, RecursionError) as error:
            raise (Unreadable if "log_history" in text else NotALog)(
                f"It is not whole JSON: {error}."
            ) from error
        if _is_columns(document):
            self._listed = [
                dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)
            ]
            return
        self.about = (
            {key.casefold(): value for key, value in document.items()} if isinstance(document, dict) else {}
        )
        self._listed = self.about.pop("log_history", document)
        if not isinstance(self._listed, list):
            raise NotALog(
                "It is JSON, but not a list of rows, nor columns of one length, nor a trainer_state.json."
            )

    def _json_lines(self) -> Iterator[Row]:
        with self._lines() as lines:
            for number, line in enumerate(lines, 1):
                try:
                    row = flat(json.loads(line), separator="/") if _is_content(line) else {}
                except (ValueError, RecursionError, AttributeError) as error:
                    if not self._is_unended:
                        raise Unreadable(
                            f"Line {number} is not a JSON object ({error}). Mend or delete it."
                        ) from error
                    self._source.notes["line at the end was cut off"] = 1
                    return
                if row:
                    yield number, row

    def _table(self) -> Iterator[Row]:
        with self._lines() as lines:
            separator, at, names = _header(list(islice(lines, _SAMPLE_LINES)))
        spellings = {name.casefold(): name for name in _distinct(names) if name}
        with self._lines() as lines:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            try:
                for cells in islice(reader, at + 1, None):
                    cells = [cell.strip() for cell in cells]
                    if not any(cells) or cells == names or cells[0].startswith("# "):
                        continue
                    if not any(map(looks_numeric, cells)) and (
                        any(cells[len(names) :]) or any(cell.casefold() in spellings for cell in cells)
                    ):  # The log was appended to with other columns, or a summary follows.
                        names = _distinct([spellings.get(cell.casefold(), cell) for cell in cells])
                        continue
                    if any(cells[len(names) :]):
                        raise Unreadable(
                            f"Line {reader.line_num} has {len(cells)} cells under {len(names)} headings. "
                            "If its commas "
                            "are decimal ones, save it with semicolons between the cells."
                        )
                    if len(cells) < len(names) and self._is_unended:
                        self._source.notes["line at the end was cut off"] = 1
                        return
                    yield (
                        reader.line_num,
                        {name: cell for name, cell in zip(names, cells, strict=False) if name and cell},
                    )
            except csv.Error as error:
                raise Unreadable(
                    f"Line {reader.line_num} is not CSV ({error}). Look for a lone quote."
                ) from error


def _distinct(names: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise Unreadable(f"Two columns are named {repeated[0]!r}. Rename one.")
    return names


def _is_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(_REMARKS)


def _is_columns(found: object) -> bool:
    """Like Keras's `history.history`."""
    if not isinstance(found, dict) or "log_history" in map(str.casefold, found):
        return False
    return all(isinstance(each, list) for each in found.values()) and len(set(map(len, found.values()))) == 1


def _is_a_row(line: str) -> bool:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return (
        isinstance(found, dict) and "log_history" not in map(str.casefold, found) and not _is_columns(found)
    )


def _header(lines: list[str]) -> tuple[str, int, list[str]]:
    """The separator, the place and the names of the widest row of words above the first table's numbers."""
    found = []
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    for separator in declared[1] if declared else _SEPARATORS:
        try:
            rows = [
                [cell.strip() for cell in row]
                for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
            ]
        except csv.Error:
            continue
        filled = [(at, row, any(map(looks_numeric, row))) for at, row in enumerate(rows) if any(row)]
        last_numbers = widest = 0
        for at, row, has_numbers in filled:
            last_numbers, widest = (at, widest) if has_numbers else (last_numbers, max(widest, len(row)))
            if len(row) <= widest and sum(map(looks_numeric, row)) >= max(2, len(row) / 2):
                break
        found += [
            ((len(set(row) - {""}), any(map(_USUAL_HEADING.search, row)), at), separator, at, row)
            for at, row, has_numbers in filled
            if at < last_numbers and not has_numbers
        ]
    if not found:
        raise NotALog(
            "It has no row of headings with numbers under it. Put the columns' names in its first row."
        )
    best = max(found, key=lambda each: each[0])
    # Headings repeat where a log was appended to.
    return next(each for each in found if each[3] == best[3])[1:]
