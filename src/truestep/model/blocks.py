"""The parts of a network that can be handled one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn


def repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """The outermost members of a list of modules that have a sibling of their kind.

    A stage, which only holds such blocks, is not one itself. Nor is a single layer.
    """

    def search(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        kinds = Counter(map(type, module.children()))
        for child in module.children():
            is_stage = isinstance(child, nn.Sequential) and bool(list(search(child)))
            is_block = any(True for _ in child.children()) and _can_be_called(child)
            yield from (
                [child]
                if is_list and kinds[type(child)] > 1 and is_block and not is_stage
                else search(child)
            )

    return list(dict.fromkeys(search(network)))


def large_blocks(network: nn.Module, least: int) -> list[nn.Module]:
    """The outermost members of a list with at least that many parameters, none tied outside.

    None is inside a module whose class is in the network's `_no_split_modules`, as Hugging Face's
    models list them.
    """

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children() if type(module).__name__ not in unsplit else ():
            own = uses(child)
            if (
                isinstance(module, nn.Sequential | nn.ModuleList)
                and _can_be_called(child)
                and sum(p.numel() for p in own) >= least
                and all(count == everywhere[p] for p, count in own.items())
            ):
                yield child
            else:
                yield from search(child)

    everywhere, unsplit = uses(network), getattr(network, "_no_split_modules", None) or ()
    return list(dict.fromkeys(search(network)))


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
