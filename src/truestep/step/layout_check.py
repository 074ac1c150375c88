"""Whether a network computes the same in channels-last as in the usual memory format."""

import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from truestep._support.tree import map_tensors, tensors_in
from truestep.devices.randomness import Seeds
from truestep.model.freezing import frozen
from truestep.model.layout_watch import LayoutWatch
from truestep.model.snapshot import left_unchanged
from truestep.parallel.engine import Engine
from truestep.step.trials import MOST_COPIED_BYTES, Trials

logger = logging.getLogger("truestep")

T = TypeVar("T")

_TOLERANCE = 1e-3
"""Of the distance between two outputs in fp32, as a share of their norm."""

_CHANGES = "it changes what the network computes"
_FAILS = "the network fails in it"
_UNKNOWN = "the network could not be tried in fp32"


class LayoutCheck:
    """Runs a first batch in both formats, without a trace, before channels-last is used on it.

    Training is checked once in a run. Eval mode may take another path through the network, so each
    kind of evaluation is checked once for each trainer, and its outcome leaves training as it is.
    """

    def __init__(self, engine: Engine, trials: Trials) -> None:
        self._model, self._ranks, self._trials = engine.model, engine.ranks, trials
        self._format = engine.model.memory_format
        self._fits: dict[Hashable, bool] = {}

    def before_step(self, run: Callable[[Any], Any], batch: Any) -> None:
        """Settle a format that `needs_check`. Every rank must call this."""
        objections = self._ranks.gather(self._objection(run, batch))
        self._format.is_checked = not any(objections)
        if known := {_CHANGES, _FAILS}.intersection(objections):
            self._give_up(min(known))

    def after_step(self) -> None:
        """A step has worked where its trial failed, so the batch was not the cause."""
        if self._format.needs_check:
            self._give_up(_UNKNOWN)

    def evaluate(self, use: Hashable, run: Callable[[Any], T], batch: Any) -> T:
        """`run(batch)`, in channels-last if that has been found harmless for this `use`."""
        if self._format.tuned and self._format.is_guess and use not in self._fits:
            self._fits[use] = not self._objection(run, batch)
        with self._format.converting(self._fits.get(use, True)):
            return self._model.with_fallbacks(functools.partial(run, batch))

    def _give_up(self, reason: str) -> None:
        self._format.tuned = False
        if self._ranks.rank == 0:
            logger.info("Channels-last is off, since %s. channels_last=False says so.", reason)

    def _objection(self, run: Callable[[Any], Any], batch: Any) -> str | None:
        try:
            return self._compare(run, batch)
        except Exception as error:
            try:
                self._compare(run, batch)
            except Exception:
                return _UNKNOWN
            raise error  # It was a passing one, which must not decide the bits of a run.

    def _compare(self, run: Callable[[Any], Any], batch: Any) -> str | None:
        self._format.restore_weights()
        # Shaken, since a last layer that starts at zero would hide any difference.
        with (
            self._trials.on_every_rank(shaken=True) as (model, rounding),
            frozen(model.parameters()),
            torch.enable_grad(),
        ):
            usual, lost_writes = self._pass(run, batch, rounding)
            try:
                with self._format.converting(True):
                    self._format.convert_weights(lambda weight: ())
                    tuned, lost_in_tuned = self._pass(run, batch, rounding)
            except Exception as error:
                if not self._format.explains(error):
                    raise
                return _FAILS
            finally:
                self._format.restore_weights()
        is_near = functools.partial(_is_near, tolerance=max(_TOLERANCE, 10 * rounding))
        is_same = (len(usual), lost_writes) == (len(tuned), lost_in_tuned)
        return None if is_same and all(map(is_near, usual, tuned)) else _CHANGES

    def _pass(
        self, run: Callable[[Any], Any], batch: Any, rounding: float
    ) -> tuple[list[Tensor], int]:
        """The outputs, and how many writes were lost."""

        def copy(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.is_sparse:
                return tensor.clone()
            finite = tensor.detach().nan_to_num(0, 0, 0)
            return finite if rounding or finite.dtype == torch.float64 else finite.float()

        model, batch = self._model, map_tensors(copy, batch)
        Seeds("trial").apply(0, self._ranks.device)
        with left_unchanged(model.modules(), MOST_COPIED_BYTES):
            with LayoutWatch() as watch:
                outputs = tensors_in(run(batch))
            watch.note_read([outputs, *model.parameters(), *model.buffers()])
            return [output.detach().clone() for output in outputs], watch.lost_writes


def _is_near(usual: Tensor, tuned: Tensor, tolerance: float) -> bool:
    if usual.shape != tuned.shape or usual.layout != torch.strided or usual.is_meta:
        return usual.shape == tuned.shape
    usual, tuned = (t.to(torch.result_type(t, 1.0)).nan_to_num(0, 0, 0) for t in (usual, tuned))
    return bool((usual - tuned).norm() <= tolerance * usual.norm())
