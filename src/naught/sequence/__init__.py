"""Sequence parallelism: the ranks of a sequence group each compute on a part of the same sequences."""
