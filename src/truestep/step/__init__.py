"""The one training step, and the host's work around it."""
