"""The job to plan for: the arguments of `create_trainer`, with the same checks."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Muon, Optimizer

from truestep._support import private
from truestep._support.samples import count_samples, has_clear_length
from truestep.errors import InputError
from truestep.model.memory_format import MemoryFormat
from truestep.model.modes import Modes, set_mode
from truestep.model.network import NetworkWithLoss
from truestep.model.objectives.causal_head import CannotChunk, ChunkedHead
from truestep.model.objectives.causal_lm import CausalLM
from truestep.model.objectives.choice import as_objective
from truestep.model.recomputation import Recomputation, Recomputed, recomputed_modules
from truestep.optim.ema import resolve_ema
from truestep.optim.fused import is_fusable
from truestep.optim.update import held_groups, held_parameters
from truestep.options import Options
from truestep.parallel.sharded import Sharded
from truestep.parallel.sharding import plan_shards
from truestep.parallel.split_plan import SplitSearch
from truestep.planning.target import target_device
from truestep.precision.levels import Precision
from truestep.state.user_state import UserState
from truestep.training.phases import resolve_phases


class Job:
    """A network with its loss, optimizers, batch and options, and the facts that estimates need.

    Attributes:
        batch_size: The number of samples in `batch`.
        samples: The number of samples in a step, over all ranks.
        weight_copies: How many copies of the trainable weights the EMA and the objectives keep.
        moments: For each parameter that an optimizer holds, how many tensors of the parameter's
            size the optimizer's state has.
        unfused: The parameters whose optimizer makes temporary tensors in an update.
        blocks: For each submodule that `Sharded` would gather as a unit, its parameters.
        root: The sharded parameters outside those submodules, which stay gathered for the whole
            pass.
        never_sharded: The parameters that `Sharded` leaves whole, such as those of the loss.
        notes: A sentence for each assumption that had to be made.
    """

    def __init__(
        self,
        network: Any,
        loss: Any,
        optimizer: Any,
        batch: Any,
        options: Options,
        *,
        ranks: int,
        batch_size: int | None,
        smaller_batches: bool,
    ) -> None:
        _check_network(network)
        self.network, self.batch, self.notes = network, batch, list[str]()
        if optimizer is None and not isinstance(loss, Mapping):
            owners = nn.ModuleList([network, *as_objective(loss).modules()])
            optimizer = AdamW(owners.parameters())
            self.notes.append("The optimizer is taken to be AdamW. optimizer= names another.")
        phases, self._loss_module = resolve_phases(network, loss, optimizer)
        self.phases = [
            dataclasses.replace(phase, objective=self._prepared(phase.objective))
            for phase in phases
        ]
        self.device = target_device(options.device)
        self.precision = Precision(
            network,
            self.device,
            level=options.amp_level,
            dtype=options.amp_dtype,
            white_list=options.amp_white_list,
            black_list=options.amp_black_list,
            cast_list=options.amp_cast_list,
            keep_batchnorm_fp32=options.keep_batchnorm_fp32,
            casting=options.amp_casting if self.device.is_host else "rules",
        )
        roots = [network] if self._loss_module is None else [network, self._loss_module]
        self.modules = nn.ModuleList(roots)
        self.parameters: list[Tensor] = list(self.modules.parameters())
        self._note_blocks()
        has_ema = resolve_ema(options.ema, options.ema_decay) is not None
        self.weight_copies = has_ema + sum(phase.objective.weight_copies for phase in phases)

        self.moments: dict[Tensor, int] = {}
        self.unfused: set[Tensor] = set()
        for each in (optimizer for phase in phases for optimizer in phase.optimizers):
            self._note_state(each)
        modes = Modes(roots, options.keep_eval, self.moments.keys())
        self._held_in_eval = modes.held()

        self.batch_size, self.can_shrink_batch = batch_size or count_samples(batch), smaller_batches
        if not self.batch_size:
            raise InputError("batch has no samples. Pass one of the loader's batches.")
        if smaller_batches and batch_size is None and not has_clear_length(batch):
            self.can_shrink_batch = False
            self.notes.append(
                "The batch's size was not varied, since it is unclear. batch_size= says it."
            )
        self.samples = options.samples_per_step or (
            self.batch_size * ranks * options.gradient_accumulation_steps
        )
        self.has_batch_statistics = any(
            isinstance(module, private.BatchNorm) and module not in self._held_in_eval
            for module in network.modules()
        )

    def _prepared(self, objective: Any) -> Any:
        """Return the objective to trace: `objective` itself, unless it is a `CausalLM`.

        That one's set-up needs real weights, so it is replaced by `_ChunkedCausalLM`, or by the
        model's own loss if the logits can't be computed in chunks.
        """
        if not isinstance(objective, CausalLM):
            return objective
        try:
            return _ChunkedCausalLM(self.network)
        except CannotChunk as reason:
            self.notes.append(f"CausalLM will hold all the logits, because {reason}.")
            return as_objective(None)

    def _note_state(self, optimizer: Optimizer) -> None:
        """Record in `moments` how many state tensors the optimizer keeps for each parameter.

        An unknown optimizer is assumed to keep as many as Adam. The parameters of one that can't be
        fused are added to `unfused`.
        """
        if type(optimizer) not in (SGD, Adam, AdamW, Muon):
            name = type(optimizer).__name__
            self.notes.append(f"{name} is taken to keep as much state as Adam does.")
        for group, held in zip(optimizer.param_groups, held_groups(optimizer), strict=True):
            if isinstance(optimizer, SGD | Muon):
                moments = int(isinstance(optimizer, Muon) or group["momentum"] > 0)
            else:
                moments = 2 + bool(group.get("amsgrad"))
            self.moments |= dict.fromkeys(held, moments)
        if not is_fusable(optimizer):
            self.unfused.update(held_parameters(optimizer))

    def _note_blocks(self) -> None:
        """Record which parameters `Sharded` would gather together, and which stay whole."""
        try:
            modules, whole = plan_shards(self.network, Sharded.block_parameters)
        except InputError as obstacle:
            self.notes.append(f"Sharding was not weighed. {obstacle}")
            modules, whole = [self.network], {name for name, _ in self.network.named_parameters()}
        left: set[Tensor] = {p for name, p in self.network.named_parameters() if name not in whole}
        self.can_shard, self.never_sharded = bool(left), set(self.parameters) - left
        self.blocks: list[list[Tensor]] = [
            [p for p in block.parameters() if p in left] for block in modules[:-1]
        ]
        self.root = list(left.difference(*self.blocks))

    @functools.cached_property
    def split_search(self) -> SplitSearch:
        return SplitSearch(self.network)

    def runner(self) -> NetworkWithLoss:
        """Return the network with its loss as a step runs them, but without compiling."""
        usual = MemoryFormat(
            self.network, False, self.device, self.precision.dtype, can_retry=False
        )
        return NetworkWithLoss(
            self.network, self._loss_module, self.precision, usual, compiled=False
        )

    def recomputation(self, option: Recomputed) -> Recomputation:
        """Return the `Recomputation` that applies the `activation_checkpointing` value `option`.

        Unlike the trainer's, it restores no Python state of the user's before it recomputes.
        """
        blocks = recomputed_modules(self.network, option)
        return Recomputation(blocks, UserState([]), self.device, lambda forward: forward)

    def enter_training(self) -> None:
        """Put the modules in train mode, except those that the trainer would keep in eval mode."""
        set_mode(self.modules, True)
        for module in self._held_in_eval:
            module.training = False


class _ChunkedCausalLM(CausalLM):
    """A `CausalLM` to trace, which skips the set-up that runs the model's own loss.

    That run would need real weights, and the planner may have none.
    """

    def __init__(self, network: nn.Module) -> None:
        self._head = ChunkedHead(network)


def _check_network(network: Any) -> None:
    if not isinstance(network, nn.Module):
        raise TypeError(f"network must be a torch.nn.Module, got {network!r}.")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise InputError("network has lazy layers without a size yet. Call it on one batch first.")
    if any(map(private.is_sharded, network.parameters())):
        raise InputError(
            "network is already divided among ranks. Plan before create_trainer, or for a copy "
            "that is built on the meta device."
        )
