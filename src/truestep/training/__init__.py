"""What users call: the factory, the trainer, and the loop of epochs and evaluations."""
