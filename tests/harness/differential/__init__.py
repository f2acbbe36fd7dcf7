"""The differential test: random models, `Config`s and programs of public calls, against one plain process.

`specs` has the models and configurations, `operations` the calls, `players` naught's and plain PyTorch's way to make
them, `cases` the generator and the comparison, and `shrinking` the search for the smallest case that still fails.
"""
