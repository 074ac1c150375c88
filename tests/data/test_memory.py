"""Data that remembers something between epochs goes on, after any stop, as if there was none."""

import dataclasses
import itertools
import logging
import os
import random

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

import truestep as ts
from support import remembering_data as kinds
from support.remembering_data import COUNT
from support.tiny import Calls, assert_identical
from support.watched_data import Numbered, numbers, seen, stopped_and_resumed, watching
from truestep.devices.randomness import Seeds

EPOCHS = 3
CASES = int(os.environ.get("TRUESTEP_DATA_CASES", "60"))
OTHER_ORDER = "is not what it was before"


@dataclasses.dataclass
class Case:
    dataset: str
    wrapper: str
    sampler: str
    loader: str
    workers: int
    persistent: bool
    batch_size: int
    drop_last: bool
    accumulation: int

    @classmethod
    def drawn(cls, draw):
        workers = draw.choice([0, 0, 0, 0, 1, 2])
        return cls(
            dataset=draw.choice(list(draw.choice([kinds.INDEXED, kinds.STREAMS]))),
            wrapper=draw.choice(list(kinds.WRAPPERS)),
            sampler=draw.choice(list(kinds.SAMPLERS)),
            loader=draw.choice(["DataLoader", "DataLoader", *kinds.LOADERS]),
            workers=workers,
            persistent=bool(workers) and draw.random() < 0.5,
            batch_size=draw.choice([2, 3, 4]),
            drop_last=draw.random() < 0.3,
            accumulation=draw.choice([1, 1, 2]),
        )

    def data(self):
        options = {"batch_size": self.batch_size}
        if self.dataset in kinds.STREAMS:
            dataset = kinds.STREAMS[self.dataset](COUNT)
        else:
            dataset = kinds.WRAPPERS[self.wrapper](kinds.INDEXED[self.dataset](COUNT))
            options |= kinds.SAMPLERS[self.sampler]()
        return kinds.LOADERS[self.loader](
            dataset,
            num_workers=self.workers,
            persistent_workers=self.persistent,
            drop_last=self.drop_last and "batch_sampler" not in options,
            **options,
        )

    def trainer(self):
        return watching(gradient_accumulation_steps=self.accumulation, loss_weight=len)


class Failure(Exception):
    pass


def stop_after(step, how, trainer, data, callbacks):
    def end(trainer):
        if trainer.global_step == step:
            if how == "exception":
                raise Failure
            trainer.stop()

    if how == "max_steps":
        trainer.train(EPOCHS, data, max_steps=step, callbacks=callbacks)
    elif how == "stop":
        trainer.train(EPOCHS, data, callbacks=[*callbacks, Calls("on_step_settled", end)])
    else:
        with pytest.raises(Failure):
            trainer.train(EPOCHS, data, callbacks=[*callbacks, Calls("on_step_settled", end)])


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("seed", range(CASES))
def test_any_data_stopped_at_any_steps_gives_the_unbroken_run(seed, tmp_path, caplog):
    draw = random.Random(seed)
    case = Case.drawn(draw)
    if case.loader == "StatefulDataLoader":
        pytest.importorskip("torchdata")
    whole = case.trainer()
    torch.manual_seed(0)  # torchdata's sampler takes its seed as it is made.
    whole.train(EPOCHS, case.data())

    torch.manual_seed(0)
    trainer, data, batches, story = case.trainer(), case.data(), [], [case]
    for step in sorted(draw.sample(range(1, whole.global_step), 2)):
        how = draw.choice(["max_steps", "stop", "exception"])
        is_new_process = draw.random() < 0.6
        story.append((step, how, is_new_process))
        saving = ts.Checkpoint(tmp_path, every_steps=step, every_epochs=None, background=False)
        stop_after(step, how, trainer, data, [saving])
        if is_new_process:
            batches += trainer.network.batches
            trainer, data = case.trainer(), case.data()
    trainer.train(EPOCHS, data, callbacks=[ts.Checkpoint(tmp_path, every_epochs=None)])

    batches = [batch.tolist() for batch in batches + trainer.network.batches]
    assert batches == [batch.tolist() for batch in whole.network.batches], story
    assert OTHER_ORDER not in caplog.text, story
    assert "gives other samples" not in caplog.text, story


@pytest.mark.parametrize("loader", ["DataLoader", "subclass", "holder"])
@pytest.mark.parametrize("wrapper", ["none", "concatenation", "holder"])
def test_set_epoch_reaches_a_dataset_behind_wrappers_and_lasting_workers(loader, wrapper):
    dataset = kinds.WRAPPERS[wrapper](kinds.ByEpoch(3))
    data = kinds.LOADERS[loader](dataset, 2, num_workers=1, persistent_workers=True)
    assert numbers(seen(data, epochs=2)) == [0, 1, 2, 100, 101, 102]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_with_a_state_goes_on_without_reading_anything_again(workers):
    def make():
        stream = kinds.GoesOnWithState(6)
        return DataLoader(stream, 3, num_workers=workers, persistent_workers=bool(workers))

    after = make()
    assert numbers(stopped_and_resumed(make(), after, at=4, epochs=3)) == list(range(18))
    assert after.dataset.samples.loaded == ([] if workers else list(range(12, 18)))


