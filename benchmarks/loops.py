"""Training with truestep, and by hand. Each function returns the averaged weights."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DistributedSampler

import truestep as ts
from benchmarks.job import CLIP_NORM, EMA_DECAY, Job, Weights


class Tick(ts.Callback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
        self.job.tick()


def truestep_trainer(
    network: nn.Module, optimizer: Any, loss: Any = None, **options: Any
) -> ts.Trainer:
    """A trainer with the clipping and the average that every contender has.

    Contenders may share the process, so by default it leaves the allocator as the others have it.
    """
    options = {"keep_freed_memory": False} | options
    return ts.create_trainer(
        network,
        loss or nn.CrossEntropyLoss(),
        optimizer,
        clip_grad=True,
        clip_value=CLIP_NORM,
        ema=ts.EMA(EMA_DECAY, ramp_updates=0),
        **options,
    )


def truestep(job: Job, **options: Any) -> Weights:
    if job.workload.mixed_precision:
        options = {"amp_level": "O1", "amp_dtype": "bfloat16"} | options
    if job.workload.context:
        options["loss"] = job.workload.loss
    network = job.network()
    trainer = truestep_trainer(network, job.optimizer(network), device=job.device, **options)
    trainer.train(1, job.loader(), callbacks=[Tick(job)])
    return trainer.ema_state_dict()


class TunedAverage:
    """EMA in one multi-tensor call, behind the part of `AveragedModel`'s interface that we use."""

    def __init__(self, network: nn.Module) -> None:
        self.module = copy.deepcopy(network)
        self._averages = _float_tensors(self.module)
        self._current: list[torch.Tensor] = []

    def update_parameters(self, network: nn.Module) -> None:
        # Found at the first update, since a framework may move the network's tensors until then.
        self._current = self._current or _float_tensors(network)
        torch._foreach_lerp_(self._averages, self._current, 1 - EMA_DECAY)


def _float_tensors(network: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def make_average(network: nn.Module, tuned: bool) -> AveragedModel | TunedAverage:
    if tuned:
        return TunedAverage(network)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY), use_buffers=True)
    # Its first update is a copy. This way every average starts from the initial weights.
    average.update_parameters(network)
    return average


def by_hand(job: Job, tuned: bool = False, compiled: bool = False) -> Weights:
    network = model = job.network(tuned)
    optimizer = job.optimizer(network, tuned)
    average = make_average(network, tuned)
    parameters, layout = list(network.parameters()), job.layout(tuned)
    sampler = None
    if dist.is_initialized():
        model = DistributedDataParallel(network, gradient_as_bucket_view=tuned)
        sampler = DistributedSampler(job.dataset, shuffle=job.shuffle)

    def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return criterion(model(images), labels)

    criterion, forward = job.workload.loss, torch.compile(loss_of) if compiled else loss_of
    for images, labels in job.loader(sampler):
        images = images.to(job.device, non_blocking=True, memory_format=layout)
        labels = labels.to(job.device, non_blocking=True)
        with job.autocast():
            loss = forward(images, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, CLIP_NORM, foreach=tuned or None)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(network)
        job.tick()
    return average.module.state_dict()


def compiled_by_hand(job: Job) -> Weights:
    """The hand-tuned loop, with the network and its loss compiled, and cuDNN's timed choice."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        return by_hand(job, tuned=True, compiled=True)
    finally:
        torch.backends.cudnn.benchmark = before


def forward_and_backward(job: Job) -> None:
    """The floor: batches that are already on the device, the best layout, and no update."""
    network = job.network(tuned=True)
    parameters = list(network.parameters())
    batches = [
        (images.to(job.device, memory_format=job.layout(tuned=True)), labels.to(job.device))
        for images, labels in job.loader()
    ]
    for images, labels in batches:
        with job.autocast():
            loss = job.workload.loss(network(images), labels)
        loss.backward()
        for parameter in parameters:
            parameter.grad = None
        job.tick()
