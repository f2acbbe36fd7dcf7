"""Runs a Python program as the ranks of a job on this host, reports one cause of failure, and restarts it.

`supervisor.supervise` is the entry point, and `supervisor.Program` what a command tells it. `rank` is the side that
runs in each rank. Nothing here knows what the ranks compute.
"""
