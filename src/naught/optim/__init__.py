"""Runs the user's own optimizer on this rank's share of the master weights."""
