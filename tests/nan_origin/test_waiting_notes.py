"""A pass waits on the tape as plain notes, but only where that changes neither the job nor the finding."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import dashtrain
from dashtrain.capture.nan_origin import entries, tape
from tests.nan_origin.jobs import BAD_ROW, Net, nan_finding_of, set_feature, set_target, summary_of, train


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


def scale_by_log(hidden, features):
    return hidden * features[:, :1].log()


def root_of_product(hidden, features):
    return (hidden.square() * features[:, :1]).sqrt()


def log_of_targets(output, targets):
    return (output - targets.log()).square().mean()


@pytest.mark.parametrize(
    ("middle", "spoil", "compute_loss", "origin"),
    [
        (None, set_feature(math.nan), functional.mse_loss, "data"),
        (scale_by_log, set_feature(-1.0), functional.mse_loss, "forward"),
        (None, set_target(-1.0), log_of_targets, "forward"),
        (root_of_product, set_feature(0.0), functional.mse_loss, "backward"),
    ],
)
def test_the_finding_is_the_same_whether_notes_wait_or_not(middle, spoil, compute_loss, origin, monkeypatch):
    def find():
        torch.manual_seed(0)
        return nan_finding_of(train(Net(middle), spoil, compute_loss))["evidence"]

    from_notes = find()
    monkeypatch.setattr(entries, "MAX_WAITING_ELEMENTS", 0)
    assert from_notes == find()
    assert (from_notes["origin"], from_notes["rows"]) == (origin, [BAD_ROW])


def test_a_healthy_job_makes_entries_only_in_the_steps_that_check(monkeypatch):
    monkeypatch.setattr(tape, "STEPS_BETWEEN_CHECKS", 9)
    losses = []
    end_pass = entries.Entries.end_pass
    monkeypatch.setattr(entries.Entries, "end_pass", lambda *args: losses.append(1) or end_pass(*args))
    train(Net(), None)
    assert len(losses) == 3  # These are the steps 0, 10 and 20.


def test_a_list_that_the_job_empties_is_replayed_as_it_was():
    def compute_loss(output, targets):
        parts = [output.square().mean(), targets.log().mean()]
        loss = torch.stack(parts).sum()
        parts.clear()
        return loss

    finding = nan_finding_of(train(Net(), set_target(-1.0), compute_loss))
    assert summary_of(finding)[:2] == ("forward", "log")


def test_a_batch_that_the_loss_code_overwrites_is_not_blamed():
    def compute_loss(output, targets):
        loss = log_of_targets(output, targets)
        targets.fill_(math.nan)
        return loss

    assert summary_of(nan_finding_of(train(Net(), set_target(-1.0), compute_loss)))[0] != "data"


def test_large_results_of_the_loss_code_are_freed_at_once(without_collector):
    were_kept = []

    def compute_loss(output, targets):
        large = output.mean() + torch.zeros(entries.MAX_WAITING_ELEMENTS)
        reference = weakref.ref(large)
        loss = large.sum() * 1e-9
        del large
        were_kept.append(reference() is not None)
        return loss

    train(Net(), None, compute_loss)
    assert not any(were_kept)


@pytest.mark.parametrize("is_trained", [True, False], ids=["retained graph", "validation with gradients"])
def test_no_graph_lives_into_the_next_pass(is_trained, without_collector):
    outputs = []
    were_kept = []

    class Model(nn.Linear):
        def forward(self, features):
            were_kept.extend(output() is not None for output in outputs)
            return super().forward(features)

    model = Model(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    _session = dashtrain.watch(model, optimizer, stats=dashtrain.StatsConfig(every=1000, inspection=False))
    for _ in range(4):
        for micro_batch in range(3):
            output = model(torch.ones(2, 4)) * 2
            outputs.append(weakref.ref(output))
            if is_trained or micro_batch == 2:
                output.sum().backward(retain_graph=True)
            del output
        optimizer.step()
    assert were_kept and not any(were_kept)
