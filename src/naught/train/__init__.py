"""`naught train`: a language-model trainer written on the public API. Nothing in this package is public itself.

`prepare` checks the options and tokenizes the data in one process, `launch` starts the ranks, and each `rank`
runs `loop`. This file, `options` and `data.files` import no torch, so that help and the commonest errors come at once.
"""
