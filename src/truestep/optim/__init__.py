"""Optimizers and parameter groups."""

from truestep.optim.adam import AdamWeightDecay, MindSporeAdam
from truestep.optim.groups import parameter_groups

__all__ = ["AdamWeightDecay", "MindSporeAdam", "parameter_groups"]
