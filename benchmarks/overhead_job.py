"""The training script of the benchmark `overhead`. It takes as many steps as each line of its input says.

Its arguments are the name of a model, the size of a batch, and how it is recorded. Under `dashtrain run` it
is started as "plain", so it knows nothing of dashtrain.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from benchmarks.models import job


class BareTape(TorchFunctionMode):
    """Only the calls of torch without which a step can have neither a NaN's origin nor a gradient norm."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._notes: list[object] = []
        self._parameters = list(model.parameters())
        model.register_forward_pre_hook(lambda _, args: self._notes.append((args, torch.get_rng_state())))
        model.register_forward_hook(self._begin_loss_code)
        optimizer.register_step_pre_hook(self._measure_norm)

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._notes.append((function, args, kwargs))
        return function(*args, **(kwargs or {}))

    def before_backward(self, loss: torch.Tensor) -> None:
        self.__exit__(None, None, None)
        self._notes.append(loss.item())

    def _begin_loss_code(self, *_: object) -> None:
        self.__enter__()

    def _measure_norm(self, *_: object) -> None:
        gradients: list[Any] = [parameter.grad for parameter in self._parameters]
        self._notes = [math.hypot(*map(torch.Tensor.item, torch._foreach_norm(gradients)))]


def main() -> None:
    name, batch_size, recording = sys.argv[1:]
    model, example = job(name)
    batch = torch.randn(int(batch_size), *example.shape[1:])
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    bare_tape = BareTape(model, optimizer) if recording == "bare" else None
    session = None
    if recording in ("watch", "lean"):
        import dashtrain

        lean = dashtrain.StatsConfig(nan_origin=False, signals={"gradient_norm": False})
        session = dashtrain.watch(model, optimizer, stats=lean if recording == "lean" else None)
    print("ready", flush=True)
    for line in sys.stdin:
        for _ in range(int(line)):
            loss = torch.nn.functional.cross_entropy(model(batch), torch.randint(10, (len(batch),)))
            if bare_tape:
                bare_tape.before_backward(loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if session:
                session.log(loss=loss)
        print("done", flush=True)


if __name__ == "__main__":
    main()
