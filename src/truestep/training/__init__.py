"""The trainer, the assembly of its components, and the loop over epochs and evaluations."""
