"""Several commands in one set of ranks, which then pay for their imports once."""

from support.command import truestep


def run_all(*commands):
    for command in commands:
        truestep(*command)
