import numpy as np
import pytest

import dashtrain
from tests.helpers import finished, report_noise

COLUMNS = {
    "workers": "worker index host process status attempt dropped",
    "scalars": "name step time value",
    "reports": "step time cost skipped runtime examples examples_per_second steps_per_second "
    "metadata metadata_type",
    "tensors": "step kind name layer count mean stdev mean_magnitude min max zeros nonfinite "
    "batch_stdev dead saturated sampled sharded ratio",
    "learning_rates": "step name value",
    "system": "time name value",
    "spans": "worker name step start duration examples",
    "findings": "id rule severity worker step end_step layers evidence message advice cause",
}


@pytest.mark.parametrize("has_data", [False, True])
def test_tables_have_their_columns_with_or_without_rows(has_data):
    session = dashtrain.init()
    if has_data:
        session.log(loss=1)
        report_noise(session, 0)
    reader = finished(session)
    assert list(reader.sessions()) == [
        "id",
        "name",
        "project",
        "status",
        "started",
        "updated",
        "last_step",
        "workers",
        "note",
        "tags",
    ]
    for method, columns in COLUMNS.items():
        table = getattr(reader, method)(session.id)
        assert list(table) == columns.split()
        assert len({column.shape for column in table.values()}) == 1
        assert "step" not in table or table["step"].dtype == np.int64


def test_tables_hold_every_value():
    session = dashtrain.init()
    for step in range(5000):
        session.log(loss=step)
    assert finished(session).scalars(session.id)["value"].tolist() == list(range(5000))


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda reader: reader.scalars("nope"), "no session 'nope'"),
        (lambda reader: reader.scalars("twin"), "2 sessions are named 'twin'"),
        (lambda reader: reader.scalars("a", worker=4), "no worker 4. Pick one of '0'"),
        (lambda reader: reader.scalars("a", attempt=1), "no attempt 1"),
        (lambda reader: reader.tensors("a", "weights"), "kind must be one of"),
        (lambda reader: reader.histogram("a", "gradients", "nope"), "no histogram"),
        (lambda reader: reader.histogram("a", "gradients", "a.bias", 1), "at step 1"),
    ],
)
def test_a_question_about_what_is_not_there_says_so(ask, cause):
    for id in "ab":
        with dashtrain.init(id=id, name="twin") as session:
            report_noise(session, 0)
    with pytest.raises(dashtrain.DashtrainError, match=cause):
        ask(dashtrain.read())


def test_workers_without_a_rank_keep_their_index():
    for worker in ("gpu10", "gpu2"):
        dashtrain.init(id="job", worker=worker).finish()
    reader = dashtrain.read()
    assert reader.workers("job")["worker"].tolist() == ["gpu2", "gpu10"]
    dashtrain.init(id="job", worker="gpu1").finish()
    assert reader.workers("job")["worker"].tolist() == ["gpu2", "gpu10", "gpu1"]
