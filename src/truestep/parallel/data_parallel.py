"""Data parallelism: every rank holds the whole network, and DDP reduces the gradients."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truestep._support.checks import check_choice, check_count, check_flag, check_number
from truestep.counting.parts import Weight
from truestep.errors import InputError
from truestep.model.network import NetworkWithLoss
from truestep.optim.gradients import Gradients
from truestep.optim.masters import Masters
from truestep.parallel.batchnorm import SynchronisedBatchNorm
from truestep.parallel.buckets import BucketReducer
from truestep.parallel.communicators import Communicators
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Ranks
from truestep.parallel.small_sums import SumsAmongGradients
from truestep.parallel.unused import (
    ParameterUsage,
    idle_everywhere,
    reached_from,
    with_zero_gradients,
)
from truestep.state.buffers import Buffers

_WIRE_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataParallel:
    """A strategy in which each rank holds the whole network, and gradients are all-reduced.

    PyTorch's DDP reduces the gradients once a step, during the step's last backward pass.

    Args:
        reduction: "mean" gives the gradient of the step's mean loss. "sum" gives that gradient
            times the number of ranks, which is MindSpore's `gradients_mean=False`.
        bucket_mb: How many MiB of gradients one all-reduce carries.
        fuse: False gives each tensor a separate all-reduce.
        split_indices: Rising indices before which the list of trainable parameters is cut. Each
            piece gets one all-reduce, and `bucket_mb` plays no part.
        communicators: The number of process groups that the all-reduces take turns on. On GPUs each
            all-reduce waits for the one before, so more than 1 gains nothing there.
        gradient_as_bucket_view: Keep the gradients in DDP's buckets, which saves a copy of them.
        wire_dtype: "float16" or "bfloat16" sends gradients in that dtype, which halves the bytes.
        sync_batchnorm: Have BatchNorm use the statistics of all ranks' batches. It works on CPUs
            too, and replaces no layer.
    """

    reduction: str = "mean"
    bucket_mb: float = 25
    fuse: bool = True
    split_indices: Sequence[int] | None = None
    communicators: int = 1
    gradient_as_bucket_view: bool = True
    wire_dtype: str | None = None
    sync_batchnorm: bool = False

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ("mean", "sum"))
        check_number("bucket_mb", self.bucket_mb, above=0)
        check_count("communicators", self.communicators)
        for flag in ("fuse", "gradient_as_bucket_view", "sync_batchnorm"):
            check_flag(flag, getattr(self, flag))
        if self.wire_dtype is not None:
            check_choice("wire_dtype", self.wire_dtype, _WIRE_DTYPES)
        if self.split_indices is not None:
            indices = [check_count("Each of split_indices", i) for i in self.split_indices]
            if indices != sorted(set(indices)):
                raise InputError(f"split_indices must rise, got {self.split_indices!r}.")
            if not self.fuse:
                raise InputError("fuse=False contradicts split_indices. Leave one of them out.")


class DataParallelEngine(Engine):
    """The implementation of `DataParallel`, which runs each forward and backward through DDP."""

    needs_a_pass = True

    def __init__(
        self, ranks: Ranks, model: NetworkWithLoss, settings: DataParallel, masters: Masters
    ) -> None:
        super().__init__(ranks, model)
        self._settings, self._usage = settings, ParameterUsage(masters.of)
        self._zero = torch.zeros(1, dtype=ranks.device.widest, device=ranks.device.location)
        self.needs_equal_passes = settings.sync_batchnorm or any(
            isinstance(module, nn.SyncBatchNorm) for module in model.modules()
        )
        trainable = sum(p.requires_grad for p in model.parameters())
        if settings.split_indices and settings.split_indices[-1] >= trainable:
            raise InputError(
                f"split_indices must be below {trainable}, the number of trainable parameters, "
                f"got {settings.split_indices!r}."
            )
        self._communicators = Communicators(
            ranks, settings.communicators, amid_other_collectives=self.needs_equal_passes
        )

    def for_another_phase(self) -> Engine:
        return copy.copy(self)  # The copy builds a separate DDP, for that phase's parameters.

    def watch_trainable(self) -> None:
        settings = self._settings
        bucket_per_tensor = not settings.fuse or settings.split_indices is not None
        known = inspect.signature(DistributedDataParallel).parameters
        sync_buffers = (
            "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        )
        no_buffers: dict[str, Any] = {sync_buffers: False}
        self._ddp = DistributedDataParallel(
            _Caller(self.model),
            init_sync=False,
            bucket_cap_mb=2**-20 if bucket_per_tensor else settings.bucket_mb,  # type: ignore[arg-type]
            gradient_as_bucket_view=settings.gradient_as_bucket_view,
            **no_buffers,
        )
        self._trainable = [p for p in self.model.parameters() if p.requires_grad]
        self._buckets = BucketReducer(
            self.ranks,
            self._communicators,
            self._trainable,
            cuts=settings.split_indices,
            dtype=_WIRE_DTYPES.get((settings.wire_dtype or "").lower()),
            in_views=settings.gradient_as_bucket_view,
        )
        self._sum = SumsAmongGradients(self.ranks, self._buckets)
        self._ddp.register_comm_hook(self._buckets, BucketReducer.reduce)
        # DDP forms its buckets from the order of gradients in its first backward pass, and uses
        # them from the second on. Two empty passes settle this now. Otherwise the first step after
        # a resume would add in another order than an unbroken run does.
        for _ in range(2):
            self._reduce_without_a_batch()
        self._buckets.is_on = True
        self._views = {
            p: p.grad
            for p in self._trainable
            if settings.gradient_as_bucket_view and p.grad is not None and not p.grad.is_sparse
        }

    @torch.enable_grad()
    def _reduce_without_a_batch(self) -> None:
        """Make DDP all-reduce the present gradients, by a backward pass that adds zero to each."""
        zero = torch.zeros((), device=self.ranks.device.location)
        self._ddp(lambda: self._with_zero_gradients(zero, self._trainable)).backward()

    def _with_zero_gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        # DDP must get a sparse gradient from a sparse embedding, even one of zeros.
        layers = [m for m in self.model.modules() if getattr(m, "sparse", False) is True]
        return with_zero_gradients(loss, parameters, sparse={layer.weight for layer in layers})

    @contextlib.contextmanager
    def one_pass(self, *, last: bool, weightless: bool = False) -> Iterator[None]:
        self._last, self._is_deferred = last, False
        self._buckets.forget()  # An earlier pass may have raised.
        with contextlib.ExitStack() as stack:
            self._pass = stack
            if not last:
                stack.enter_context(self._ddp.no_sync())
                for parameter in (p for p in self._views if p.grad is None and p.requires_grad):
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._to_view))
            if self._settings.sync_batchnorm:
                stack.enter_context(SynchronisedBatchNorm(weightless))
            stack.enter_context(self.model.memory_format.matching_gradient_strides(self._trainable))
            yield
        if self._is_deferred:
            self._usage.note(p for p in self._trainable if p.grad is not None)
            self._reduce_without_a_batch()

    @torch.no_grad()
    def _to_view(self, parameter: Any) -> None:
        """Copy a parameter's new `.grad` into DDP's bucket, and make `.grad` a view of the bucket.

        DDP doesn't do this under `no_sync`, so accumulating would otherwise hold gradients twice.
        """
        if parameter.grad is not (view := self._views[parameter]):
            parameter.grad = view.copy_(parameter.grad)

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        return self._ddp(run, self._ready_to_reduce if self._last else None)

    def _ready_to_reduce(self, loss: Tensor) -> Tensor:
        """Return the loss, extended so that the backward pass reaches every trainable parameter.

        DDP needs each parameter's gradient exactly once in the step's last backward pass, so unused
        ones get zeros. Reentrant checkpointing hides which are used. Then the loss is returned
        unchanged, and the gradients are reduced in an extra pass afterwards.
        """
        reached, complete = reached_from(loss)
        if not complete:
            # Reentrant checkpointing may bring a gradient twice or never, so reduce afterwards.
            self._pass.enter_context(self._ddp.no_sync())
            self._is_deferred = True
            return loss
        unreached = [p for p in self._trainable if p not in reached]
        idle = {p for p in unreached if p.grad is None}
        self._usage.note((p for p in self._trainable if p not in idle) if idle else self._trainable)
        return self._with_zero_gradients(loss, unreached) if unreached else loss

    def without_gradient(self, loss: Tensor) -> Tensor:
        """Return a tensor to call `backward` on, for a batch that must add no gradient.

        It is a zero without a graph, except under synchronised BatchNorm. There it is `loss`
        itself, since this rank must join the collectives of the backward pass.
        """
        return loss if self.needs_equal_passes else super().without_gradient(loss)

    def gradient_factor(self, total_over_local: Weight) -> float:
        size = self.ranks.size
        return size * size if self._settings.reduction.lower() == "sum" else size

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        values = torch.cat([sums.view(-1), sum(buffers.finite_checks(), self._zero)])
        parameters = [p for p in gradients.candidates if p.requires_grad]
        idle = self._usage.idle(parameters)
        values, idle_ranks = self._sum(values, idle, buffers, leader)
        gradients.drop(idle_everywhere(parameters, idle, idle_ranks, self.ranks.size))
        return values[:-1] if sums.ndim else values[0], [values[-1]]


class _Caller(nn.Module):
    """A module for DDP to wrap, which has the model's parameters and runs any function."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Callable[[], Tensor], then: Any = None) -> Tensor:
        return run() if then is None else then(run())
