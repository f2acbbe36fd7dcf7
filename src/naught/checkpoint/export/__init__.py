"""Exports to safetensors files that transformers and peft load, from a live model or from a checkpoint."""
