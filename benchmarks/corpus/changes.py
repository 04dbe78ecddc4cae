"""What makes a plain job one of the cases. A fault returns what a right diagnosis says of it."""

import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.corpus import nets
from benchmarks.corpus.jobs import Job


class Truth(NamedTuple):
    rule: str
    layer: str | None
    step: int | None  # None where the fault has no one moment.
    is_exact: bool = False


def _weights(job: Job) -> list[tuple[str, Any]]:
    return [
        (name, each) for name, each in job.model.named_modules() if isinstance(each, nn.Linear | nn.Conv2d)
    ]


def _activations(job: Job) -> list[str]:
    return [name for name, each in job.model.named_modules() if isinstance(each, job.shape.activation)]


def _rebuild(job: Job, depth: int | None = None, activation: type[nn.Module] | None = None) -> None:
    job.shape = nets.Shape(job.shape.width, depth or job.shape.depth, activation or job.shape.activation)
    job.model = nets.build(job.family, job.shape)


def _from_step(job: Job, at: int, change: Any) -> None:
    def alter(step: int, inputs: Tensor) -> Tensor:
        if step == at:
            with torch.no_grad():
                change()
        return inputs

    job.alter = alter


# Healthy, though a plain threshold would say otherwise.


def plain(job: Job, at: int) -> None:
    pass


def tanh(job: Job, at: int) -> None:
    _rebuild(job, activation=nn.Tanh)


def zero_biases_and_head(job: Job, at: int) -> None:
    for tensor in (*(layer.bias for _, layer in _weights(job)), job.model.head.weight):
        nn.init.zeros_(tensor)


def lora(job: Job, at: int) -> None:
    job.pretrain(40)
    job.model.requires_grad_(False)
    for name, layer in _weights(job):
        job.model.set_submodule(name, nets.Adapted(layer))


def large_embedding(job: Job, at: int) -> None:
    job.model = nets.build(job.family, job.shape, rows=20_000)


def loss_scaler(job: Job, at: int) -> None:
    job.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=40)


def fine_tuning(job: Job, at: int) -> None:
    job.pretrain(150)
    job.rate = 1e-5


def converged(job: Job, at: int) -> None:
    job.pretrain(1500)
    job.rate /= 10


def resumed(job: Job, at: int) -> None:
    job.resumes_at = at


def negative_loss(job: Job, at: int) -> None:
    """A Gaussian likelihood with a narrow spread."""
    job.criterion = lambda output, target: ((output - target).square() / 0.08 + math.log(0.2)).mean()


def reinforce(job: Job, at: int) -> None:
    def loss(logits: Tensor, labels: Tensor) -> Any:
        policy = torch.distributions.Categorical(logits=logits)
        actions = policy.sample()
        rewards = (actions == labels).float()
        return -(policy.log_prob(actions) * (rewards - rewards.mean())).mean()

    job.criterion = loss


def small_batches(job: Job, at: int) -> None:
    job.batch_size, job.steps = 4, 900


def clipped(job: Job, at: int) -> None:
    job.clip = 0.25


def raw_counts(job: Job, at: int) -> None:
    """The digits as they come, from 0 to 16."""
    job.inputs = 16 * job.inputs


def long_run(job: Job, at: int) -> None:
    job.steps = 2000


# Faults.


def rate_jump(job: Job, at: int) -> Truth:
    factor = 60 if job.rate >= 0.05 else 300
    job.rate_at = lambda step: job.rate * (factor if step >= at else 1)
    return Truth("divergence", None, at, is_exact=True)


def flipped_sign(job: Job, at: int) -> Truth:
    """The gradient points uphill, while the loss is logged as it is."""
    job.model.head.register_full_backward_pre_hook(lambda _, given: (-given[0],) if job.step >= at else None)
    return Truth("divergence", None, at)


def bad_batch(job: Job, at: int) -> Truth:
    job.alter = lambda step, inputs: inputs * (math.nan if step == at else 1)
    return Truth("non_finite", None, at, is_exact=True)


