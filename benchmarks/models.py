"""The networks that are measured."""

from typing import Any

import torch
from torch import nn


def gpt2_small(device: str = "cpu") -> Any:
    """Newly initialized, with the gradients of one batch."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model: nn.Module = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    ids = torch.randint(50_257, (2, 32), device=device)
    model.to(device)(input_ids=ids, labels=ids).loss.backward()
    return model


def job(name: str) -> tuple[nn.Module, torch.Tensor]:
    """A classifier into ten classes, and a batch for it."""
    torch.manual_seed(0)
    if name == "tiny MLP":
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(32, 64)
    if name == "CNN":
        blocks = [
            (nn.Conv2d(size, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for size in (3, 32, 32, 32)
        ]
        layers = [layer for block in blocks for layer in block]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)), torch.randn(
            16, 3, 16, 16
        )
    block = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(block, 4), nn.Flatten(), nn.Linear(64 * 256, 10)), torch.randn(
        8, 64, 256
    )
