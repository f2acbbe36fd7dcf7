"""`deepspeed.ops`: the optimizers that scripts build themselves. None needs a compiler."""

from naught.deepspeed_config.updates import Lamb as FusedLamb
from naught.deepspeed_config.updates import Lion as FusedLion
from naught.integrations.deepspeed.ops import adam

__all__ = ["FusedLamb", "FusedLion", "adam"]
