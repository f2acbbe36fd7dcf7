"""The released import path of `naught.deepspeed_config`."""

from naught.deepspeed_config import Auto, Batch, Conflict, Optimizer, Scheduler, Settings, Source, read

__all__ = ["Auto", "Batch", "Conflict", "Optimizer", "Scheduler", "Settings", "Source", "read"]
