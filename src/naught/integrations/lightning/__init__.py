"""naught under Lightning's Trainer and Fabric. docs/trainers.md describes it."""

from naught.errors import require

require("lightning", "lightning", "naught.integrations.lightning")

from naught.integrations.lightning.strategy import NaughtStrategy  # noqa: E402

__all__ = ["NaughtStrategy"]
