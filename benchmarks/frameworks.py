"""Training with Lightning, Accelerate and the Hugging Face Trainer, with logging off.

Each is written as its manual advises. `tuned` adds what the hand-tuned loop has: a fused optimizer,
channels-last, and multi-tensor clipping and EMA. Each function returns the averaged weights.
"""

import logging
import tempfile
import warnings
from typing import Any

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import default_collate

from benchmarks.job import CLIP_NORM, EMA_DECAY, LR, WEIGHT_DECAY, Job, Weights
from benchmarks.loops import TunedAverage, make_average


def quieten() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


class _Classifier(lightning.LightningModule):
    def __init__(self, job: Job, tuned: bool) -> None:
        super().__init__()
        self.network = job.network(tuned)
        # The job is kept in closures, since WeightAveraging copies this module deeply.
        self.make_optimizer = lambda: job.optimizer(self.network, tuned)
        self.lay_out = lambda images: images.to(memory_format=job.layout(tuned))
        self.tick = lambda: job.tick()
        self.loss = job.workload.loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return self.loss(self.network(self.lay_out(images)), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer()

    def on_train_batch_end(self, *_: Any) -> None:
        self.tick()


class _TunedClassifier(_Classifier):
    def on_train_start(self) -> None:
        self.average = TunedAverage(self.network)
        self.clipped = list(self.network.parameters())

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        nn.utils.clip_grad_norm_(self.clipped, CLIP_NORM, foreach=True)

    def on_train_batch_end(self, *_: Any) -> None:
        self.average.update_parameters(self.network)
        self.tick()


class _AverageFromStart(WeightAveraging):
    def on_train_start(self, trainer: Any, module: lightning.LightningModule) -> None:
        self._average_model.update_parameters(module)


def with_lightning(job: Job, tuned: bool = False) -> Weights:
    quieten()
    module = (_TunedClassifier if tuned else _Classifier)(job, tuned)
    average = _AverageFromStart(multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY))
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator=job.device.type,
        devices=ranks,
        strategy=DDPStrategy(gradient_as_bucket_view=tuned) if ranks > 1 else "auto",
        precision="bf16-mixed" if job.workload.mixed_precision else "32-true",
        gradient_clip_val=CLIP_NORM,
        callbacks=[] if tuned else [average],
        barebones=True,
        use_distributed_sampler=False,
    )
    sampler = None
    if ranks > 1:
        # Lightning's own distributed sampler would shuffle whatever the loader says.
        sampler = torch.utils.data.DistributedSampler(job.dataset, shuffle=job.shuffle)
    trainer.fit(module, job.loader(sampler))
    # WeightAveraging leaves the average in the network.
    return (module.average.module if tuned else module.network).state_dict()


def with_accelerate(job: Job, tuned: bool = False) -> Weights:
    quieten()
    # Accelerate keeps one precision and device for the process, unless it is reset.
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        cpu=job.device.type == "cpu",
        mixed_precision="bf16" if job.workload.mixed_precision else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=tuned)],
    )
    network = job.network(tuned)
    average = make_average(network, tuned)
    parameters, layout = list(network.parameters()), job.layout(tuned)
    model, optimizer, loader = accelerator.prepare(
        network, job.optimizer(network, tuned), job.loader()
    )
    for images, labels in loader:
        loss = job.workload.loss(model(images.to(memory_format=layout)), labels)
        accelerator.backward(loss)
        if tuned:
            nn.utils.clip_grad_norm_(parameters, CLIP_NORM, foreach=True)
        else:
            accelerator.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(network)
        job.tick()
    return average.module.state_dict()


class _WithLoss(nn.Module):
    def __init__(self, network: nn.Module, job: Job, tuned: bool) -> None:
        super().__init__()
        self.network, self.layout, self.loss = network, job.layout(tuned), job.workload.loss

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.network(images.to(memory_format=self.layout))
        return {"loss": self.loss(logits, labels)}


class _DecayEverything(transformers.Trainer):
    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [name for name, _ in model.named_parameters()]


def _collate_by_name(samples: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    images, labels = default_collate(samples)
    return {"images": images, "labels": labels}


def with_hf_trainer(job: Job, tuned: bool = False) -> Weights:
    """Its optimizer is fused by default, and it does its own clipping."""
    quieten()
    network = job.network(tuned)
    average = make_average(network, tuned)

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            average.update_parameters(network)
            job.tick()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=job.workload.batch_size,
            train_sampling_strategy="random" if job.shuffle else "sequential",
            learning_rate=LR,
            lr_scheduler_type="constant",
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=CLIP_NORM,
            bf16=job.workload.mixed_precision,
            use_cpu=job.device.type == "cpu",
            dataloader_pin_memory=job.pins_memory,
            remove_unused_columns=False,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = _DecayEverything(
            _WithLoss(network, job, tuned),
            arguments,
            data_collator=_collate_by_name,
            train_dataset=job.dataset,
            callbacks=[AfterStep()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return average.module.state_dict()
