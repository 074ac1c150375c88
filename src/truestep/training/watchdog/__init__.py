"""Saying where a job is stuck, and which rank is slow, from a thread beside the training."""
