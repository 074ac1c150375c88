"""Runs the user's network and loss for a forward pass."""
