"""Capture on each device. On CUDA, results arrive later, and backward passes run on another thread."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import dashtrain
from dashtrain.kernels.dispatch import fast_backend
from tests.devices import needs_cuda, on_each_device
from tests.helpers import EVERY_STEP, edges, finished, logged, rows
from tests.reference import Recording
from tests.training import mlp


def make_cnn(device):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(64, 3)
    return nn.Sequential(*layers).to(device)


def compute_loss(model, device, dtype=None):
    with torch.autocast(device, dtype, enabled=dtype is not None):
        logits = model(torch.randn(8, 1, 6, 6, device=device))
        return functional.cross_entropy(logits, torch.randint(3, (8,), device=device))


@on_each_device
@pytest.mark.parametrize("kernel", ["plain", "fast"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_every_statistic_agrees_with_float64(device, kernel, dtype):
    model = make_cnn(device)
    backend = fast_backend(model[0].weight.device)  # Unlike "cuda", this names the device's number.
    assert backend.wait()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    reference = Recording(model)
    losses = {}
    with backend.bypassed() if kernel == "plain" else nullcontext():
        session = dashtrain.watch(model, optimizer, stats=EVERY_STEP)
        for step in range(3):
            loss = compute_loss(model, device, dtype)
            optimizer.zero_grad()
            loss.backward()
            reference.take_step(optimizer)
            session.log(loss=loss)
            losses[step] = loss.item()
            loss.detach().zero_()  # A value that is copied too late would be wrong.
        reader = finished(session)
    reference.assert_matches(reader, session.id, [0, 1, 2])
    assert logged(session) == losses
    assert {("0", "1"), ("1", "2"), ("4", "5")} <= edges(session)


@on_each_device
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_training_is_bit_identical(device, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def train(is_watched):
        torch.manual_seed(0)
        model = make_cnn(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        stats = dashtrain.StatsConfig(every=3)
        with dashtrain.watch(model, optimizer, stats=stats) if is_watched else nullcontext():
            for _ in range(8):
                optimizer.zero_grad()
                compute_loss(model, device, dtype).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        return [tensor.tolist() for tensor in (*model.state_dict().values(), torch.rand(4, device=device))]

    assert train(is_watched=True) == train(is_watched=False)


@on_each_device
@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_unscaled_and_an_overflow_is_a_skipped_step(device, fused):
    model = nn.Linear(1, 1, bias=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    session = dashtrain.watch(model, optimizer, scaler=scaler, stats=EVERY_STEP)
    for step in range(4):
        optimizer.zero_grad()
        loss = model(torch.full((1, 1), step + 1.0, device=device)).sum()
        scaler.scale(loss * (math.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    reader = finished(session)
    assert [row["step"] for row in rows(reader.reports(session.id), skipped=True)] == [1]
    gradients = {row["step"]: row["mean"] for row in rows(reader.tensors(session.id, "gradients"))}
    assert gradients == {0: 1, 2: 3, 3: 4}


@on_each_device
def test_each_step_has_its_gradient_norm_and_its_phases(device):
    model = make_cnn(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    session = dashtrain.watch(model, optimizer)
    norms = []
    for _ in range(6):
        optimizer.zero_grad()
        compute_loss(model, device).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
    reader = finished(session)
    stored_norms = reader.step_signals(session.id, "gradient_norm")["value"]
    assert stored_norms.tolist() == pytest.approx([norm.item() for norm in norms], rel=1e-5)
    phases = {row["name"] for row in rows(reader.spans(session.id), step=4) if row["duration"] > 0}
    assert phases >= {"step", "forward", "backward", "optimizer"}


@needs_cuda
def test_an_ordinary_step_never_waits_for_cuda():
    model = mlp().cuda()
    fast_backend(model[0].weight.device).wait()  # Its loader waits for the device, on its own thread.
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    session = dashtrain.watch(model, optimizer, stats=dashtrain.StatsConfig(every=1000))
    try:
        for step in range(60):
            # Inspection may wait. It looks at the first steps, and at step 32.
            torch.cuda.set_sync_debug_mode("error" if step >= 40 else "default")
            loss = model(torch.randn(8, 4, device="cuda")).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            session.log(loss=loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert list(logged(session)) == list(range(60))
