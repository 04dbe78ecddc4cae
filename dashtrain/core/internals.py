"""Every private name of another library that dashtrain uses, and every read of a library's local variables.

A library may drop such a name in any release. So each has one function here, with a self-check. If the check
or a later call fails, there is one warning, and from then on the function returns a harmless substitute.

Nothing here imports a library until it is called. No check runs a model, draws a random number or starts a
thread, since the job must not notice it.
"""

import inspect
import multiprocessing.process
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from types import CodeType, FrameType
from typing import Any, Generic, ParamSpec, TypeVar

from dashtrain.errors import log_caught, warn

P = ParamSpec("P")
T = TypeVar("T")

# What a name raises when it is gone, or has changed its meaning.
_CHANGED = (AttributeError, ImportError, LookupError, TypeError, ValueError)
_TRAINER_LOOP_DEPTH = 12  # How many frames above a callback the Trainer's loop is looked for.


class Private(Generic[P, T]):
    """A function that uses a private name. Check `works` before relying on it."""

    def __init__(
        self, use: Callable[P, T], name: str, loss: str, substitute: T, check: Callable[[], object] | None
    ) -> None:
        self.name = name
        self._use = use
        self._loss = loss
        self._substitute = substitute
        self._check = check

    @cached_property
    def works(self) -> bool:
        """Whether the name exists, as far as is known. The first read runs the self-check."""
        try:
            _expect(self._check is None or self._check())
        except _CHANGED as error:
            self._warn(error)
            return False
        return True

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.works:
            try:
                return self._use(*args, **kwargs)
            except _CHANGED as error:
                self.works = False
                self._warn(error)
        return self._substitute

    def without_guard(self) -> Callable[P, T]:
        """Return a cheaper function for a hook of every step. That hook must catch its errors."""
        return self._use if self.works else self

    def _warn(self, error: Exception) -> None:
        warn(
            f"{self.name} is missing or has changed in this version, so {self._loss}. "
            "Training goes on. Upgrading dashtrain may help."
        )
        log_caught(f"using {self.name}", error)


def private(
    name: str, *, loss: str, substitute: Any, check: Callable[[], object] | None = None
) -> Callable[[Callable[P, T]], Private[P, T]]:
    """Declare a use of a private name. `loss` tells the user what they lose without it.

    A name that lives on the user's own objects has no `check`. Its function checks each object that it gets.
    """
    return lambda use: Private(use, name, loss, substitute, check)


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError("The self-check failed.")


def _torch() -> Any:
    return sys.modules["torch"]


def _has_variable(function: Any, name: str) -> bool:
    code: CodeType = inspect.unwrap(function).__code__
    return name in code.co_varnames or name in code.co_cellvars


