"""A reduced history of tensor statistics keeps the extremes of the full one."""

import numpy as np
import pytest

from dashtrain.core.records import Bins, Layout, Report, TensorTable, pack_cells, pack_histograms
from dashtrain.store.catalog import Catalog
from dashtrain.store.scalars.curves import ALL_STEPS
from dashtrain.store.tensors import histories


def report(step, values):
    layout = Layout(tuple(values), tuple(values), ((),) * len(values), ("stdev",))
    return Report(
        step, 1.0, [TensorTable("gradients", layout, pack_cells(np.array([list(values.values())])))]
    )


@pytest.mark.parametrize("seed", range(6))
def test_histories_keep_every_tensors_extremes(attempts, monkeypatch, seed):
    monkeypatch.setattr(histories, "_FEW_ROWS", 20)
    random = np.random.default_rng(seed)
    origin = attempts.begin()
    truth = {}
    position = 0
    for round in range(8):
        if round in (3, 6):
            position = int(random.integers(position // 2, position))
            origin = attempts.begin(position * 10)
            truth = {step: values for step, values in truth.items() if step < position * 10}
        steps = [10 * place for place in range(position, position + int(random.integers(1, 300)))]
        position += len(steps)
        steps += [10 * int(random.integers(position)) + 5]  # This step arrives out of order.
        names = "ab" if round < 2 else "cab"  # A tensor appears part-way.
        new = {step: dict(zip(names, random.standard_cauchy(3).tolist(), strict=False)) for step in steps}
        attempts.send(origin, *(report(step, values) for step, values in new.items()))
        truth |= new

        for within in (ALL_STEPS, tuple(sorted(random.choice(sorted(truth), 2).tolist()))):
            with attempts.data() as data:
                history = data.read_history("gradients", ["stdev"], buckets=16, within=within)
            assert len(history.steps) <= 33
            assert (np.diff(history.steps) > 0).all()
            assert set(history.steps) <= set(truth)
            for name, served in zip(history.layout.names, history.column("stdev").T, strict=True):
                real = {step: values[name] for step, values in truth.items() if name in values}
                assert set(served[~np.isnan(served)]) <= set(real.values())
                if wanted := [value for step, value in real.items() if within[0] <= step <= within[1]]:
                    assert np.nanmin(served) <= min(wanted)
                    assert np.nanmax(served) >= max(wanted)


def test_a_falling_curve_still_falls_when_reduced(attempts):
    attempts.send(attempts.begin(), *(report(step, {"a": 5000.0 - step}) for step in range(3000)))
    with attempts.data() as data:
        history = data.read_history("gradients", ["stdev"], buckets=50)
    assert history.reduced
    assert history.steps[[0, -1]].tolist() == [0, 2999]
    assert history.column("stdev")[:, 0].tolist() == (5000 - history.steps).tolist()


def test_reports_of_one_step_merge_by_name(attempts):
    attempts.send(attempts.begin(), report(0, {"a": 1.0, "b": 2.0}), report(0, {"c": 4.0, "b": 3.0}))
    with attempts.data() as data:
        ((_, layout, cells),) = data.read_tables("gradients")
    assert dict(zip(layout.names, cells[0], strict=True)) == {"a": 1, "b": 3, "c": 4}


def test_the_histograms_of_a_tensor_are_read_once_and_follow_a_resume(attempts):
    def write(origin, histograms_by_step):
        for step, histograms in histograms_by_step.items():
            layout = Layout(("other", "a"), ("other", "a"), ((), ()), ("stdev",))
            packed = pack_histograms([Bins(0, 1, np.array([7])), histograms])
            table = TensorTable("gradients", layout, pack_cells(np.ones((1, 2))), packed)
            attempts.send(origin, Report(step, 1.0, [table]))

    catalog = Catalog([attempts.writer.place])

    def read():
        statements = []
        with catalog.open("s") as session:
            session.connection.set_trace_callback(statements.append)
            found = session.worker().read_histograms_of("gradients", "a", [0, 1, 2, 3, 9])
            session.connection.set_trace_callback(None)
        plain = {step: (bins.low, bins.high, bins.counts.tolist()) for step, bins in found.items()}
        return plain, sum("FROM _histograms" in statement for statement in statements)

    first, second = Bins(-0.1, 0.3, np.array([2**40 + 1, 0, 5])), Bins(1e-310, 1e308, np.array([1, 2]))
    write(attempts.begin(), {0: first, 1: None, 2: second})
    expected = {0: (-0.1, 0.3, [2**40 + 1, 0, 5]), 2: (1e-310, 1e308, [1, 2])}
    assert read() == (expected, 3)
    assert read() == (expected, 0)
    write(attempts.begin(2), {2: first, 3: second})
    assert read() == ({0: expected[0], 2: expected[0], 3: expected[2]}, 2)
