"""The `truestep` command. Its modules import PyTorch only when they run, so help is quick."""

from truestep.cli.app import main

__all__ = ["main"]