def _frames() -> Iterator[FrameType]:
    """Yield the frames of the calling thread, from the innermost to the outermost."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


# A YAML file names these modules where it holds torch's own data. The names are only compared, as text.
PICKLED_TORCH_PREFIX = "torch._"
PICKLED_TENSOR_PREFIX = "torch._utils"

# PyTorch: autograd.

NOT_IN_BACKWARD = -1


@private(
    "torch._C._current_graph_task_id",
    loss="backward passes are not seen: log after the optimizer's step. There are no activations",
    substitute=NOT_IN_BACKWARD,
    check=lambda: isinstance(_torch()._C._current_graph_task_id(), int),
)
def backward_pass_id() -> int:
    """Return a number for the backward pass that this thread is running, or `NOT_IN_BACKWARD`."""
    return sys.modules["torch"]._C._current_graph_task_id()  # type: ignore[no-any-return]


@private(
    "torch's Variable._execution_engine.queue_callback",
    loss="steps are counted only by a watched optimizer, and forward passes are not timed",
    substitute=None,
    check=lambda: callable(_torch().autograd.Variable._execution_engine.queue_callback),
)
def call_after_backward(callback: Callable[[], None]) -> None:
    """Make the running backward pass call `callback` when it ends."""
    _torch().autograd.Variable._execution_engine.queue_callback(callback)


@private(
    "torch._C._functorch.peek_interpreter_stack",
    loss="there are no activations",
    substitute=True,
    check=lambda: callable(_torch()._C._functorch.peek_interpreter_stack),
)
def is_in_transform() -> bool:
    """Return whether a `torch.func` transform, such as `vmap`, is running."""
    return _torch()._C._functorch.peek_interpreter_stack() is not None


@private(
    "torch._C._is_fwd_grad_enabled",
    loss="a model that is called inside a reentrant checkpoint has no activations",
    substitute=True,
    check=lambda: isinstance(_torch()._C._is_fwd_grad_enabled(), bool),
)
def is_forward_grad_enabled() -> bool:
    return bool(_torch()._C._is_fwd_grad_enabled())


@private(
    "torch's Tensor._base or Tensor._version",
    loss="the graph shows the order of the layers, and not the flow of data",
    substitute=(None, 0),
    check=lambda: hasattr(_torch().Tensor, "_base") and hasattr(_torch().Tensor, "_version"),
)
def base_and_version(tensor: Any) -> tuple[Any, int]:
    """Return the tensor that this one is a view of, if any, and how often it has been changed in place."""
    return tensor._base, 0 if tensor.is_inference() else int(tensor._version)


def _dispatch_modes() -> Any:
    from torch.utils import _python_dispatch

    return _python_dispatch


@private(
    "torch.utils._python_dispatch._disable_current_modes",
    loss="there are no activations",
    substitute=nullcontext(),
    check=lambda: (
        callable(_dispatch_modes()._disable_current_modes)
        and isinstance(_torch()._C._len_torch_dispatch_stack(), int)
    ),
)
def outside_dispatch_modes() -> AbstractContextManager[object]:
    """Return a context in which the job's dispatch modes do not see tensor operations.

    Selective checkpointing is such a mode. It replays the operations that it saw, and must not see ours.
    """
    if not _torch()._C._len_torch_dispatch_stack():
        return nullcontext()
    return _dispatch_modes()._disable_current_modes()  # type: ignore[no-any-return]


# PyTorch: modules.


@private(
    "torch's _global_forward_pre_hooks or Module._forward_hooks",
    loss="forward passes are not timed",
    substitute=None,
    check=lambda: (
        isinstance(_torch().nn.modules.module._global_forward_pre_hooks, dict)
        and "_forward_hooks" in _torch().nn.Module._call_impl.__code__.co_names
    ),
)
def hook_table(module: Any) -> dict[int, Any] | None:
    """Return a module's forward hooks, or for None the process-wide hooks that run before a forward pass.

    The public functions cost several times as much as setting an entry, and this is done at every step.
    """
    if module is None:
        return _torch().nn.modules.module._global_forward_pre_hooks  # type: ignore[no-any-return]
    return module._forward_hooks  # type: ignore[no-any-return]


def find_module_call() -> FrameType | None:
    """Return the innermost frame in which torch runs a module's hooks and then its `forward`."""
    return next((frame for frame in _frames() if is_module_call(frame)), None)


def is_module_call(frame: FrameType) -> bool:
    return frame.f_globals is vars(_torch().nn.modules.module)


@private(
    "the variable `kwargs` in torch's Module._call_impl",
    loss="inputs that are passed by keyword are not recorded",
    substitute={},
    check=lambda: _has_variable(_torch().nn.Module._call_impl, "kwargs"),
)
def keywords_of_call(frame: FrameType) -> Mapping[str, Any]:
    """Return the keyword arguments of a module's call, which a process-wide hook is not given."""
    return frame.f_locals.get("kwargs", {})  # type: ignore[no-any-return]


# PyTorch: optimizers and the loss scaler.


@private(
    "the variable `self` in torch's Optimizer.profile_hook_step",
    loss="after an optimizer's step has raised an error, steps may not be counted",
    substitute=sys.maxsize,
    check=lambda: "self" in _torch().optim.Optimizer.profile_hook_step(print).__code__.co_varnames,
)
def count_open_steps(optimizer_ids: Collection[int]) -> int:
    """Count the calls of these optimizers' `step` that the calling thread is inside."""
    steps = (frame for frame in _frames() if "profile_hook_step" in frame.f_code.co_qualname)
    return sum(id(frame.f_locals.get("self")) in optimizer_ids for frame in steps)


