"""naught under Lightning's Trainer and Fabric. docs/trainers.md describes it."""

from naught.errors import require
from naught.integrations.releases import check_release

check_release(require("lightning", "lightning", "naught.integrations.lightning"))

from naught.integrations.lightning.strategy import NaughtStrategy  # noqa: E402

__all__ = ["NaughtStrategy"]
