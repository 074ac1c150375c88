"""A task on each trainer, with every built-in option that helps and no repair written by hand."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from accelerate import Accelerator
from accelerate.utils import (
    DataLoaderConfiguration,
    GradScalerKwargs,
    ProjectConfiguration,
    set_seed,
)
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchdata.stateful_dataloader import StatefulDataLoader

import truestep as ts
from benchmarks.guarantees.task import EMA_DECAY, GROWTH_INTERVAL, Recorder, Task


def saved(folder: Path) -> list[Path]:
    """Any of the trainers' checkpoints, by the number in their names."""
    numbered = re.compile(r"(?:step[-=]|checkpoint_)(\d+)(?:\.ckpt)?")
    # Unlike rglob, os.walk passes over a folder that a running save renames.
    paths = [Path(at, name) for at, folders, files in os.walk(folder) for name in folders + files]
    found = {path: numbered.fullmatch(path.name) for path in paths}
    numbers = {path: int(match[1]) for path, match in found.items() if match}
    return sorted(numbers, key=numbers.__getitem__)


def with_truestep(task: Task, record: Recorder) -> None:
    network = task.network()
    record.watch(network)
    optimizer = task.optimizer(network)
    options: dict[str, Any] = {}
    if task.half is not None:
        options |= {"amp_level": "O1", "amp_dtype": str(task.half).removeprefix("torch.")}
    if task.half is torch.float16:
        scale = ts.DynamicLossScale(task.first_scale, growth_interval=GROWTH_INTERVAL)
        options |= {"loss_scale": scale}
    if task.clip_norm is not None:
        options |= {"clip_grad": True, "clip_value": task.clip_norm}
    trainer = ts.create_trainer(
        network,
        None if task.returns_loss else nn.CrossEntropyLoss(),
        optimizer,
        lr_schedule=task.schedule(optimizer),
        gradient_accumulation_steps=task.accumulation,
        ema=task.ema and ts.EMA(EMA_DECAY, ramp_updates=0),
        device="cpu",
        **options,
    )
    if task.evaluate:
        record.write({"loss": trainer.eval(task.loader())["loss"]})
        return

    class Record(ts.Callback):
        def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
            average = trainer.ema_state_dict() if task.ema else None
            record.step(result.step, result.lr, result.loss_scale, optimizer, average)

    callbacks: list[ts.Callback] = [Record()]
    if task.checkpoints is not None:
        saving = {"every_steps": task.save_every, "every_epochs": None, "keep": task.keep}
        callbacks.append(ts.Checkpoint(task.checkpoints, **saving))
    trainer.train(task.epochs, task.loader(), callbacks=callbacks)