@private(
    "the mark `hooked` on torch's Optimizer.step",
    loss="an optimizer that wraps another is measured around the inner one's step",
    substitute=True,
    check=lambda: "hooked" in _torch().optim.Optimizer._patch_step_function.__code__.co_names,
)
def runs_step_hooks(optimizer: Any) -> bool:
    """Return whether `step` calls hooks. It does not if the class never ran `Optimizer.__init__`."""
    return bool(getattr(type(optimizer).step, "hooked", False))


@private(
    "torch's GradScaler._per_optimizer_states",
    loss="steps that the loss scaler skips are not counted or marked",
    substitute=None,
    check=lambda: "_per_optimizer_states" in _torch().amp.GradScaler.update.__code__.co_names,
)
def scaler_round(scaler: Any) -> object:
    """Return an object that `scaler.update()` replaces. That can be seen without waiting for the device."""
    return getattr(scaler, "_per_optimizer_states", None)  # A scaler that is not enabled has none.


@private(
    "the stage in torch's GradScaler._per_optimizer_states",
    loss="steps that the loss scaler skips are not counted or marked",
    substitute=False,
)
def was_stepped_in(ended_round: Any, optimizer_id: int) -> bool:
    """Return whether `scaler.step` was given this optimizer in a round that `scaler_round` returned."""
    return optimizer_id in ended_round and ended_round[optimizer_id]["stage"].name == "STEPPED"


@private(
    "torch's Optimizer._step_supports_amp_scaling",
    loss="under a loss scaler there is no grad_norm",
    substitute=True,
    check=lambda: "_step_supports_amp_scaling" in _torch().amp.GradScaler.step.__code__.co_consts,
)
def unscales_by_itself(optimizer: Any) -> bool:
    """Return whether a loss scaler hands this optimizer the gradients while they are still scaled."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


# PyTorch: the compiler.


def _dynamo() -> Any:
    import torch._dynamo.convert_frame

    return torch._dynamo


_WITHOUT_HOOKS = "the job is treated as compiled: there are no activations, and forward passes are not timed"


@private(
    "torch._dynamo.convert_frame.FRAME_COUNTER",
    loss=_WITHOUT_HOOKS,
    substitute=True,
    check=lambda: isinstance(_dynamo().convert_frame.FRAME_COUNTER, int),
)
def has_compiled() -> bool:
    """Return whether `torch.compile` has compiled anything in this process since it was last reset."""
    return bool(sys.modules["torch._dynamo.convert_frame"].FRAME_COUNTER)


@private(
    "torch._dynamo.callback_handler",
    loss=_WITHOUT_HOOKS,
    substitute=None,
    check=lambda: isinstance(_dynamo().callback_handler.start_callbacks, list),
)
def call_before_compiling(callback: Callable[..., None]) -> None:
    """Register a callback, unless it is there. Up to torch 2.7 it gets no argument, and later one."""
    handler = _dynamo().callback_handler
    if callback not in handler.start_callbacks:  # `torch.compiler.reset` drops it.
        handler.register_start_callback(callback)


def skip_frames(function: Any, *, breaks_graph: bool) -> bool:
    """Keep the compiler from starting on a function, or on what it calls, at no cost per call.

    If `breaks_graph`, compiled code does not trace into it either. Return False if this torch cannot do it.
    That needs no warning, since `torch.compiler.disable` does the same, a little more slowly.
    """
    try:
        from torch._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    except _CHANGED:
        return False
    if breaks_graph:
        function._torchdynamo_disable = True
    return True


def skip_frame_only(function: Any) -> bool:
    """Like `skip_frames`, but what the function calls is compiled as it would be without it."""
    try:
        from torch._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    except _CHANGED:
        return False
    return True


# PyTorch and Python: processes.

_SPLIT_SESSION = "ranks may record into separate sessions unless DASHTRAIN_SESSION is set"


@private(
    "torch.distributed's _get_default_store",
    loss=_SPLIT_SESSION,
    substitute=None,
    check=lambda: callable(_torch().distributed.distributed_c10d._get_default_store),
)
def process_group_store() -> Any:
    """Return the key-value store that the ranks of the default process group share."""
    return _torch().distributed.distributed_c10d._get_default_store()


@private(
    "the variable `i` in torch.multiprocessing.spawn._wrap",
    loss="a spawned process does not know its rank unless `worker` is given",
    substitute=None,
    check=lambda: _has_variable(sys.modules["torch.multiprocessing.spawn"]._wrap, "i"),
)
def spawn_index() -> int | None:
    """Return the index that `torch.multiprocessing.spawn` passed to this process's function."""
    start = sys.modules["torch.multiprocessing.spawn"]._wrap.__code__
    return next((int(frame.f_locals["i"]) for frame in _frames() if frame.f_code is start), None)


