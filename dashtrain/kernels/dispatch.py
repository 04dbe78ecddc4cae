"""Chooses the back end for a tensor, so that it is summarized on the device that holds it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dashtrain.errors import Unmeasurable
from dashtrain.kernels import llvm_kernel, numpy_kernel
from dashtrain.kernels.arrays import Later, find_plain_address, flat_view, is_torch, pieces
from dashtrain.kernels.loading import Backend
from dashtrain.kernels.numpy_kernel import Block, as_block
from dashtrain.kernels.samples import Sample
from dashtrain.kernels.summary import Summary, Wanted

TRITON_DEVICE = "cuda"
_EXPECTED_REPORTS = 30  # Used to estimate whether loading the compiled loops will pay off.


class _QueuedTensor(NamedTuple):
    tensor: Any
    result: list[Later[Summary]]  # This is empty until the launch, and then holds one item.


class Launches:
    """Collects CUDA tensors, so that all are measured in a few kernel launches.

    The tensors must not change until `launch` has been called.
    """

    def __init__(self) -> None:
        # Tensors that have the same device, dtype and wanted statistics share a launch.
        self._queues: dict[tuple[Any, Any, Wanted], list[_QueuedTensor]] = defaultdict(list)

    def add(self, tensor: Any, wanted: Wanted) -> Later[Summary]:
        """Queue a tensor. The returned function may be called only after `launch`."""
        result: list[Later[Summary]] = []
        self._queues[tensor.device, tensor.dtype, wanted].append(_QueuedTensor(tensor, result))
        return lambda: result[0]()

    def launch(self) -> None:
        """Start measuring all queued tensors. This does not wait for the device."""
        while self._queues:
            (device, _dtype, wanted), queue = self._queues.popitem()
            summaries = _summarize_on_device(device, [queued.tensor for queued in queue], wanted)
            for queued, summary in zip(queue, summaries, strict=True):
                queued.result.append(summary)


def summarize(tensor: Any, wanted: Wanted, launches: Launches | None = None) -> Later[Summary]:
    """Measure a torch tensor, or anything that NumPy can read. The result holds no reference to it."""
    if TRITON_DEVICE != "cpu" and (address := find_plain_address(tensor)):
        size = tensor.numel()
        if compiled := llvm_kernel.try_to_summarize(lambda: [(address, size)], size, wanted):
            return compiled
        plain = numpy_kernel.summarize_array(tensor.numpy(force=True).reshape(-1), wanted)
        return lambda: plain
    if isinstance(tensor, Sample):
        summary = tensor.extrapolate(summarize(tensor.values, wanted)())
        return lambda: summary
    if not is_torch(tensor):
        array = numeric_array(tensor)
        fits_float32 = array.dtype == np.float32 or (array.dtype.itemsize < 4)
        return _summarize_on_host(array, wanted, 0, as_block, fits_float32)

    from dashtrain.kernels import torch_kernel, triton_kernel

    values, implicit_zeros = torch_kernel.stored_values(torch_kernel.local_values(tensor))
    is_dense_on_gpu = values.device.type == TRITON_DEVICE and values.numel() > 0 and not implicit_zeros
    if is_dense_on_gpu and triton_kernel.can_summarize(values, wanted):
        if launches:
            return launches.add(values, wanted)
        return _summarize_on_device(values.device, [values], wanted)[0]
    if not values.is_cpu and values.numel():
        return torch_kernel.summarize_tensor(values, wanted, implicit_zeros=implicit_zeros)
    if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16 or float8.
        return _summarize_on_host(
            values, wanted, implicit_zeros, lambda piece: as_block(piece.float().numpy()), True
        )
    array = values.numpy(force=True)
    return _summarize_on_host(array, wanted, implicit_zeros, as_block, array.dtype == np.float32)


def prepare(parameters: Sequence[Any]) -> None:
    """Start loading the fast back ends that reports on these torch tensors will need."""
    from dashtrain.kernels.triton_kernel import backend_for

    host_sizes = [tensor.numel() for tensor in parameters if tensor.is_cpu]
    report_seconds = llvm_kernel.estimate_numpy_seconds(sum(host_sizes), len(host_sizes))
    llvm_kernel.LLVM.get(_EXPECTED_REPORTS * report_seconds)
    for device in {tensor.device for tensor in parameters if tensor.device.type == TRITON_DEVICE}:
        backend_for(device).get()


def fast_backend(device: Any = None) -> Backend | None:
    """Return the optional back end of a torch device, or None if it has none. The default is the host."""
    if device is None or device.type == "cpu":
        return llvm_kernel.LLVM
    from dashtrain.kernels.triton_kernel import backend_for

    return backend_for(device) if device.type == TRITON_DEVICE else None


def numeric_array(value: Any) -> Any:
    """Convert a value to a NumPy array. Raise `Unmeasurable` if it does not hold numbers."""
    array = np.asarray(value)
    # The bfloat16 and float8 types of JAX and Keras have the kind "V", like a record but without fields.
    if array.dtype.kind not in "biufcV" or array.dtype.fields:
        raise Unmeasurable(f"a {type(value).__name__} is not an array of numbers")
    return array


def _summarize_on_host(
    array: Any, wanted: Wanted, implicit_zeros: int, convert: Callable[[Any], Block], fits_float32: bool
) -> Later[Summary]:
    """Use the compiled loops if they are loaded and float32 holds every value exactly, or else NumPy."""
    flat = flat_view(array)
    if flat is not None:
        array = flat

    def spans() -> Iterator[llvm_kernel.Span]:
        blocks: Iterable[Block] = map(convert, pieces(array, numpy_kernel.BLOCK))
        if flat is not None and array.dtype == np.float32 and array.flags.c_contiguous:
            blocks = [array]
        for block in blocks:  # This loop keeps the block alive while its span is read.
            yield llvm_kernel.span_of(block)

    can_compile = fits_float32 and not implicit_zeros
    if can_compile and (compiled := llvm_kernel.try_to_summarize(spans, math.prod(array.shape), wanted)):
        return compiled
    summary = numpy_kernel.summarize_array(array, wanted, implicit_zeros=implicit_zeros, convert=convert)
    return lambda: summary


def _summarize_on_device(device: Any, tensors: list[Any], wanted: Wanted) -> list[Later[Summary]]:
    from dashtrain.kernels import torch_kernel, triton_kernel

    backend = triton_kernel.backend_for(device)
    if loops := backend.get():
        try:
            return triton_kernel.summarize_tensors(loops, tensors, wanted)
        except Exception as error:
            backend.fail(error)
    return [torch_kernel.summarize_tensor(tensor, wanted) for tensor in tensors]
