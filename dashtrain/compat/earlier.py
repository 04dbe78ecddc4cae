"""Reads what an earlier job has stored, so that a run can continue in its session.

A *count* is the script's own counter, such as TensorBoard's `global_step`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from dashtrain.core.axes import STEP_TOLERANCE
from dashtrain.errors import DashtrainError, StoreMissing, is_disabled, warn
from dashtrain.reader import Reader


class EarlierSession:
    """A session in the store.

    Attributes:
        last_values: The last value of each scalar.
        last_count: The highest count that the script has logged, or None.
    """

    def __init__(self, reader: Reader, row: dict[str, Any]) -> None:
        self.id = str(row["id"])
        self.name = str(row["name"])
        self.has_finished = row["status"] == "finished"
        self._last_step = row["last_step"]
        info = reader.info(self.id)
        self.config = info.config
        scalars = reader.scalars(self.id)
        self.last_values = dict(zip(scalars["name"].tolist(), scalars["value"].tolist(), strict=True))
        counts = scalars["step"]
        self._has_own_counter = False
        if info.model:  # The scalars at the model's steps may be dashtrain's own, such as the loss.
            with suppress(DashtrainError):  # Older servers know no axes.
                axes = reader.axes(self.id)
                is_counted = np.isin(scalars["name"], axes["name"][axes["source"] != "step"])
                self._has_own_counter = bool(is_counted.any())
                counts = counts[is_counted] if self._has_own_counter else counts
        self.last_count = int(counts.max()) if len(counts) else None

    def find_start_step(self, count: int) -> int | None:
        """Return the step for a job that starts again at this count, or None to go on after the last step.

        Epochs and tokens say nothing of a model's steps. Such a job's values replace the earlier ones singly.
        """
        if self.last_count is None or count > self.last_count:
            return None
        is_like_steps = self._last_step / 2 <= self.last_count <= self._last_step + STEP_TOLERANCE
        return count if is_like_steps or not self._has_own_counter else None


def find_earlier_session(column: str, value: str) -> EarlierSession | None:
    """Return the newest session that has this `id` or `name`, or None."""
    with _warning_of_failure(value):
        reader = Reader()
        if row := _find_row(reader, column, value):
            return EarlierSession(reader, row)
    return None


def has_session_named(names: set[str]) -> bool:
    """Return whether the store has a session with one of these names."""
    with suppress(DashtrainError):
        return not names.isdisjoint(Reader().sessions()["name"].tolist())
    return False


def find_session_before(name: str, scalar: str, count: int) -> str | None:
    """Return the id of the newest session of this name, if it has this scalar, and only at earlier counts."""
    with suppress(DashtrainError):
        reader = Reader()
        if row := _find_row(reader, "name", name):
            counts = reader.scalars(row["id"], scalar)["step"]
            return str(row["id"]) if len(counts) and counts.max() < count else None
    return None


def _find_row(reader: Reader, column: str, value: str) -> dict[str, Any] | None:
    if is_disabled():
        return None
    sessions = reader.sessions()
    (positions,) = np.nonzero(sessions[column] == value)
    return {name: values[positions[-1]] for name, values in sessions.items()} if len(positions) else None


@contextmanager
def _warning_of_failure(session: str) -> Iterator[None]:
    try:
        yield
    except StoreMissing:
        pass
    except DashtrainError as error:
        warn(f"it is unknown whether {session!r} continues an earlier session, so it counts from 0. {error}")
