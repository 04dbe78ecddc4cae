"""Turns the marks of steps into spans. Only the writer thread does this."""

from collections.abc import Collection, Sequence
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from dashtrain.core.spans import OTHER, STEP, SYNC, SpanColumns, SpanRow
from dashtrain.kernels import background_cuda_access
from dashtrain.recording.timing.waits import join_waits

UNKNOWN_EXAMPLES = -1
# This marks the end of a forward pass. What happens next shows which phase began there.
AFTER_FORWARD = "after forward"
PHASES_WITHOUT_SPANS = (AFTER_FORWARD, OTHER)

# A time from `perf_counter`. On a GPU it comes with a CUDA event, which the writer thread reads later.
Stamp: TypeAlias = float | tuple[float, Any]
# A step's number, phases, stamps and examples. The stamps are those of the phases, of the step's end, and of
# the start and end of each wait. The garbage collector stops tracking a plain tuple of plain values. Lists or
# named tuples that wait for the writer would reach the oldest generation and cause full collections, which
# take a tenth of a second each once torch is imported.
MarkedStep: TypeAlias = tuple[int, tuple[str, ...], tuple[Stamp, ...], int]


class MarkReader:
    """Reads the marked steps of one worker, in their order. A job may have thousands of them a second."""

    def __init__(self) -> None:
        self._last_device_time = 0.0

    def read(
        self, marked_steps: Sequence[MarkedStep], users_names: Collection[str]
    ) -> tuple[list[str], SpanColumns, list[SpanRow]]:
        """Return the names and columns of the spans of the steps and their phases, and the spans of waits.

        What the user times under one of `users_names` gets no span from its marks.
        """
        steps, phases, stamps, examples = (list(map(itemgetter(field), marked_steps)) for field in range(4))
        edge_counts = np.fromiter(map(len, phases), np.int64, len(phases)) + 1
        edges = list(chain.from_iterable(stamps))
        waits: list[SpanRow] = []
        if len(edges) > edge_counts.sum() or not set(map(type, edges)) <= {float}:
            edges = []
            for marked_step in marked_steps:
                edges += self._take_edges(marked_step, waits)

        # Each edge gives one span. The step's own span comes first, and its phases follow.
        times = np.array(edges, np.float64)
        firsts = edge_counts.cumsum() - edge_counts
        is_phase = np.ones(len(times), bool)
        is_phase[firsts] = False
        starts = np.where(is_phase, np.roll(times, 1), times)
        ends = times.copy()
        ends[firsts] = times[firsts + edge_counts - 1]
        all_examples = np.full(len(times), UNKNOWN_EXAMPLES)
        all_examples[firsts] = examples

        phase_names = list(chain.from_iterable(phases))
        names = [STEP, *sorted(set(phase_names))]
        index_by_name = {name: index for index, name in enumerate(names)}
        name_indices = np.zeros(len(times), np.int64)
        name_indices[is_phase] = list(map(index_by_name.__getitem__, phase_names))
        has_spans = np.array([name not in PHASES_WITHOUT_SPANS and name not in users_names for name in names])
        all_steps = np.array(steps, np.int64).repeat(edge_counts)
        is_within_step = np.ones(len(times), bool)
        columns = SpanColumns(name_indices, all_steps, starts, ends - starts, all_examples, is_within_step)
        return names, columns.select(has_spans[name_indices]), waits

    def _take_edges(self, marked_step: MarkedStep, waits: list[SpanRow]) -> Sequence[float]:
        """Return the times at which a step's phases begin, and its end. Add its waits to `waits`."""
        step, phases, stamps, _ = marked_step
        edge_count = len(phases) + 1
        times = self._to_seconds(stamps, edge_count)
        edges = times[:edge_count]
        if len(times) > edge_count:
            for start, seconds in join_waits(times[edge_count:], phases, edges):
                waits.append((SYNC, step, start, seconds, UNKNOWN_EXAMPLES, False))
        return edges

    def _to_seconds(self, stamps: Sequence[Any], edge_count: int) -> Sequence[float]:
        """Return the device's times if all stamps have an event of one device, and else the host's times.

        The first `edge_count` stamps are in the order of time.
        """
        if all(type(stamp) is float for stamp in stamps):
            return stamps
        if not all(isinstance(stamp, tuple) for stamp in stamps):
            return [_host_time(stamp) for stamp in stamps]
        host_start, first_event = stamps[0]
        events = [event for _, event in stamps]
        if any(event.device != first_event.device for event in events):  # The model moved during this step.
            return [_host_time(stamp) for stamp in stamps]
        # A device runs behind the host, so its step starts no sooner than its previous step ended.
        start = max(host_start, self._last_device_time)
        times = [start]
        with background_cuda_access(first_event.device):
            for event in events:
                event.synchronize()
            for event in events[1:]:
                times.append(start + first_event.elapsed_time(event) / 1000)
        times[:edge_count] = accumulate(times[:edge_count], max)
        self._last_device_time = times[edge_count - 1]
        return times


def _host_time(stamp: Stamp) -> float:
    if isinstance(stamp, tuple):
        seconds, _ = stamp
        return seconds
    return stamp
