"""Lets a test run on the CPU, and again on CUDA if there is such a device."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a CUDA device.")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def moved(batches, device):
    for batch in batches:
        yield tuple(tensor.to(device) for tensor in batch)
