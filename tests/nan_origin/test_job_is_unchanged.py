"""Neither the tape nor a replay changes anything in the job."""

import gc
import math
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack

import dashtrain
from dashtrain.capture.nan_origin import entries
from dashtrain.capture.nan_origin.replaying import Replay
from dashtrain.recording.nan_origins import FREE_SEARCHES
from tests.inspected import findings_of
from tests.nan_origin.jobs import BAD_STEP, Net, make_batch, nan_finding_of, set_feature, set_target, train


@pytest.fixture
def replays(monkeypatch):
    """A list that gets one entry for each replay."""
    entries = []
    enter = Replay.__enter__
    monkeypatch.setattr(Replay, "__enter__", lambda replay: entries.append(1) or enter(replay))
    return entries


class Busy(nn.Module):
    """A model that changes every kind of state when it is called."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 3)), nn.BatchNorm1d(3), nn.Dropout())
        self.generator = torch.Generator().manual_seed(1)
        self.history = {"calls": [], "total": torch.zeros(())}
        self.call_count = 0

    def forward(self, features):
        self.call_count += 1
        self.history["calls"].append(self.call_count)
        self.history["total"] += 1
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        return self.layers(features) + noise


def run_busy_job(is_watched):
    """The job mends its gradients, so all that follows the replay can be compared."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = Busy()
    hook_calls = []
    model.layers.register_forward_hook(lambda *_: hook_calls.append("forward"))
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: hook_calls.append("gradient") or gradient.nan_to_num(0))

    def compute_loss(output, targets):
        return (output * torch.rand_like(output) - targets.log()).square().mean()

    session = train(model, set_target(-1.0), compute_loss, is_watched=is_watched)
    draws = (torch.rand(()).item(), random.random(), np.random.rand())
    return session, (model.state_dict(), model.history["total"], model.call_count), (hook_calls, draws)


def test_a_replay_leaves_weights_buffers_attributes_hooks_and_random_streams_alone():
    _, expected_state, expected_events = run_busy_job(is_watched=False)
    session, state, events = run_busy_job(is_watched=True)
    assert nan_finding_of(session)["evidence"]["operation"] == "log"
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)
    assert events == expected_events


def test_a_model_that_writes_to_its_weights_is_not_replayed():
    class Shrinking(Net):
        def forward(self, features):
            self.first.weight.data.mul_(0.99)
            return super().forward(features) + features[:, :1].log().detach()

    weights = []
    for is_watched in (False, True):
        torch.manual_seed(0)
        model = Shrinking()
        optimizer = torch.optim.SGD(model.last.parameters(), 0.01)
        session = train(model, set_feature(-1.0), is_watched=is_watched, optimizer=optimizer)
        weights.append(model.first.weight)
    assert torch.equal(*weights)
    evidence = nan_finding_of(session)["evidence"]
    assert (evidence["origin"], evidence["layer"], evidence["rows"]) == ("output", "Shrinking", [5])


def test_a_teacher_in_the_loss_code_keeps_its_fast_path():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    teachers = [layer, nn.Sequential(layer).eval()]
    sequence = torch.randn(2, 5, 8)
    with torch.no_grad():
        expected = layer(sequence)
    seen = []

    def compute_loss(output, targets):
        with torch.no_grad():
            seen.append(teachers[len(seen) % 2](sequence))
        return functional.mse_loss(output, targets)

    train(Net(), None, compute_loss)
    assert all(torch.equal(output, expected) for output in seen)


def test_nothing_is_left_in_torch_between_steps_or_after_the_session():
    backward = torch.Tensor.backward
    session = train(Net(), None)
    assert _get_current_function_mode_stack() == []
    session.finish()
    assert torch.Tensor.backward is backward


def test_a_batch_is_let_go_at_the_end_of_its_step():
    batches = []

    def compute_loss(output, targets):
        batches.append(weakref.ref(targets))
        return functional.mse_loss(output, targets)

    gc.disable()
    try:
        train(Net(), None, compute_loss)
        assert [batch() for batch in batches] == [None] * len(batches)
    finally:
        gc.enable()


