"""Tensor parallelism: the ranks of a tensor group each hold a tensor-parallel shard (tp_shard) of a layer."""
