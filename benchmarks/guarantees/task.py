"""A training run described apart from any trainer, and the record of what a trainer did with it."""

import dataclasses
import os
import pickle
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

EMA_DECAY = 0.9
FIRST_SCALE = 1024.0
GROWTH_INTERVAL = 4


class Crash(Exception):
    """Stands for a pre-emption at a chosen step."""


@dataclass(frozen=True)
class Task:
    """SGD with momentum, under a rate that falls at every update."""

    build: Callable[[], nn.Module]
    data: Dataset
    batch_size: int = 8
    """For each rank."""
    accumulation: int = 1
    ranks: int = 1
    epochs: int = 1
    shuffle: bool = False
    drop_last: bool = False
    workers: int = 0
    lr: float = 0.1
    half: torch.dtype | None = None
    first_scale: float = FIRST_SCALE
    clip_norm: float | None = None
    ema: bool = False
    returns_loss: bool = False
    """The batches are mappings, and the network is a Hugging Face model."""
    evaluate: bool = False
    """Score the untrained network on `data`, and don't train."""
    checkpoints: Path | None = None
    save_every: int = 1
    keep: int = 3
    crash_at: int | None = None
    sigterm_at: int | None = None
    file_size_limit: int | None = None

    def but(self, **changes: Any) -> "Task":
        return dataclasses.replace(self, **changes)

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()

    def optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(network.parameters(), self.lr, momentum=0.9)

    def schedule(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 0.95**update)

    def loader(self, kind: type[DataLoader] = DataLoader) -> DataLoader:
        return kind(
            self.data,
            self.batch_size,
            self.shuffle,
            num_workers=self.workers,
            drop_last=self.drop_last,
        )

    def loss(self, network: nn.Module, batch: Any) -> Tensor:
        if self.returns_loss:
            return network(**batch).loss
        return nn.functional.cross_entropy(network(batch[0]), batch[1])


@dataclass(frozen=True)
class Step:
    """The state after a step, and what the step used."""

    number: int
    lr: float
    scale: float
    samples: list[float]
    """The first feature of each input that this rank's network was given."""
    dtype: torch.dtype | None
    """Of the first Linear layer's output."""
    weights: Tensor
    statistics: Tensor
    momentum: Tensor
    average: Tensor


def flat(tensors: Any) -> Tensor:
    return torch.cat([torch.zeros(0), *(tensor.detach().float().flatten() for tensor in tensors)])


class Recorder:
    """Writes each event as it happens, so that a killed process leaves its record."""

    def __init__(self, task: Task, path: Path) -> None:
        self._task, self._path = task, path
        self._samples: list[float] = []
        self._dtype: torch.dtype | None = None

    def watch(self, network: nn.Module) -> None:
        self._network = network
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        if not self._task.returns_loss:
            network.register_forward_pre_hook(self._note_samples)
            layers[0].register_forward_hook(self._note_dtype)

    def _note_samples(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._samples += inputs[0].flatten(1)[:, 0].tolist()

    def _note_dtype(self, _: nn.Module, __: Any, output: Tensor) -> None:
        self._dtype = output.dtype

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recorder":
        """An averaged copy of the network copies its hooks, which must not copy the recorder."""
        return self

    def step(
        self,
        number: int,
        lr: float,
        scale: float,
        optimizer: torch.optim.Optimizer,
        average: Mapping[str, Tensor] | None,
    ) -> None:
        named = dict(self._network.named_parameters())
        state = self._network.state_dict()
        momenta = (optimizer.state.get(p, {}).get("momentum_buffer") for p in named.values())
        step = Step(
            number,
            lr,
            scale,
            self._samples,
            self._dtype,
            weights=flat(named.values()),
            statistics=flat(value for name, value in state.items() if "running_" in name),
            momentum=flat(momentum for momentum in momenta if momentum is not None),
            average=flat(average[name] for name in named if average),
        )
        self._samples = []
        self.write(step)
        if number == self._task.sigterm_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if self._task.crash_at is not None and number >= self._task.crash_at:
            raise Crash

    def write(self, event: Step | dict[str, float] | str) -> None:
        """A step, evaluation scores, or an error."""
        with self._path.open("ab") as file:
            file.write(pickle.dumps(event))
