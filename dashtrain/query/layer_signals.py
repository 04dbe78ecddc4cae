"""Reads the signals of one layer that have no chart of their own, whether or not this version knows them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dashtrain.core import signals
from dashtrain.core.records import Graph, TableKind, Vertex
from dashtrain.query.lines import Lines
from dashtrain.query.sampling import Sampling
from dashtrain.store.catalog import SessionData
from dashtrain.store.tensors.histories import History, TensorFilter
from dashtrain.store.worker_data import WorkerData


@dataclass(frozen=True)
class SignalLines:
    """One signal over time, with a line for each tensor of a layer."""

    kind: TableKind
    column: str
    lines: Lines
    is_one_shard: bool = False  # The shards could not be merged, so the lines are those of one worker.


def read_generic_signals(
    session: SessionData, data: WorkerData, graph: Graph, vertex: Vertex, sampling: Sampling
) -> list[SignalLines]:
    """Return every stored signal that needs a generic chart, and that has a value or a NaN in this layer.

    The signals of the modules around the layer are included, because those have no page of their own.
    """
    keep = _tensors_of(vertex, _list_modules_around(vertex, graph, data))
    results = []
    for kind in data.list_kinds():
        stored = data.list_columns(kind)
        columns = sorted(column for column in stored if signals.display_of(column) == "generic")
        if not columns:
            continue
        needed = [*columns, *map(signals.nan_flag_of, columns), "nonfinite", "unmerged"]
        whole = sampling.history(data, kind, needed, keep)
        shard = None
        if (whole.column("unmerged") == 1).any():
            shard = sampling.history(session.worker(data.worker.name, whole=False), kind, needed, keep)
        for column in columns:
            signal = SignalLines(kind, column, read_signal_lines(whole, column))
            if shard is not None and _lacks_values(whole, shard, column):
                signal = SignalLines(kind, column, read_signal_lines(shard, column), is_one_shard=True)
            if signal.lines.names:
                results.append(signal)
    return results


def _list_modules_around(vertex: Vertex, graph: Graph, data: WorkerData) -> list[str]:
    parents = {group.name: group.parent for group in graph.groups}
    modules = []
    parent = vertex.parent
    while parent is not None and parent not in modules:
        modules.append(parent)
        parent = parents.get(parent)
    # Only the first model can lack a prefix. It is then not a group of the graph, and its calls are recorded
    # under the name of its class.
    first_type, *later_types = data.read_facts("model").get("type", "").split(" + ")
    is_in_later_model = not _find_later_models(graph, later_types).isdisjoint(modules)
    if first_type not in parents and not is_in_later_model:
        modules.append(first_type)
    return modules


def _find_later_models(graph: Graph, model_types: list[str]) -> set[str]:
    """Return the names of the groups that are the models after the first. They are the last outer groups."""
    outer_groups = [group for group in graph.groups if group.parent is None]
    names = set()
    for model_type in reversed(model_types):
        if outer_groups and outer_groups[-1].type == model_type:
            names.add(outer_groups.pop().name)
    return names


def _tensors_of(vertex: Vertex, modules_around: Iterable[str]) -> TensorFilter:
    parameters = set(vertex.parameters)
    modules = set(modules_around)

    def keep(name: str, layer: str, shape: object) -> bool:
        if name in parameters or layer == vertex.name:
            return True
        is_call = name == layer or name.startswith(f"{layer}:")
        return is_call and layer.partition("#")[0] in modules

    return keep


def read_signal_lines(history: History, column: str) -> Lines:
    """Return the tensors that have the signal. Mark where the signal or its tensor is not finite."""
    lines = Lines.of(history, column)
    is_nonfinite = np.isinf(lines.values) | (history.column(signals.nan_flag_of(column)) == 1)
    has_signal = (is_nonfinite | ~np.isnan(lines.values)).any(0)
    lines = replace(lines, nonfinite=lines.nonfinite | is_nonfinite)
    return lines.take(np.flatnonzero(has_signal).tolist())


def _lacks_values(whole: History, shard: History, column: str) -> bool:
    """Return whether a tensor has values in this worker's shard, but never has a merged value."""

    def tensors_with_values(history: History) -> set[str]:
        indices = np.flatnonzero(~np.isnan(history.column(column)).all(0))
        return {history.layout.names[index] for index in indices}

    return not tensors_with_values(shard) <= tensors_with_values(whole)
