"""Checks that watching changes no bit of a training, and that the store gets its true numbers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import dashtrain
from dashtrain.doctor import reference
from dashtrain.doctor.job import Job
from dashtrain.doctor.results import REPORT_IT, Result

STEPS = 16
_REPORT_EVERY = 5  # So the job has both kinds of step, and its last step has a report.
_REPEATS = 3  # After a difference, both jobs are repeated this often, to tell chance from a fault.


class _Run(NamedTuple):
    outcome: dict[str, Tensor]  # All that the training has produced, on the host and in the order of time.
    session_id: str | None


def check_same_training(device: str) -> Result:
    """Train with and without watching. Only a device that repeats its own results can show a fault."""
    with _deterministic_algorithms():
        plain = _train(device, is_watched=False)
        watched = _train(device, is_watched=True)
        difference = _find_first_difference(plain, watched)
        if difference:
            return _explain(difference, plain, device)
    if wrong_record := _find_wrong_record(watched):
        return Result("failed", f"Training is unchanged, but {wrong_record}.", REPORT_IT)
    return Result(
        "ok",
        f"{STEPS} steps are bit-identical with and without watching: losses, weights, the optimizer's state "
        "and random numbers. The stored losses and statistics are right.",
    )


def _explain(difference: str, plain: _Run, device: str) -> Result:
    differing_runs = 1
    for _ in range(_REPEATS):
        if own_difference := _find_first_difference(plain, _train(device, is_watched=False)):
            return Result(
                "warning",
                f"This device is not deterministic: two runs without watching differ in {own_difference}. "
                "So this check cannot tell whether watching changes anything.",
                "To check on a deterministic device, pass --device cpu.",
            )
        if _find_first_difference(plain, _train(device, is_watched=True)):
            differing_runs += 1
    runs = _REPEATS + 1
    detail = (
        f"{runs} runs without watching are identical, but {differing_runs} of {runs} watched runs differ "
        f"from them, first in {difference}."
    )
    if differing_runs < runs:
        return Result("warning", f"{detail} The device may differ by chance.", "Run this command again.")
    return Result("failed", f"{detail} That is dashtrain's fault.", REPORT_IT)


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        # With `warn_only`, the fused kernels of attention would stay on, although their gradients vary.
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_lenient)


def _train(device: str, *, is_watched: bool) -> _Run:
    job = Job(device)
    with job.watch(dashtrain.StatsConfig(every=_REPORT_EVERY)) if is_watched else nullcontext() as session:
        outcome = {f"the loss of step {step}": job.take_step() for step in range(STEPS)}
    outcome |= job.model.state_dict()
    for name, parameter in job.model.named_parameters():
        outcome |= {f"{key} of {name}": value for key, value in job.optimizer.state[parameter].items()}
    outcome["the random numbers that follow"] = torch.cat([torch.rand(4), torch.rand(4, device=device).cpu()])
    return _Run({name: tensor.cpu() for name, tensor in outcome.items()}, session.id if session else None)


def _find_first_difference(first: _Run, second: _Run) -> str | None:
    for name, tensor in first.outcome.items():
        if tensor.numpy().tobytes() != second.outcome[name].numpy().tobytes():
            return name
    return None


def _find_wrong_record(run: _Run) -> str | None:
    """A session that records nothing would leave the training unchanged too."""
    assert run.session_id
    reader = dashtrain.read()
    losses = [run.outcome[f"the loss of step {step}"].item() for step in range(STEPS)]
    if reader.scalars(run.session_id, "loss")["value"].tolist() != losses:
        return "the stored losses are not those of the job"
    table = reader.tensors(run.session_id, "parameters")
    rows = [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
    last_rows = [row for row in rows if row["step"] == STEPS - 1]
    if not last_rows:
        return "the report of the last step is missing"
    for row in last_rows:
        expected = reference.compute_statistics(reference.as_float64(run.outcome[row["name"]]))
        if difference := reference.find_difference(row, expected):
            return f"the report is wrong for {row['name']}: {difference}"
    return None
