"""Memory for model states and offload: arenas, pools of reused buffers, and the stores of each tier."""
