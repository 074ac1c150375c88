"""Training runs for tests to start in processes of their own, on one rank or several."""

import dataclasses
import os
import random
import signal
import warnings
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import truestep as ts
from support import tiny
from truestep.checkpoint import resume

VOCABULARY, LENGTH = 7, 5


class Sentences(Dataset):
    """Noisy token features, with between one and five valid targets. Notes what it loads."""

    def __init__(self, count=101, poisoned=()):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(count, tiny.FEATURES, LENGTH, generator=generator)
        self.y = torch.randint(VOCABULARY, (count, LENGTH), generator=generator)
        lengths = torch.randint(1, LENGTH + 1, (count, 1), generator=generator)
        self.y[torch.arange(LENGTH) >= lengths] = -100
        self.x[list(poisoned)] = torch.nan

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        noise = torch.randn(LENGTH) + np.random.randn() + random.random()
        return self.x[index] + 0.1 * noise, index, self.y[index]


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


class Tagger(nn.Module):
    """Has a scalar, a layer that few samples use, a layer that none does, and a frozen one."""

    def __init__(self, batchnorm=False, dropout=0.0, recompute=False):
        super().__init__()
        self.recompute = recompute
        self.body = nn.Sequential(
            nn.Conv1d(tiny.FEATURES, 9, 1, bias=not batchnorm),
            nn.BatchNorm1d(9) if batchnorm else nn.Identity(),
            nn.Tanh(),
            nn.Dropout(dropout),
            nn.Conv1d(9, 9, 1),
        )
        self.rare, self.unused = nn.Conv1d(9, 9, 1), nn.Linear(2, 1)
        self.head = nn.Conv1d(9, VOCABULARY, 1)
        self.head.bias.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.seen = []

    def forward(self, x, index):
        if self.training:
            self.seen.append(index.tolist())
        hidden = checkpoint(self.body, x, use_reentrant=False) if self.recompute else self.body(x)
        rare = index % 25 == 0
        if rare.any():
            hidden = hidden + self.rare(hidden) * rare[:, None, None]
        return self.head(hidden) * self.gain


class Tally:
    """A metric object that knows nothing of ranks."""

    def reset(self):
        self.samples = 0

    def update(self, output, target):
        self.samples += len(target)

    def compute(self):
        return self.samples


@dataclasses.dataclass
class Job:
    """`batch_size` is that of a whole step, which the ranks and the accumulation divide."""

    strategy: object = "auto"
    batch_size: int = 12
    accumulation: int = 2
    samples: int = 101
    epochs: int = 2
    max_steps: int | None = None
    data: str = "loader"
    workers: int = 0
    poisoned: tuple = ()
    optimizer: str = "SGD"
    network: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    checkpoint: dict | None = None
    half_weights: bool = False
    event: tuple | None = None
    """(rank, step, what happens after that step there)"""


def _loader(job, rank, size):
    dataset = Sentences(job.samples, job.poisoned)
    batch_size = job.batch_size // size // job.accumulation
    if job.data == "stream":
        return DataLoader(Stream(dataset), batch_size)
    if job.data == "own streams":
        return DataLoader(
            Stream(torch.utils.data.Subset(dataset, range(rank, 30 - 20 * rank, 2))), batch_size
        )
    if job.data == "different":
        dataset.x += rank
    if job.data == "sampler" and size > 1:
        return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))
    return DataLoader(dataset, batch_size, shuffle=True, num_workers=job.workers)


def _happen(what, trainer):
    if what == "stop":
        trainer.stop()
    elif what == "raise":
        raise ZeroDivisionError("a bug in a callback")
    else:
        os.killpg(0, what)


def whole(tensors):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in tensors.items()}