def test_a_stream_without_a_state_is_read_again_and_says_why(caplog):
    before, after = (DataLoader(kinds.GoesOn(6), 3) for _ in range(2))
    assert numbers(stopped_and_resumed(before, after, at=5, epochs=3)) == list(range(18))
    assert "a pass changes GoesOn.done" in caplog.text


def test_a_sampler_that_shuffles_its_list_loads_no_sample_again():
    before, after = (
        DataLoader(Numbered(8), 2, sampler=kinds.Reshuffles(list(range(8)))) for _ in range(2)
    )
    resumed = numbers(stopped_and_resumed(before, after, at=10, epochs=3))
    assert sorted(resumed[16:]) == list(range(8))
    assert after.dataset.loaded == resumed[20:]


@pytest.mark.parametrize("at", [3, 25])
def test_a_shuffled_hugging_face_stream_keeps_the_samples_in_its_buffer(at):
    datasets = pytest.importorskip("datasets")

    def make():
        rows = datasets.Dataset.from_dict({"i": range(60)}).to_iterable_dataset(num_shards=4)
        return DataLoader(
            rows.shuffle(seed=0, buffer_size=30),
            3,
            collate_fn=lambda rows: torch.tensor([[float(row["i"])] for row in rows]),
        )

    resumed = numbers(stopped_and_resumed(make(), make(), at))
    assert resumed == numbers(seen(make(), epochs=2))
    assert sorted(resumed[:60]) == sorted(resumed[60:]) == list(range(60))
    assert resumed[:60] != resumed[60:]


def test_calls_on_one_iterator_lose_no_batch():
    batches = (torch.full((1, 1), float(number)) for number in itertools.count())
    trainer = watching(gradient_accumulation_steps=2, loss_weight=len)
    trainer.train(None, batches, max_steps=2)

    def fail(*_):
        failing.remove()
        raise Failure

    failing = trainer.network.register_forward_pre_hook(fail)
    with pytest.raises(Failure):
        trainer.train(None, batches, max_steps=4)
    for until in (4, 5):
        trainer.train(None, batches, max_steps=until)
    assert numbers(trainer.network.batches) == list(range(10))


class Unseeded(kinds.Stream):
    def __iter__(self):
        return (self.samples[i] for i in random.SystemRandom().sample(range(1000), 20))


UNREPEATABLE = {
    "sampler": lambda: DataLoader(
        Numbered(1000), 4, sampler=random.SystemRandom().sample(range(1000), 20)
    ),
    "stream": lambda: DataLoader(Unseeded(20), 4),
    "stream with workers": lambda: DataLoader(Unseeded(20), 4, num_workers=1),
    "list": lambda: list(torch.rand(20, 1).split(4)),
}


@pytest.mark.parametrize(
    ("kind", "at"), [*itertools.product(UNREPEATABLE, [2]), ("sampler", 5), ("sampler", 7)]
)
def test_a_resumed_run_says_when_its_order_differs(kind, at, caplog):
    stopped_and_resumed(UNREPEATABLE[kind](), UNREPEATABLE[kind](), at)
    (said,) = [record for record in caplog.records if OTHER_ORDER in record.message]
    assert said.levelno == logging.WARNING


def test_other_data_after_a_finished_call_is_no_resume(caplog):
    trainer = watching()
    for epochs, rows in enumerate([range(4), range(4, 10)], 1):
        trainer.train(epochs, DataLoader(Subset(Numbered(10), rows), 2))
    assert numbers(trainer.network.batches) == list(range(10))
    assert OTHER_ORDER not in caplog.text


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("kind", [RandomSampler, WeightedRandomSampler])
def test_sampling_with_replacement_gives_the_samplers_own_order(kind, has_generator):
    def sampler():
        generator = torch.Generator() if has_generator else None
        return kind(range(50), replacement=True, num_samples=77, generator=generator)

    plain, seeds = sampler(), Seeds(0, "order", 0)
    seeds.apply(0)
    if has_generator:
        plain.generator.manual_seed(seeds[-1])
    expected = list(plain)
    torch.manual_seed(0)
    assert numbers(seen(DataLoader(Numbered(50), 8, sampler=sampler()))) == expected
    rows = TensorDataset(torch.arange(50.0)[:, None])
    assert numbers(seen(DataLoader(rows, 8, sampler=sampler()))) == expected


def test_a_billion_epochs_cost_nothing_before_they_are_run():
    class Batches(kinds.SamplesByEpoch):
        def __iter__(self):
            return ([index] for index in super().__iter__())

    trainer = watching()
    assert trainer.count_steps(10**12, DataLoader(Numbered(9), 4)) == 3 * 10**12
    trainer.train(10**12, DataLoader(Numbered(9), 4), max_steps=2)
    trainer = watching()
    trainer.train(10**12, DataLoader(Numbered(COUNT), batch_sampler=Batches()), max_steps=2)
    assert trainer.total_steps == trainer.global_step == 2


def test_counting_steps_leaves_the_order_alone():
    def make():
        sampler = kinds.Reshuffles(list(range(8)))
        sampler.set_epoch = lambda epoch: sampler.items.append(sampler.items.pop(0))
        return DataLoader(Numbered(8), 4, sampler=sampler)

    counted = make()
    assert watching().count_steps(3, counted) == 6
    assert_identical(seen(counted, epochs=2), seen(make(), epochs=2))
