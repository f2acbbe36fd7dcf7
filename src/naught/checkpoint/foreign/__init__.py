"""Reads the checkpoints of DeepSpeed and of torch.distributed.checkpoint as if they were naught's.

`deepspeed` and `dcp` parse a folder into a `Saved`, whose tensors stay in their files. `reader` shows that as a
manifest, `matching` fits the manifest to a live model, and `conversion` writes it out. See docs/importing.md.
"""
