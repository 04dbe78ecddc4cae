"""The search for a NaN's origin on each device. On CUDA, it learns of the NaN only some time later."""

import math

import torch
from torch.nn import functional

import dashtrain
from tests.devices import on_each_device
from tests.nan_origin.jobs import (
    BAD_ROW,
    BAD_STEP,
    Net,
    line_of,
    make_batch,
    marked_line,
    nan_finding_of,
    set_feature,
    summary_of,
)

pytestmark = on_each_device


def train(device, middle, bad_feature, is_watched=True):
    """Return the session, and the random numbers that follow the training."""
    torch.manual_seed(0)
    model = Net(middle).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    session = dashtrain.watch(model, optimizer) if is_watched else None
    for step in range(BAD_STEP + 5):
        features, targets = (tensor.to(device) for tensor in make_batch(step, set_feature(bad_feature)))
        optimizer.zero_grad()
        loss = functional.mse_loss(model(features), targets)
        loss.backward()
        optimizer.step()
        if session:
            session.log(loss=loss)
    return session, torch.rand(4, device=device).tolist()


def test_a_bad_input_is_named(device):
    session, _ = train(device, lambda hidden, _: hidden, math.nan)
    finding = nan_finding_of(session)
    assert (summary_of(finding), finding["step"]) == (("data", "Net", None, [BAD_ROW]), BAD_STEP)


def test_a_log_behind_dropout_is_named_and_the_replay_draws_no_number_of_the_job(device):
    def middle(hidden, features):
        return functional.dropout(hidden, 0.1) * features[:, :1].log()  # origin

    session, next_numbers = train(device, middle, -2.0)
    finding = nan_finding_of(session)
    assert summary_of(finding) == ("forward", "log", "middle", [BAD_ROW])
    assert (line_of(finding), finding["step"]) == (marked_line(), BAD_STEP)
    assert next_numbers == train(device, middle, -2.0, is_watched=False)[1]


def test_a_gradient_that_is_not_finite_is_named(device):
    def middle(hidden, features):
        squares = (hidden * features[:, :1]).square().sum(dim=1, keepdim=True)
        return hidden * squares.sqrt()  # origin

    session, _ = train(device, middle, 0.0)
    finding = nan_finding_of(session)
    assert summary_of(finding) == ("backward", "sqrt", "middle", [BAD_ROW])
    assert line_of(finding) == marked_line()
