"""Where long-lived bytes lie: arenas, pools of reused buffers, and the stores of each tier."""
