"""Predicts a run's memory and time, and searches for the fastest configuration that fits."""
