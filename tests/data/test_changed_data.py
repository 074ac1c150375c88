"""A resume refuses another split, notices another order, and follows a stream that was changed."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

import truestep as ts
from support.remembering_data import Holder, OwnLoader
from support.watched_data import Numbered, numbers, seen, stopped_and_resumed, watching

OTHER_ORDER, CHANGED = "is not what it was before", "gives other samples"


def shuffled(seed, count=40):
    return random.Random(seed).sample(range(count), count)


def part_of(dataset, seed):
    return random_split(dataset, [20, 20], torch.Generator().manual_seed(seed))[0]


class Listed(Dataset):
    """A dataset that holds an entry for each sample, and augments at random as it loads one."""

    def __init__(self, entries):
        self.entries, self.loads = entries, 0

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, index):
        self.loads += 1
        return torch.tensor([index, random.SystemRandom().random()])


def hugging_face(order):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"i": order})
    return rows.with_transform(lambda rows: {"i": [float(i) for i in rows["i"]]})


def loader_of(dataset):
    def collate(rows):
        return torch.tensor([[row["i"] if isinstance(row, dict) else row[0]] for row in rows])

    return DataLoader(dataset, 4, shuffle=True, collate_fn=collate)


def files(order, root="/data"):
    return Listed([(Path(root, f"{i}/image.png"), i % 2) for i in order])


SPLITS = {
    "random_split": lambda seed: loader_of(part_of(Numbered(40), seed)),
    "wrapped": lambda seed: loader_of(ConcatDataset([Holder(part_of(Numbered(40), seed))])),
    "custom loader": lambda seed: OwnLoader(part_of(Numbered(40), seed), 4),
    "sampler": lambda seed: DataLoader(
        Numbered(40), 4, sampler=SubsetRandomSampler(shuffled(seed)[:20])
    ),
    "files behind a split": lambda seed: loader_of(Subset(files(shuffled(seed)), range(20))),
    "hugging face": lambda seed: loader_of(
        hugging_face(range(40)).train_test_split(20, seed=seed)["train"]
    ),
}


@pytest.mark.parametrize("at", [2, 5], ids=["inside an epoch", "between epochs"])
@pytest.mark.parametrize("kind", SPLITS)
def test_another_split_is_refused_unless_it_is_allowed(kind, at, caplog):
    make, first = SPLITS[kind], watching()
    first.train(2, make(0), max_steps=at)
    refusing, allowing = watching(), watching(allow_changed_data=True)
    for trainer in (refusing, allowing):
        trainer.load_state_dict(first.state_dict())
    for _ in range(2):
        with pytest.raises(ts.CheckpointError, match="allow_changed_data=True"):
            refusing.train(2, make(1))
    assert not refusing.network.batches
    refusing.train(2, make(0))
    assert OTHER_ORDER not in caplog.text

    allowing.train(2, make(1), max_steps=at + 1)
    assert caplog.text.count(OTHER_ORDER) == 1
    refusing.load_state_dict(allowing.state_dict())
    refusing.train(2, make(1))
    assert refusing.global_step == 10


@pytest.mark.parametrize("stop", [3, 5, 7, 10])
def test_a_restarted_script_compares_each_stage_with_the_same_stage(stop):
    def script(trainer, seeds, stop):
        for end, seed in zip((5, 15), seeds, strict=True):
            trainer.train(None, SPLITS["random_split"](seed), max_steps=min(end, stop))
            if stop <= end:
                break
        return trainer

    def restarted(seeds):
        trainer = watching()
        trainer.load_state_dict(state)
        return script(trainer, seeds, 15)

    state = script(watching(), (0, 1), stop).state_dict()
    assert restarted((0, 1)).global_step == 15
    with pytest.raises(ts.CheckpointError, match="another part"):
        restarted((2, 1) if stop <= 5 else (0, 2))


CONTENTS = {
    "tensors": lambda order: TensorDataset(torch.tensor(order).float(), torch.zeros(40)),
    "pictures": lambda order: Listed(np.arange(40 * 64).reshape(40, 8, 8)[order]),
    "list": lambda order: [(float(i), 0) for i in order],
    "moved files": lambda order: files(order, f"/disk/{order[0]}"),
    "data frame": lambda order: Listed(pytest.importorskip("pandas").DataFrame({"i": order})),
    "hugging face": hugging_face,
}


@pytest.mark.parametrize("kind", CONTENTS)
def test_contents_in_another_order_are_noticed(kind, caplog):
    for seed in (0, 1):
        before, after = (loader_of(CONTENTS[kind](shuffled(each))) for each in (0, seed))
        stopped_and_resumed(before, after, at=2, epochs=1)
        assert caplog.text.count(OTHER_ORDER) == seed


@pytest.mark.parametrize(
    ("entries", "used"),
    [
        ([f"/elsewhere/{i}.png" for i in range(40)], 20),
        ([f"/data/{i}.jpg" if i % 2 else f"/data/{i}.png" for i in range(40)], 20),
        ([f"/data/{i}.png" for i in range(80)], 40),
    ],
    ids=["moved", "edited", "grown"],
)
def test_the_same_samples_resume_and_none_is_loaded_for_the_check(entries, used, caplog):
    before, after = Listed([f"/data/{i}.png" for i in range(40)]), Listed(entries)
    stopped_and_resumed(
        loader_of(Subset(before, range(20))), loader_of(Subset(after, range(used))), at=5
    )
    assert (before.loads, after.loads) == (20, used)
    assert (OTHER_ORDER in caplog.text) == (used != 20)  # A longer epoch has another order.


class Mixture(IterableDataset):
    """An endless stream of (source, document number). `weights` is a list, or returns one."""

    def __init__(self, weights, loads):
        self.weights, self.read, self.generator = weights, [0, 0], random.Random(0)
        self.note_load = loads.append  # The trainer would rewind a list that the stream holds.

    def __iter__(self):
        while True:
            weights = self.weights() if callable(self.weights) else self.weights
            (source,) = self.generator.choices([0, 1], weights)
            self.read[source] += 1
            self.note_load(source)
            yield torch.tensor([source, self.read[source]]).float()

    def state_dict(self):
        return {"read": self.read, "generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.read = state["read"]
        self.generator.setstate(state["generator"])


@pytest.mark.parametrize(("is_hidden", "workers"), [(False, 0), (True, 0), (True, 1)])
def test_new_weights_of_a_mixture_apply_from_its_saved_position(is_hidden, workers, caplog):
    state, rows = None, []
    for start, weights in enumerate([[9, 1], [1, 9], [9, 1]], 1):
        loads, trainer = [], watching()
        stream = Mixture(weights.copy if is_hidden else weights, loads)
        if state:
            trainer.load_state_dict(state)
        trainer.train(None, DataLoader(stream, 8, num_workers=workers), max_steps=8 * start)
        assert len(loads) <= 64 + (16 if is_hidden and start == 2 else 0)
        state, batches = trainer.state_dict(), torch.cat(trainer.network.batches)
        assert batches[:, 0].mean() == pytest.approx(weights[1] / 10, abs=0.15)
        rows += batches.tolist()
    for source in (0, 1):
        documents = [number for each, number in rows if each == source]
        assert documents == list(range(1, len(documents) + 1))
    assert caplog.text.count(CHANGED) == 2


def test_a_shuffled_hugging_face_stream_with_workers_resumes_exactly(caplog):
    datasets = pytest.importorskip("datasets")

    def make():
        rows = datasets.Dataset.from_dict({"i": np.arange(64.0)}).to_iterable_dataset(num_shards=8)
        stream = rows.shuffle(seed=0, buffer_size=16)
        return DataLoader(stream, 4, num_workers=2, collate_fn=first_column)

    resumed = numbers(stopped_and_resumed(make(), make(), at=21))
    assert resumed == numbers(seen(make(), epochs=2))
    assert sorted(resumed[64:]) == list(range(64))
    assert OTHER_ORDER not in caplog.text
    assert CHANGED not in caplog.text


def first_column(rows):
    return torch.tensor([[row["i"]] for row in rows])