@private("multiprocessing's Process._identity", loss=_SPLIT_SESSION, substitute=None)
def child_process_number() -> int | None:
    """Return how many processes this one's parent had started, up to and including this one."""
    identity = multiprocessing.current_process()._identity
    return identity[-1] if identity else None


@private(
    "multiprocessing.process._children", loss="the memory of child processes is not sampled", substitute=()
)
def child_process_ids() -> Collection[int]:
    """Return the process ids of the children that `multiprocessing` has started.

    The public `active_children` also reaps the children that have ended, which can break the job's `join`.
    """
    children = list(multiprocessing.process._children)  # type: ignore[attr-defined]
    return [popen.pid for child in children if (popen := child._popen)]


@private("multiprocessing.Process._args", loss="a spawned rank's arguments are not recorded", substitute=())
def arguments_of_this_process() -> Sequence[object]:
    """Return what a parent has passed to this process. torch's `spawn` nests its arguments in a tuple."""
    arguments = getattr(multiprocessing.current_process(), "_args", ())
    nested = [item for argument in arguments if type(argument) is tuple for item in argument]
    return [*arguments, *nested]


# Pretrained models.


def pretrained_revision(config: Any) -> str | None:
    """Return the commit on the hub from which transformers has loaded a model, or None for a local folder."""
    return getattr(config, "_commit_hash", None)


def diffusers_model_name(config: Mapping[str, Any]) -> str | None:
    """Return the name or the folder from which diffusers has loaded a model, or None for a new model."""
    return config.get("_name_or_path")


# The Hugging Face Trainer.


def _trainer_has_step_loss() -> bool:
    from transformers import Trainer

    methods = [member for member in vars(Trainer).values() if inspect.isfunction(member)]
    return any(_has_variable(method, "tr_loss_step") for method in methods)


@private(
    "the variable `tr_loss_step` in the Trainer's loop",
    loss="the loss comes from the Trainer's log, which averages over steps and hides a NaN",
    substitute=(None, None),
    check=_trainer_has_step_loss,
)
def trainer_loss_and_norm() -> tuple[Any, Any]:
    """Return the last micro-batch's loss and the gradient norm. Both are None under a subclass's own loop."""
    for _, frame in zip(range(_TRAINER_LOOP_DEPTH), _frames(), strict=False):
        if "tr_loss_step" in frame.f_code.co_varnames:
            return frame.f_locals.get("tr_loss_step"), frame.f_locals.get("grad_norm")
    return None, None


# Keras.


@private("Keras's Optimizer._iterations", loss="a resumed accumulation starts anew", substitute=0)
def keras_calls_of(optimizer: Any) -> Any:
    """Return how often the optimizer was applied. Its public count leaves out accumulated batches."""
    return optimizer._iterations


@private(
    "Keras's Optimizer._learning_rate", loss="a jump of the rate is seen at reports only", substitute=None
)
def keras_given_rate(optimizer: Any) -> Any:
    """Return the variable or the schedule behind `learning_rate`, without computing anything."""
    return optimizer._learning_rate


@private(
    "Keras's Optimizer._trainable_variables",
    loss="a model with several optimizers has no learning rates and no gradients",
    substitute=(),
)
def keras_variables_of(optimizer: Any) -> Collection[Any]:
    """Return the model's variables that a built optimizer updates."""
    return list(optimizer._trainable_variables)


@private("Keras's Optimizer._clip_gradients", loss="there are no gradients", substitute=None)
def keras_clipped(optimizer: Any, gradients: list[Any]) -> list[Any] | None:
    """Return copies of the gradients, clipped as this optimizer clips them."""
    return list(optimizer._clip_gradients(gradients))


@private(
    "Keras's Model._jax_state_synced",
    loss="the loss is Keras's running mean, which hides spikes",
    substitute=None,
)
def keras_jax_state_is_synced(model: Any) -> bool | None:
    """Return whether the model's variables are up to date. Under JAX, they are not during an epoch."""
    return bool(model._jax_state_synced)


