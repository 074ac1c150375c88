"""Applying `fully_shard` to a network, one block at a time."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.floats import HALVES
from truestep._support.private import is_sharded
from truestep._support.write_stamps import LARGE
from truestep.errors import InputError
from truestep.model.blocks import large_blocks


def plan_shards(network: nn.Module, block_parameters: int) -> tuple[list[nn.Module], set[str]]:
    """Return the modules to pass to `fully_shard`, and the names of parameters to leave unsharded.

    The modules are the repeated blocks with at least `block_parameters` parameters, and then the
    network itself. Left unsharded are scalars, and small trainable parameters whose dtype differs
    from that of the rest of their module.
    """
    blocks = [*large_blocks(network, block_parameters), network]
    names = {p: name for name, p in network.named_parameters()}
    whole = {name for p, name in names.items() if p.ndim == 0}
    for block in blocks:
        in_block = {p: names.pop(p) for p in block.parameters() if p in names}
        trained: dict[Tensor, str] = {
            p: name for p, name in in_block.items() if p.requires_grad and p.ndim
        }
        odd = _of_other_dtypes(trained)
        whole |= {trained.pop(p) for p in odd if p.numel() <= LARGE}
        require_one_dtype(trained)
    return blocks, whole


def require_one_dtype(trained: dict[Any, str]) -> None:
    """Raise an error if a block's trainable parameters, given with their names, differ in dtype."""
    for odd in _of_other_dtypes(trained):
        other = next(p for p in trained if p.dtype != odd.dtype)
        raise InputError(
            f"Sharded reduces a block's gradients together, but {trained[odd]} is {odd.dtype} and "
            f"{trained[other]} is {other.dtype}. Give them one dtype, or freeze one of them."
        )


def _of_other_dtypes(parameters: dict[Any, str]) -> list[Tensor]:
    """Return the parameters whose dtype is not the one that has the most elements among them."""
    sizes = Counter[torch.dtype]()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return [p for p in parameters if p.dtype != sizes.most_common(1)[0][0]]


def shard(
    network: nn.Module, blocks: list[nn.Module], whole: set[str], mesh: Any, device: torch.device
) -> None:
    """Apply `fully_shard` to each block, leaving out the parameters that are named in `whole`.

    Blocks are moved to `device` in turn, so it never holds more than one unsharded block.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    left = dict.fromkeys(network.parameters())
    ignored = {p for p in map(network.get_parameter, whole) if not is_sharded(p)}
    for block in blocks:
        in_block = [p for p in block.parameters() if p in left and p not in ignored]
        sources = {p: p.data for p in in_block if not is_sharded(p)}
        for parameter in sources:
            parameter.data = parameter.data.contiguous()
        trains_halves = any(p.requires_grad and p.dtype in HALVES for p in in_block)
        fully_shard(
            block,
            mesh=mesh,
            reshard_after_forward=True,
            ignored_params=ignored,
            mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32 if trains_halves else None),
        )
        # The optimizer still holds the old parameters, which `fully_shard` has moved to the device.
        for parameter, source in sources.items():
            parameter.data = source
    for parameter in ignored:
        parameter.data = parameter.data if parameter.is_meta else parameter.data.to(device)
