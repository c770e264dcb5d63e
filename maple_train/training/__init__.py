"""Stages, the loop, parallelism, checkpoints, metrics and export."""
