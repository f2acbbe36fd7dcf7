"""Less memory for activations: activation checkpointing, its offload, and a chunked cross-entropy loss."""
