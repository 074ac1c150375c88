"""Finds the blocks of a network that can be recomputed, sharded or initialised one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from truestep._support.forwards import has_forward


def repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """Return the network's repeated blocks, such as a transformer's layers or a ResNet's blocks.

    These are the outermost members of a `Sequential`, `ModuleList` or `ModuleDict` that have a
    sibling of the same class. A single layer is not a block. Nor is a stage, which is a
    `Sequential` that holds blocks.
    """

    def search(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        kinds = Counter(map(type, module.children()))
        for child in module.children():
            is_stage = isinstance(child, nn.Sequential) and bool(list(search(child)))
            is_block = any(True for _ in child.children()) and has_forward(child)
            yield from (
                [child]
                if is_list and kinds[type(child)] > 1 and is_block and not is_stage
                else search(child)
            )

    return list(dict.fromkeys(search(network)))


def large_blocks(network: nn.Module, least: int) -> list[nn.Module]:
    """Return the blocks of a network that each have at least `least` parameter elements.

    These are the outermost such members of a `Sequential` or `ModuleList`. A member is left out if
    one of its parameters is tied to a parameter outside it. The search doesn't enter a module whose
    class is in the network's `_no_split_modules`, which Hugging Face models define.
    """

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children() if type(module).__name__ not in unsplit else ():
            inside = uses(child)
            if (
                isinstance(module, nn.Sequential | nn.ModuleList)
                and has_forward(child)
                and sum(p.numel() for p in inside) >= least
                and all(count == everywhere[p] for p, count in inside.items())
            ):
                yield child
            else:
                yield from search(child)

    everywhere, unsplit = uses(network), getattr(network, "_no_split_modules", None) or ()
    return list(dict.fromkeys(search(network)))
