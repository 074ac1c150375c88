"""One timed stretch of training: the same network, data, optimizer and clock for any trainer."""

import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

from benchmarks.workloads import Workload

LR = 1e-3
WEIGHT_DECAY = 0.01
CLIP_NORM = 1.0
EMA_DECAY = 0.9

Weights = dict[str, Tensor]


@dataclass
class Job:
    """One pass over `dataset`, which holds exactly the samples of the warm-up and timed steps.

    The trainer calls `tick` after each step, so that setting up and tearing down are not timed.
    """

    workload: Workload
    dataset: TensorDataset
    device: torch.device
    warmup_steps: int
    steps: int
    shuffle: bool = True
    lr: float = LR
    _done: int = 0
    _times: list[float] = field(default_factory=list)

    def network(self, tuned: bool = False) -> nn.Module:
        torch.manual_seed(0)
        return self.workload.build().to(self.device, memory_format=self.layout(tuned))

    def layout(self, tuned: bool) -> torch.memory_format:
        pays = tuned and self.workload.convolutional
        return torch.channels_last if pays else torch.preserve_format

    def optimizer(self, network: nn.Module, tuned: bool = False) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            network.parameters(), self.lr, weight_decay=WEIGHT_DECAY, fused=tuned or None
        )

    def loader(self, sampler: Sampler[int] | None = None) -> DataLoader:
        return DataLoader(
            self.dataset,
            self.workload.batch_size,
            shuffle=self.shuffle and sampler is None,
            sampler=sampler,
            pin_memory=self.pins_memory,
        )

    @property
    def pins_memory(self) -> bool:
        return self.device.type == "cuda" and not self.workload.data_on_device

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.workload.mixed_precision)

    def tick(self) -> None:
        self._done += 1
        if self._done in (self.warmup_steps, self.warmup_steps + self.steps):
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self._times.append(time.perf_counter())

    @property
    def ms_per_step(self) -> float:
        planned = self.warmup_steps + self.steps
        if self._done != planned:
            raise RuntimeError(f"The trainer took {self._done} steps, not {planned}.")
        began, ended = self._times
        return 1000 * (ended - began) / self.steps

    @torch.no_grad()
    def loss_of(self, weights: Weights) -> float:
        """The loss on the first batch, to tell whether trainers have done the same work."""
        network = self.network()
        network.load_state_dict(weights)
        images, labels = (part.to(self.device) for part in self.dataset[: self.workload.batch_size])
        return self.workload.loss(network(images), labels).item()
