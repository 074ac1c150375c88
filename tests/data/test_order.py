"""Which samples a step has, and with which random numbers."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import (
    DataLoader,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import truestep as ts
from support.tiny import assert_identical, assert_near
from support.watched_data import (
    Numbered,
    StatefulStream,
    Stream,
    numbers,
    seen,
    stopped_and_resumed,
    watching,
)


def test_samples_and_draws_follow_from_seed_epoch_and_place():
    expected = torch.cat(seen(DataLoader(Numbered(23), 8, shuffle=True), epochs=2))
    for loader in (
        DataLoader(Numbered(23), 3, shuffle=True),
        DataLoader(Numbered(23), 8, shuffle=True, num_workers=2),
        DataLoader(
            Subset(Numbered(40), range(23)), 5, True, num_workers=1, persistent_workers=True
        ),
    ):
        assert_identical(torch.cat(seen(loader, epochs=2)), expected)
    first, second = numbers([expected[:23]]), numbers([expected[23:]])
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    assert first != numbers(seen(DataLoader(Numbered(23), 8, shuffle=True), seed=1))
    assert expected[:, 1:].unique().numel() == 46 * 3


@pytest.mark.parametrize("kind", [Numbered, Stream])
def test_drop_last_drops_the_incomplete_step(kind):
    whole = seen(DataLoader(kind(110), 16, shuffle=kind is Numbered, drop_last=True))
    loader = DataLoader(kind(110), 8, shuffle=kind is Numbered, drop_last=True)
    assert numbers(seen(loader, gradient_accumulation_steps=2)) == numbers(whole)
    assert len(numbers(whole)) == 96


@pytest.mark.parametrize("kind", [Numbered, Stream])
def test_a_short_last_step_is_spread_over_the_fewest_batches(kind):
    batches = seen(DataLoader(kind(41), 8), gradient_accumulation_steps=4)
    assert [len(batch) for batch in batches] == [8, 8, 8, 8, 5, 4]


def test_tensors_give_the_batches_of_any_other_dataset():
    rows = torch.arange(30.0)[:, None]
    indices = [-1, *range(3, 20)]
    fast = seen(DataLoader(Subset(TensorDataset(rows), indices), 4, shuffle=True))
    assert_identical(
        fast, seen(DataLoader(Subset([[row] for row in rows], indices), 4, shuffle=True))
    )


def set_count(worker):
    get_worker_info().dataset.count = 7 + worker


class Counting(Numbered):
    def __getitem__(self, index):
        return torch.tensor([float(self.count)])


def test_workers_see_the_users_dataset():
    loader = DataLoader(Counting(4), 1, num_workers=2, worker_init_fn=set_count)
    assert numbers(seen(loader)) == [7, 8, 7, 8]


class ByLength:
    def __iter__(self):
        batches = [
            list(range(start, start + size)) for start, size in ((0, 7), (7, 2), (9, 5), (14, 6))
        ]
        return iter(random.sample(batches, 4))


class Endless:
    def __iter__(self):
        while True:
            yield random.randrange(20)


def test_an_endless_sampler_trains_for_max_steps_and_resumes():
    whole, first, second = watching(), watching(), watching()
    for trainer, until in ((whole, 5), (first, 3), (second, 5)):
        if trainer is second:
            second.load_state_dict(first.state_dict())
        trainer.train(None, DataLoader(Numbered(20), 500, sampler=Endless()), max_steps=until)
    assert_identical(first.network.batches + second.network.batches, whole.network.batches)
    assert [len(batch) for batch in whole.network.batches] == [500] * 5


LOADERS = {
    "shuffled": lambda: DataLoader(Numbered(20), 6, shuffle=True),
    "sampler": lambda: DataLoader(
        Numbered(20), 6, sampler=WeightedRandomSampler(range(20), 20, generator=torch.Generator())
    ),
    "batch sampler": lambda: DataLoader(Numbered(20), batch_sampler=ByLength()),
    "stream": lambda: DataLoader(Stream(20), 6),
    "stream with workers": lambda: DataLoader(Stream(20), 3, num_workers=2),
    "stateful stream": lambda: DataLoader(StatefulStream(20), 6),
    "stateful stream with workers": lambda: DataLoader(StatefulStream(20), 3, num_workers=2),
    "list": lambda: list(torch.arange(20.0)[:, None].split(6)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_resume_gives_the_same_batches(kind):
    make = LOADERS[kind]
    unbroken = seen(make(), epochs=2)
    for at in (1, 3, 4, 7):
        assert_identical(stopped_and_resumed(make(), make(), at), unbroken)


@pytest.mark.parametrize(
    "make",
    [
        lambda size: DataLoader(Numbered(20), size, shuffle=True),
        lambda size: DataLoader(StatefulStream(20), size),
        lambda size: list(torch.arange(20.0)[:, None].split(size)),
    ],
)
def test_another_batch_size_goes_on_at_the_next_sample(make):
    resumed = stopped_and_resumed(make(3), make(7), at=3, epochs=1)
    assert_identical(torch.cat(resumed), torch.cat(seen(make(3))))


@pytest.mark.parametrize("kind", [Numbered, StatefulStream])
def test_resume_loads_no_sample_that_was_seen(kind):
    after = kind(20)
    stopped_and_resumed(DataLoader(kind(20), 4), DataLoader(after, 4), at=3, epochs=1)
    assert getattr(after, "samples", after).loaded == list(range(12, 20))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (DataLoader(Numbered(20), 4), DataLoader(Numbered(21), 4), "20 samples.*now has 21"),
        (DataLoader(Stream(20), 4, num_workers=2), DataLoader(Stream(20), 4), "num_workers=2"),
    ],
)
def test_other_data_inside_an_epoch_is_refused(before, after, message):
    with pytest.raises(ts.CheckpointError, match=message):
        stopped_and_resumed(before, after, at=1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no step in epoch 1"),
        (DataLoader(Numbered(3), 4, drop_last=True), "fewer samples than one step"),
        (Numbered(3), "Wrap it"),
        (iter([torch.ones(1)]), "only once"),
    ],
)
def test_data_that_cannot_be_trained_on(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        seen(data, epochs=2)


def test_batch_augmentation_belongs_to_the_sample():
    torch.manual_seed(0)
    images = torch.randint(1, 256, (200, 2, 4, 5), dtype=torch.uint8)
    transform = ts.data.ImageTransform((0.5, 0.25), (0.2, 0.4), pad=1, flip=True)
    data = ts.data.Transformed(TensorDataset(images), transform)
    results = torch.cat(seen(DataLoader(data, 64)))
    assert_identical(torch.cat(seen(DataLoader(data, 7))), results)

    mean, std = torch.tensor([[0.5, 0.25], [0.2, 0.4]])[..., None, None]
    padded = (F.pad(images, (1, 1, 1, 1)) / 255 - mean) / std
    crops = [padded[..., top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    choices = torch.stack([*crops, *(crop.flip(-1) for crop in crops)])
    errors, chosen = (choices - results).abs().flatten(2).amax(2).min(0)
    assert_near(errors, torch.zeros(200))
    assert len(chosen.unique()) == 18
    assert data[0][0].shape == (2, 4, 5)


def process_ids(items):
    return torch.full((len(items), 1), float(os.getpid()))


@pytest.mark.parametrize(("persistent", "processes"), [(True, 1), (False, 3)])
def test_persistent_workers_serve_every_epoch(persistent, processes):
    loader = DataLoader(
        Numbered(4), 2, num_workers=1, collate_fn=process_ids, persistent_workers=persistent
    )
    assert len(set(numbers(seen(loader, epochs=3)))) == processes


def test_collate_draws_the_same_whatever_the_samples_drew():
    def draws(samples):
        loader = DataLoader(samples, 2, collate_fn=lambda items: torch.rand(len(items), 1))
        return torch.cat(seen(loader, epochs=2))

    assert_identical(draws(Numbered(4)), draws([0, 1, 2, 3]))
    assert len(draws(Numbered(4)).unique()) == 8
