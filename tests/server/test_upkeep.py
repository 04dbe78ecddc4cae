"""`dashtrain backup` and `dashtrain prune` work on stores that jobs have written, or are writing."""

import sqlite3
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from tests.helpers import eventually, record_scalars, start_script
from tests.hosted import assert_same, record_varied


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.output


def row_counts(store):
    with closing(sqlite3.connect(store)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables}


@pytest.mark.slow
def test_a_backup_is_one_moment_of_a_store_that_is_being_written(store, tmp_path):
    session = record_varied()
    copy = tmp_path / "backups" / "copy.db"
    endless = (
        "import dashtrain, time\ns = dashtrain.init(id='live')\nwhile True: s.log(loss=1.0); time.sleep(1e-4)"
    )
    with start_script(endless) as job:
        try:
            eventually(lambda: (dashtrain.read().sessions()["last_step"] > 1000).any())
            run("backup", copy)
        finally:
            job.kill()
    assert [path.name for path in copy.parent.iterdir()] == ["copy.db"]
    assert_same(dashtrain.read(), dashtrain.read(copy), session)
    steps = dashtrain.read(copy).scalars("live")["step"].tolist()
    assert steps == list(range(dashtrain.read(copy).sessions()["last_step"][-1] + 1))
    assert "--force" in run("backup", copy, status=1)
    assert "exists" in run("backup", store, "--force", status=1)


@pytest.mark.slow
def test_prune_takes_only_what_is_chosen_and_frees_its_space(store, tmp_path):
    record_scalars("kept", loss=[1.0, 0.5])
    before = tmp_path / "before.db"
    run("backup", before)
    old = record_varied(project="old")
    record_scalars(old, 5, big=range(50_000))
    with closing(sqlite3.connect(store)) as database, database:
        database.execute(
            "UPDATE _sessions SET updated = ? WHERE project = 'old'", (time.time() - 40 * 86400,)
        )
    size = store.stat().st_size
    contents = store.read_bytes()

    assert "varied" in run("prune", "--older-than", "30d", "--dry-run")
    assert store.read_bytes() == contents
    for chooses_none in ([], ["--older-than", "6w"], ["--older-than", "30d", "--project", "other"]):
        assert "Deleted 0 sessions" in run("prune", *chooses_none)
    assert "such as 12h" in run("prune", "--older-than", "soon", status=1)
    assert "Deleted 1 sessions" in run("prune", "--older-than", "30d")
    assert store.stat().st_size < size / 4
    counts = row_counts(store) | {"sqlite_sequence": 0, "_changes": 1}
    del counts["_powers_of_two"]  # This constant table came with the first packed scalars.
    assert counts == row_counts(before)
    assert_same(dashtrain.read(), dashtrain.read(before), "kept")


def test_prune_spares_a_running_job_which_goes_on(store):
    with dashtrain.init(id="live") as session:
        session.log(loss=1.0)
        session.flush()
        assert "Deleted 0 sessions" in run("prune", "--session", "live")
        session.log(loss=0.5)
    assert dashtrain.read().scalars("live")["value"].tolist() == [1.0, 0.5]
