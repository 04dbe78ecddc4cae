"""Writes the results as plain text that a user can paste into a public bug report."""

import os
import platform
import re
import textwrap
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from dashtrain.core.masking import MASK, Masker
from dashtrain.core.names import make_printable
from dashtrain.doctor.results import Result

_PACKAGES = (
    *("numpy", "llvmlite", "torch", "triton", "lightning", "transformers", "accelerate"),
    *("keras", "jax", "tensorflow", "dash", "plotly", "msgspec"),
)
_WIDTH = 110
_STATUS_WIDTH = 9
_TITLE_WIDTH = 18
_INDENT = " " * (_STATUS_WIDTH + _TITLE_WIDTH)
# A mistyped URL is taken for a path, and so its password would be printed as a part of that path.
_PASSWORD = re.compile(r"(?<=:)[^\s:/@]+(?=@)")
_MIN_SECRET_LENGTH = 4  # Masking a shorter value would garble the report.


def describe_installation() -> str:
    """Return the report's first lines. This imports none of the packages that it names."""
    packages = [f"{name} {found}" for name in _PACKAGES if (found := _find_version(name))]
    lines = [
        f"dashtrain {_find_version('dashtrain') or '(not installed)'} in {Path(__file__).parents[1]}",
        f"{platform.python_implementation()} {platform.python_version()} on {platform.platform()}, "
        f"with {os.cpu_count()} processors",
        ", ".join(packages),
    ]
    return "\n".join(textwrap.fill(hide_secrets(line), _WIDTH, break_long_words=False) for line in lines)


def format_result(title: str, result: Result) -> str:
    """Return the lines of one check."""
    status = "FAILED" if result.status == "failed" else result.status
    lines = _wrap(result.detail, f"{status:<{_STATUS_WIDTH}}{title:<{_TITLE_WIDTH}}")
    if result.cure:
        lines += _wrap(result.cure, _INDENT)
    lines += [f"{_INDENT}| {make_printable(line)}" for line in hide_secrets(result.trace).splitlines()]
    return "\n".join(lines)


def format_summary(results: Iterable[Result], seconds: float) -> str:
    """Return the report's last line."""
    counts = Counter(result.status for result in results)
    return (
        f"{counts['ok']} ok, {counts['warning']} with a warning, {counts['skipped']} skipped and "
        f"{counts['failed']} failed, in {seconds:.0f} s."
    )


def hide_secrets(text: str) -> str:
    """Mask tokens, passwords and the values of headers, and write the home folder as `~`.

    A server's error or a traceback may repeat any of them.
    """
    headers = os.environ.get("DASHTRAIN_HEADERS", "").split(",")
    secrets = [os.environ.get("DASHTRAIN_TOKEN", ""), *(re.sub("^[^=:]*[=:]", "", each) for each in headers)]
    for secret in sorted(map(str.strip, secrets), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    text = _PASSWORD.sub(MASK, Masker(os.environ).mask_text(text))
    with suppress(RuntimeError):  # A container's user may have no home folder.
        if Path.home().name:
            text = re.sub(rf"(?<![\w.-]){re.escape(str(Path.home()))}(?![\w-])", "~", text)
    return text


def _wrap(text: str, first_indent: str) -> list[str]:
    printable = make_printable(" ".join(hide_secrets(text).split()))
    return textwrap.wrap(
        printable,
        _WIDTH,
        initial_indent=first_indent,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _find_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
