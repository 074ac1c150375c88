"""Walking over an operator's arguments. Every kernel does, and pytree would take far longer."""

from torch import Tensor


def mapped(change, value):
    if isinstance(value, list | tuple):
        return [mapped(change, item) for item in value]
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value)


def tensors_in(value):
    found = []
    mapped(lambda leaf: found.append(leaf) if isinstance(leaf, Tensor) else None, value)
    return found
