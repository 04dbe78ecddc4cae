"""Adding a built-in rule, rules that fail, and rules that the other side of a connection does not know."""

import logging
import math
import sqlite3
import sys

import numpy as np
import pytest

import dashtrain
from dashtrain.core.findings import Finding
from dashtrain.diagnosis import rules as rules_package
from dashtrain.diagnosis.choices import cache_key
from dashtrain.diagnosis.engine import Engine
from dashtrain.diagnosis.registry import built_in_rules
from dashtrain.diagnosis.wording import describe
from dashtrain.errors import DashtrainWarning
from dashtrain.store.catalog import Catalog
from tests.diagnosis.sample_rules import NEW_BUILT_IN_RULE, record_accuracy
from tests.helpers import ROOT, falling, record_layers, record_scalars, rows, run_script, serving
from tests.releases import FIRST_RELEASES, unpack_release
from tests.timing import record_team

BROKEN_LOSS = np.r_[falling(30), math.nan, math.nan]
HOT_JOB = """
    import sys
    import dashtrain

    with dashtrain.init(id="s", store=sys.argv[1]) as session:
        for step in range(30):
            session.log(loss=1.0 if step < 25 else float("nan"), degrees=5.0 * step, step=step)
"""
SERVER_WITH_NEW_RULE = """
import sys
from dashtrain.cli import main
from dashtrain.diagnosis import registry, rules

rules.__path__.append(sys.argv.pop(1))
registry.built_in_rules.cache_clear()
main()
"""


def read_findings(store=None, **options):
    return rows(dashtrain.read(store).findings("s", **options))


@pytest.fixture
def new_rule_folder(tmp_path):
    folder = tmp_path / "more_rules"
    folder.mkdir()
    (folder / "temperature.py").write_text(NEW_BUILT_IN_RULE)
    return folder


@pytest.fixture
def add_new_rule(new_rule_folder, monkeypatch):
    """A function that puts one more file into the package of rules."""

    def add():
        monkeypatch.setattr(rules_package, "__path__", [*rules_package.__path__, str(new_rule_folder)])
        built_in_rules.cache_clear()

    yield add
    sys.modules.pop(f"{rules_package.__name__}.temperature", None)
    built_in_rules.cache_clear()


