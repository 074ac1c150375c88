"""Opens the user's data as a `BatchSource` for this run's ranks, seed and step size."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from truestep._support import private
from truestep.data.delivery import open_source
from truestep.data.memory import DataMemory
from truestep.data.source import BatchSource, ShardSpec, spread
from truestep.devices.randomness import RunSeed
from truestep.errors import InputError
from truestep.options import Options
from truestep.parallel.ranks import Ranks

logger = logging.getLogger("truestep")

EvalSources = BatchSource | dict[str, BatchSource]


class Sources:
    """Makes a `BatchSource` of the data that the user passes for training or evaluation.

    The methods' `option` is the name of the user's argument, for error messages.

    Attributes:
        memory: The saved state of the training sampler or stream, kept across calls of `train`.
    """

    def __init__(self, options: Options, seed: RunSeed, ranks: Ranks, network: nn.Module) -> None:
        self._has_batchnorm = ranks.rank == 0 and any(
            isinstance(module, private.BatchNorm) for module in network.modules()
        )
        self._options, self._ranks = options, ranks
        self.memory = DataMemory(options.allow_changed_data)
        self._seed_mentioned = ranks.rank != 0
        self._spec = ShardSpec(
            seed, ranks.device, ranks.data.rank, ranks.data.size, reproducible=options.reproducible
        )

    def for_training(self, option: str, data: Any) -> BatchSource:
        source = self._open(option, data, whole_steps=True, training=True)
        if self._options.reproducible and not source.spec.samples:
            _ask_for_samples_per_step(source)
        if source.shuffles and not self._seed_mentioned:
            self._seed_mentioned = True
            self._mention_other_seeds(data)
        if self._has_batchnorm and source.spec.samples and source.batch_size:
            self._mention_smaller_batches(source.spec, source.batch_size)
        return source

    def for_evaluation(self, option: str, data: Any, *, whole_steps: bool) -> EvalSources:
        """Return a source for `data`, or a dict of sources if `data` is a dict of named sets.

        With `whole_steps`, a step has as many batches as in training. Otherwise it has one a rank.
        """
        if not isinstance(data, Mapping):
            return self._open(option, data, whole_steps=whole_steps, training=False)
        return {
            name: self._open(f"{option}[{name!r}]", each, whole_steps=whole_steps, training=False)
            for name, each in data.items()
        }

    def for_prediction(self, data: Any) -> BatchSource:
        return self._open("data", data, whole_steps=False, training=False)

    def _open(self, option: str, data: Any, *, whole_steps: bool, training: bool) -> BatchSource:
        accumulation = self._options.gradient_accumulation_steps if whole_steps else 1
        samples = self._options.samples_per_step if whole_steps else None
        spec = dataclasses.replace(
            self._spec, accumulation=accumulation, samples=samples, training=training
        )
        return open_source(option, data, spec, self.memory, self._options.data_is_sharded)

    def _mention_smaller_batches(self, spec: ShardSpec, batch_size: int) -> None:
        smallest = min(map(len, spread(0, spec.samples or 0, batch_size, spec.batches)))
        if smallest < batch_size:
            self._has_batchnorm = False
            logger.warning(
                "samples_per_step=%d is no multiple of batch_size=%d on each rank, so BatchNorm "
                "will see batches of as few as %d.",
                self._options.samples_per_step,
                batch_size,
                smallest,
            )

    def _mention_other_seeds(self, loader: Any) -> None:
        """Warn if the loader's generator has another seed than the run, since it is ignored.

        Two runs that differ only in that generator's seed would be identical.
        """
        seed = self._spec.seed
        generator = loader.generator or getattr(loader.sampler, "generator", None)
        is_other = isinstance(generator, torch.Generator) and generator.initial_seed() != seed
        if is_other and self._options.seed is None:
            logger.warning(
                "The seed %d decides the order of samples and all randomness in training, not the "
                "loader's generator. Call torch.manual_seed, or pass seed=, to vary them.",
                seed,
            )


def _ask_for_samples_per_step(source: BatchSource) -> None:
    size = source.batch_size
    example = f", such as {source.spec.samples_in_step(size)} for the present steps" if size else ""
    raise InputError(
        "reproducible=True needs samples_per_step, since a step would otherwise grow with the "
        f"number of ranks. Give a multiple of the batch size{example}. Each batch of a step can "
        "keep one rank busy."
    )


def first_set(sources: EvalSources, scores: dict[str, Any]) -> dict[str, Any]:
    """Return the scores of the first evaluation set, which a plateau schedule follows."""
    return next(iter(scores.values()), {}) if isinstance(sources, dict) else scores
