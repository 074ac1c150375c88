"""Paddle's collective fleet script: local SGD, with fused all-reduces on several communicators.

torchrun --standalone --nproc-per-node 2 examples/ported/paddle_fleet.py

The comments name the Paddle calls that each line replaces. `torchrun` takes the place of
`paddle.distributed.launch`, and `create_trainer` that of `fleet.init`.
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
    parser.add_argument("--num_epochs", type=int, default=4)
    parser.add_argument("--fuse", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--nccl_comm_num", type=int, default=2)
    parser.add_argument("--fp16", action="store_true")
    args = parser.parse_args()

    # Every rank has the whole dataset, and the trainer gives each its share. 16 is per rank.
    torch.manual_seed(0)
    loader = DataLoader(create_dataset(256), 16, shuffle=True)
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False),
        nn.BatchNorm2d(16, momentum=0.1),  # Paddle's momentum=0.9
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, NUM_CLASSES),
    )
    # Momentum, with regularization=L2Decay(1e-4)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.2, momentum=0.9, weight_decay=1e-4)

    strategy = ts.LocalSGD(  # DistributedStrategy, with use_local_sgd
        period=3,  # k_steps
        start_step=2,  # begin_step
        fuse=args.fuse,  # fuse_all_reduce_ops
        bucket_mb=32,  # fuse_grad_size_in_MB
        communicators=args.nccl_comm_num,
    )
    decorate = {  # mixed_precision.decorate, with its defaults
        "amp_level": "O1",
        "amp_dtype": "float16",
        "loss_scale": ts.DynamicLossScale(
            2**15, growth_interval=1000, backoff_factor=0.8, backoff_after=2
        ),
    }
    trainer = ts.create_trainer(  # fleet.distributed_optimizer(optimizer, strategy).minimize(loss)
        network,
        nn.CrossEntropyLoss(),
        optimizer,
        {"acc"},
        strategy=strategy,
        lr_schedule=ts.schedules.piecewise([0.2, 0.02], milestone_steps=[24]),  # piecewise_decay
        **(decorate if args.fp16 else {}),
    )
    trainer.train(args.num_epochs, loader, callbacks=[ts.LossMonitor(8)])
    scores = trainer.eval(DataLoader(create_dataset(256), 64))
    if trainer.rank == 0:  # fleet.is_first_worker()
        print(f"accuracy {scores['acc']:.3f}")


if __name__ == "__main__":
    main()
