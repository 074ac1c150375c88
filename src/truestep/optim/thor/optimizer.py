"""THOR, a second-order optimizer (Chen et al., AAAI 2021), for any unmodified network."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

from truestep._support import private, shards
from truestep._support.checks import check_count, check_number
from truestep._support.private import is_sharded
from truestep._support.tensors import all_dense_fp32, with_strides_of
from truestep.errors import InputError
from truestep.migrations.checkpoints import migrate_thor_state
from truestep.optim.backup import WritesLast
from truestep.optim.thor.factors import Curvature, Shapes
from truestep.optim.thor.layers import BLOCK_SIZE, Layer, find_layers
from truestep.optim.thor.recorder import FactorRecorder, full_precision
from truestep.optim.thor.refresh import Refresh
from truestep.optim.thor.rules import Preconditioned, PublishedRule, RelativeRule


class THOR(Optimizer, WritesLast):
    """A second-order optimizer: momentum on gradients preconditioned by Kronecker factors.

    THOR (Chen et al., AAAI 2021) works on an unmodified network. The weight of an `nn.Linear`, a
    convolution, an `nn.Embedding` or a projection of `nn.MultiheadAttention` moves along

        (G + √(λ/P) I)⁻¹ ∇ (A + √(λ/P) I)⁻¹ / P

    A and G are the factors of the empirical Fisher matrix. A is the mean of a aᵀ over the layer's
    inputs, and G is the mean of δ δᵀ over the per-item gradients at its output. λ is the damping,
    and P is how often the weight is applied per item of the loss.

    By default that direction is scaled to the weight's norm, and other parameters follow RMSprop.
    Weight decay is added next, and then Nesterov's momentum applies. `kl_clip` selects the
    published update instead.

    A trainer calls `observe_batch` and `end_step`. A plain loop need not, as long as it goes
    backward from the unscaled mean over one batch for each `step()`.

    Args:
        network: The network, whose layers THOR watches through hooks.
        lr: The learning rate. By default it is the fraction of its norm by which a weight moves in
            a step, before momentum. Start from 0.01, and let a schedule take it to zero.
        momentum: The momentum factor, as in SGD.
        weight_decay: The multiple of each parameter that is added to its direction.
        params: The parameters or parameter groups to train, by default all of the network's. A
            group may set `lr`, `momentum` and `weight_decay`.
        damping: λ, or a function from the update number to λ, which is read at each refresh. A
            block that can't be inverted gets more. "auto" damps each factor in proportion to its
            mean eigenvalue, or is 0.003 under the published update.
        refresh_steps: The number of updates between refreshes, at which the factors are measured.
            The first update is a refresh.
        block_size: The largest size of the diagonal blocks that are kept of each factor, in fp32.
            "auto" is 128. But if the first step applies the network's weights at most 512 times on
            average, a factor wider than 128 gets blocks of 32, except under the published update.
        factor_decay: The share of a running factor that a refresh keeps. "auto" is n / (n + 8) at
            refresh n, up to 0.9, or 0.9 throughout under the published update.
        kl_clip: Anything but "auto" selects the published update, with plain momentum, and plain
            gradients for parameters without factors. A number shortens the directions V until lr²
            Σ⟨V, ∇⟩ is at most that number, and None leaves their length alone.
        invert_above: At a refresh, a layer keeps its inverses unless tr(P A⊗G + λI) has changed by
            at least this fraction since they were computed.
        freeze_below: A layer whose trace has changed by less than this fraction is never measured
            again. It must not exceed `invert_above`.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        momentum: float = 0.9,
        *,
        weight_decay: float = 0.0,
        params: ParamsT | None = None,
        damping: float | Callable[[int], float] | Literal["auto"] = "auto",
        refresh_steps: int = 10,
        block_size: int | Literal["auto"] = "auto",
        factor_decay: float | Literal["auto"] = "auto",
        kl_clip: float | Literal["auto"] | None = "auto",
        invert_above: float = 0.01,
        freeze_below: float = 0.0,
    ) -> None:
        if not isinstance(network, nn.Module):
            raise InputError(
                f"THOR watches layers, so it takes the network, got {type(network).__name__}. "
                "Write THOR(network, lr), and pass parameter groups as params=."
            )
        check_number("lr", lr, least=0)
        check_number("weight_decay", weight_decay, least=0)
        check_number("invert_above", invert_above, least=0)
        check_number("freeze_below", freeze_below, least=0)
        check_number("momentum", momentum, least=0, below=1)
        if factor_decay != "auto":
            check_number("factor_decay", factor_decay, least=0, below=1)
        check_count("refresh_steps", refresh_steps)
        if block_size != "auto":
            check_count("block_size", block_size)
        if kl_clip not in (None, "auto"):
            check_number("kl_clip", kl_clip, above=0)
        if freeze_below > invert_above:
            raise InputError(
                f"freeze_below must not exceed invert_above={invert_above}, got {freeze_below}."
            )
        self.damping = damping
        self.refresh_steps = refresh_steps
        self._block_size = block_size
        self.factor_decay = factor_decay
        self.kl_clip = kl_clip
        self.invert_above = invert_above
        self.freeze_below = freeze_below
        self._updates = 0
        self._current_damping()

        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(network.parameters() if params is None else params, defaults)
        positions = {
            p: (number, index)
            for number, group in enumerate(self.param_groups)
            for index, p in enumerate(group["params"])
        }
        self._layers = find_layers(network, positions)
        # Weights are found again by their position in `param_groups`, because a trainer may
        # replace them there with shards or fp32 master copies.
        self._group_and_index = {
            name: positions[layer.weight] for name, layer in self._layers.items()
        }
        self._curvatures: dict[str, Curvature] = {}
        self._recorder = FactorRecorder(network, self._layers)
        self._recorder.attach()
        self._in_plain_loop = True
        self._choose_watched_layers()

    @contextmanager
    def observe_batch(self, gradient_scale: Tensor | float) -> Iterator[None]:
        """Record the layers' inputs and gradients in the passes that run inside this context.

        Put it around one batch's forward and backward pass. Once it has been used, THOR records no
        other passes and leaves no hooks on the network.

        Args:
            gradient_scale: The loss that goes backward, divided by the sum of the items' losses.
                For a mean over n items it is 1 / n, times any loss scale.
        """
        self._leave_plain_loop()
        if not self._recorder.watched:
            yield
            return
        self._recorder.gradient_scale = gradient_scale
        self._recorder.attach()
        try:
            # Compiled code would not call hooks that were added after it was compiled.
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._recorder.detach()

    def end_step(
        self,
        applied: bool,
        sum_over_ranks: Callable[[Tensor], None] | None = None,
        items: Tensor | float | None = None,
    ) -> None:
        """Refresh the factors from this step's batches. Call it on every rank, before `step()`.

        Args:
            applied: False for a skipped step, whose recorded batches are discarded.
            sum_over_ranks: A function that all-reduces a tensor in place, or None in one process.
            items: How many items the step's mean loss covers, over all ranks. By default, the first
                dimension of each layer's input is counted.
        """
        self._leave_plain_loop()
        if applied and sum_over_ranks is not None:
            for name in sorted(self._recorder.watched):
                sum_over_ranks(self._recorder.sums_of(name).flat)
        if applied:
            self._refresh(items)
        self._recorder.clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss, if any.

        Args:
            closure: An optional function that computes the loss and its gradients again.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._refresh()
            preconditioned = self._precondition()
            updates = [
                (params, self._directions(params, preconditioned), self._velocities(params), group)
                for group in self.param_groups
                for params in shards.by_mesh(p for p in group["params"] if p.grad is not None)
            ]
            for update in updates:
                self._apply_momentum(*update)
        self._updates += 1
        self._choose_watched_layers()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and the inputs and gradients recorded for the next refresh.

        Args:
            set_to_none: Whether to set the gradients to None rather than to zero.
        """
        super().zero_grad(set_to_none)
        self._recorder.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return PyTorch's optimizer state, with the factors, the update count and `kl_clip`."""
        curvatures = {name: dict(vars(each)) for name, each in self._curvatures.items()}
        extra = {"updates": self._updates, "curvatures": curvatures, "kl_clip": self.kl_clip}
        return super().state_dict() | extra

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the optimizer from a saved state.

        A `kl_clip` of "auto" is replaced by the saved value, for which the rate was chosen.

        Args:
            state_dict: What `state_dict` returned, for the same network. Unless `block_size` is
                "auto", it must be the saved one.
        """
        if "curvatures" not in state_dict:
            raise InputError("This optimizer state has no factors, so THOR didn't save it.")
        saved = state_dict["curvatures"]
        curvatures = {name: Curvature(**copy.deepcopy(each)) for name, each in saved.items()}
        for name, each in curvatures.items():
            if name not in self._layers or not self._fits(self._layers[name], each.shapes):
                raise InputError(
                    f"THOR's saved factors of {name!r} don't fit. Use the network and the "
                    "block_size that they were saved with."
                )
        super().load_state_dict(state_dict)
        self._restore_mean_squares(state_dict)
        if self.kl_clip == "auto":
            self.kl_clip = migrate_thor_state(state_dict)["kl_clip"]
        self._updates, self._curvatures = state_dict["updates"], curvatures
        self._recorder.clear()
        self._choose_watched_layers()

    @property
    def _rule(self) -> RelativeRule | PublishedRule:
        return RelativeRule() if self.kl_clip == "auto" else PublishedRule(self.kl_clip)

    def _fits(self, layer: Layer, shapes: Shapes) -> bool:
        """Return whether saved factors of these shapes are for this layer and `block_size`."""
        sizes = [each[-1] if self._block_size == "auto" else self._block_size for each in shapes]
        return all(layer.factor_shapes(sizes[side])[side] == shapes[side] for side in (0, 1))

    def _restore_mean_squares(self, state_dict: dict[str, Any]) -> None:
        """Load RMSprop's mean squares again in their saved dtype.

        PyTorch has cast them to the parameters' dtype, but half precision can't hold them.
        """
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, p in zip(saved["params"], group["params"], strict=True):
                if (mean := state_dict["state"].get(index, {}).get("mean_square")) is not None:
                    self.state[p]["mean_square"] = mean.to(p.device, copy=True)

    def _leave_plain_loop(self) -> None:
        """Remove the permanent hooks, which only a loop without `observe_batch` needs."""
        if self._in_plain_loop:
            self._in_plain_loop = False
            self._recorder.detach()
            self._recorder.clear()

    def _choose_watched_layers(self) -> None:
        """Choose the layers whose inputs and gradients the next step records, to update factors.

        Every `refresh_steps` updates, that is each layer which `freeze_below` has not frozen. In
        other steps it is none.
        """
        watched = {}
        if self._updates % self.refresh_steps == 0:
            size = BLOCK_SIZE if self._block_size == "auto" else self._block_size
            for name, layer in self._layers.items():
                if (old := self._curvatures.get(name)) is None:
                    watched[name] = layer.factor_shapes(size)
                elif not old.frozen:
                    watched[name] = old.shapes
        self._recorder.watched = watched

    def _current_damping(self) -> float | None:
        """Return λ for this update, or None for a damping in proportion to each factor."""
        if self.damping == "auto":
            return self._rule.damping
        damping = self.damping(self._updates) if callable(self.damping) else self.damping
        return check_number("damping", damping, above=0)

    def _refresh(self, items: Tensor | float | None = None) -> None:
        """Average the recorded outer products into each layer's Kronecker factors, and clear them.

        `items` is how many items the step's mean loss covers. By default it is the layer's batch
        size.
        """
        if not self._recorder.sums:
            return
        if (decay := self.factor_decay) == "auto":
            decay = self._rule.factor_decay(self._updates // self.refresh_steps)
        refresh = Refresh(
            self._layers,
            self._curvatures,
            self._current_damping(),
            decay,
            self._block_size == "auto" and self._rule.narrows_blocks,
            self.invert_above,
            self.freeze_below,
        )
        self._curvatures = self._curvatures | refresh(self._recorder.sums, items)
        self._recorder.clear()

    def _precondition(self) -> dict[Tensor, list[Tensor | None]]:
        """Return the step's directions for each weight that has both factors and a gradient.

        A weight has a list with the direction of each of its parts, or None for a part without
        factors. Only a packed input projection has several parts, and their directions are whole.
        """
        rule, results = self._rule, []
        directions: dict[Tensor, list[Tensor | None]] = {}
        with full_precision():
            for name, (number, index) in self._group_and_index.items():
                group, layer = self.param_groups[number], self._layers[name]
                weight = part = group["params"][index]
                if weight.grad is None or name not in self._curvatures:
                    continue
                gradient = _as_full_tensor(weight.grad)
                if layer.parts > 1:
                    gradient = gradient.chunk(layer.parts)[layer.part]
                    part = shards.whole(weight).chunk(layer.parts)[layer.part]
                curvature = self._curvatures[name] = self._curvatures[name].to(gradient.device)
                whole = curvature.precondition(gradient)
                measure = rule.measure(whole, gradient, group["lr"])
                direction = _shard_like(part, whole)
                results.append(Preconditioned(direction, part, measure))
                directions.setdefault(weight, [None] * layer.parts)[layer.part] = direction
            rule.set_lengths(results)
        return directions

    def _directions(
        self, params: list[Any], preconditioned: dict[Tensor, list[Any]]
    ) -> list[Tensor]:
        """Return the update direction of each parameter. All must be on one device mesh.

        What has no Kronecker factors follows RMSprop, or the plain gradient with `kl_clip`.
        """
        parts = [preconditioned.pop(p, [None]) for p in params]
        lacking = [i for i, each in enumerate(parts) if any(part is None for part in each)]
        if lacking:
            gradients = [params[i].grad for i in lacking]
            gradients = [each.to_dense() if each.is_sparse else each for each in gradients]
            plain = self._rule.without_factors(gradients, [self.state[params[i]] for i in lacking])
            for i, direction in zip(lacking, plain, strict=True):
                if all(part is None for part in parts[i]):
                    parts[i] = [direction]
                else:
                    pairs = zip(parts[i], shards.whole(direction).chunk(len(parts[i])), strict=True)
                    parts[i] = [other if part is None else part for part, other in pairs]
        return [
            each[0] if len(each) == 1 else _shard_like(p, torch.cat(each))
            for p, each in zip(params, parts, strict=True)
        ]

    def _velocities(self, params: list[Tensor]) -> list[Tensor]:
        """Return the parameters' momentum buffers, laid out like them and starting at zero."""
        states = [self.state[p] for p in params]
        for p, state in zip(params, states, strict=True):
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(p)
            elif not is_sharded(p):
                state["momentum_buffer"] = with_strides_of(state["momentum_buffer"], p)
        return [state["momentum_buffer"] for state in states]

    def _apply_momentum(
        self,
        params: list[Tensor],
        directions: list[Tensor],
        velocities: list[Any],
        group: dict[str, Any],
    ) -> None:
        """Update `params` in place along `directions`, with weight decay and momentum."""
        # A trainer learns of writes from the version counters, which the fused kernel leaves alone.
        torch.autograd.graph.increment_version(params + velocities)
        options = {key: group[key] for key in ("weight_decay", "momentum")}
        options |= {"lr": float(group["lr"]), "nesterov": self._rule.nesterov}
        options |= {"dampening": 0.0, "maximize": False}
        if _has_fused_kernel(params + directions + velocities):
            directions = list(map(with_strides_of, directions, params))
            velocities = velocities if group["momentum"] else []
            private.fused_sgd_(params, directions, velocities, is_first_step=False, **options)
        else:
            sgd(params, directions, velocities, foreach=True, **options)


def _has_fused_kernel(tensors: list[Tensor]) -> bool:
    """Return whether fused SGD takes these tensors, which are all sharded or all whole."""
    first = tensors[0]
    return (
        (first.is_cpu or first.is_cuda)
        and not is_sharded(first)
        and all_dense_fp32(tensors)
        and len({each.device for each in tensors}) == 1
    )


def _as_full_tensor(gradient: Any) -> Tensor:
    """Return a sharded or sparse gradient as a whole, dense tensor."""
    if gradient.is_sparse:
        return gradient.to_dense()
    return shards.whole(gradient) if is_sharded(gradient) else gradient


def _shard_like(weight: Any, whole: Tensor) -> Tensor:
    """Return this rank's shard of `whole`, in the weight's dtype and memory format."""
    if is_sharded(weight):
        return shards.distributed_like(whole.to(weight.dtype), weight)
    if (whole.dtype, whole.stride()) == (weight.dtype, weight.stride()):
        return whole
    return torch.empty_like(weight).copy_(whole)
