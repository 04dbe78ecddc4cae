"""A step without a report stays cheap. Python calls are counted, since times vary too much to compare."""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import dashtrain
from dashtrain.capture.inspection.plan import ROUTINE_INTERVAL

MAX_CALLS_PER_STEP = 140
PACKAGE_FOLDER = str(Path(dashtrain.__file__).parent)


def test_an_ordinary_step_makes_few_calls_into_dashtrain():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    session = dashtrain.watch(model, optimizer, stats=dashtrain.StatsConfig(every=1000))
    inputs = torch.randn(4, 4)
    calls = Counter()

    def count_call(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            calls[frame.f_code.co_qualname] += 1

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            session.log(loss=loss)

    train(ROUTINE_INTERVAL * 3 + 4)  # The next steps lie between two inspections.
    sys.setprofile(count_call)
    try:
        train(20)
    finally:
        sys.setprofile(None)
    assert calls["Session.log"] == 20
    assert calls.total() <= 20 * MAX_CALLS_PER_STEP, calls
