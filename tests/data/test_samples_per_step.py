"""With `samples_per_step`, a step has the same samples whatever the batches are."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.jobs import Stream
from support.tiny import assert_near

COUNT, STEP = 47, 10


class Uneven:
    """A batch sampler of the user's."""

    def __iter__(self):
        cuts = [0, 3, 4, 17, 20, 29, 41, COUNT]
        return (list(range(a, b)) for a, b in itertools.pairwise(cuts))

    def __len__(self):
        return 7


DATA = {
    "batches of 4": lambda: DataLoader(tiny.dataset(COUNT), 4),
    "batches of 64": lambda: DataLoader(tiny.dataset(COUNT), 64),
    "a batch sampler": lambda: DataLoader(tiny.dataset(COUNT), batch_sampler=Uneven()),
    "a stream": lambda: DataLoader(Stream(tiny.dataset(COUNT)), 3),
    "a stream's worker": lambda: DataLoader(Stream(tiny.dataset(COUNT)), 5, num_workers=1),
    "a list": lambda: list(DataLoader(tiny.dataset(COUNT), batch_sampler=Uneven())),
}


def by_hand(epochs):
    network = tiny.mlp()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for x, y in [*DataLoader(tiny.dataset(COUNT), STEP)] * epochs:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network.state_dict()


@pytest.mark.parametrize("name", DATA)
def test_the_step_holds_across_a_resume(name, tmp_path):
    steps = tiny.Steps()
    for max_steps in (2, None):
        trainer = tiny.trainer_for(tiny.mlp(), samples_per_step=STEP)
        callbacks = [steps, ts.Checkpoint(tmp_path)]
        trainer.train(2, DATA[name](), max_steps=max_steps, callbacks=callbacks)
    assert steps.column("samples") == [10, 10, 10, 10, 7] * 2
    assert trainer.steps_per_epoch == (None if "stream" in name else 5)
    assert_near(trainer.network.state_dict(), by_hand(2))


@pytest.mark.parametrize("name", ["batches of 4", "a batch sampler"])
def test_samples_of(name):
    trainer = tiny.trainer_for(tiny.mlp(), samples_per_step=STEP)
    assert trainer.samples_of(7, DATA[name]()) == list(range(10, 20))


def test_one_iterator_over_several_calls_loses_nothing():
    trainer, batches = tiny.trainer_for(tiny.mlp(), samples_per_step=STEP), iter(DATA["a list"]())
    for max_steps in (1, 3, None):
        trainer.train(1, batches, max_steps=max_steps)
    assert_near(trainer.network.state_dict(), by_hand(1))


def test_the_batch_size_may_change_on_resume(tmp_path):
    for batch_size, max_steps in ((5, 2), (3, None)):
        trainer = tiny.trainer_for(tiny.mlp(), samples_per_step=STEP)
        data = DataLoader(tiny.dataset(COUNT), batch_size)
        trainer.train(1, data, max_steps=max_steps, callbacks=[ts.Checkpoint(tmp_path)])
    assert_near(trainer.network.state_dict(), by_hand(1))


@pytest.mark.parametrize(("batch_size", "is_said"), [(4, True), (5, False)])
def test_smaller_batches_for_batchnorm_are_mentioned(batch_size, is_said, caplog):
    trainer = tiny.trainer_for(tiny.mlp(batchnorm=True), samples_per_step=STEP)
    trainer.train(1, DataLoader(tiny.dataset(40), batch_size))
    assert ("BatchNorm will see batches of as few as 3" in caplog.text) == is_said


def test_refusals():
    with pytest.raises(ts.InputError, match="contradicts gradient_accumulation_steps"):
        tiny.trainer_for(tiny.mlp(), samples_per_step=8, gradient_accumulation_steps=2)
    with pytest.raises(ts.InputError, match="samples_per_step"):
        tiny.trainer_for(tiny.mlp(), samples_per_step=0)
    trainer = tiny.trainer_for(tiny.mlp(), samples_per_step=STEP)
    with pytest.raises(ts.InputError, match="whole batches of 3"):
        trainer.train(1, DataLoader(Stream(tiny.dataset(COUNT)), 3, num_workers=1))