def train(job):
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.manual_seed(rank)  # Only the broadcast makes the ranks start alike.
    network = Tagger(**job.network)
    if job.half_weights:
        network.bfloat16()
    extra = {"momentum": 0.9} if job.optimizer in ("SGD", "RMSprop") else {}
    optimizer = getattr(torch.optim, job.optimizer)(
        network.parameters(), weight_decay=0.01, **extra
    )
    options = {
        "clip_grad": True,
        "clip_value": 0.3,
        "ema": ts.EMA(0.9, ramp_updates=3),
        "lr_schedule": lambda update: (0.2 if job.optimizer == "SGD" else 0.01) / (1 + update / 9),
        "timeout_seconds": 120,
    } | job.options
    if options["clip_grad"] is not True:
        del options["clip_value"]
    trainer = tiny.trainer_for(
        network,
        optimizer,
        metrics={"acc": "acc", "samples": Tally()},
        strategy=job.strategy,
        gradient_accumulation_steps=job.accumulation,
        **options,
    )
    where, when, what = job.event or (None, None, None)
    steps = tiny.Steps(when if where == rank else None, lambda trainer: _happen(what, trainer))
    callbacks = [steps, ts.Checkpoint(**job.checkpoint)] if job.checkpoint else [steps]
    validation = DataLoader(Sentences(job.samples), 7)
    with warnings.catch_warnings(record=True) as caught:
        history = trainer.train(
            job.epochs,
            _loader(job, rank, size),
            eval_data=validation,
            callbacks=callbacks,
            max_steps=job.max_steps,
        )
    return {
        "weights": whole(network.state_dict()),
        "ema": whole(trainer.ema_state_dict()),
        "scores": [summary["eval"] for summary in history],
        "steps": steps,
        "seen": network.seen,
        "strategy": trainer.settings["strategy"],
        "warnings": [str(warning.message) for warning in caught],
    }


def train_each(jobs):
    """Several jobs in one process group. Where one is refused, its error is its result."""
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = train(job)
        except (ValueError, ts.CheckpointError) as error:
            results[name] = error
        else:
            results[name]["steps"] = results[name]["steps"].rows
    return results


def train_one(job):
    return train_each({"": job})[""]


def refusals(folder):
    """What the ranks say of each way in which they can differ."""
    rank, resume.SHARING_SECONDS = int(os.environ["RANK"]), 0.5
    return train_each(
        {
            "settings": Job(options={"clip_value": 1.0 + rank}),
            "network": Job(network={"batchnorm": rank == 1}),
            "optimizer": Job(optimizer=("SGD", "AdamW")[rank]),
            "length": Job(samples=101 + rank),
            "values": Job(data="different"),
            "stream": Job(data="own streams"),
            "folder": Job(checkpoint={"directory": folder / f"machine-{rank}"}),
        }
    )


def auto_strategy(memory):
    with mock.patch("truestep.devices.Device.memory_bytes", return_value=memory):
        return train(Job(max_steps=1))["strategy"]


def own_loop(strategy):
    """Windows of unequal length, one of them empty. Returns the weights."""
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    trainer = tiny.trainer_for(tiny.mlp(), strategy=strategy)
    batches = tiny.batches(6)
    for shares in ([[], batches[:2]], [batches[2:5], batches[5:]]):
        trainer.step(*(shares[rank] if size > 1 else shares[0] + shares[1]))
    return whole(trainer.network.state_dict())


def all_reduces(strategies):
    """For each strategy, the elements of each all-reduce in one step of two batches."""
    counts = {}
    for name, strategy in strategies.items():
        trainer = tiny.trainer_for(tiny.mlp(), strategy=strategy)
        trainer.step(*tiny.batches(2))
        with torch.profiler.profile(record_shapes=True) as profile:
            trainer.step(*tiny.batches(2))
            dist.barrier()
        events = [event for event in profile.events() if event.name == "gloo:all_reduce"]
        counts[name] = sorted(int(np.prod(event.input_shapes[0])) for event in events)
    return counts


def groups_used(communicators):
    """How many process groups carry gradients in one step."""
    strategy = ts.DataParallel(fuse=False, communicators=communicators)
    trainer = tiny.trainer_for(tiny.mlp(), strategy=strategy)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        trainer.step(*tiny.batches(1))
    return len({call.kwargs["group"] for call in spy.mock_calls if call.kwargs.get("async_op")})


