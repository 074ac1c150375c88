"""Samplers, streams and loaders that carry something from one epoch into the next."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from support.watched_data import Numbered, StatefulStream, Stream

COUNT = 14


class ByEpoch(Numbered):
    """Adds 100 to its numbers for each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index + 100 * self.epoch)


class OwnNoise(Numbered):
    def __init__(self, count):
        super().__init__(count)
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return super().__getitem__(index) + torch.tensor([0, self.generator.random(), 0, 0])


class Holder(Dataset):
    """A wrapper that passes no `set_epoch` on."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Reshuffles:
    """Shuffles its own list, with a global generator or one of its own."""

    def __init__(self, items, shuffle=random):
        self.items, self.generator = items, None if shuffle is random else shuffle

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        (self.generator or random).shuffle(self.items)
        return iter(self.items)


class OwnsGenerator:
    def __init__(self):
        self.rng = torch.Generator().manual_seed(3)

    def __len__(self):
        return COUNT

    def __iter__(self):
        return iter(torch.randperm(COUNT, generator=self.rng).tolist())


class CountsPasses:
    """Has no length, and starts one further on in each pass."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index + self.passes) % COUNT for index in range(COUNT))


class SamplesByEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return COUNT

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(COUNT), COUNT))


class GoesOn(Stream):
    """Each epoch is the next stretch of an endless corpus."""

    def __iter__(self):
        own = self.indices()
        while True:
            turn, place = divmod(self.done, len(own))
            self.done += 1
            yield self.samples[turn * len(self.samples) + own[place]]
            if self.done % len(own) == 0:
                return


class GoesOnWithState(GoesOn):
    state_dict, load_state_dict = StatefulStream.state_dict, StatefulStream.load_state_dict


class HoldsIterator(IterableDataset):
    def __init__(self, count):
        self.samples, self.numbers = Numbered(count), itertools.count()

    def __iter__(self):
        return (self.samples[i] for i in itertools.islice(self.numbers, len(self.samples)))


class ShufflesInBuffer(StatefulStream):
    """Its state has the place in the source, and leaves out the buffer."""

    def __iter__(self):
        buffer, choice = [], random.Random(0)
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 4:
                yield buffer.pop(choice.randrange(len(buffer)))
        yield from buffer


class StreamByEpoch(Stream):
    def __init__(self, count):
        self.samples = ByEpoch(count)


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class LoaderHolder:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch.clone() for batch in self.loader)


def stateful_loader(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **options)


def _generator():
    return torch.Generator().manual_seed(5)


def _buckets():
    return [list(range(a, b)) for a, b in itertools.pairwise([0, 2, 7, 8, 11, COUNT])]


INDEXED = {"plain": Numbered, "set_epoch": ByEpoch, "own noise": OwnNoise}
STREAMS = {
    "stream": Stream,
    "stream with a state": StatefulStream,
    "goes on": GoesOn,
    "goes on with a state": GoesOnWithState,
    "holds an iterator": HoldsIterator,
    "shuffles in a buffer": ShufflesInBuffer,
    "stream with set_epoch": StreamByEpoch,
}
WRAPPERS = {
    "none": lambda dataset: dataset,
    "subset": lambda dataset: Subset(dataset, range(COUNT - 1, -1, -1)),
    "concatenation": lambda dataset: ConcatDataset([dataset]),
    "holder": Holder,
}
SAMPLERS = {
    "in order": dict,
    "shuffle": lambda: {"shuffle": True},
    "shuffle with a generator": lambda: {"shuffle": True, "generator": _generator()},
    "with replacement": lambda: {"sampler": RandomSampler(range(COUNT), True, 11)},
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(COUNT), 9, generator=_generator())},
    "subset": lambda: {"sampler": SubsetRandomSampler(range(2, COUNT))},
    "own list": lambda: {"sampler": Reshuffles(list(range(COUNT)))},
    "own array": lambda: {"sampler": Reshuffles(np.arange(COUNT), np.random.default_rng(1))},
    "own generator": lambda: {"sampler": OwnsGenerator()},
    "counts passes": lambda: {"sampler": CountsPasses()},
    "set_epoch": lambda: {"sampler": SamplesByEpoch()},
    "buckets": lambda: {"batch_sampler": Reshuffles(_buckets(), random.Random(2)), "batch_size": 1},
}
LOADERS = {
    "DataLoader": DataLoader,
    "subclass": OwnLoader,
    "holder": lambda *args, **options: LoaderHolder(DataLoader(*args, **options)),
    "StatefulDataLoader": stateful_loader,
}
