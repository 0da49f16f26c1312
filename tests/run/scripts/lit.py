"""Lightning starts the second rank itself, and rebuilds the loaders."""

import lightning
import torch
from common import Learner, Rows
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.learner = Learner()
        self.model = self.learner.model

    def training_step(self, batch, _):
        return self.learner.loss(batch)

    def validation_step(self, batch, _):
        self.learner.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(Rows(32), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(33, first=32), 4)


if __name__ == "__main__":
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    lightning.Trainer(max_epochs=2, **options).fit(Model())
