"""`naught run`: an unchanged program as the ranks of a job, with naught in the place of DeepSpeed.

`launch` starts the ranks, and `rank` runs the program in each. `huggingface` and `lightning` put naught's integrations
in the place of those libraries' own classes, as the program imports them. The folder `path` goes on the ranks'
`sys.path`, because libraries look for DeepSpeed by its package metadata.
"""
