"""The trainer, the assembly of its parts, and the loop over epochs and evaluations."""
