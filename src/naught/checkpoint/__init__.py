"""Checkpoints that load under any layout, and exports. docs/checkpoints.md describes both, and the format."""

from naught.checkpoint.export.writer import export_checkpoint
from naught.checkpoint.foreign.conversion import import_checkpoint
from naught.checkpoint.summary import Summary, inspect

__all__ = ["Summary", "export_checkpoint", "import_checkpoint", "inspect"]
