"""Stores with long histories. The real writer fills them with generated numbers; they are kept for reuse."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from dashtrain.core.records import (
    Batch,
    Bins,
    Edge,
    Facts,
    Graph,
    Group,
    Layout,
    Origin,
    Points,
    Record,
    Report,
    Spans,
    TableKind,
    TensorTable,
    Vertex,
    pack_cells,
    pack_histograms,
)
from dashtrain.core.spans import SPAN
from dashtrain.diagnosis.choices import cache_key
from dashtrain.diagnosis.engine import Engine
from dashtrain.store.catalog import Catalog
from dashtrain.store.diagnoses import write_diagnosis
from dashtrain.store.writer import StoreWriter

FOLDER = Path(__file__).parent / ".data"
_SHARED = ("count", "zeros", "nonfinite", "min", "max", "mean", "stdev", "mean_magnitude")
_COLUMNS: dict[TableKind, tuple[str, ...]] = {
    "parameters": _SHARED,
    "gradients": _SHARED,
    "updates": (*_SHARED, "ratio"),
    "activations": (*_SHARED, "batch_stdev", "dead", "saturated"),
    "learning_rates": ("value",),
}


def write(path: Path, session: str, batches: Iterable[list[Record]], *, first_sequence: int = 0) -> None:
    origin = Origin(session, session, None, None, "0", 0, "host", 1, time.time(), 0)
    writer = StoreWriter(path)
    for sequence, records in enumerate(batches, first_sequence):
        writer.append(Batch(origin, sequence, records, "running" if first_sequence else "finished"))
    writer.close()


def _diagnose(path: Path) -> None:
    """As a job does by itself."""
    writer = StoreWriter(path)
    for session in Catalog([path]).iter_sessions():
        data, engine = session.worker(), Engine({})
        engine.advance(data, data.worker.last_step or 0)
        text = msgspec.json.encode(engine.findings(data)).decode()
        write_diagnosis(
            writer.open(), data.worker.key, 0, cache_key({}), text, (0, ""), data.read_progress_mark()
        )
    writer.close()


def many_workers(workers: int, steps: int) -> Path:
    """Steps of 100 ms in lockstep, in which the loader of worker 7 is 40 ms late."""

    def fill(path: Path) -> None:
        writer, random = StoreWriter(path), np.random.default_rng(0)
        for worker in range(workers):
            origin = Origin(
                f"w{worker}", "team", None, None, str(worker), worker, f"node{worker // 8}", 1, 1.7e9, 0
            )
            # The newest steps come as a job sends them, and the older ones in bulk.
            cuts = [*range(0, steps - 100, 5000), *range(steps - 100, steps + 1, 20)]
            for first, last in itertools.pairwise(cuts):
                spans, at = np.zeros((last - first, 5), SPAN), np.arange(first, last)
                seconds = random.lognormal(0, 0.1, (len(at), 4)) * [0.003, 0.015, 0, 0.005]
                seconds[:, 0] += 0.04 * (worker == 7)
                seconds[:, 2] = 0.098 - seconds.sum(1)
                spans["name"], spans["step"], spans["examples"] = range(5), at[:, None], [32, -1, -1, -1, -1]
                spans["duration"][:, 0], spans["own"][:, 0] = 0.1, 0.002
                spans["duration"][:, 1:] = spans["own"][:, 1:] = seconds
                spans["start"] = 1.7e9 + 0.1 * at[:, None]
                spans["start"][:, 1:] += seconds.cumsum(1) - seconds
                losses = 0.2 + 2 * np.exp(-5 * at / steps) + random.normal(0, 0.02, len(at))
                records: list[Record] = [
                    Spans(["step", "data", "forward", "backward", "optimizer"], spans.tobytes()),
                    Points("scalar", "loss", at.tolist(), spans["start"][:, 0].tolist(), losses.tolist()),
                ]
                writer.append(Batch(origin, first, records, "finished", last - 1))
        writer.close()

    return _kept(f"workers{workers}-steps{steps}", fill)


def _kept(name: str, fill: Callable[[Path], None], *, diagnose: bool = True) -> Path:
    path = FOLDER / f"{name}.db"
    if not path.exists():
        print(f"  Building {path.name}, once.", flush=True)
        (unfinished := path.with_suffix(".part")).unlink(missing_ok=True)
        fill(unfinished)
        if diagnose:
            _diagnose(unfinished)
        unfinished.rename(path)
    return path


def planted(points: int) -> tuple[list[int], list[int]]:
    """The steps of the spikes, and of the NaNs."""
    steps = [points * share // 41 + 7 for share in range(1, 41)]
    return steps[::2], steps[1::2]


def _losses(first: int, values: np.ndarray) -> Points:
    count = len(values)
    return Points("scalar", "loss", list(range(first, first + count)), [time.time()] * count, values.tolist())


def long_curve(points: int) -> Path:
    def fill(path: Path) -> None:
        values = 1 + np.random.default_rng(0).random(points)
        spikes, nans = planted(points)
        values[spikes], values[nans] = 100, np.nan
        write(path, "curve", ([_losses(at, values[at : at + 50_000])] for at in range(0, points, 50_000)))

    return _kept(f"curve{points}", fill)


def report_batches(layers: int, numbers: range) -> Iterator[list[Record]]:
    """A report every ten steps, of all kinds. Each layer has a weight and a bias."""
    random = np.random.default_rng(numbers.start)
    names = [f"blocks.{index // 10}.fc{index % 10}" for index in range(layers)]
    owned = [
        (f"{name}.{part}", name, shape)
        for name in names
        for part, shape in (("weight", (64, 64)), ("bias", (64,)))
    ]
    parts = {}
    for kind, columns in _COLUMNS.items():
        tensors = [(name, name, ()) for name in names] if kind == "activations" else owned
        bins = [Bins(-1, 1, random.integers(400, size=20))] * len(tensors)
        keys, owners, shapes = zip(*tensors, strict=True)
        parts[kind] = (
            Layout(keys, owners, shapes, columns),
            None if columns == ("value",) else pack_histograms(bins),
        )
    if not numbers.start:
        vertices = [
            Vertex(name, "Linear", name.rpartition(".")[0], [f"{name}.weight", f"{name}.bias"])
            for name in names
        ]
        groups = [Group(name, "Block") for name in dict.fromkeys(str(each.parent) for each in vertices)]
        yield [
            Facts.of("graph", Graph(vertices, [Edge(*pair) for pair in itertools.pairwise(names)], groups))
        ]
    for start in numbers[::20]:
        records: list[Record] = []
        for number in range(start, min(start + 20, numbers.stop)):
            tables = []
            for kind, (layout, histograms) in parts.items():
                cells = random.uniform(5e-4, 2e-3, (len(layout.columns), len(layout.names)))
                cells[1:3] = 0
                tables.append(TensorTable(kind, layout, pack_cells(cells), histograms))
            records.append(
                Report(10 * number, time.time(), tables, 0.01, False, number, 320 * number, 320, 10)
            )
        yield [*records, _losses(10 * start, 1 / (1 + start) ** 0.2 + random.random(10 * len(records)) / 50)]


def long_history(layers: int, reports: int) -> Path:
    return _kept(
        f"layers{layers}-reports{reports}",
        lambda path: write(path, "deep", report_batches(layers, range(reports))),
    )


def many_sessions(count: int) -> Path:
    def fill(path: Path) -> None:
        for index in range(count):
            write(path, f"session{index}", [[_losses(0, np.ones(20))]])

    return _kept(f"sessions{count}", fill)


def trial_records(random: np.random.Generator) -> list[Record]:
    """A config of 12 keys, of which 6 vary, and 5 scalars. The highest rates end in NaN."""
    rate = 10 ** random.uniform(-5, 0)
    optimizer = ("adam", "adamw", "sgd")[random.integers(3)]
    config = {
        "lr": rate,
        "optimizer": optimizer,
        "batch_size": int(2 ** random.integers(4, 10)),
        "weight_decay": (0, 1e-5, 1e-4, 1e-3, 1e-2)[random.integers(5)],
        "model": {"width": int(2 ** random.integers(5, 11)), "dropout": random.uniform(0, 0.5), "depth": 4},
        "data": {"name": "cifar10", "root": "/datasets/cifar10", "augment": True},
        "epochs": 20,
        "schedule": "cosine",
    }
    floor = 0.1 + 0.15 * (np.log10(rate) + 2.5) ** 2 + 0.2 * random.random()
    losses = floor + 2 * np.exp(-np.arange(20) / 4)
    if rate > 0.6:
        losses[10:] = np.nan
    scalars = {
        "loss": losses,
        "accuracy": np.exp(-losses),
        "val/loss": losses[::4] + 0.1,
        "val/accuracy": np.exp(-losses[::4] - 0.1),
        "epoch": np.arange(5.0),
    }
    records: list[Record] = [Facts.of("config", config)]
    for name, values in scalars.items():
        steps = list(range(0, 20, 20 // len(values)))
        records.append(Points("scalar", name, steps, [time.time()] * len(steps), values.tolist()))
    return records


def sweep(count: int) -> Path:
    """Trials of a random search, of which every fifth was pruned. Only those with a NaN have a finding."""

    def fill(path: Path) -> None:
        writer = StoreWriter(path)
        random = np.random.default_rng(0)
        for number in range(count):
            name = f"trial-{number}"
            origin = Origin(
                name, f"{random.integers(2**48):012x}", name, "sweep", "0", 0, "host", 1, time.time(), 0
            )
            records = trial_records(random)
            writer.append(Batch(origin, 0, records, "finished" if number % 5 else "stopped"))
            has_nan = any(isinstance(record, Points) and np.isnan(record.values[-1]) for record in records)
            headline = (2, "non_finite") if has_nan else (0, "")
            write_diagnosis(writer.open(), number + 1, 0, "", "[]", headline, None)
        writer.close()

    return _kept(f"sweep{count}", fill, diagnose=False)


METRIC_SESSIONS = 20
_LONG_METRICS = 18
# The first two lengths are the slowest to read, because a chart of so few points cannot use the roll-ups.
_LONG_METRIC_POINTS = (1000, 3000, 20_000)
_SHORT_METRIC_POINTS = 50


def _count_metric_points(name: str) -> int:
    number = int(name.rpartition("_")[2])
    return _LONG_METRIC_POINTS[number % 3] if name.startswith("train/") else _SHORT_METRIC_POINTS


def planted_in_metric(name: str, session: int) -> tuple[int, int]:
    """The step of the spike and that of the NaN, in one session's values of a metric of `many_metrics`."""
    points = _count_metric_points(name)
    return points * (2 * session + 1) // 42, points * (2 * session + 2) // 42


def many_metrics(count: int) -> Path:
    """Twenty sessions with `count` metrics each. The long metrics are those that the page shows first."""
    names = [f"train/{'metric' if number else 'loss'}_{number}" for number in range(_LONG_METRICS)]
    names += [f"layer{number // 100}/metric_{number}" for number in range(_LONG_METRICS, count)]

    def batches(session: int) -> Iterator[list[Record]]:
        random = np.random.default_rng(session)
        start = time.time()
        records: list[Record] = [Facts.of("config", {"lr": 10.0 ** -(1 + session % 4), "seed": session // 4})]
        for name in names:
            steps = np.arange(_count_metric_points(name))
            values = np.exp(-(2 + session % 4) * steps / len(steps)) + random.normal(1, 0.03, len(steps))
            values[list(planted_in_metric(name, session))] = 100, np.nan
            records.append(Points("scalar", name, steps.tolist(), (start + steps).tolist(), values.tolist()))
        yield records

    def fill(path: Path) -> None:
        for session in range(METRIC_SESSIONS):
            write(path, f"run{session}", batches(session))

    return _kept(f"metrics{count}", fill)
