"""Helpers that any other package of truestep may use, and that know nothing of training."""
