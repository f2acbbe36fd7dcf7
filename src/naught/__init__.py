"""ZeRO for PyTorch: train models too big for one device, with your own model, optimizer and loop."""

import importlib
from typing import TYPE_CHECKING, Any

from naught.config import Config, LossScale
from naught.errors import CheckpointError, ConfigError, NaughtError, NaughtWarning, RankError, UsageError

if TYPE_CHECKING:
    from naught.api import (
        backward,
        chunked_cross_entropy,
        clip_grad_norm_,
        close,
        data_rank,
        data_size,
        deferred,
        export,
        forward_backward,
        from_pretrained,
        full_grad,
        full_state_dict,
        gathered,
        load,
        named_weights,
        offload_states,
        reload_states,
        report,
        save,
        sequence_attention,
        shard,
        uneven,
    )
    from naught.planning.entry import plan

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Config",
    "ConfigError",
    "LossScale",
    "NaughtError",
    "NaughtWarning",
    "RankError",
    "UsageError",
    "backward",
    "chunked_cross_entropy",
    "clip_grad_norm_",
    "close",
    "data_rank",
    "data_size",
    "deferred",
    "export",
    "forward_backward",
    "from_pretrained",
    "full_grad",
    "full_state_dict",
    "gathered",
    "load",
    "named_weights",
    "offload_states",
    "plan",
    "reload_states",
    "report",
    "save",
    "sequence_attention",
    "shard",
    "uneven",
]


def __getattr__(name: str) -> Any:
    # The functions load on first use, because importing torch takes seconds that `naught --help` should not.
    if name in __all__:
        return getattr(importlib.import_module("naught.planning.entry" if name == "plan" else "naught.api"), name)
    raise AttributeError(f"module 'naught' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
