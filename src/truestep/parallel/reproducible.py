"""The engine of `reproducible=True`, which gives a step the same bits on any number of ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.attempts import Applied
from truestep._support.generators import is_generator, seed_generator
from truestep._support.tensors import bytes_of, to_device
from truestep.devices.randomness import Seeds
from truestep.errors import InputError
from truestep.model.network import NetworkWithLoss
from truestep.optim.gradients import Gradients
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Ranks
from truestep.parallel.tree_sum import GradientTable, TreeSum, add_gradients, complete_over_ranks
from truestep.precision.levels import Precision
from truestep.state.buffers import Buffers
from truestep.state.saved import SavedUserState
from truestep.state.snapshot import Snapshot
from truestep.state.user_state import UserState
from truestep.state.walker import Kind

_PRIME = 2**24 - 3
"""The modulus of the gradients' checksum. A float32 holds any remainder exactly."""


class RanksFellBack(RuntimeError):
    """Raised on all ranks if only some have given up channels-last or autocast within a step."""


class ReproducibleEngine(Engine):
    """Runs a step as if each of its batches had a rank to itself, whichever rank really runs it.

    A batch's "place" is its index among the step's batches. Its random numbers follow from its
    place, and it starts from the buffers and other state that the step began with. The step keeps
    the state that its first batch leaves. Gradients and totals are added in an order that follows
    from the places alone.
    """

    needs_a_pass = True  # So that every rank learns what the passes change, and can undo it.

    def __init__(
        self,
        ranks: Ranks,
        model: NetworkWithLoss,
        precision: Precision,
        state: UserState,
        saved: SavedUserState,
    ) -> None:
        super().__init__(ranks, model)
        self._precision, self._state, self._saved = precision, state, saved
        self._parameters = list(model.parameters())
        self._tree: TreeSum[GradientTable] = TreeSum(0, add_gradients)
        self._generators: list[Any] = []
        self._changed_generators: list[Any] | None = None

    def watch_trainable(self) -> None:
        self._changed_generators = None

    def _find_generators(self) -> None:
        """Search for the user's generators again if a pass or a resume may have made one."""
        values = (place.get() for place in self._state.changes.places.values())
        if (changed := list(filter(is_generator, values))) != self._changed_generators:
            self._changed_generators, found = changed, self._state.walk().found
            self._generators = [each.value for each in found if each.kind is Kind.GENERATOR]

    def begin_passes(self, batches_by_rank: Sequence[int], before: Snapshot) -> None:
        self._batches_by_rank, self._before = batches_by_rank, before
        self._next_place = sum(batches_by_rank[: self.ranks.rank])
        self._seeds = Seeds(int(torch.randint(2**62, (), device="cpu")))
        self._find_generators()
        self._tree = TreeSum(sum(batches_by_rank), add_gradients)

    def abandon_pass(self) -> None:
        self._tree.subtrees.clear()

    @contextlib.contextmanager
    def for_batch(self, place: int) -> Iterator[None]:
        with self._state.rewound_to(self._before) if place else contextlib.nullcontext():
            self._seed(self._seeds, place)
            yield

    def begin_evaluation(self, seeds: Seeds) -> Callable[[int], None]:
        """Start each evaluated batch from the present state, which a quantiser may change."""
        self._find_generators()
        before = self._state.before_evaluation(with_buffers=True)

        def begin_batch(place: int) -> None:
            before.put_back()
            self._seed(seeds, place)

        return begin_batch

    def _seed(self, seeds: Seeds, place: int) -> None:
        """Seed the global generators, and those that the network or the loss holds.

        Every batch starts from the same state, so the latter would otherwise repeat their numbers.
        """
        seeds.apply(place, self.ranks.device)
        for number, generator in enumerate(self._generators):
            seed_generator(generator, Seeds(seeds[0], number)[place])

    @contextlib.contextmanager
    def one_pass(self, *, last: bool, weightless: bool = False) -> Iterator[None]:
        yield
        gradients = self._take_gradients()
        if not weightless:
            self._tree.push(range(self._next_place, self._next_place + 1), gradients)
            self._next_place += 1

    def end_passes(self) -> None:
        subtrees = [gradients for _, gradients in self._tree.subtrees]
        self._tree.subtrees.clear()
        del self._before  # It holds a copy of the user's state.
        for parameter, gradient in self._sum(subtrees).items():
            parameter.grad = gradient

    def _take_gradients(self) -> GradientTable:
        """Return the parameters' gradients, and set each `.grad` to None."""
        gradients: GradientTable = {p: p.grad for p in self._parameters if p.grad is not None}
        for parameter, gradient in gradients.items():
            parameter.grad = None
            if gradient.is_sparse:
                raise InputError("reproducible=True can't add sparse gradients. Use dense ones.")
        return gradients

    def _sum(self, subtrees: list[GradientTable]) -> GradientTable:
        """Return the step's gradients, given the sums of the subtrees that this rank holds."""
        if self.ranks.size == 1:
            return subtrees[0] if subtrees else {}
        settings = [self.model.memory_format.tuned, self._precision.is_native]
        used = [any(p in subtree for subtree in subtrees) for p in self._parameters]
        tuned, native, *uses = zip(*self.ranks.start_gather([*settings, *used])(), strict=True)
        if len(set(zip(tuned, native, strict=True))) > 1:
            self._least_common = all(tuned), all(native)
            raise RanksFellBack(
                "Some ranks had to give up channels-last or autocast, and the step can't be run "
                "again on the others. Pass channels_last=False and amp_casting='rules'."
            )
        parameters = [p for p, by_rank in zip(self._parameters, uses, strict=True) if any(by_rank)]
        return complete_over_ranks(self.ranks, self._batches_by_rank, subtrees, parameters)

    def remedy(self, error: Exception) -> Applied | None:
        """Adopt another rank's fallback, and run all of the step with it, as one process would."""
        if not isinstance(error, RanksFellBack):
            return None
        memory_format = self.model.memory_format
        memory_format.tuned, self._precision.is_native = self._least_common
        if not memory_format.tuned:
            memory_format.restore_weights()
        return Applied(lambda: None, lambda: None)

    def share_state(self, buffers: Buffers, changed: Sequence[int], leader: int) -> None:
        """Give all ranks the state that the step's first batch has left on the rank `leader`.

        It also seeds the generators alike on all ranks, for what follows the passes.
        """
        if self.ranks.size > 1:
            with private.without_function_modes():
                self._copy_state_from(leader, buffers)
        self._find_generators()
        self._seed(self._seeds, sum(self._batches_by_rank))

    def _copy_state_from(self, leader: int, buffers: Buffers) -> None:
        is_leader = self.ranks.rank == leader
        message = (self._saved.left_by_passes(), buffers.small_values()) if is_leader else None
        attributes, values = self.ranks.share(to_device(message, torch.device("cpu")), leader)
        if not is_leader:
            self._saved.adopt(attributes)
            buffers.set_small_values(values)

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Add up `sums`, a table with a row for each batch, of which this rank filled its own."""
        self.ranks.sum_(sums)
        return sums.sum(0), buffers.finite_checks()

    def checksum(self, gradients: Gradients, zero: Tensor) -> Tensor:
        """Return a number from 1 to 2^24 that changes if any one bit of the gradients does."""
        sums = [_sum_of_bits(tensor) for tensor in gradients.tensors]
        return zero + (torch.stack(sums).sum() % _PRIME + 1 if sums else 1)


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor's values, read as integers. It wraps around, in any order."""
    dtype = torch.int16 if tensor.element_size() == 2 else torch.int32
    in_memory = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return bytes_of(in_memory).view(dtype).sum(dtype=dtype).int()
