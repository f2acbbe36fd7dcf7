"""Tensors that stand for whole weights, gradients and optimizer state, and compute. See Note [Proxies]."""
