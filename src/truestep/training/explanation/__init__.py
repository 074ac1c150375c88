"""Finds the samples and layers that contribute most to a step's loss and gradient."""
