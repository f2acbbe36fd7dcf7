"""From the user's files to batches. Only `batches` imports torch.

`files` finds the files. `text`, `jsonfile`, `tables` and `datasets` read one format each, as a stream. `records` says
what a record means, and `chat` how a model sees a conversation. `reading` runs them all, once, into the folder
that `tokens` describes, and each rank maps that folder in `batches`.
"""
