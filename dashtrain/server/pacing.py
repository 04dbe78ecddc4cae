"""Decides how often each job sends a batch and is diagnosed, from the number of jobs that are connected.

A batch and a diagnosis each have a large fixed cost. So with more jobs, each job gets fewer and larger ones.
"""

import time
from collections import OrderedDict

BATCHES_PER_SECOND = 20  # The server asks its jobs to send no more than this together.
LONGEST_PAUSE_SECONDS = 6.0  # No job waits longer, because it would soon count as lost.
DIAGNOSES_PER_SECOND = 15
LONGEST_DIAGNOSIS_PERIOD_SECONDS = 30.0
# If this many batches have arrived during one commit, the server is behind, and doubles that period.
BACKLOG_BATCHES = 12


class Pacing:
    """Counts the jobs that have sent a batch lately. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._last_batch_times: OrderedDict[str, float] = OrderedDict()  # By writer, the oldest first.
        self._is_behind = False

    def count_group(self, batches: int) -> None:
        """Note how many batches were waiting to be stored together."""
        self._is_behind = batches >= BACKLOG_BATCHES

    def count_batch(self, writer: str) -> None:
        """Note that this writer has just sent a batch."""
        now = time.monotonic()
        self._last_batch_times[writer] = now
        self._last_batch_times.move_to_end(writer)
        while next(iter(self._last_batch_times.values())) < now - 2 * LONGEST_PAUSE_SECONDS:
            self._last_batch_times.popitem(last=False)

    @property
    def pause_seconds(self) -> float:
        """The time that a job should wait between two batches."""
        return min(len(self._last_batch_times) / BATCHES_PER_SECOND, LONGEST_PAUSE_SECONDS)

    @property
    def diagnosis_period_seconds(self) -> float:
        """The least time between two diagnoses of a job that is running normally."""
        seconds = min(len(self._last_batch_times) / DIAGNOSES_PER_SECOND, LONGEST_DIAGNOSIS_PERIOD_SECONDS)
        return 2 * seconds if self._is_behind else seconds
