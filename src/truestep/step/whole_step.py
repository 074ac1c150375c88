"""The passes of a loss that couples all the samples of a step (Gao et al., 2021, GradCache)."""

import contextlib
import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from truestep._support.samples import count_samples
from truestep._support.tensors import detached
from truestep.counting.parts import Weight
from truestep.devices.randomness import GeneratorStates, preserved
from truestep.errors import InputError
from truestep.model.objectives.figures import LoggedFigures
from truestep.parallel.ranks import Ranks
from truestep.state.snapshot import Snapshot
from truestep.step.passes import Passes
from truestep.step.plan import Pass, StepPlan
from truestep.step.totals import Totals, new_totals

Rows = tuple[Tensor, ...]
"""The tensors that `encode` returned for one batch, each with a row for each sample."""


class WholeStepPasses(Passes):
    """Passes that compute one loss over a whole step, while holding one batch's graph at a time.

    All batches but the last are encoded without gradients. The last is encoded with them, and its
    backward pass starts from the loss, which also gives the gradients of the earlier rows. Each
    earlier batch is then encoded again, and its backward pass starts from those gradients.
    """

    _replay_checked = False

    def __call__(self, plan: StepPlan, before: Snapshot) -> Totals:
        engine, device = self.engine, self.engine.ranks.device
        totals = new_totals(self.zero, engine.ranks, sum(plan.batches_by_rank))
        if not plan.passes:
            return totals
        *earlier, last = plan.passes
        # Each rank computes the whole loss, so a parameter that the loss uses directly gets the
        # full gradient on every rank. A row gets its gradient on one rank only, and so that is
        # multiplied by the number of ranks, which the all-reduce then divides by.
        ranks = float(engine.ranks.data.size)
        per_item = plan.items[0].share_of_item * engine.gradient_factor(ranks)

        states, rows = [], []
        for each in earlier:
            states.append(GeneratorStates(device))
            with torch.no_grad(), engine.one_pass(last=False, weightless=each.is_filler):
                encoded = self._encode(each, totals)
            rows.append(_as_leaves(encoded))

        def whole_loss() -> Tensor:
            local = [*rows, self._encode(last, totals)]
            scaled = [tuple(_with_gradient_times(ranks, t) for t in each) for each in local]
            self._factor = engine.gradient_factor(ranks) / ranks
            return self._loss(scaled, plan, totals, 1 / ranks)

        with (
            engine.one_pass(last=not earlier, weightless=last.is_filler),
            self._observed(last, per_item),
        ):
            self._backward(engine.forward(whole_loss))
        if earlier:
            with self.state.rewound_to(before), preserved(device):
                self._replay(earlier, states, rows, per_item)
        return totals

    def _loss(self, local: list[Rows], plan: StepPlan, totals: Totals, share: float) -> Tensor:
        """Return the loss of all ranks' rows, and add `share` of each of its terms to `totals`."""
        real = [rows for rows, each in zip(local, plan.passes, strict=True) if not each.is_filler]
        if real and plan.keeps_outputs:
            totals.outputs = detached(self.objective.prediction(real[-1]))
        with LoggedFigures() as logged:
            every = rows_of_step(self.engine.ranks.data, local)
            result = self.objective.score(self.model, every, None)
        for name, term in result.terms.items():
            totals.add_term(name, term, share)
        totals.add_logged(logged, 1, is_shared=True)
        self.names.announce(self.local_names(totals))
        return functools.reduce(torch.add, result.terms.values())

    def _total_over_local(self, plan: StepPlan) -> Weight:
        return float(self.engine.ranks.data.size)

    def _encode(self, each: Pass, totals: Totals | None) -> Rows:
        """Run the user's `encode` on a batch, and return its tensors, which have a row per sample.

        A filler, a pass that is run only to join collectives, gives empty slices that stay attached
        to its graph.
        """
        undone = self._undone() if each.is_filler else contextlib.nullcontext()
        with undone, LoggedFigures() as logged:
            rows = self.objective.forward(self.model, each.batch)
        if each.is_filler:
            return tuple(tensor[:0] for tensor in rows)
        require_a_row_for_each_sample(rows, each.batch, each.samples)
        if totals is not None:
            totals.add_logged(logged, each.samples)
        return rows

    def _replay(
        self, passes: list[Pass], states: list[GeneratorStates], rows: list[Rows], per_item: Weight
    ) -> None:
        """Encode the batches again, with gradients and the same random numbers, and run backward.

        Each backward pass starts from the gradients that the loss has left on the batch's `rows`.
        """
        engine = self.engine
        for number, (each, state, first) in enumerate(zip(passes, states, rows, strict=True), 1):
            state.restore()
            with (
                engine.for_batch(each.place),
                engine.one_pass(last=number == len(passes), weightless=each.is_filler),
                self._observed(each, per_item),
            ):
                self.precision.backward(engine.forward(functools.partial(self._again, each, first)))

    def _again(self, each: Pass, first: Rows) -> Tensor:
        """Encode a batch again, and return a scalar whose backward pass continues that of the loss.

        The scalar is the new rows' dot product with the gradients of `first`, the earlier encoding.
        """
        pairs = list(zip(self._encode(each, None), first, strict=True))
        if not self._replay_checked and not each.is_filler:
            self._replay_checked = True
            _warn_if_different(pairs)
        products = [(new * old.grad).sum() for new, old in pairs if old.grad is not None]
        total = sum(products, self.zero)
        return total if total.requires_grad else self.engine.without_gradient(total)


