"""Evaluation and prediction, which leave no trace on training."""