def averaging_traffic(strategies):
    """By strategy: the sizes of an average's all-reduces, how many groups they use, the weights."""
    results = {}
    for name, strategy in strategies.items():
        network = tiny.mlp()
        trainer = tiny.trainer_for(network, strategy=strategy)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            trainer.step(tiny.batches(2)[dist.get_rank()])
        calls = [call for call in spy.mock_calls if call.kwargs.get("async_op")]
        groups = {call.kwargs["group"] for call in calls}
        results[name] = [call.args[0].numel() for call in calls], len(groups), network.state_dict()
    return results


def gradient_buffers(as_view):
    """How many separate buffers hold the gradients when the optimizer gets them."""
    network, buffers = tiny.mlp(), set()
    optimizer = torch.optim.Adagrad(network.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: buffers.update(p.grad.untyped_storage().data_ptr() for p in network.parameters())
    )
    strategy = ts.DataParallel(gradient_as_bucket_view=as_view)
    tiny.trainer_for(network, optimizer, strategy=strategy).step(*tiny.batches(1))
    return len(buffers)


def blocks_of(least):
    """The layers that are gathered on their own."""
    network = tiny.mlp()
    tiny.trainer_for(network, strategy=ts.Sharded(block_parameters=least))
    return [name for name, layer in network.named_children() if isinstance(layer, FSDPModule)]


def dropout_mask():
    network, masks = tiny.mlp(dropout=0.5), []
    network[3].register_forward_hook(lambda _, x, y: masks.append((y == 0).tolist()))
    tiny.trainer_for(network).step(*tiny.batches(1))
    return masks


def signalled_in_evaluation(folder, number):
    """An epoch whose evaluation is signalled at its second batch, if `number` is given."""
    trainer = tiny.trainer_for(tiny.mlp(True, 0.2), metrics={"acc"}, ema=True)

    class Validation:
        def __iter__(self):
            for place, batch in enumerate(tiny.batches(4)):
                if number and place == 2:
                    signal.raise_signal(number)
                yield batch

    data = DataLoader(tiny.Augmented(40), 8, shuffle=True)
    history = trainer.train(2, data, eval_data=Validation(), callbacks=[ts.Checkpoint(folder)])
    return tiny.snapshot(trainer), [summary["eval"] for summary in history]


def on_a_full_disk(folder):
    """Train on, with files limited to a size that no checkpoint fits in."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        return str(train_one(Job(checkpoint={"directory": folder, "keep": 1, "every_steps": 1})))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def local_sgd(strategies):
    """For each strategy, the weights after plain SGD, beside those of data parallel."""

    def weights(strategy):
        network = tiny.mlp()
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        tiny.trainer_for(network, optimizer, strategy=strategy).train(1, tiny.batches(14))
        return network.state_dict()

    return [{"local": weights(each), "data parallel": weights("auto")} for each in strategies]


class Awkward(nn.Module):
    """A sparse embedding, convolutions in channels-last, and reentrant checkpointing."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = (
            nn.Embedding(tiny.CLASSES, 3, sparse=True),
            nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 2)),
        )

    def forward(self, images, tags):
        images = images + self.table(tags)[..., None, None]
        return checkpoint(self.mix, images, use_reentrant=True).mean((2, 3))


class CheckpointedTwice(Awkward):
    def forward(self, images, tags):
        return super().forward(images, tags) + super().forward(images.flip(2), tags)


def awkward(strategies, kind=Awkward):
    results = []
    for strategy in strategies:
        torch.manual_seed(0)
        network = kind()
        data = [(torch.randn(8, 3, 2, 2), y.flip(0), y) for _, y in tiny.batches(8)]
        accumulation = 4 // int(os.environ.get("WORLD_SIZE", "1"))
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        options = {"strategy": strategy, "gradient_accumulation_steps": accumulation}
        tiny.trainer_for(network, optimizer, **options).train(1, data)
        results.append(network.state_dict())
    return results
