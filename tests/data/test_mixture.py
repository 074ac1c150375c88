"""A mixture keeps its shares, and every source its passes, whatever a resume changes."""

import collections
import itertools
import json
import random

import pytest
import torch
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

import truestep as ts
from support import ranks
from support.tiny import Calls, assert_identical
from support.watched_data import Numbered, Stream, mixed_on_ranks, mixture_of, numbers, watching

WEIGHTS, LENGTHS = {"1": 5, "2": 2, "3": 1}, {"1": 23, "2": 7, "3": 1, "4": 12, "5": 3}


def trained(data, steps, state=None, **options):
    """The samples that a new trainer gets from `state` on, and its state after them."""
    trainer = watching(**options)
    if state:
        trainer.load_state_dict(state)
    trainer.train(None, data, max_steps=steps)
    return torch.cat(trainer.network.batches), trainer.state_dict()


def of_source(name, samples):
    return [number % 1000 for number in samples if number // 1000 == int(name)]


def assert_whole_passes(samples):
    for name, length in LENGTHS.items():
        indices = of_source(name, samples)
        for start in range(0, len(indices), length):
            one_pass = indices[start : start + length]
            assert len(set(one_pass)) == len(one_pass)


def assert_shares(samples, weights, within):
    counts, total = collections.Counter(), sum(weights.values())
    for done, number in enumerate(samples, 1):
        counts[str(number // 1000)] += 1
        assert counts.keys() <= {name for name in weights if weights[name]}
        assert all(abs(counts[n] - done * w / total) <= within for n, w in weights.items())


def test_the_order_follows_from_the_seed_alone():
    expected, _ = trained(DataLoader(mixture_of(WEIGHTS, LENGTHS), 8), 12)
    backwards = mixture_of({name: WEIGHTS[name] / 8 for name in reversed(WEIGHTS)}, LENGTHS)
    for loader, options in (
        (DataLoader(backwards, 4, shuffle=True), {"gradient_accumulation_steps": 2}),
        (DataLoader(backwards, 3, num_workers=2), {"samples_per_step": 8}),
    ):
        assert_identical(trained(loader, 12, **options)[0], expected)
    other, _ = trained(DataLoader(backwards, 8), 12, seed=1)
    first = of_source("1", numbers([expected]))
    assert sorted(first[:23]) == sorted(first[23:46]) == list(range(23))
    assert first[:23] not in (first[23:46], list(range(23)), of_source("1", numbers([other]))[:23])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_loop_gets_the_trainers_order(workers):
    torch.manual_seed(5)
    mixture = mixture_of(WEIGHTS, LENGTHS)
    expected = numbers([trained(DataLoader(mixture, 8), 12, seed=5)[0]])
    loader = DataLoader(mixture, 6, num_workers=workers)
    assert numbers(list(itertools.islice(loader, 16))) == expected
    share = DataLoader(mixture, 4, sampler=range(40 + 1, len(mixture), 2))
    assert numbers(list(itertools.islice(share, 7))) == expected[41::2]


def test_shares_hold_for_many_sources_and_far_into_a_run():
    weights = {"0": 60.0} | {str(number): 1.0 for number in range(1, 61)}
    sources = {name: [1000 * int(name) + i for i in range(5)] for name in weights}
    mixture = ts.data.Mixture(sources, weights)
    assert_shares(itertools.islice(mixture, 400), weights, within=3)
    assert_shares((mixture[120 * 10**13 + i] for i in range(200)), weights, within=6)


@pytest.mark.parametrize("seed", range(8))
def test_no_resume_repeats_or_loses_a_sample(seed):
    draw, state, steps, samples, weights = random.Random(seed), None, 0, [], WEIGHTS
    for _ in range(6):
        if draw.random() < 0.8:
            names = draw.sample(sorted(LENGTHS), draw.randint(1, 5))
            weights = {name: draw.choice([0, 1, 3, draw.random()]) for name in names}
            weights[names[0]] += 0.1
        mixture, steps = mixture_of(weights, LENGTHS), steps + draw.randint(1, 6)
        loader, accumulation = DataLoader(mixture, draw.randint(1, 7)), draw.randint(1, 2)
        got, state = trained(
            loader, steps, state, gradient_accumulation_steps=accumulation, loss_weight=len
        )
        got = numbers([got])
        loaded = [number for each in mixture.datasets.values() for number in each.dataset.loaded]
        assert set(loaded) == set(got)
        assert len(loaded) == len(got)
        assert_shares(got, weights, within=3)
        samples += got

    assert_whole_passes(samples)
    for name in LENGTHS:
        alone = mixture_of({name: 1}, LENGTHS)
        unbroken = numbers([trained(DataLoader(alone, len(samples)), 1)[0]])
        got = of_source(name, samples)
        assert got == of_source(name, unbroken)[: len(got)]
    asking = watching(gradient_accumulation_steps=accumulation)
    asking.load_state_dict(state)
    keys = [key for step in range(steps) for key in asking.samples_of(step + 1, loader)]
    assert [1000 * int(name) + index for name, index in keys] == samples


def test_a_resume_from_disk_is_exact_and_names_a_change(tmp_path, caplog):
    def run(folder, weights, steps):
        trainer, loader = watching(), DataLoader(mixture_of(weights, LENGTHS), 3)
        trainer.train(None, loader, max_steps=steps, callbacks=[ts.Checkpoint(tmp_path / folder)])
        return trainer.network.batches

    changed = {"1": 1, "4": 3}
    expected = run("a", WEIGHTS, 5) + run("a", changed, 12)
    caplog.clear()
    got = run("b", WEIGHTS, 2) + run("b", WEIGHTS, 5) + run("b", changed, 8) + run("b", changed, 12)
    assert_identical(got, expected)
    assert [r.getMessage() for r in caplog.records if r.levelname == "WARNING"] == [
        "The shares of the mixture's samples change from 1 62.5%, 2 25%, 3 12.5% to 1 25%, 4 75%. "
        "Each source goes on where it stopped."
    ]


def test_a_resume_on_two_ranks_with_other_weights_equals_one_process():
    changed = {"1": 1, "2": 1, "4": 2}
    _, state = trained(DataLoader(mixture_of(WEIGHTS, LENGTHS), 3), 3, loss_weight=len)
    expected, _ = trained(DataLoader(mixture_of(changed, LENGTHS), 4), 12, state, loss_weight=len)
    (first, state), (second, _) = ranks.run(2, mixed_on_ranks, state, changed, LENGTHS, 8)
    rest, _ = trained(DataLoader(mixture_of(changed, LENGTHS), 4), 12, state, loss_weight=len)
    on_ranks = itertools.chain(*zip(first, second, strict=True))
    assert_identical(torch.cat([*on_ranks, rest]), expected)


@pytest.mark.parametrize(("length", "left"), [(14, 4), (8, 0)])
def test_a_source_may_grow_or_shrink(length, left, caplog):
    before, state = trained(DataLoader(mixture_of({"1": 1}, {"1": 10}), 2), 3)
    after, _ = trained(DataLoader(mixture_of({"1": 1}, {"1": length}), 2), 20, state)
    before, after = (of_source("1", numbers([each])) for each in (before, after))
    assert len(set(before + after[:left])) == 6 + left
    assert max(before + after[:left]) < 10
    assert sorted(after[left : left + length]) == list(range(length))
    assert f"'1' had 10 samples, and has {length}." in caplog.text


def test_another_split_of_a_source_is_refused():
    def loader(rows):
        sources = {"a": Numbered(5), "b": Subset(Numbered(40), rows)}
        return DataLoader(ts.data.Mixture(sources, {"a": 1, "b": 1}), 2)

    _, state = trained(loader(range(20)), 2)
    with pytest.raises(ts.CheckpointError, match="another part of its dataset"):
        trained(loader(range(20, 40)), 4, state)


def test_a_skipped_steps_row_names_source_and_sample(tmp_path):
    sources = {"good": [torch.ones(1)], "bad": [torch.full((1,), torch.nan)]}
    mixture = ts.data.Mixture(sources, {"good": 1, "bad": 1})
    loader = DataLoader(ts.data.Transformed(mixture, lambda batch, draws: batch), 2)
    with pytest.warns(UserWarning, match="were skipped"):
        watching().train(None, loader, max_steps=1, callbacks=[ts.JsonLinesLog(tmp_path / "log")])
    rows = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [row["sample_names"] for row in rows if row["event"] == "step"] == [
        ["bad: 0", "good: 0"]
    ]


@pytest.mark.parametrize(
    ("datasets", "weights", "error", "message"),
    [
        ([[1]], {"a": 1}, TypeError, "datasets must be a dict by name"),
        ({"a": [1]}, [1], TypeError, "weights must be a dict by name"),
        ({0: [1]}, {0: 1}, TypeError, "must be strings, got 0"),
        ({}, {}, ts.InputError, "at least one source"),
        ({"web": [1]}, {"webb": 1}, ts.InputError, "Did you mean 'web'"),
        ({"a": [1], "b": [1]}, {"a": 1}, ts.InputError, "no entry for 'b'"),
        ({"a": [1]}, {"a": -1}, ts.InputError, r"weights\['a'\] must be a finite number"),
        ({"a": [1]}, {"a": float("nan")}, ts.InputError, "must be a finite number"),
        ({"a": [1]}, {"a": "1"}, TypeError, "must be a finite number"),
        ({"a": [1]}, {"a": 0}, ts.InputError, "At least one weight must be above 0"),
        ({"a": []}, {"a": 1}, ts.InputError, r"datasets\['a'\] is empty"),
        ({"a": Stream(3)}, {"a": 1}, TypeError, "must be a map-style dataset"),
        ({"a": DataLoader([1])}, {"a": 1}, TypeError, "Pass the loader's dataset"),
    ],
)
def test_bad_arguments_are_refused(datasets, weights, error, message):
    with pytest.raises(error, match=message):
        ts.data.Mixture(datasets, weights)


def test_a_run_of_epochs_is_told_that_it_has_no_end(caplog):
    stop = Calls("on_step_end", lambda trainer, result: trainer.stop())
    watching().train(3, DataLoader(mixture_of(WEIGHTS, LENGTHS)), callbacks=[stop])
    assert "its first epoch never ends" in caplog.text


def test_what_would_never_end_or_undo_the_order_is_refused():
    class Wrapped(Numbered):
        def __len__(self):
            return len(mixture)

    mixture, trainer = mixture_of(WEIGHTS, LENGTHS), watching()
    with pytest.raises(ts.InputError, match="can't be evaluated"):
        trainer.train(None, DataLoader(mixture), eval_data=DataLoader(mixture), max_steps=1)
    sampler = WeightedRandomSampler([1, 1], 2)
    with pytest.raises(ts.InputError, match="Remove the loader's WeightedRandomSampler"):
        trainer.train(None, DataLoader(mixture, sampler=sampler), max_steps=1)
    with pytest.raises(ts.InputError, match="wrap its sources instead"):
        trainer.train(None, DataLoader(Wrapped(1)), max_steps=1)
