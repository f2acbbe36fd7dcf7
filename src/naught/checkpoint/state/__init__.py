"""The state of live models and optimizers in a checkpoint's terms: keys, global coordinates and random states."""
