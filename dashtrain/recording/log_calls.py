"""Sorts the queued calls of `log` into one `Points` record for each name.

Most jobs log the same names again and again, at rising steps. Such calls are turned into columns at once,
without a line of Python for each value.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import countOf, itemgetter, lt
from typing import Any, NamedTuple, TypeAlias

from dashtrain.core.records import Points
from dashtrain.kernels import Later
from dashtrain.recording.faults import Faults

# One call of `log`, as a flat tuple: its names, its numbers, and the other arguments of `Writer.put_values`.
# A dict would double its size.
LogCall: TypeAlias = tuple[Any, ...]
_OTHER_ARGUMENTS = 4
_NO_RUNNING_MEAN = (-1, 0.0, 0)


def take_calls(queue: deque[LogCall], count: int, max_values: int) -> tuple[list[LogCall], int]:
    """Take up to `count` calls, and stop once they hold `max_values`. Also return the number of values."""
    calls = []
    doubled_values = 0
    for _ in range(count):
        call = queue.popleft()
        calls.append(call)
        doubled_values += len(call) - _OTHER_ARGUMENTS
        if doubled_values >= 2 * max_values:
            break
    return calls, doubled_values // 2


class _Calls(NamedTuple):
    """What some calls have passed besides names and values. The first five fields run in parallel."""

    positions: Sequence[int]  # The places of the calls in the queue.
    steps: list[int]
    times: list[float]
    averaged: Sequence[bool]
    job_steps: Sequence[int | None]
    is_plain: bool  # Whether the steps rise, and either all calls or none are averaged.
    job_steps_by_count: dict[int, int] | None

    @classmethod
    def of(cls, positions: Sequence[int], columns: Sequence[Sequence[Any]]) -> "_Calls":
        steps, times, averaged, job_steps = columns
        is_plain = all(map(lt, steps, steps[1:])) and averaged.count(averaged[0]) == len(averaged)
        by_count = None
        if job_steps.count(None) < len(job_steps):
            by_count = {count: step for count, step in zip(steps, job_steps, strict=True) if step is not None}
        return cls(positions, list(steps), list(times), averaged, job_steps, is_plain, by_count)

    def list_rows(self, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Return a tuple for each call, which `_from_rows` takes."""
        return list(
            zip(self.positions, values, self.steps, self.times, self.averaged, self.job_steps, strict=True)
        )


# The values of one name, and the calls that they came from.
_Column: TypeAlias = tuple[list[Any], _Calls]


def _from_rows(rows: Sequence[tuple[Any, ...]]) -> _Column:
    positions, values, *others = zip(*rows, strict=True)
    return list(values), _Calls.of(positions, others)


class LogCallSorter:
    """Makes records of calls, and averages the values of a step. Only the writer thread uses it."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        # By name: the step that is being averaged, the sum of its values, and their number.
        self._running_means: dict[str, tuple[int, float, int]] = {}

    def make_records(self, calls: Sequence[LogCall]) -> list[Points]:
        """Return the values of these calls by name. Names that were logged together share steps and times."""
        records = []
        for name, columns in _split_by_name(calls).items():
            column = columns[0]
            if len(columns) > 1:
                rows = chain.from_iterable(own_calls.list_rows(values) for values, own_calls in columns)
                column = _from_rows(sorted(rows, key=itemgetter(0)))
            if any(map(callable, column[0])):
                fetched_rows = self._fetch_values(name, column)
                if not fetched_rows:
                    continue
                column = _from_rows(fetched_rows)
            records.append(self._make_record(name, *column))
        return records

    def _fetch_values(self, name: str, column: _Column) -> list[tuple[Any, ...]]:
        """Return the rows of a column, with the values that were on a device, except those that fail."""
        values, calls = column
        rows = []
        value: float | Later[float]
        for position, value, *others in calls.list_rows(values):
            try:
                rows.append((position, value() if callable(value) else value, *others))
            except Exception as error:
                self._faults.failed(f"reading {name!r} from its device", error)
        return rows

    def _make_record(self, name: str, values: list[float], calls: _Calls) -> Points:
        running_means = self._running_means
        mean_step, total, values_in_mean = running_means.get(name, _NO_RUNNING_MEAN)
        if calls.is_plain and mean_step < calls.steps[0]:
            if calls.averaged[0]:
                running_means[name] = calls.steps[-1], values[-1], 1
            return Points("scalar", name, calls.steps, calls.times, values, calls.job_steps_by_count)

        steps: list[int] = []
        times: list[float] = []
        means: list[float] = []
        for step, logged_at, averaged, value in zip(
            calls.steps, calls.times, calls.averaged, values, strict=True
        ):
            # The running mean is written each time, so that a slow step shows before it ends.
            mean = value
            if averaged and mean_step == step:
                total += value
                values_in_mean += 1
                mean = total / values_in_mean
            elif averaged or mean_step == step:
                mean_step, total, values_in_mean = step, value, 1
            if steps and steps[-1] == step:
                times[-1] = logged_at
                means[-1] = mean
            else:
                steps.append(step)
                times.append(logged_at)
                means.append(mean)
        running_means[name] = mean_step, total, values_in_mean
        return Points("scalar", name, steps, times, means, calls.job_steps_by_count)


def _split_by_name(calls: Sequence[LogCall]) -> dict[str, list[_Column]]:
    """Return each name's values, in one column for each set of names that it was logged with."""
    columns_by_name: dict[str, list[_Column]] = {}
    for names, positions in _group_by_names(calls).items():
        cells: list[Any] = []
        own_calls = calls if len(positions) == len(calls) else [calls[position] for position in positions]
        for others in map(itemgetter(slice(len(names), None)), own_calls):
            cells += others
        width = len(names) + _OTHER_ARGUMENTS
        shared = _Calls.of(positions, [cells[index::width] for index in range(len(names), width)])
        for index, name in enumerate(names):
            columns_by_name.setdefault(name, []).append((cells[index::width], shared))
    return columns_by_name


def _group_by_names(calls: Sequence[LogCall]) -> Mapping[tuple[str, ...], Sequence[int]]:
    """Return the positions of the calls, by the names that they have."""
    if len(set(map(len, calls))) == 1:
        get_names = itemgetter(slice((len(calls[0]) - _OTHER_ARGUMENTS) // 2))
        names = get_names(calls[0])
        if countOf(map(get_names, calls), names) == len(calls):
            return {names: range(len(calls))}
    groups = defaultdict(list)
    for position, call in enumerate(calls):
        groups[call[: (len(call) - _OTHER_ARGUMENTS) // 2]].append(position)
    return groups