def test_the_kept_micro_batches_stay_within_the_memory_limit():
    model = nn.Linear(2**16, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    dashtrain.watch(model, optimizer, stats=dashtrain.StatsConfig(extra_memory_mb=4))
    batches = []
    for _ in range(20):
        batch = torch.ones(1, 2**16)  # It has a quarter of the megabyte that the tape may keep.
        batches.append(weakref.ref(batch))
        model(batch).sum().backward()
    assert sum(batch() is not None for batch in batches) <= 5


def test_long_loss_code_still_gets_the_origin_inside_the_model():
    def compute_loss(output, targets):
        for _ in range(entries.MAX_CALLS):
            output = output * 1
        return functional.mse_loss(output, targets)

    model = Net(lambda hidden, features: hidden * features[:, :1].log())
    assert nan_finding_of(train(model, set_feature(-1.0), compute_loss))["evidence"]["operation"] == "log"


def test_masks_and_filtered_values_are_neither_findings_nor_replayed(replays):
    def middle(hidden, features):
        masked = hidden.masked_fill(torch.arange(6) == 0, -math.inf).softmax(dim=1)
        return masked + torch.nan_to_num(torch.log(-features[:, :1]))

    assert findings_of(train(Net(middle), None), "non_finite") == []
    assert not replays


def test_a_job_that_filters_many_bad_losses_is_replayed_only_a_few_times(replays):
    model = Net(lambda hidden, _: hidden)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    session = dashtrain.watch(model, optimizer)
    for step in range(40):
        optimizer.zero_grad()
        (model(make_batch(step)[0]).mean() + (math.nan if step % 2 else 0)).backward()
        optimizer.step()
    assert findings_of(session, "non_finite") == []
    assert len(replays) == FREE_SEARCHES


def test_the_switch_turns_the_replay_off(replays):
    model = Net(lambda hidden, _: hidden)
    backward = torch.Tensor.backward
    session = train(model, set_feature(math.nan), stats=dashtrain.StatsConfig(nan_origin=False))
    assert torch.Tensor.backward is backward
    assert "origin" not in nan_finding_of(session)["evidence"]
    assert not replays


def test_a_parameter_in_a_closure_gets_no_gradient_from_the_replay():
    def middle(hidden, features):
        return (hidden * features[:, :1]).square().sqrt() + offset

    offset = nn.Parameter(torch.zeros(()))
    gradients = []
    offset.register_hook(gradients.append)
    assert nan_finding_of(train(Net(middle), set_feature(0.0)))["evidence"]["operation"] == "sqrt"
    assert len(gradients) == BAD_STEP + 5


def test_a_trace_after_a_forward_pass_holds_only_the_jobs_operations():
    def list_traced_operations():
        traced = torch.jit.trace(lambda values: (values * 2).sum(), torch.ones(3, requires_grad=True))
        return [node.kind() for node in traced.graph.nodes()]

    expected = list_traced_operations()
    model = Net()
    dashtrain.watch(model, stats=dashtrain.StatsConfig(inspection=False))
    model(make_batch(0)[0])
    assert list_traced_operations() == expected


def test_a_list_outside_the_model_gets_nothing_from_the_replay():
    def middle(hidden, features):
        penalties.append(hidden.square().mean())
        return hidden * features[:, :1].log()

    penalties = []
    assert nan_finding_of(train(Net(middle), set_feature(-1.0)))["evidence"]["operation"] == "log"
    assert len(penalties) == BAD_STEP + 5


def test_pythons_operators_behave_as_usual_in_the_loss_code():
    class Doubling:
        def __rmul__(self, other):
            return other * 2

        def __rpow__(self, other):
            return other**2

    def compute_loss(output, targets):
        assert (output == "text") is False
        assert torch.equal(output * Doubling(), output * 2)
        assert torch.equal(output ** Doubling(), output**2)
        assert [row.shape for row in output] == [(3,)] * len(output)
        assert f"{output.sum():.0f}" == f"{output.sum().item():.0f}"
        with pytest.raises(TypeError, match="unsupported operand"):
            None - output
        return functional.mse_loss(output, targets)

    assert findings_of(train(Net(), None, compute_loss), "non_finite") == []
