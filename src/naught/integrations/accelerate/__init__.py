"""naught in a loop that was written for accelerate. docs/trainers.md describes it."""

from naught.errors import require
from naught.integrations.releases import check_release

check_release(require("accelerate", "trainer", "naught.integrations.accelerate"))

from naught.integrations.accelerate.accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