def overflowing_layer(job: Job, at: int) -> Truth:
    """A layer multiplies by a million more at each step, until float32 overflows."""

    class Growing(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x * 1e6 ** min(max(job.step - at + 1, 0), 7)

    job.model.body.append(Growing())
    job.rate_at = lambda step: job.rate * (step < at)  # So that the weights are not what breaks.
    return Truth("non_finite", f"body.{len(job.model.body) - 1}", at + 6)


def root_of_negative(job: Job, at: int) -> Truth:
    class Root(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.sqrt()

    job.model.body.insert(0, Root())
    return Truth("non_finite", "body.0", 0, is_exact=True)


def wild_batch(job: Job, at: int) -> Truth:
    job.alter, job.clip = lambda step, inputs: inputs * (-30 if step == at else 1), 1
    return Truth("loss_spike", None, at, is_exact=True)


def shuffled_labels(job: Job, at: int) -> Truth:
    criterion = job.criterion
    job.criterion = lambda output, labels: criterion(output, torch.randint(output.shape[-1], labels.shape))
    return Truth("not_learning", None, 0)


def deep_sigmoid(job: Job, at: int) -> Truth:
    _rebuild(job, 7 + job.shape.depth, nn.Sigmoid)
    return Truth("vanishing_gradients", "stem", 0)


def deep_without_skips(job: Job, at: int) -> Truth:
    _rebuild(job, 18 + job.shape.depth)
    return Truth("vanishing_gradients", "stem", 0)


def large_init(job: Job, at: int) -> Truth:
    _rebuild(job, 6 + job.shape.depth)
    for _, layer in _weights(job):
        layer.weight.data *= 10
    return Truth("exploding_gradients", "stem", 0)


def chaotic_init(job: Job, at: int) -> Truth:
    _rebuild(job, 16 + job.shape.depth, nn.Tanh)
    for _, layer in _weights(job):
        layer.weight.data *= 9
    return Truth("exploding_gradients", "stem", 0)


def rate_too_high(job: Job, at: int) -> Truth:
    job.rate *= 300
    return Truth("updates_too_large", None, 0)


def rate_too_low(job: Job, at: int) -> Truth:
    job.rate /= 50_000
    return Truth("updates_too_small", _weights(job)[0][0], 0)


def left_out_of_optimizer(job: Job, at: int) -> Truth:
    name = _weights(job)[at % 2 + 1][0]
    job.trained = lambda key: not key.startswith(f"{name}.")
    return Truth("not_updating", f"G.{name}" if job.family == "gan" else name, 0)


def detached(job: Job, at: int) -> Truth:
    job.model.head.register_forward_pre_hook(lambda _, given: (given[0].detach(),))
    return Truth("not_updating", _weights(job)[0][0], 0)


def bfloat16_weights(job: Job, at: int) -> Truth:
    job.model.bfloat16()
    job.inputs = job.inputs.bfloat16() if job.inputs.is_floating_point() else job.inputs
    return Truth(
        "not_updating",
        next(name for name, each in job.model.named_modules() if isinstance(each, nn.LayerNorm)),
        0,
    )


def schedule_runs_out(job: Job, at: int) -> Truth:
    job.rate_at = lambda step: job.rate * (step < at)
    return Truth("not_updating", "head", at)


def negative_bias(job: Job, at: int) -> Truth:
    layer = job.model.body[1]
    _from_step(job, at * (job.shape.depth % 2), lambda: layer.bias[1:].fill_(-30))
    return Truth(
        "dead_units", ("G." if job.family == "gan" else "") + _activations(job)[1], at * (job.shape.depth % 2)
    )


def saturated_tanh(job: Job, at: int) -> Truth:
    _rebuild(job, activation=nn.Tanh if at % 2 else nn.Sigmoid)
    job.model.stem.weight.data *= 400
    return Truth("saturation", "body.0", 0)


def constant_batches(job: Job, at: int) -> Truth:
    """The loader gives one example, many times, beside the labels of others."""
    job.alter = lambda step, inputs: inputs[:1].expand_as(inputs) if step >= at else inputs
    return Truth("signal_collapse", "head", at)


def averaged_over_batch(job: Job, at: int) -> Truth:
    class WrongAxis(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.mean(0, keepdim=True).expand_as(x)

    job.model.body.insert(2, WrongAxis())
    return Truth("signal_collapse", "body.2", 0)


def pixels_to_255(job: Job, at: int) -> Truth:
    job.inputs = 255 * job.inputs
    return Truth("input_scale", "input", 0)


def pixels_scaled_twice(job: Job, at: int) -> Truth:
    job.inputs = job.inputs / 255
    return Truth("input_scale", "input", 0)


def endless_overflow(job: Job, at: int) -> Truth:
    job.scaler = torch.amp.GradScaler("cpu")
    job.model.head.weight.register_hook(lambda gradient: gradient * (math.inf if job.step >= at else 1))
    return Truth("skipped_steps", None, at)


def few_noisy_examples(job: Job, at: int) -> Truth:
    job.inputs, job.targets, job.steps = (
        job.inputs[: job.held_out + 80],
        job.targets[: job.held_out + 80].clone(),
        600,
    )
    job.targets[job.held_out :: 4] = job.targets[job.held_out :: 4].roll(1, 0)
    return Truth("overfitting", None, None)


def leak(job: Job, at: int) -> Truth:
    kept = []

    def alter(step: int, inputs: Tensor) -> Tensor:
        kept.append(torch.ones(500_000))
        time.sleep(0.1)  # Memory is sampled by the clock.
        return inputs

    job.alter = alter
    return Truth("memory_growth", None, None)
