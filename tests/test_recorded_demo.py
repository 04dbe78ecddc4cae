"""`dashtrain demo --recorded`. Its recording must open in every later release, as it is."""

import json
import lzma
import os
import re
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner

import dashtrain
from dashtrain.cli import main
from dashtrain.cli.recorded_demo import RECORDING, read_batches, restore
from dashtrain.core.records import Facts
from tests.helpers import ROOT, eventually, fetch, list_headlines, one, rows, serving

pytestmark = pytest.mark.slow

DAY_SECONDS = 24 * 3600


@pytest.fixture(scope="module")
def demo_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("demo") / "demo.db"
    restore(store)
    return store


@pytest.fixture
def restored(demo_store):
    return dashtrain.read(demo_store)


def test_the_list_of_sessions_has_the_verdicts_at_once(demo_store):
    assert set(list_headlines(demo_store)) >= {"softmax-twice", "deep-sigmoid", "learning-rate-jump"}


def test_todays_rules_diagnose_the_recording(restored):
    sessions = restored.sessions()
    assert set(sessions["status"]) == {"finished"}
    causes = {name: rows(restored.findings(name), cause=None) for name in sessions["name"]}
    assert {name: [(row["rule"], row["step"]) for row in found] for name, found in causes.items()} == {
        "softmax-twice": [("loss_mismatch", 1)],
        "residual-cnn": [],
        "deep-sigmoid": [("vanishing_gradients", 0)],
        "learning-rate-jump": [("divergence", 150)],
    }
    assert np.isnan(restored.scalars("learning-rate-jump", "loss")["value"][-1])
    assert b"passes probabilities" not in lzma.decompress(RECORDING.read_bytes())


def test_the_finding_points_at_the_line_that_the_demo_has_today(restored):
    evidence = one(restored.findings("softmax-twice"), rule="loss_mismatch")["evidence"]
    line = (ROOT / evidence["file"]).read_text().splitlines()[evidence["line"] - 1]
    assert line.strip() == evidence["code"], "Run scripts/record_demo.py again."


def test_every_time_lies_within_a_session_that_has_just_ended(restored):
    for session in rows(restored.sessions()):
        assert time.time() - DAY_SECONDS < session["started"] < session["updated"] <= time.time()
        tables = (restored.scalars, restored.step_signals, restored.reports, restored.system)
        for times in (
            *(read(session["id"])["time"] for read in tables),
            restored.spans(session["id"])["start"],
        ):
            assert session["started"] - 1 <= times.min() < times.max() <= session["updated"] + 1


def test_the_recording_is_small_and_says_nothing_of_the_machine_that_made_it():
    assert RECORDING.stat().st_size < 1_000_000
    batches = read_batches(RECORDING)
    assert {(batch.origin.host, batch.origin.process) for batch in batches} == {("demo", 1)}
    facts = [record for batch in batches for record in batch.records if isinstance(record, Facts)]
    assert not {each.section for each in facts} & {"git", "packages", "findings"}
    assert {json.loads(each.json)["host"] for each in facts if each.section == "software"} == {"demo"}
    assert [each.section for each in facts if re.search(r'"(/|[A-Z]:\\)\w', each.json)] == []


@pytest.mark.skipif(os.name != "posix", reason="It needs SIGTERM, and a shell script as the browser.")
def test_it_opens_in_a_browser_without_torch_and_leaves_nothing_behind(tmp_path, store):
    (temporary := tmp_path / "temporary").mkdir()
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\necho "$1" > partial && mv partial opened\n')
    browser.chmod(0o755)
    source = (
        "import sys; sys.modules.update(torch=None, sklearn=None); from dashtrain.cli import main; main()"
    )
    variables = os.environ | {"BROWSER": str(browser), "TMPDIR": str(temporary), "PYTHONPATH": str(ROOT)}
    command = (sys.executable, "-c", source, "demo", "--recorded")
    with serving(*command, cwd=tmp_path, env=variables) as (address, process):
        eventually((tmp_path / "opened").exists)
        assert (tmp_path / "opened").read_text().strip() == address
        assert "dense2.weight" in fetch(address + "train/overview/data")
        assert fetch(address + "train/sessions/current") == "softmax-twice"
        process.terminate()
        assert process.wait() == 0
    assert (list(temporary.iterdir()), store.exists()) == ([], False)


def test_an_option_of_the_training_is_refused():
    result = CliRunner().invoke(main, ["demo", "--recorded", "--store", "mine.db"])
    assert (result.exit_code, "leave out --store" in result.output) == (2, True)
