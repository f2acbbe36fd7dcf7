"""The models that the command trains: the built-in GPT, and those of transformers."""
