"""A program for Lightning's Trainer, with the strategy that its second argument names, or that config's."""

import sys

import lightning
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
data, model = torch.randn(16, 7), Regression()
strategy = DeepSpeedStrategy(config=sys.argv[2]) if sys.argv[2].endswith(".json") else sys.argv[2]
quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
trainer = lightning.Trainer(strategy=strategy, max_epochs=1, use_distributed_sampler=False, **quiet)
share = data[trainer.global_rank :: trainer.world_size]
trainer.fit(model, torch.utils.data.DataLoader(share, batch_size=4 // trainer.world_size))
trainer.save_checkpoint(sys.argv[1])
