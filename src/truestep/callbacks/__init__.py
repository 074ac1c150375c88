"""Checkpoints, early stopping, progress and logs."""
