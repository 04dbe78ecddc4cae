"""Waits for the first sign that a process trains with PyTorch: an optimizer, or a backward pass.

Only then is the attacher loaded, because that imports torch's compiler, which takes a second or more.
"""

import functools
import threading
from typing import Any

from dashtrain.attach.guard import guard
from dashtrain.startup.collector import load_module


def install(torch: Any) -> None:
    """Wrap the constructor of all optimizers for good, and `Tensor.backward` until the attacher is loaded."""
    original_init = torch.optim.Optimizer.__init__
    original_backward = torch.Tensor.backward
    attacher: Any = None
    lock = threading.RLock()

    def load_attacher() -> Any:
        nonlocal attacher
        with lock:
            if attacher is None:
                if torch.Tensor.backward is first_backward:
                    torch.Tensor.backward = original_backward
                attacher = load_module("dashtrain.attach.attacher").Attacher()
        return attacher

    @functools.wraps(original_init)
    def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original_init(optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            with guard("noticing an optimizer"):
                load_attacher().on_new_optimizer(optimizer)

    @functools.wraps(original_backward)
    def first_backward(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if attacher is None and not torch.compiler.is_compiling():
            with guard("noticing a backward pass"):
                load_attacher().before_backward(tensor, args[0] if args else kwargs.get("gradient"))
        return original_backward(tensor, *args, **kwargs)

    torch.optim.Optimizer.__init__ = __init__
    torch.Tensor.backward = first_backward
