"""MindSpore's THOR script: the published second-order update, with its two schedules.

python examples/ported/thor.py

The comments name the MindSpore calls that each line replaces. For a new job, start from
`ts.THOR(network, lr=0.01)`, whose default update is a different one: see docs/thor.md.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts

NUM_CLASSES = 8


def create_dataset(count):
    """Return noisy images whose colour gives their class. Use your dataset here."""
    labels = torch.randint(NUM_CLASSES, (count,))
    colours = labels[:, None] >> torch.arange(3) & 1
    return TensorDataset(colours[:, :, None, None] + 0.5 * torch.randn(count, 3, 8, 8), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epoch_size", type=int, default=4)
    parser.add_argument("--frequency", type=int, default=4)
    parser.add_argument("--amp_level", default="O2")
    args = parser.parse_args()

    torch.manual_seed(1)
    loader = DataLoader(create_dataset(256), 32, shuffle=True, drop_last=True)
    # Ordinary layers. THOR watches them through hooks, so nothing is converted to a THOR layer.
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, NUM_CLASSES),
    )

    steps_per_epoch = len(loader) // ts.placement().world_size
    lr = ts.schedules.thor_rate(0.045, steps_per_epoch, decay_epochs=70, power=6)  # get_model_lr
    damping = ts.schedules.thor_damping(0.03, steps_per_epoch, decay_rate=0.87)  # get_model_damping
    # thor(...) also takes loss_scale and batch_size. Here the trainer tells the optimizer both.
    optimizer = ts.THOR(
        network,
        lr=0.045,
        momentum=0.9,
        weight_decay=5e-4,
        damping=damping,
        refresh_steps=args.frequency,
        kl_clip=None,  # The published update
        factor_decay=0,  # Each refresh takes its factors from that step alone,
        invert_above=0,  # and always inverts them.
    )

    trainer = ts.create_trainer(  # Model, and convert_to_thor_model
        network,
        ts.CrossEntropy(label_smoothing=0.1, smooth_over="others"),  # CrossEntropySmooth
        optimizer,
        {"acc"},
        amp_level=args.amp_level,
        amp_dtype="float16",
        loss_scale_type="fixed",  # FixedLossScaleManager(128)
        loss_scale=128,
        lr_schedule=lr,
    )
    trainer.train(args.epoch_size, loader, callbacks=[ts.LossMonitor(steps_per_epoch)])
    scores = trainer.eval(DataLoader(create_dataset(256), 64))
    if trainer.rank == 0:
        print(f"accuracy {scores['acc']:.3f}")


if __name__ == "__main__":
    main()
