"""THOR, a second-order optimizer."""

from truestep.optim.thor.optimizer import THOR

__all__ = ["THOR"]
