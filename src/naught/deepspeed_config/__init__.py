"""Reads DeepSpeed configurations. Imports no torch until an optimizer or a scheduler is built.

settings = read("ds.json", Auto(lr=3e-4, micro_batch=4, precision="bf16"), ranks=8)
config = Config.from_deepspeed(settings)
optimizer = settings.optimizer.build(model.parameters())  # where the file has one; likewise the scheduler
scheduler = settings.scheduler.build(optimizer)
size, micro_batch, accumulation = settings.batch.over(8 // config.ranks_per_batch)
"""

from naught.deepspeed_config.batch import Batch
from naught.deepspeed_config.optimizer import Optimizer
from naught.deepspeed_config.reader import Auto, Conflict, Settings, read
from naught.deepspeed_config.scheduler import Scheduler
from naught.deepspeed_config.syntax import Source

__all__ = ["Auto", "Batch", "Conflict", "Optimizer", "Scheduler", "Settings", "Source", "read"]
