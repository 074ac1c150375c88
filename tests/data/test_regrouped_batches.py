"""A resume whose batch sampler groups the samples differently."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from truestep.recipes.translate.batches import Example, LengthBatches

COUNT = 60
EXAMPLES = [Example([1] * (index % 7), [1] * (index % 5), "") for index in range(COUNT)]


def train(folder, seen, size, max_steps=None, tokens=None, **options):
    """Train for two epochs, and add the indices of each step's samples to `seen`."""

    class Note(ts.Callback):
        def on_step_end(self, trainer, result):
            seen.append(sorted(set(loaded)))
            assert sorted(trainer.samples_of(result.step, data)) == seen[-1]
            loaded.clear()

    def loss(output, target):
        loaded.extend(target.flatten().int().tolist())
        return torch.nn.functional.mse_loss(output, target)

    network, loaded = torch.nn.Linear(1, 1), []
    trainer = ts.create_trainer(
        network, loss, torch.optim.SGD(network.parameters(), 1e-5), seed=0, **options
    )
    dataset = TensorDataset(torch.ones(COUNT, 1), torch.arange(COUNT).float()[:, None])
    data = DataLoader(dataset, batch_sampler=LengthBatches(EXAMPLES, size, tokens, shuffle=True))
    trainer.train(2, data, callbacks=[Note(), ts.Checkpoint(folder)], max_steps=max_steps)
    return trainer


@pytest.mark.parametrize(
    "change",
    [
        {"size": 9},
        {"size": 2},
        {"size": 4, "tokens": 16},
        {"size": 4, "gradient_accumulation_steps": 2},
        {"size": 3, "samples_per_step": 7},
    ],
)
def test_each_sample_comes_once_an_epoch(change, tmp_path, caplog):
    seen = []
    train(tmp_path, seen, 4, 4)
    train(tmp_path, seen, max_steps=6, **change)
    train(tmp_path, seen, max_steps=7, **change)
    trainer = train(tmp_path, seen, 5)
    end = trainer.history[0]["step"]
    for steps in (seen[:end], seen[end:]):
        assert sorted(index for step in steps for index in step) == list(range(COUNT))
    assert trainer.total_steps == len(seen)
    assert "miss or repeat" not in caplog.text


def test_another_size_between_epochs_is_not_taken_for_other_data(tmp_path, caplog):
    train(tmp_path, [], 4, 15)
    train(tmp_path, [], 6)
    assert "miss or repeat" not in caplog.text
