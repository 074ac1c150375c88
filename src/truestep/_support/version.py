"""The version of truestep."""

__version__ = "0.2.0"
