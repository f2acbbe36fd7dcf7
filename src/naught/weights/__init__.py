"""Deferred initialization: weights are materialized tile by tile, from recorded operators or from files."""

from naught.weights.deferral import deferred, made_real, settle
from naught.weights.pretrained import from_pretrained
from naught.weights.source import Source, address_of, fingerprint, source_of

__all__ = ["Source", "address_of", "deferred", "fingerprint", "from_pretrained", "made_real", "settle", "source_of"]