@private(
    "Keras's Model._loss_tracker or Model._jax_state",
    loss="the loss is Keras's running mean, which hides spikes",
    substitute=None,
)
def keras_loss_sums(model: Any, *, is_synced: bool) -> tuple[Any, Any] | None:
    """Return the epoch's summed loss and its count of examples. None if the model keeps no such sums."""
    if model._loss_tracker is None:
        return None
    total, count = model._loss_tracker.variables
    if is_synced:
        return total, count
    held = dict(zip(map(id, model.metrics_variables), model._jax_state["metrics_variables"], strict=True))
    return held[id(total)], held[id(count)]


_ORDER_ONLY = "the graph shows the order of the layers, and not the flow of data"


@private("Keras's Sequential._functional", loss=_ORDER_ONLY, substitute=None)
def keras_functional_of(sequential: Any) -> Any:
    """Return the functional model behind a sequential one. None until it is built."""
    return sequential._functional


@private("Keras's Function._nodes_by_depth", loss=_ORDER_ONLY, substitute=None)
def keras_nodes_of(functional: Any) -> list[Any] | None:
    """Return the calls of a functional model, in the order in which Keras runs them."""
    by_depth = functional._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


@private("Keras's Layer._flatten_layers", loss="a layer that holds others is shown whole", substitute=())
def keras_layers_in(layer: Any) -> Collection[Any]:
    """Return the layers that a layer holds directly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


_WITHOUT_LOSSES = "inspection cannot check the losses"
_FIT_VARIABLES = (
    *("x", "y", "sample_weight", "batch_size", "shuffle", "callbacks", "epoch_iterator"),
    *("validation_data", "validation_split"),
)


@private("Keras's CompileLoss._flat_losses", loss=_WITHOUT_LOSSES, substitute=())
def keras_losses_of(model: Any) -> Sequence[tuple[Any, Any, Any]]:
    """Return the path, loss and weight of each output that has a loss. Empty before the first batch."""
    compiled = model._compile_loss
    entries = [] if compiled is None else compiled._flat_losses or []
    return [(entry.path, entry.loss, entry.loss_weights) for entry in entries]


@private("Keras's LossFunctionWrapper._fn_kwargs", loss=_WITHOUT_LOSSES, substitute=(None, {}))
def keras_function_of(loss: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return the function that a loss object calls, if there is one, and the options that it passes."""
    return (loss.fn, dict(loss._fn_kwargs)) if hasattr(loss, "fn") else (None, {})


@private("the variables of Keras's `fit`", loss="inspection cannot check the data", substitute=(None, {}))
def keras_fit_variables(model: Any) -> tuple[FrameType | None, Mapping[str, Any]]:
    """Return the frame of the model's `fit` and some of its variables. Another loop has no such frame."""
    for frame in _frames():
        is_fit = frame.f_code.co_name == "fit" and str(frame.f_globals.get("__name__")).startswith("keras.")
        if is_fit and frame.f_locals.get("self") is model:
            variables = frame.f_locals
            return frame, {name: variables[name] for name in _FIT_VARIABLES}
    return None, {}


@private(
    "Keras's GeneratorDataAdapter._first_batches",
    loss="inspection cannot check the data of a generator",
    substitute=None,
)
def keras_first_batch(epoch_iterator: Any) -> Any:
    """Return the batch that Keras has kept from a generator to learn its shapes. None for all other data."""
    adapter = epoch_iterator.data_adapter
    return adapter._first_batches[0] if type(adapter).__name__ == "GeneratorDataAdapter" else None


@private(
    "Keras's Model._eval_epoch_iterator", loss="inspection cannot check validation data", substitute=None
)
def keras_validation_iterator(model: Any) -> Any:
    """Return the iterator over the validation data of `fit`. None before the first validation."""
    return model._eval_epoch_iterator


@private("torch's Module._modules", loss="deleted models stay in memory for longer", substitute=None)
def hold_children_weakly(container: Any) -> None:
    """Let a module refer to its children without keeping them alive."""
    vars(container)["_modules"] = weakref.WeakValueDictionary(container._modules)
