"""One bug for each way in which inspection looks, and its mended twin, on each device."""

import pytest
import torch
from torch import nn

import dashtrain
from tests.devices import moved, on_each_device
from tests.inspected import findings_of, inspection_of
from tests.inspection.dependence_jobs import (
    CLASSES,
    WIDTH,
    causal_mask,
    class_loss,
    encoder_layer,
    language_model,
    random_batches,
    run,
    token_batches,
)

pytestmark = [on_each_device, pytest.mark.parametrize("has_bug", [True, False])]


def assert_verdict(session, store, rule, has_bug):
    serious = [found for found in findings_of(session) if found["severity"] != "info" and not found["cause"]]
    assert [found["rule"] for found in serious] == ([rule] if has_bug else [])
    assert inspection_of(session, store).checks[rule] == "ran"


def make_classifier(device, *last_layers):
    layers = nn.Linear(7, WIDTH), nn.ReLU(), nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES), *last_layers
    return nn.Sequential(*layers).to(device)


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_softmax_before_cross_entropy(device, has_bug, autocasts, store):
    model = make_classifier(device, nn.Softmax(1) if has_bug else nn.Identity())
    forward = torch.autocast(device, torch.bfloat16, enabled=autocasts)(model.__call__)
    session = run(model, moved(random_batches(7), device), forward=forward)
    assert_verdict(session, store, "loss_mismatch", has_bug)


def test_a_softmax_along_the_batch(device, has_bug, store):
    model = make_classifier(device, nn.Softmax(0 if has_bug else 1), nn.Linear(CLASSES, CLASSES))
    session = run(model, moved(random_batches(7), device))
    assert_verdict(session, store, "batch_mixing", has_bug)


def test_attention_without_a_causal_mask(device, has_bug, store):
    mask = None if has_bug else causal_mask().to(device)
    model = language_model(lambda self, hidden: self.layer(hidden, mask), layer=encoder_layer()).to(device)
    assert_verdict(run(model, moved(token_batches(), device)), store, "label_leak", has_bug)


def test_a_missing_zero_grad(device, has_bug, store):
    model = make_classifier(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    session = dashtrain.watch(model, optimizer)
    for inputs, targets in moved(random_batches(7, steps=6), device):
        if not has_bug:
            optimizer.zero_grad()
        class_loss(model(inputs), targets).backward()
        optimizer.step()
    assert_verdict(session, store, "stale_gradients", has_bug)


def test_eval_mode_that_stays_on_after_a_validation(device, has_bug, store):
    model = make_classifier(device)

    def batches():
        yield from moved(random_batches(7), device)
        with torch.no_grad():
            for inputs, targets in moved(random_batches(7), device):
                class_loss(model.eval()(inputs), targets)
        if not has_bug:
            model.train()
        yield from moved(random_batches(7), device)

    assert_verdict(run(model, batches()), store, "wrong_mode", has_bug)
