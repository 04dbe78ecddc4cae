"""Helpers for the names that users give: their limit, their safe forms and their sort order."""

import os
import re
from numbers import Integral

from dashtrain.errors import ArgumentError

MAX_NAME_LENGTH = 500

_DIGITS = re.compile(r"([0-9]+)")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_for_sqlite(text: str) -> str:
    """Escape the characters that SQLite cannot store, which are NUL and lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")


def parse_name(argument: str, value: object, variable: str | None = None) -> str | None:
    """Return an argument as text. Use the environment `variable` if the argument is None."""
    if value is None and variable:
        value = os.environ.get(variable) or None
    if value is None:
        return None
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        text = escape_for_sqlite(str(value))
        if text.strip() and len(text) <= MAX_NAME_LENGTH:
            return text
    raise ArgumentError(f"{argument} must be text of 1 to {MAX_NAME_LENGTH} characters, not {value!r:.80}.")


def make_printable(text: str) -> str:
    """Replace control characters with spaces, because a terminal would obey them."""
    return "".join(character if character.isprintable() else " " for character in text)


def make_file_stem(text: str) -> str:
    """Return the words of a text, joined by hyphens, as the name of a file to download."""
    return re.sub(r"\W+", "-", text).strip("-")


def escape_csv_formula(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def unescape_csv_formula(text: str) -> str:
    """Remove the apostrophe that `escape_csv_formula` added. Other text is returned as it is."""
    if text.startswith("'") and text[1:].startswith(_FORMULA_PREFIXES):
        return text[1:]
    return text


def natural_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts `layer2` before `layer10`."""
    parts = _DIGITS.split(name)  # The parts at odd positions are the numbers.
    return [(int(part), part) if position % 2 else (-1, part) for position, part in enumerate(parts)]


def split_path(name: str) -> tuple[str, str]:
    """Split a name at its last `.` or `/`, so `blocks.0.weight` gives `("blocks.0", "weight")`.

    The first part is empty if the name has no separator.
    """
    separator_index = max(name.rfind("."), name.rfind("/"))
    if separator_index < 0:
        return "", name
    return name[:separator_index], name[separator_index + 1 :]
