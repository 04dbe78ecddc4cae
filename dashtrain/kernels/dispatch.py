"""Choosing the back end, so that a tensor is reduced where it lives."""

from typing import Any

import numpy as np

from dashtrain.errors import ArgumentError
from dashtrain.kernels.arrays import Later, is_torch
from dashtrain.kernels.numpy_kernel import as_block, summarize_array
from dashtrain.kernels.summary import Summary, Wanted


def summarize(tensor: Any, wanted: Wanted) -> Later[Summary]:
    """Measure a torch tensor, or anything that NumPy can read. The result holds no reference to it."""
    if not is_torch(tensor):
        summary = summarize_array(numeric_array(tensor), wanted)
        return lambda: summary

    from dashtrain.kernels import torch_kernel

    values, zeros = torch_kernel.stored_values(torch_kernel.local(tensor))
    if values.device.type != "cpu" and values.numel():
        return torch_kernel.summarize_tensor(values, wanted, implicit_zeros=zeros)
    if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16 or float8.
        summary = summarize_array(
            values, wanted, implicit_zeros=zeros, convert=lambda piece: as_block(piece.float().numpy())
        )
    else:
        summary = summarize_array(values.numpy(force=True), wanted, implicit_zeros=zeros)
    return lambda: summary


def numeric_array(value: Any) -> Any:
    array = np.asarray(value)
    # The bfloat16 and float8 types of JAX and Keras have the kind "V", like a record but without fields.
    if array.dtype.kind not in "biufcV" or array.dtype.fields:
        raise ArgumentError(f"a {type(value).__name__} is not an array of numbers")
    return array
