"""Lightning: one callback records the layers, the loss, the metrics and the hyperparameters."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from dashtrain.integrations.lightning import DashtrainCallback


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 64, rate: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams.rate)


pixels, labels = load_digits(return_X_y=True)
data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
training, validation = random_split(data, [0.8, 0.2])
trainer = lightning.Trainer(
    max_epochs=5, logger=False, enable_checkpointing=False, callbacks=[DashtrainCallback(name="lightning")]
)
trainer.fit(Classifier(), DataLoader(training, 32, shuffle=True), DataLoader(validation, 256))
