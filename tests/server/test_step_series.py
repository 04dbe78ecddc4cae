"""A gradient norm that is not finite reaches every server, although they refuse such a sample."""

import csv
import io
import math
import sys

import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.errors import ArgumentError
from dashtrain.recording.step_series import StepSeries
from tests.helpers import serving
from tests.releases import RELEASES_BEFORE_MEDIA, unpack_release

NORMS = [2.0, math.inf, math.nan, 0.0, 1e200]
STORED_NORMS = pytest.approx([2.0, math.inf, math.nan, 0.0, math.inf], nan_ok=True)


def record(store=None):
    with dashtrain.init(id="s", store=store) as session:
        series = StepSeries(session._recorder, "gradient_norm")
        for step, norm in enumerate(NORMS):
            series.add(step, 1e9 + step, norm)
            session.log(loss=1.0, step=step)
        session.report(4, parameters={}, examples=2)  # This adds other series of the same family.


def read_norms(store=None):
    return dashtrain.read(store).step_signals("s")["value"].tolist()


def test_the_reader_and_the_export_give_the_true_norms():
    record()
    assert read_norms() == STORED_NORMS
    exported = CliRunner().invoke(main, ["export", "--table", "step_signals"]).stdout
    assert [float(row["value"]) for row in csv.DictReader(io.StringIO(exported))] == STORED_NORMS
    with pytest.raises(ArgumentError, match="one of clipped, gradient_norm, tokens_per_second"):
        dashtrain.read().step_signals("s", "grad_norm")


@pytest.mark.slow
@pytest.mark.parametrize("syncs", [False, True])
def test_a_server_gets_the_norms_from_a_job_and_from_a_sync(syncs, store, hosted):
    hosted.start()
    record(store if syncs else hosted.url)
    if syncs:
        assert CliRunner().invoke(main, ["sync", str(store), "--to", hosted.url]).exit_code == 0
    assert read_norms(hosted.url) == STORED_NORMS


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES_BEFORE_MEDIA)
def test_a_released_server_refuses_nothing(commit, hosted, tmp_path):
    with serving(sys.executable, "-m", "dashtrain", hosted.store, **unpack_release(commit, tmp_path)) as (
        url,
        _,
    ):
        record(url)
    reader = dashtrain.read(hosted.store)
    assert reader.scalars("s", "loss")["step"].tolist() == list(range(len(NORMS)))
    assert read_norms(hosted.store) == STORED_NORMS
