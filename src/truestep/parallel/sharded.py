"""Parameters, gradients, optimizer state and EMA split over the ranks, by `fully_shard`."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.checks import check_count
from truestep._support.private import is_sharded
from truestep._support.tree import map_tensors, tensors_in
from truestep.errors import InputError
from truestep.model.buffers import Buffers
from truestep.model.network import NetworkWithLoss
from truestep.model.objectives.base import Weight
from truestep.optim.gradients import Gradients
from truestep.optim.masters import Masters, rebind
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Ranks
from truestep.parallel.small_sums import sum_with_buffers
from truestep.parallel.unused import ParameterUsage, idle_everywhere, reached_from


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharded:
    """Each rank holds a slice of every parameter, of its optimizer state and of its average.

    The network's parameters become DTensors, and the optimizer is pointed at them.

    Args:
        block_parameters: A member of a `Sequential` or `ModuleList` with at least this many
            parameters is gathered only while it runs, so every rank must run it in every pass.
            The rest of the network is gathered as one.
    """

    block_parameters: int = 1_000_000

    def __post_init__(self) -> None:
        check_count("block_parameters", self.block_parameters)


class ShardedEngine(Engine):
    """Runs `Sharded`. Every pass gathers and reduces, so all ranks need as many."""

    needs_a_pass = needs_equal_passes = gathers_in_forward = True

    def __init__(
        self, ranks: Ranks, model: NetworkWithLoss, settings: Sharded, masters: Masters
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

        super().__init__(ranks, model)
        network, optimizers = model.network, masters.optimizers
        self._mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        if not isinstance(network, FSDPModule):
            before = dict(network.named_parameters())
            scalars = {p for p in before.values() if p.ndim == 0}
            for p in before.values():
                p.data = p.data.to(ranks.device.location) if p in scalars else p.data.contiguous()
            for block in (*_blocks(network, settings.block_parameters), network):
                fully_shard(
                    block, mesh=self._mesh, reshard_after_forward=True, ignored_params=scalars
                )
            rebind(optimizers, {before[name]: p for name, p in network.named_parameters()})
            for optimizer in optimizers:
                for parameter, state in optimizer.state.items():
                    state.update({k: self.place(v, parameter) for k, v in state.items()})

        # The whole parameters exist only during a pass, in the places of the sharded ones.
        self._sharded = dict(model.named_parameters())
        self._whole: dict[str, Tensor] = {}
        self._usage = ParameterUsage(masters.of)
        self._blocks: dict[Any, str] = {
            m: path for path, m in model.named_modules() if isinstance(m, FSDPModule)
        }

        # The root's parameters are gathered around its `forward`, or around a registered method.
        vars(network)["_truestep_call"] = lambda function: function()
        register_fsdp_forward_method(network, "_truestep_call")
        self._as_root, model.enclose = vars(network).pop("_truestep_call"), self._enclose
        self._is_gathered, self._pass_hooks = False, contextlib.ExitStack()

    def _enclose(self, function: Callable[[], Any]) -> Any:
        """Run code that may call any part of the network, as one forward pass of the root."""
        if self._is_gathered:
            return function()
        network, results = self.model.network, []

        def run() -> list[Tensor]:
            self._note_whole(network, ())
            with private.without_sharding_hooks([network]):
                # `fully_shard` warns of a view, since a write to one would lose its hook.
                results.append(
                    map_tensors(lambda t: t.clone() if t.requires_grad else t, function())
                )
            return tensors_in(results)

        self._as_root(run)
        return results[0]

    def without_gradient(self, loss: Tensor) -> Tensor:
        """The backward pass holds collectives, so it is run, and its gradients are replaced."""
        for name, parameter in self._sharded.items():
            if (whole := self._whole.get(name, parameter)).requires_grad:
                self._pass_hooks.enter_context(whole.register_hook(torch.zeros_like))
        return loss

    def one_pass(self, *, last: bool, weightless: bool = False) -> contextlib.ExitStack:
        return self._pass_hooks

    def abandon_pass(self) -> None:
        if not self._is_gathered:
            with contextlib.suppress(AttributeError):  # Older versions of PyTorch lack it.
                self.model.network.reset_iter_state()  # type: ignore[operator]
            for block in self._blocks:
                block.reshard()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if self._is_gathered:
            yield
            return
        self._as_root(list)  # The first pass of `fully_shard` sets it up, and must be the root's.
        self._gather(True)
        try:
            with private.without_sharding_hooks(self._blocks):
                yield
        finally:
            self._gather(False)

    def _gather(self, gathered: bool) -> None:
        for block in self._blocks:
            block.unshard() if gathered else block.reshard()
        self._is_gathered, self.gathers_in_forward = gathered, not gathered

    @contextlib.contextmanager
    def regathering(self) -> Iterator[None]:
        if self._is_gathered:
            raise InputError(
                "Under Sharded the weights can't change inside trainer.evaluating(). Call the "
                "network itself there, or call this outside the block."
            )
        yield

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        hooks = [block.register_forward_pre_hook(self._note_whole) for block in self._blocks]
        try:
            loss = run()
        finally:
            for hook in hooks:
                hook.remove()
        # `fully_shard` reduces the gradients that exist, so all ranks must have the same ones.
        reached, _ = reached_from(loss)
        for name, parameter in self._sharded.items():
            whole = self._whole.get(name, parameter)
            if whole in reached:
                self._usage.note([parameter])
            elif whole.requires_grad and whole is not parameter:
                whole.grad = whole.new_zeros(whole.shape)
        self._whole.clear()
        return loss

    def _note_whole(self, block: nn.Module, args: Any) -> None:
        for name, parameter in block.named_parameters(self._blocks[block]):
            if not is_sharded(parameter) and torch.is_grad_enabled():
                self._whole[name] = parameter

    def gradient_factor(self, total_over_own: Weight) -> float:
        return self.ranks.size

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        parameters = [p for p in gradients.candidates if p.requires_grad]
        # Scalars and the loss's own parameters stay whole, and their gradients travel here.
        whole = [p for p in parameters if not is_sharded(p)]
        shards = Gradients([p for p in parameters if is_sharded(p)], None, sums.device)
        idle = self._usage.idle(parameters)
        values = [
            sums,
            sum(buffers.collect(), sums.new_zeros(())),
            torch.tensor(idle).to(sums.device, non_blocking=True),
            shards.local_norms().square(),
            *(torch.zeros_like(p) if p.grad is None else p.grad / self.ranks.size for p in whole),
        ]
        summed = sum_with_buffers(self.ranks, values, buffers, leader)
        sums, finite_check, idle_ranks, squares, *whole_sums = summed

        norms = dict(zip(shards.parameters, squares.sqrt().unbind(), strict=True))
        for parameter, total in zip(whole, whole_sums, strict=True):
            parameter.grad = total.to(parameter.dtype)
            norms[parameter] = torch.linalg.vector_norm(total)
        # Reentrant checkpointing hides a parameter's use, but not its gradient.
        unused = idle_everywhere(parameters, idle, idle_ranks, self.ranks.size)
        gradients.drop([p for p in unused if not norms.get(p, 0)])
        gradients.assume_shards(norms, self.ranks.sum_)
        return sums, [finite_check]

    def place(self, value: Any, like: Tensor | None) -> Any:
        from torch.distributed.tensor import DTensor, Shard

        if isinstance(value, DTensor):
            return value
        in_pieces = hasattr(value, "rows")
        if (
            like is None
            or not is_sharded(like)
            or not (in_pieces or getattr(value, "shape", None) == like.shape)
        ):
            return super().place(value, like)
        length = -(-value.shape[0] // self.ranks.size)
        start, end = self.ranks.rank * length, (self.ranks.rank + 1) * length
        rows = value.rows(start, end) if in_pieces else value[start:end]
        return DTensor.from_local(
            rows.to(self.ranks.device.location, copy=True, memory_format=torch.contiguous_format),
            self._mesh,
            [Shard(0)],
            shape=torch.Size(value.shape),
            stride=torch.empty(value.shape, device="meta").stride(),
        )


def _blocks(network: nn.Module, least: int) -> list[nn.Module]:
    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            own = uses(child)
            if (
                isinstance(module, nn.Sequential | nn.ModuleList)
                and not isinstance(child, nn.ModuleList | nn.ModuleDict)
                and sum(p.numel() for p in own) >= least
                and all(count == everywhere[p] for p, count in own.items())  # None is tied outside.
            ):
                yield child
            else:
                yield from search(child)

    everywhere = uses(network)
    return list(search(network))