@pytest.fixture
def newer_server(new_rule_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    command = [sys.executable, "-c", SERVER_WITH_NEW_RULE, new_rule_folder, tmp_path / "server.db"]
    with serving(*command, cwd=ROOT) as (url, _process):
        yield url


@pytest.mark.parametrize("rule", built_in_rules().values(), ids=lambda rule: rule.name)
def test_a_built_in_rule_is_complete(rule):
    assert rule.title and rule.message and rule.advice and rule.help
    assert {*rule.may_cause, *rule.may_follow} <= set(built_in_rules())


def test_the_docs_name_only_rules_that_exist_and_give_their_thresholds():
    page = (ROOT / "docs" / "diagnosis.md").read_text(encoding="utf-8")
    table = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| `")]
    documented = {cells[0].strip("`"): cells[2] for cells in table if len(cells) == 3}
    assert len(documented) >= 19
    for name, threshold in documented.items():
        assert built_in_rules()[name].threshold == (None if threshold == "none" else float(threshold))


def test_one_new_file_makes_a_rule_that_also_judges_cached_sessions(add_new_rule):
    record_scalars(loss=BROKEN_LOSS, degrees=5.0 * np.arange(32))
    key_before = cache_key({})
    assert [row["rule"] for row in read_findings()] == ["non_finite"]

    add_new_rule()
    assert cache_key({}) != key_before
    cause, effect = read_findings()
    assert cause["message"] == "The device reached 95 degrees at step 19. The loss became NaN at step 30."
    assert (cause["severity"], effect["cause"]) == ("critical", cause["id"])
    assert read_findings(rules="hot_device=100")[0]["step"] == 21
    assert [row["rule"] for row in read_findings(rules="hot_device=off")] == ["non_finite"]


def test_a_new_version_of_a_rule_changes_the_cache_key(monkeypatch):
    key_before = cache_key({})
    monkeypatch.setattr(built_in_rules()["saturation"], "version", 99)
    assert cache_key({}) != key_before


def test_a_known_rule_with_unknown_evidence_is_shown_in_its_own_words():
    finding = Finding(3, rule="not_updating", evidence={"reason": "new"}, message="Text.", advice="Advice.")
    assert describe(finding) == ("Text.", "Advice.")


@pytest.mark.planted_fault
@pytest.mark.parametrize("method", ["__init__", "observe", "findings", "choose_message"])
def test_a_rule_that_raises_is_switched_off_and_named(method, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(built_in_rules()["vanishing_gradients"], method, lambda *arguments: 1 / 0)
        with pytest.warns(DashtrainWarning, match="the rule vanishing_gradients failed") as caught:
            record_layers(lambda step: 6, loss=np.r_[falling(300), math.nan])
        assert len(caught) == 1

        caplog.clear()
        broken, failure = read_findings()
        (log_record,) = caplog.records
        assert (log_record.name, log_record.levelno) == ("dashtrain", logging.WARNING)
        assert "vanishing_gradients" in log_record.getMessage()
    assert broken["rule"] == "non_finite"
    assert "The rule vanishing_gradients was switched off" in failure["message"]
    assert "ZeroDivisionError" in failure["message"]
    # The incomplete result was not cached for good.
    assert [row["rule"] for row in read_findings()] == ["non_finite", "vanishing_gradients"]


@pytest.mark.planted_fault
def test_a_tracker_that_raises_takes_only_its_own_rules_with_it(monkeypatch):
    record_layers(lambda step: 6)
    monkeypatch.setattr("dashtrain.diagnosis.learning_rates.LearningRates.observe", lambda *arguments: 1 / 0)
    finding, *failures = read_findings(rules="saturation=0.5")
    assert finding["rule"] == "vanishing_gradients"
    assert {row["evidence"]["failed_rule"] for row in failures} == {
        "loss_spike",
        "divergence",
        "not_learning",
        "schedule",
    }


@pytest.mark.planted_fault
def test_a_team_rule_that_raises_leaves_the_others_running(monkeypatch):
    record_team(lambda worker, step: {"forward": 0.1 * worker + 0.01}, workers=2, steps=200)
    monkeypatch.setattr(built_in_rules()["replica_drift"], "compare", lambda *arguments: 1 / 0)
    assert {row["rule"] for row in read_findings()} == {"straggler", "rule_failed"}


def test_trouble_with_the_store_switches_no_rule_off(store, monkeypatch):
    record_layers(lambda step: 6 * (step >= 200), loss=np.r_[falling(300), math.nan])

    def fail(*arguments):
        raise sqlite3.OperationalError("disk I/O error")

    with Catalog([store]).open("s") as session:
        data = session.worker()
        undisturbed = Engine({})
        undisturbed.advance(data, 300)
        engine = Engine({})
        engine.advance(data, 100)
        with monkeypatch.context() as patch, pytest.raises(sqlite3.OperationalError):
            patch.setattr(data, "read_tables", fail)
            engine.advance(data, 300)
        engine.advance(data, 300)
        assert engine.findings(data) == undisturbed.findings(data)


@pytest.mark.slow
def test_a_job_alerts_on_a_rule_that_only_its_server_knows(newer_server):
    _, console = run_script(HOT_JOB, newer_server, cwd=ROOT)
    alert, summary = console.splitlines()
    assert "The device reached 95 degrees at step 19. The loss became NaN at step 25. Open a window." in alert
    assert "Hot device from step 19 (critical)" in summary
    assert [row["rule"] for row in read_findings(newer_server)] == ["hot_device", "non_finite"]


@pytest.mark.slow
@pytest.mark.parametrize("commit", FIRST_RELEASES)
def test_a_released_job_is_sent_only_the_rules_that_it_knows(commit, newer_server, tmp_path):
    _, console = run_script(HOT_JOB, newer_server, **unpack_release(commit, tmp_path))
    alert, summary = console.splitlines()
    assert "critical in s: The loss became NaN at step 25." in alert
    assert "NaN or infinity from step 25" in summary
    assert [row["rule"] for row in read_findings(newer_server)] == ["hot_device", "non_finite"]


@pytest.mark.slow
@pytest.mark.parametrize("commit", FIRST_RELEASES)
def test_a_released_server_costs_a_job_with_its_own_rule_no_values(commit, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    command = [sys.executable, "-m", "dashtrain", tmp_path / "server.db"]
    release = unpack_release(commit, tmp_path)
    with serving(*command, **release) as (url, _process):
        with pytest.warns(DashtrainWarning, match="findings") as caught:
            record_accuracy(steps=range(3000), store=url)
        reader = dashtrain.read(url)
        assert len(caught) == 1
        assert len(reader.scalars("s")["step"]) == 6000
        assert len(reader.tensors("s")["step"]) == 300
        assert rows(reader.workers("s"), status="finished", dropped=0)
    assert "The accuracy fell to 25%" in capsys.readouterr().err
