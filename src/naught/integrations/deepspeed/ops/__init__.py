"""`deepspeed.ops`: the optimizers that scripts build themselves. None needs a compiler."""

from naught.deepspeed_config.lion_lamb import Lamb as FusedLamb
from naught.deepspeed_config.lion_lamb import Lion as FusedLion
from naught.integrations.deepspeed.ops import adam

__all__ = ["FusedLamb", "FusedLion", "adam"]
