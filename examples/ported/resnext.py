"""The MindSpore model zoo's ResNeXt script: parameter groups, label smoothing and a fixed scale.

python examples/ported/resnext.py

The comments name the MindSpore calls that each line replaces.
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
    parser.add_argument("--max_epoch", type=int, default=5)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--amp_level", default="O2")
    parser.add_argument("--ckpt_path", type=Path, default=Path("runs/resnext"))
    args = parser.parse_args()

    torch.manual_seed(1)
    loader = DataLoader(create_dataset(128), 32, shuffle=True, drop_last=True)
    # Leave `tiny` out for the real ResNeXt-50.
    tiny = {"layers": (1, 1, 1, 1), "channels": (16, 16, 16, 16), "cardinality": 4}
    network = timm.create_model("resnext50_32x4d", num_classes=NUM_CLASSES, **tiny)

    # get_param_groups: biases, and the scales and shifts of norms, have no weight decay.
    groups = ts.optim.parameter_groups(network, weight_decay=1e-4, no_decay=("biases", "norms"))
    # Momentum(..., loss_scale=1024). Drop that argument: the trainer unscales the gradients.
    optimizer = torch.optim.SGD(groups, lr=args.lr, momentum=0.9)
    # CrossEntropy(smooth_factor=0.1) leaves 0.9 on the label, and spreads 0.1 over the rest.
    loss = ts.CrossEntropy(label_smoothing=0.1, smooth_over="others")

    trainer = ts.create_trainer(  # Model
        network,
        loss,
        optimizer,
        {"acc"},
        amp_level=args.amp_level,
        amp_dtype="float16",
        loss_scale_type="fixed",  # FixedLossScaleManager(1024)
        loss_scale=1024,
    )
    steps_per_epoch = trainer.count_steps(1, loader)
    trainer.set_lr_schedule(  # warmup_cosine_annealing_lr
        ts.schedules.warmup_cosine(
            args.lr, steps_per_epoch, decay_epochs=args.max_epoch, warmup_epochs=1
        )
    )

    # ModelCheckpoint. Run the script again, and it resumes from this folder.
    checkpoint = ts.Checkpoint(args.ckpt_path, every_epochs=1, keep=5)
    callbacks = [ts.LossMonitor(steps_per_epoch), ts.TimeMonitor(), checkpoint]
    trainer.train(args.max_epoch, loader, callbacks=callbacks)
    scores = trainer.eval(DataLoader(create_dataset(64), 64))
    if trainer.rank == 0:
        print(f"accuracy {scores['acc']:.3f}")


if __name__ == "__main__":
    main()
