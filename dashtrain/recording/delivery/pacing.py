"""Decides which rounds of the writer send a batch.

A batch costs about the same CPU time whether it holds one step or a hundred: some milliseconds, most of them
because the training has pushed the code and its data out of the processor's caches. So a job that keeps
taking steps sends fewer, larger batches. That delays records only while newer ones keep coming.
"""

MAX_SECONDS_BETWEEN_BATCHES = 2.0
MAX_HELD_VALUES = 50_000
_SHARE_OF_TIME_SO_FAR = 0.25  # A record waits no longer than this share of the time since the first step.
_LATENESS_SECONDS = 0.1  # Rounds begin a little late, and that should not cost an extra batch.


class Pacer:
    """Lets records wait for a later round. All times are from `time.monotonic`."""

    def __init__(self) -> None:
        self._first_step_at: float | None = None
        self._released_at = 0.0

    def may_hold(self, now: float, period: float, queued_values: int) -> bool:
        """Return whether all that is queued may wait for the next round, which is `period` seconds away.

        Ask only if the job has taken a step since the last round. One that has not may be about to be killed.
        """
        if self._first_step_at is None:
            self._first_step_at = now
        limit = min(_SHARE_OF_TIME_SO_FAR * (now - self._first_step_at), MAX_SECONDS_BETWEEN_BATCHES)
        is_in_time = now + period <= self._released_at + limit + _LATENESS_SECONDS
        return is_in_time and queued_values < MAX_HELD_VALUES

    def note_release(self, now: float) -> None:
        """Note that a round has taken all that was queued."""
        self._released_at = now
