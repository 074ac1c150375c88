"""The ranks as a grid: replicas of the network, shards of its state, and parts of its layers."""

import weakref
from typing import Any

import torch.distributed as dist

from truestep._support.process_groups import set_group_timeout
from truestep.parallel.ranks import Ranks

# By default group. Later trainers get the same mesh, since its groups hold sockets and threads.
_meshes: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def device_mesh(ranks: Ranks, **sizes: int) -> Any:
    """A `DeviceMesh` with these dimensions. Ranks are neighbours along the last."""
    from torch.distributed.device_mesh import init_device_mesh

    def make() -> Any:
        return init_device_mesh(ranks.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))

    if len(sizes) == 1:  # It has no group but the default one.
        return make()
    meshes = _meshes.setdefault(dist.group.WORLD, {})
    if (key := (ranks.device.type, *sizes.items())) not in meshes:
        meshes[key] = make()
    for group in meshes[key].get_all_groups():
        if group is not dist.group.WORLD:
            set_group_timeout(ranks.timeout, group)
    return meshes[key]
