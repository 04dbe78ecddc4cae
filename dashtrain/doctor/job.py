"""The small training job on which the checks watch a model."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import dashtrain
from dashtrain.kernels.dispatch import fast_backend

_BATCH_SIZE = 16
_LENGTH = 16
_WIDTH = 64
_CLASSES = 4


class Network(nn.Module):
    """It has a convolution, batch norm, attention and dropout, which watching could each disturb."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv1d(_CLASSES, _WIDTH, 3, padding=1), nn.BatchNorm1d(_WIDTH), nn.ReLU()
        )
        self.block = nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, batch_first=True)
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, signals: Tensor) -> Tensor:
        logits: Tensor = self.head(self.block(self.stem(signals).transpose(1, 2)).mean(1))
        return logits


class Job:
    """A network with its optimizer. Every job starts from the same seed."""

    def __init__(self, device: str) -> None:
        torch.manual_seed(0)
        self.device = torch.device(device)
        self.model = Network().to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self._session: dashtrain.Session | None = None

    def watch(self, stats: dashtrain.StatsConfig | None = None) -> dashtrain.Session:
        """Open a session, with the fast kernel that a longer job would have."""
        if backend := fast_backend(self.device):
            backend.wait()
        self._session = dashtrain.watch(self.model, self.optimizer, stats=stats)
        return self._session

    def take_step(self) -> Tensor:
        """Train on one random batch, and return the loss. This does not wait for the device."""
        signals = torch.randn(_BATCH_SIZE, _CLASSES, _LENGTH, device=self.device)
        loss = cross_entropy(self.model(signals), signals.sum(2).argmax(1))
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        if self._session:
            self._session.log(loss=loss)
        return loss.detach()

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elif self.device.type == "mps":
            torch.mps.synchronize()
