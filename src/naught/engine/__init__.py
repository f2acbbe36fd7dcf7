"""Puts the parts together: one engine for each call of `naught.shard`."""
