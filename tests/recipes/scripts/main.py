"""A regression under LightningCLI. Its features come in their own units, `spread` wide."""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI


class Regression(lightning.LightningModule):
    def __init__(self, spread: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.stem, self.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)

    def training_step(self, batch):
        x = self.stem(batch[0])
        x = x * (x * x).mean(-1, keepdim=True).rsqrt()
        loss = torch.nn.functional.mse_loss(self.head(x), batch[1])
        self.log("loss", loss)
        return loss

    def train_dataloader(self):
        x = torch.randn(32, 8)
        rows = torch.utils.data.TensorDataset(x * self.hparams.spread, 0.1 * x[:, :1])
        return torch.utils.data.DataLoader(rows, 8)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    LightningCLI(Regression, seed_everything_default=0)
