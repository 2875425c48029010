"""Checkpoints, their loading, and a file per model family."""