class _Module(lightning.LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task, self.network = task, task.network()

    def training_step(self, batch: Any) -> Tensor:
        self.log("step", float(self.global_step))
        return self.task.loss(self.network, batch)

    def validation_step(self, batch: Any) -> None:
        loss = self.task.loss(self.network, batch)
        self.log("loss", loss, sync_dist=True, batch_size=len(batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = self.task.optimizer(self.network)
        return [optimizer], [{"scheduler": self.task.schedule(optimizer), "interval": "step"}]


def with_lightning(task: Task, record: Recorder) -> None:
    lightning.seed_everything(0, workers=True)
    module = _Module(task)
    record.watch(module.network)
    averaging = WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY))
    scaler = torch.amp.GradScaler(
        "cpu", task.first_scale, growth_interval=GROWTH_INTERVAL, enabled=task.half is torch.float16
    )

    class Record(lightning.Callback):
        def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
            self.before = trainer.global_step
            self.used = trainer.optimizers[0].param_groups[0]["lr"], scaler.get_scale()

        def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
            if trainer.global_step > self.before:
                average = averaging._average_model.module.network.state_dict() if task.ema else None
                record.step(trainer.global_step, *self.used, trainer.optimizers[0], average)

    callbacks: list[lightning.Callback] = [averaging, Record()] if task.ema else [Record()]
    if task.checkpoints is not None:
        newest = {"monitor": "step", "mode": "max", "save_top_k": task.keep}
        when = {"every_n_train_steps": task.save_every, "save_on_exception": bool(task.sigterm_at)}
        callbacks.append(ModelCheckpoint(task.checkpoints, "{step}", **newest, **when))
    precision: dict[str, Any] = {"precision": "bf16-mixed" if task.half else "32-true"}
    if task.half is torch.float16:
        # On a CPU, precision="16-mixed" becomes bf16. The plugin really runs fp16.
        precision = {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=task.ranks,
        strategy="ddp" if task.ranks > 1 else "auto",
        max_epochs=task.epochs,
        accumulate_grad_batches=task.accumulation,
        gradient_clip_val=task.clip_norm,
        callbacks=callbacks,
        enable_checkpointing=task.checkpoints is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **precision,
    )
    if task.evaluate:
        record.write(dict(trainer.validate(module, task.loader())[0]))
    elif task.checkpoints is None:
        trainer.fit(module, task.loader())
    else:
        newest_path = next(reversed(saved(task.checkpoints)), None)
        trainer.fit(module, task.loader(StatefulDataLoader), ckpt_path=newest_path)


class _Position:
    def __init__(self) -> None:
        self.epoch = self.step = 0

    def state_dict(self) -> dict[str, int]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


def with_accelerate(task: Task, record: Recorder) -> None:
    set_seed(0)
    earlier = saved(task.checkpoints) if task.checkpoints else []
    accelerator = Accelerator(
        cpu=True,
        mixed_precision={None: "no", torch.float16: "fp16", torch.bfloat16: "bf16"}[task.half],
        gradient_accumulation_steps=task.accumulation,
        step_scheduler_with_optimizer=False,
        dataloader_config=DataLoaderConfiguration(
            use_seedable_sampler=True, use_stateful_dataloader=task.checkpoints is not None
        ),
        project_config=ProjectConfiguration(
            task.checkpoints and str(task.checkpoints),
            automatic_checkpoint_naming=True,
            total_limit=task.keep,
            iteration=int(earlier[-1].name.partition("_")[2]) + 1 if earlier else 0,
        ),
        kwargs_handlers=[GradScalerKwargs(task.first_scale, growth_interval=GROWTH_INTERVAL)],
    )
    network = task.network()
    record.watch(network)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY), use_buffers=True)
    optimizer = task.optimizer(network)
    model, optimizer, schedule, loader = accelerator.prepare(
        network, optimizer, task.schedule(optimizer), task.loader()
    )
    if task.evaluate:
        with torch.no_grad():
            losses = [
                accelerator.gather_for_metrics(cross_entropy(model(x), y, reduction="none"))
                for x, y in loader
            ]
        record.write({"loss": torch.cat(losses).mean().item()})
        return

    position = _Position()
    accelerator.register_for_checkpointing(position, *([average] if task.ema else []))
    if earlier:
        accelerator.load_state()
    for epoch in range(position.epoch, task.epochs):
        position.epoch = epoch
        loader.set_epoch(epoch)
        for batch in loader:
            lr = optimizer.param_groups[0]["lr"]
            scale = accelerator.scaler.get_scale() if accelerator.scaler else 1.0
            with accelerator.accumulate(model):
                accelerator.backward(task.loss(model, batch))
                if accelerator.sync_gradients and task.clip_norm is not None:
                    accelerator.clip_grad_norm_(model.parameters(), task.clip_norm)
                optimizer.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            position.step += 1
            if not accelerator.optimizer_step_was_skipped:
                schedule.step()
                if task.ema:
                    average.update_parameters(network)
            averaged = average.module.state_dict() if task.ema else None
            record.step(position.step, lr, scale, optimizer, averaged)
            if task.checkpoints is not None and position.step % task.save_every == 0:
                accelerator.save_state()


TRAINERS: dict[str, Callable[[Task, Recorder], None]] = {
    "truestep": with_truestep,
    "Lightning": with_lightning,
    "Accelerate": with_accelerate,
}
