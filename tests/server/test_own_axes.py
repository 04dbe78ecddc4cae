"""A scalar's own axis survives servers, copies and backups."""

import sys

import numpy as np
import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.core.records import Batch, Facts, Origin, Points
from dashtrain.errors import BatchRefused, DashtrainWarning
from dashtrain.transport.checks import check_batch
from tests.counted import read_axes, read_last_step, record_learner
from tests.helpers import serving
from tests.releases import RELEASES_BEFORE_MEDIA, unpack_release

AXES = {
    "epoch": ("step", "step"),
    "loss": ("step", "step"),
    "reward": ("logged step", "counter"),
    "val/score": ("epoch", "scalar"),
}


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_is_complete(place):
    assert (read_axes(store=place), read_last_step(place)) == (AXES, 99)
    assert dashtrain.read(place).scalars("s", "reward")["step"].tolist() == list(range(32, 3201, 32))


@pytest.mark.slow
@pytest.mark.parametrize("syncs", [False, True])
def test_a_server_gets_the_axes_from_a_job_and_from_a_sync(syncs, store, hosted):
    hosted.start()
    record_learner(store=store if syncs else hosted.url, steps=80)
    record_learner(store=store if syncs else hosted.url, steps=50, start_step=50)
    if syncs:
        run("sync", store, "--to", hosted.url)
    assert_is_complete(hosted.url)
    record_learner(store=hosted.url, steps=1, start_step=10)
    assert len(dashtrain.read(hosted.url).scalars("s", "reward")["step"]) == 11


@pytest.mark.slow
def test_a_spool_a_backup_and_an_export_keep_the_axes(hosted, tmp_path):
    with pytest.warns(DashtrainWarning):
        record_learner(store=hosted.url)
    hosted.start()
    run("sync")
    assert_is_complete(hosted.url)
    run("backup", tmp_path / "copy.db", "--store", hosted.store)
    assert_is_complete(tmp_path / "copy.db")
    assert "s,0,val/score,epoch,scalar,s" in run("export", "--store", tmp_path / "copy.db", "--table", "axes")


@pytest.mark.slow
@pytest.mark.parametrize("commit", [RELEASES_BEFORE_MEDIA[0], RELEASES_BEFORE_MEDIA[-1]])
def test_a_released_server_stores_every_value_and_the_job_warns(commit, hosted, tmp_path):
    release = unpack_release(commit, tmp_path)
    with (
        serving(sys.executable, "-m", "dashtrain", hosted.store, **release) as (url, _),
        pytest.warns(DashtrainWarning, match="'axes'"),
    ):
        record_learner(store=url)
    rewards = dashtrain.read(hosted.store).scalars("s", "reward")
    assert rewards["step"].tolist() == list(range(32, 3201, 32))
    assert np.isnan(rewards["value"][60])


@pytest.mark.parametrize(
    "record",
    [
        Points("scalar", "a", [1], [0.0], [1.0], {1: -1}),
        Points("scalar", "a", job_steps={2**60: 1}),
        Points("rate", "a", [1], [0.0], [1.0], {1: 1}),
        Facts.of("axes", {"a": 1}),
        Facts.of("axes", {"a": ""}),
    ],
)
def test_a_server_refuses_steps_and_axes_that_it_could_not_draw(record):
    origin = Origin("writer", "s", None, None, "0", None, "host", 1, 0.0, 0)
    with pytest.raises(BatchRefused, match="not valid"):
        check_batch(Batch(origin, 1, [record]))
