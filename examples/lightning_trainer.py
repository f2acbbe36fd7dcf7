"""Lightning's Trainer, sharded. Lightning starts the two ranks itself; torchrun works too.

python examples/lightning_trainer.py runs/lightning
"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import naught
from naught.integrations.lightning import NaughtStrategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:  # built here, the weights are never whole on any rank
            self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch, index):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.print(f"epoch {self.current_epoch}  loss {self.trainer.callback_metrics['loss']:.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


output = sys.argv[1] if len(sys.argv) > 1 else "runs/lightning"
torch.manual_seed(0)
x = torch.randn(1024, 16)
loader = DataLoader(TensorDataset(x, x[:, :4].sum(1, keepdim=True).tanh()), batch_size=32, shuffle=True)
model = Regression()
trainer = lightning.Trainer(
    strategy=NaughtStrategy(stage=3),
    devices=torch.cuda.device_count() or 2,
    max_epochs=3,
    gradient_clip_val=1.0,
    default_root_dir=output,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, loader)
naught.export(f"{output}/model", model)  # every rank makes the call
