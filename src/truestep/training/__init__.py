"""The trainer, its factory, and the loop over epochs and evaluations."""
