"""`samples_of` gives the indices that the network was seen to get."""

import json

import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler, Subset

import truestep as ts
from support import ranks
from support import remembering_data as kinds
from support.tiny import Calls, assert_identical
from support.watched_data import Numbered, Stream, numbers, samples_on_ranks, seen, watching


def steps_seen(trainer, epochs, data, **limits):
    """Trains, and gives the numbers of each step's samples."""
    steps, batches = [], trainer.network.batches

    def note(trainer, result):
        steps.append(numbers(batches))
        batches.clear()

    trainer.train(epochs, data, callbacks=[Calls("on_step_end", note)], **limits)
    return steps


def loader(sampler, batch_size=3, drop_last=False):
    options = {"batch_size": batch_size} | kinds.SAMPLERS[sampler]()
    drop_last = drop_last and "batch_sampler" not in options
    return DataLoader(Numbered(kinds.COUNT), drop_last=drop_last, **options)


def all_steps(trainer, count, data):
    return [trainer.samples_of(step, data) for step in range(1, count + 1)]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sampler", kinds.SAMPLERS)
def test_steps_to_come_and_steps_that_are_done(sampler, drop_last):
    options = {"gradient_accumulation_steps": 2, "loss_weight": len}
    expected = steps_seen(watching(**options), 3, loader(sampler, drop_last=drop_last))

    trainer, data = watching(**options), loader(sampler, drop_last=drop_last)
    assert all_steps(trainer, len(expected), data) == expected
    assert data.dataset.loaded == []
    taken = steps_seen(trainer, 3, data, max_steps=len(expected) // 2)
    assert all_steps(trainer, len(expected), data) == expected
    assert taken + steps_seen(trainer, 3, data) == expected
    assert all_steps(trainer, len(expected), data) == expected


@pytest.mark.parametrize("sampler", ["shuffle", "own list", "buckets", "counts passes"])
def test_a_run_whose_steps_changed_size(sampler):
    steps, state = [], None
    for batch_size, accumulation, until in ((2, 1, 2), (3, 1, 3), (2, 2, 8), (5, 1, 12)):
        trainer = watching(gradient_accumulation_steps=accumulation, loss_weight=len)
        if state:
            trainer.load_state_dict(state)
        steps += steps_seen(trainer, None, loader(sampler, batch_size), max_steps=until)
        state = trainer.state_dict()
    assert all_steps(trainer, 12, loader(sampler, 5)) == steps


@pytest.mark.parametrize("sampler", ["own list", "own generator", "counts passes", "set_epoch"])
def test_asking_from_a_callback_disturbs_nothing(sampler):
    def make():
        return DataLoader(kinds.ByEpoch(kinds.COUNT), 4, **kinds.SAMPLERS[sampler]())

    trainer, data, answers = watching(), make(), []
    ask = Calls("on_step_end", lambda *_: answers.append(all_steps(trainer, 12, data)))
    trainer.train(3, data, callbacks=[ask])
    assert_identical(trainer.network.batches, seen(make(), epochs=3))
    steps = [[number % 100 for number in numbers([batch])] for batch in trainer.network.batches]
    assert answers == [steps] * 12


def test_a_far_step_costs_no_more_than_a_near_one():
    assert watching().samples_of(3 * 10**12 + 2, DataLoader(Numbered(10), 4)) == [4, 5, 6, 7]


def test_a_sampler_of_whole_batches_gives_their_indices():
    rows = torch.arange(9.0)[:, None]
    data = DataLoader(rows, None, sampler=BatchSampler(RandomSampler(rows), 4, False))
    trainer = watching()
    steps = steps_seen(trainer, 1, data)
    assert all_steps(trainer, 3, data) == steps


def test_all_ranks_samples_are_given_on_each():
    (first, answers), (second, again) = ranks.run(2, samples_on_ranks)
    assert answers == again
    assert answers == [numbers(pair) for pair in zip(first, second, strict=True)]


@pytest.mark.parametrize(
    ("step", "data", "message"),
    [
        (0, DataLoader(Numbered(8), 4), "step must be"),
        (1, DataLoader(Stream(8), 4), "no indices"),
        (1, [torch.ones(1, 1)], "no indices"),
        (1, DataLoader(Numbered(20), 4), "took 2 steps in epoch 1, where this data gives 5"),
    ],
)
def test_what_has_no_answer_is_refused(step, data, message):
    trainer = watching()
    trainer.train(1, DataLoader(Numbered(8), 4))
    with pytest.raises(ts.InputError, match=message):
        trainer.samples_of(step, data)


class WithNan(Numbered):
    def __getitem__(self, index):
        return super().__getitem__(index) * (torch.nan if index == 5 else 1)


class Named(WithNan):
    def sample_name(self, index):
        return f"{index}.png"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (DataLoader(WithNan(8), 2), {"sample_indices": [4, 5]}),
        (
            DataLoader(ConcatDataset([Numbered(3), Subset(Named(8), [5, 0, 1])]), 2),
            {"sample_indices": [2, 3], "sample_names": [None, "5.png"]},
        ),
        ([torch.ones(1, 1), torch.full((1, 1), torch.nan)], {}),
    ],
)
def test_a_skipped_steps_row_names_its_samples(data, expected, tmp_path):
    watching().train(2, data, callbacks=[ts.JsonLinesLog(tmp_path / "log")])
    rows = map(json.loads, (tmp_path / "log").read_text().splitlines())
    found = [
        (row["skipped"], {key: row[key] for key in row if key.startswith("sample_")})
        for row in rows
        if row["event"] == "step"
    ]
    assert [named for skipped, named in found if skipped] == [expected] * 2
    assert not any(named for skipped, named in found if not skipped)
