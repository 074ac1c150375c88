"""Runs on several ranks that show what a step sends, and what it waits for."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import truestep as ts
from support import tiny
from support.amp import Function
from truestep.devices import Device
from truestep.parallel.buckets import BucketReducer

STRATEGIES = ["data_parallel", "sharded", ts.LocalSGD(2)]


def uneven_batches(count=12):
    """Each has another number of targets."""
    data = tiny.batches(count)
    for number, (_, labels) in enumerate(data):
        labels[: number % 5] = -100
    return data


def counted(**options):
    """A trainer, and a list that gets an item for each of its forward passes."""
    network, passes = tiny.mlp(batchnorm=True, dropout=0.2), []
    network.register_forward_pre_hook(lambda *_: passes.append(None))
    return tiny.trainer_for(network, **options), passes


def state_of(trainer):
    return trainer.global_step, trainer.full_state_dict()


def stopped_by(stoppers, strategy):
    """The passes until the stop; and then and at the end, this run's state and a plain one's."""
    (trainer, passes), (plain, _) = (counted(strategy=strategy) for _ in range(2))
    stop = tiny.Steps(3, lambda trainer: trainer.rank in stoppers and trainer.stop())
    trainer.train(1, uneven_batches(), callbacks=[stop])
    plain.train(1, uneven_batches(), max_steps=3)
    count, then = len(passes), (state_of(trainer), state_of(plain))
    for each in (trainer, plain):
        each.train(1, uneven_batches())
    return count, then, (state_of(trainer), state_of(plain))


def with_a_count_that_a_hook_changes(wrap):
    factor = [1.0]
    trainer, _ = counted(loss_weight=lambda batch: factor[0] * len(batch[0]))
    change = tiny.Steps(2, lambda trainer: trainer.rank == 1 and factor.insert(0, 3.0))
    trainer.train(1, wrap(uneven_batches()), callbacks=[change])
    return state_of(trainer), change.rows


def steps_at_which_samples_are_loaded():
    trainer, seen = counted()[0], []

    class Watching(tiny.Augmented):
        def __getitem__(self, index):
            seen.append(trainer.global_step)
            return super().__getitem__(index)

    trainer.train(1, torch.utils.data.DataLoader(Watching(12), batch_size=2))
    return seen


def step_at_which_a_bad_count_is_raised():
    def count(batch):
        return -1 if batch[0].isnan().any() else 1

    trainer, data = counted(loss_weight=count)[0], uneven_batches()
    data[6:8] = map(tiny.poisoned, data[6:8])
    try:
        trainer.train(1, data)
    except ts.InputError:
        return trainer.global_step


def sums_and_buffers():
    """A loss, and the leader's buffers, which fp32 could not hold."""
    network = Function(lambda m, x: m.fc(x), fc=nn.Linear(1, 1))
    network.register_buffer("whole", torch.zeros(2, dtype=torch.int64))
    network.register_buffer("fine", torch.zeros(1, dtype=torch.float64))

    def loss(network, batch):
        network.whole += torch.tensor([2**62 + 1, -3]) + dist.get_rank()
        network.fine += 1 / 3 + dist.get_rank()
        return network(batch).sum().double() * 0 + 1e300 / (3 + dist.get_rank())

    trainer = tiny.trainer_for(network, loss=ts.Objective(loss, count="sum"))
    return trainer.step(torch.ones(1, 1)).loss, network.whole, network.fine


def gradient_memory_between_batches(as_view):
    """How many separate blocks hold gradients as a step's second batch begins, and at its end."""
    network, blocks = tiny.mlp(), set()

    def note(*_):
        gradients = [p.grad for p in network.parameters() if p.grad is not None]
        blocks.update({g.untyped_storage().data_ptr(): g for g in gradients}.items())

    network.register_forward_pre_hook(note)
    strategy = ts.DataParallel(gradient_as_bucket_view=as_view)
    tiny.trainer_for(network, strategy=strategy).step(*tiny.batches(2))
    note()
    return len(dict(blocks))


def as_on_nccl(strategy):
    """The weights after a step, and whether any all-reduce was sparse or overlapped another."""
    running, faults, all_reduce = [], [], dist.all_reduce

    class Watched:
        def __init__(self, tensor, group=None, async_op=False):
            faults.extend(["sparse"] * tensor.is_sparse)
            faults.extend("overlap" for other in running if other.group is not group)
            self.group, self.work = group, all_reduce(tensor, group=group, async_op=True)
            self.get_future = self.work.get_future
            running.append(self)

        def wait(self):
            self.work.wait()
            running[:] = [other for other in running if other is not self]

    def weights(is_host):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 4))
        device = Device(torch.device("cpu"))
        device.is_host = is_host
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        trainer = tiny.trainer_for(network, optimizer, strategy=strategy, device=device)
        with (
            mock.patch.object(dist, "all_reduce", Watched),
            mock.patch.object(BucketReducer, "_future", lambda self: torch.futures.Future()),
        ):
            trainer.step((torch.arange(4) + 3 * trainer.rank, torch.arange(4)))
        seen = set(faults)
        del faults[:], running[:]
        return network.state_dict(), seen

    return weights(is_host=True), weights(is_host=False)


def everything():
    return {
        "one stops": [stopped_by([1], strategy) for strategy in STRATEGIES],
        "all stop": stopped_by([0, 1], "data_parallel"),
        "changed": [with_a_count_that_a_hook_changes(wrap) for wrap in (list, iter)],
        "loaded": steps_at_which_samples_are_loaded(),
        "bad count": step_at_which_a_bad_count_is_raised(),
        "exact": sums_and_buffers(),
        "memory": [gradient_memory_between_batches(as_view) for as_view in (True, False)],
        "nccl": as_on_nccl(ts.DataParallel(fuse=False, communicators=2)),
    }
