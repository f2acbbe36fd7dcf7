"""Initial weights that come into being piece by piece: from a recorded initialization, or from files."""

from naught.weights.source import Source, settle, source_of

__all__ = ["Source", "settle", "source_of"]
