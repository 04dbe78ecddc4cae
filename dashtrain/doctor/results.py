"""Defines what a check returns."""

from typing import Literal, NamedTuple, TypeAlias

# Only "failed" changes the exit status. A warning names something that works, but needs attention.
Status: TypeAlias = Literal["ok", "warning", "skipped", "failed"]

REPORT_IT = "Please send this whole report to dashtrain's maintainers."


class Result(NamedTuple):
    """The outcome of one check."""

    status: Status
    detail: str  # What was seen. For a failure, this is the cause.
    cure: str = ""
    trace: str = ""  # Where the check crashed or stood still.
    device: str | None = None  # The check of PyTorch names the device on which later checks run.
