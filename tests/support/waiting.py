"""Waiting for a condition, so that a test doesn't depend on how busy the machine is."""

import time

import psutil

PATIENCE_SECONDS = 120
"""Only a failing test waits this long."""


def eventually(condition):
    """Return whether `condition()` has become true before the patience ran out."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def wait_until(condition):
    assert eventually(condition), f"The condition is still false after {PATIENCE_SECONDS} s."


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
