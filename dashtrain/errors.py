"""The errors that dashtrain raises on purpose, and the handling of the errors that it catches.

Each message names the cause and the cure.
"""

import logging
import os
import sys
import warnings
from contextlib import suppress

LOGGER = logging.getLogger("dashtrain")


class DashtrainError(Exception):
    """The base class of every error that dashtrain raises on purpose.

    The message says what went wrong and what to do about it.

    Example:
        try:
            table = dashtrain.read("runs.db").scalars("my-session")
        except dashtrain.DashtrainError as error:
            print(error)
    """


class ArgumentError(DashtrainError, ValueError, TypeError):
    """An argument has the wrong type or value."""


class Unmeasurable(ArgumentError):
    """A tensor's values cannot be read."""


class NestingError(DashtrainError, ValueError):
    """Two `WorkerStats` do not have the same form, so they cannot be merged."""


class NotFound(DashtrainError, LookupError):
    """A session, worker, attempt or tensor is not in the store."""


class StoreError(DashtrainError):
    """A store cannot be used."""


class StoreRefused(StoreError):
    """The file is damaged, or another program or a newer dashtrain wrote it. Retrying will not help."""


class StoreMissing(StoreError):
    """The file does not exist yet, or holds nothing yet."""


class StoreLocked(StoreError):
    """Another connection holds the lock."""


class ServerAway(StoreError):
    """A server does not answer, or cannot take records now."""


class AccessDenied(StoreRefused):
    """A server requires a token, or a token with a higher role."""


class BatchRefused(DashtrainError):
    """A server will never accept this batch. It may still accept the batches that follow."""


class TooLarge(BatchRefused):
    """A batch is over one of the stated limits."""


class Unreadable(DashtrainError):
    """Another program's log is damaged or ambiguous."""


class NotALog(Unreadable):
    """A file is in no format that can be imported. This is normal when a whole folder is searched."""


class DashtrainWarning(RuntimeWarning):
    """Something could not be recorded or used as given. Training goes on."""


def warn(message: str) -> None:
    """Issue a `DashtrainWarning`. This never raises."""
    try:
        warnings.warn(f"dashtrain: {message}", DashtrainWarning, stacklevel=3)
    except Exception:  # Under `-W error` a warning raises, and it must not end the job.
        print_to_console(f"dashtrain: {message}")


def print_to_console(line: str) -> None:
    """Write a line to the job's standard error. This never raises."""
    with suppress(Exception):  # The console may be closed.
        try:
            print(line, file=sys.stderr, flush=True)
        except UnicodeEncodeError:  # A code page such as 1252 has no sign for infinity.
            print(line.encode("ascii", "backslashreplace").decode(), file=sys.stderr, flush=True)


def is_switched_on(variable: str) -> bool:
    """Return whether an environment variable is set to something other than a word for "no"."""
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    """Return whether the user has switched recording off with `DASHTRAIN_DISABLED`."""
    return is_switched_on("DASHTRAIN_DISABLED")


def is_strict() -> bool:
    """Return whether unexpected errors should be raised instead of caught."""
    return is_switched_on("DASHTRAIN_STRICT")


def log_caught(doing: str, error: BaseException) -> None:
    """Log the traceback of an error that was caught in a training job.

    Nothing is logged if the job has not set up logging. Python would then print the traceback, which
    would look like a crash.
    """
    if LOGGER.hasHandlers():
        LOGGER.error("dashtrain: %s failed.", doing, exc_info=error)


def log_or_raise(message: str) -> None:
    """On a server, log the error that is being handled. In strict mode, raise it again."""
    if is_strict():
        raise
    LOGGER.exception(message)
