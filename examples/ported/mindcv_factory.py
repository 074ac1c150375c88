"""MindCV's train.py: the factory call with accumulation, clipping, a loss scale and an EMA.

python examples/ported/mindcv_factory.py

The comments name the MindCV calls that each line replaces.
"""

import argparse
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts

NUM_CLASSES = 8


def create_dataset(count):
    """Return noisy images whose colour gives their class. Use your dataset here."""
    labels = torch.randint(NUM_CLASSES, (count,))
    colours = labels[:, None] >> torch.arange(3) & 1
    return TensorDataset(colours[:, :, None, None] + 0.5 * torch.randn(count, 3, 32, 32), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="test_resnet", help="a model name of timm's")
    parser.add_argument("--epoch_size", type=int, default=5)
    parser.add_argument("--amp_level", default="O2")
    parser.add_argument("--ckpt_save_dir", type=Path, default=Path("runs/mindcv"))
    args = parser.parse_args()

    torch.manual_seed(42)
    loader_train = DataLoader(create_dataset(128), 16, shuffle=True, drop_last=True)
    loader_eval = DataLoader(create_dataset(64), 64)
    network = timm.create_model(args.model, num_classes=NUM_CLASSES)  # create_model
    loss = ts.CrossEntropy(label_smoothing=0.1)  # create_loss("CE")
    # create_optimizer(opt="momentum", weight_decay_filter="norm_and_bias"). Its loss_scale has no
    # counterpart, because the trainer hands the optimizer unscaled gradients.
    groups = ts.optim.parameter_groups(network, weight_decay=1e-4)
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    trainer = ts.create_trainer(
        network,
        loss,
        optimizer,
        {"top_1_accuracy", "top_5_accuracy"},  # get_metrics
        amp_level=args.amp_level,
        amp_dtype="float16",  # MindCV's half type. The default is bfloat16 on a device that has it.
        amp_cast_list=None,
        loss_scale_type="dynamic",
        loss_scale=1024,
        drop_overflow_update=True,
        ema=True,
        ema_decay=0.9999,
        clip_grad=True,
        clip_value=1.0,  # A limit on the global norm, as in MindCV
        gradient_accumulation_steps=2,
    )
    # create_scheduler. Give it the updates in an epoch, which are fewer than the batches.
    schedule = ts.schedules.mindcv(
        trainer.count_steps(1, loader_train),
        "cosine_decay",
        lr=0.1,
        warmup_epochs=1,
        decay_epochs=args.epoch_size - 1,
        num_epochs=args.epoch_size,
    )
    trainer.set_lr_schedule(schedule)

    # StateMonitor logs, validates and saves. Here `eval_data` validates, with the EMA's weights.
    callbacks = [ts.LossMonitor(4), ts.Checkpoint(args.ckpt_save_dir, best="top_1_accuracy")]
    history = trainer.train(
        args.epoch_size, loader_train, eval_data=loader_eval, callbacks=callbacks
    )
    if trainer.rank == 0:
        print(f"accuracy {history[-1]['eval']['top_1_accuracy']:.3f}")


if __name__ == "__main__":
    main()
