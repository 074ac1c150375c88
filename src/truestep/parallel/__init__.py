"""Strategies for several ranks, on `torch.distributed`."""
