"""Checking what `watch` was given."""

from typing import Any

import torch

from dashtrain.errors import ArgumentError
from dashtrain.names import MAX_NAME_LENGTH


def checked(model: Any, optimizer: Any, scaler: Any, prefix: Any) -> list[torch.optim.Optimizer]:
    """Raises for a wrong argument. Returns the optimizers that do the stepping, without their wrappers."""
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}. "
            "For other frameworks use init() and Session.report()."
        )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise ArgumentError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}.")
    if prefix is not None and not (isinstance(prefix, str) and len(prefix) <= MAX_NAME_LENGTH):
        raise ArgumentError(
            f"prefix must be text of at most {MAX_NAME_LENGTH} characters, not {prefix!r:.80}."
        )
    given = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    return list({id(each): each for each in map(_inner_optimizer, given)}.values())


def _inner_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ArgumentError(
            f"optimizer must be a torch.optim.Optimizer or a list of them, not a {type(optimizer).__name__}."
        )
    # The wrappers of Accelerate and Lightning, and Lookahead, hand the step to the optimizer inside.
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(inner, torch.optim.Optimizer) and inner is not optimizer:
        return _inner_optimizer(inner)
    return optimizer
