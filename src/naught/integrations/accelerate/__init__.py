"""naught in a loop that was written for accelerate. docs/trainers.md describes it."""

from naught.errors import require

require("accelerate", "trainer", "naught.integrations.accelerate")

from naught.integrations.accelerate.accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
