"""Less memory for activations: recomputed units, their checkpoints, and a loss without the whole logits."""
