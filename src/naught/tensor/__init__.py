"""Tensor parallelism: the ranks of a tensor group each hold a piece of a layer."""
