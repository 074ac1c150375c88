"""Timing several trainers on one workload, after checking that they do the same work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.data import TensorDataset

from benchmarks import loops
from benchmarks.job import Job, Weights
from benchmarks.measuring import Measured, interleave, scaled
from benchmarks.workloads import WORKLOADS, Images, Workload, random_text

CHECK_STEPS = 3
# cuDNN's convolutions round to TF32, and differently in each layout.
GPU_LOSS_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Contender:
    title: str
    train: Callable[[Job], Weights | None]


def _framework(function: str, tuned: bool, job: Job) -> Weights:
    from benchmarks import frameworks

    return getattr(frameworks, function)(job, tuned)


CONTENDERS = {
    "truestep": Contender("truestep", loops.truestep),
    "sink": Contender("truestep, sink", partial(loops.truestep, sink=True)),
    "compiled": Contender("truestep, compiled", partial(loops.truestep, compile=True)),
    "lightning": Contender("Lightning", partial(_framework, "with_lightning", False)),
    "accelerate": Contender("Accelerate", partial(_framework, "with_accelerate", False)),
    "hf": Contender("HF Trainer", partial(_framework, "with_hf_trainer", False)),
    "plain": Contender("Plain loop", loops.by_hand),
    "lightning-tuned": Contender("Lightning, tuned", partial(_framework, "with_lightning", True)),
    "accelerate-tuned": Contender(
        "Accelerate, tuned", partial(_framework, "with_accelerate", True)
    ),
    "hf-tuned": Contender("HF Trainer, tuned", partial(_framework, "with_hf_trainer", True)),
    "tuned": Contender("Hand-tuned loop", partial(loops.by_hand, tuned=True)),
    "hand-compiled": Contender("Hand-compiled loop", loops.compiled_by_hand),
    "floor": Contender("Forward and backward alone", loops.forward_and_backward),
}


@dataclass(frozen=True)
class Race:
    workload: Workload
    images: Images
    device: torch.device
    ranks: int = 1

    def jobs(self, warmup_steps: int, steps: int, shuffle: bool = True) -> Callable[[], Job]:
        samples = (warmup_steps + steps) * self.workload.batch_size * self.ranks
        if self.workload.context:
            dataset = random_text(samples, self.workload.context)
        else:
            dataset = self.images.dataset(samples, self.workload.image_size)
        if self.workload.data_on_device:
            dataset = TensorDataset(*(part.to(self.device) for part in dataset.tensors))
        return partial(Job, self.workload, dataset, self.device, warmup_steps, steps, shuffle)

    def losses(self, contenders: Mapping[str, Contender]) -> dict[str, float]:
        """The loss of each one's averaged weights after the same few batches. It warms up, too."""
        new_job = self.jobs(1, CHECK_STEPS - 1, shuffle=False)
        losses = {}
        for name, contender in contenders.items():
            job = new_job()
            if (weights := contender.train(job)) is not None:
                losses[name] = job.loss_of(weights)
        return losses

    def times(
        self, contenders: Mapping[str, Contender], repeats: int, scale: float
    ) -> dict[str, Measured]:
        """Milliseconds a step, on shuffled data."""
        warmup, steps = self.workload.warmup_steps, self.workload.steps
        new_job = self.jobs(scaled(warmup, scale), scaled(steps, scale))

        def trial(contender: Contender) -> float:
            contender.train(job := new_job())
            return job.ms_per_step

        return interleave({name: partial(trial, one) for name, one in contenders.items()}, repeats)


def disagreement(losses: Mapping[str, float]) -> float:
    """The widest gap between two losses, as a share of the lowest. NaN if a loss is."""
    values = torch.tensor(list(losses.values()) or [1.0], dtype=torch.float64)
    return (values.max() / values.min() - 1).item()


def check_agreement(losses_by_workload: Mapping[str, Mapping[str, float]], device: str) -> None:
    least = GPU_LOSS_TOLERANCE if device == "cuda" else 0
    for workload, losses in losses_by_workload.items():
        if not disagreement(losses) <= max(WORKLOADS[workload].loss_tolerance, least):
            raise SystemExit(f"On {workload} the trainers did not do the same work: {losses}")
