"""Small models and plain training loops."""

import torch
from torch import nn

import dashtrain
from tests.helpers import EVERY_STEP


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))


def watched(model=None, optimizer=torch.optim.SGD, stats=EVERY_STEP, **options):
    """The model, its optimizer and the session."""
    model = mlp() if model is None else model
    optimizer = optimizer(model.parameters(), lr=0.1)
    return model, optimizer, dashtrain.watch(model, optimizer, stats=stats, **options)


def train(model, optimizer, session=None, steps=1, shape=(8, 4)):
    for _ in range(steps):
        loss = model(torch.randn(shape)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if session:
            session.log(loss=loss)


def module(forward, **members):
    """A module of these children and parameters."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(model, name, member)
    return model