class ReproducibleWholeStepPasses(WholeStepPasses):
    """Passes for a loss over a whole step, in which no batch is treated as a rank's last.

    Every batch is encoded twice. The gradients of the parameters that the loss uses directly count
    as the first batch's.
    """

    def __call__(self, plan: StepPlan, before: Snapshot) -> Totals:
        engine, device = self.engine, self.engine.ranks.device
        totals = new_totals(self.zero, engine.ranks, sum(plan.batches_by_rank))
        if not plan.passes:
            return totals
        states, rows = [GeneratorStates(device)] * len(plan.passes), []
        for each in plan.passes:
            totals.begin_batch(each.place)
            with torch.no_grad(), engine.for_batch(each.place):
                rows.append(_as_leaves(self._encode(each, totals)))
        engine.share_state(self.buffers, (), plan.leader)  # The loss may read the state.
        is_first = plan.passes[0].place == 0
        totals.begin_batch(0 if is_first else -1)
        self._backward(self._loss(rows, plan, totals, 1.0))
        if not is_first:
            self.model.zero_grad()
        with self.state.rewound_to(before):
            self._replay(list(plan.passes), states, rows, plan.items[0].share_of_item)
        return totals

    def _total_over_local(self, plan: StepPlan) -> Weight:
        return 1.0


def _as_leaves(rows: Rows) -> Rows:
    return tuple(tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in rows)


def require_a_row_for_each_sample(rows: Rows, batch: object, samples: int) -> None:
    for tensor in rows:
        if len(tensor) != samples and len(tensor) != count_samples(batch):
            raise InputError(
                f"encode must return a row for each sample, but gave {len(tensor)} rows for a "
                f"batch of {samples}. Return several views of the samples as a tuple of tensors."
            )


def rows_of_step(ranks: Ranks, local: Sequence[Rows]) -> Rows:
    """Concatenate the encoded batches of all ranks, in the data's order.

    Only this rank's, `local`, keep their autograd graphs.
    """
    shapes = ranks.gather([[(len(t), t.shape[1:]) for t in rows] for rows in local])
    kinds = {tuple(shape for _, shape in rows) for batches in shapes for rows in batches}
    if len(kinds) > 1:
        first, second, *_ = sorted([tuple(map(tuple, kind)) for kind in kinds])
        raise InputError(
            f"encode must return rows of the same shapes for every batch, got {first} and {second}."
        )
    order = [(rank, number) for rank in range(ranks.size) for number in range(len(shapes[rank]))]
    if not ranks.is_reproducible:  # The ranks have taken the step's batches in turns.
        order.sort(key=lambda pair: pair[1])
    columns = []
    for column, like in enumerate(local[0]):
        lengths = [shapes[rank][number][column][0] for rank, number in order]
        mine = {
            i: local[number][column] for i, (rank, number) in enumerate(order) if rank == ranks.rank
        }
        columns.append(torch.cat(_with_other_ranks(ranks, mine, lengths, like)))
    return tuple(columns)


def _with_other_ranks(
    ranks: Ranks, mine: dict[int, Tensor], lengths: list[int], like: Tensor
) -> list[Tensor]:
    """All-gather tensors of unequal `lengths`, of which this rank has `mine`, by index.

    Each rank writes its tensors into a table of -0.0, and summing the tables changes no bit.
    """
    if ranks.size == 1:
        return list(mine.values())
    dtype = like.dtype if like.is_floating_point() else torch.int64
    table = like.new_full((sum(lengths), *like.shape[1:]), -0.0, dtype=dtype)
    for index, piece in enumerate(table.split(lengths)):
        if index in mine:
            piece.copy_(mine[index].detach())
    ranks.sum_(table)
    return [mine.get(i, piece) for i, piece in enumerate(table.to(like.dtype).split(lengths))]


def _with_gradient_times(factor: float, tensor: Tensor) -> Tensor:
    if factor == 1 or not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda gradient: gradient * factor)
    return alias


def _warn_if_different(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for new, old in pairs:
        if not new.is_meta and (new.float() - old.float()).norm() > 0.02 * old.float().norm():
            warnings.warn(
                "WholeStep's encode gave other rows when a batch was run again, so the gradient is "
                "not that of the loss. If it keeps state that the trainer has not found, name that "
                "in state=.",
                stacklevel=2,
            )
            return
