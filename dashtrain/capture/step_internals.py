"""The private functions of torch that the hooks call in every step, without a guard around each call.

A guard from `core.internals` takes several times as long as such a function. So the guarded function is only
used if this torch lacks the name. Check its `works` once, before relying on the answers.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from dashtrain.core import internals, replay_internals

_UNKNOWN_COUNT = -1

backward_pass_id: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", internals.backward_pass_id)
is_any_autocast_enabled: Callable[[], bool] = getattr(
    torch._C, "_is_any_autocast_enabled", replay_internals.is_any_autocast_enabled
)
# `internals.hook_table` has the self-check for this.
get_forward_hooks: Callable[[torch.nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")

# These count the modes on the calling thread's stacks. The callers have a slower way for any count but 0.
count_dispatch_modes: Callable[[], int] = getattr(
    torch._C, "_len_torch_dispatch_stack", lambda: _UNKNOWN_COUNT
)
count_function_modes: Callable[[], int] = getattr(
    torch._C, "_len_torch_function_stack", lambda: _UNKNOWN_COUNT
)

_peek_transform: Callable[[], object] = getattr(
    getattr(torch._C, "_functorch", None),
    "peek_interpreter_stack",
    lambda: internals.is_in_transform() or None,
)
_is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)
_get_function_mode: Callable[[int], object] = getattr(torch._C, "_get_function_stack_at", lambda _: None)


def is_traced() -> bool:
    """Return whether the code runs under the compiler, `torch.jit.trace` or a `torch.func` transform."""
    return torch.compiler.is_compiling() or _peek_transform() is not None or _is_jit_tracing()


def is_only_function_mode(mode: object) -> bool:
    """Return whether the calling thread's stack holds this function mode, and no other."""
    return count_function_modes() == 1 and _get_function_mode(0) is mode
