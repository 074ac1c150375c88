"""Data gives the same run on its way to a GPU as it does on a CPU."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import truestep as ts
from support import processes, tiny
from support.amp import DEVICES
from support.jobs import Stream
from support.tiny import assert_identical, assert_near


def trained(device, data, epochs=2, callbacks=(), **options):
    trainer = tiny.trainer_for(tiny.mlp(), device=device, **options)
    history = trainer.train(epochs, data, callbacks=callbacks)
    return trainer.full_state_dict(), [summary["skipped"] for summary in history]


class Shifted:
    """A transform that holds a tensor on the device, and a function that can't be pickled."""

    def __init__(self, device):
        self.shift = torch.ones(tiny.FEATURES, device=device)
        self.add = lambda x: x + self.shift

    def __call__(self, batch, draws):
        return self.add(batch[0]), batch[1]


DATASETS = {
    "indexed": lambda device: tiny.Augmented(16),
    "stream": lambda device: Stream(tiny.Augmented(16)),
    "transformed": lambda device: Subset(
        ts.data.Transformed(tiny.Augmented(20), Shifted(device)), range(16)
    ),
}


@pytest.mark.cuda
@pytest.mark.parametrize("kind", DATASETS)
def test_workers_need_not_be_forks_of_the_trainer(kind):
    def run(device, context):
        dataset = DATASETS[kind](device)
        return trained(
            device, DataLoader(dataset, 8, num_workers=1, multiprocessing_context=context)
        )

    assert_near(run("cuda", processes.server()), run("cpu", "fork"))


@pytest.mark.cuda
def test_an_image_transform_still_works_in_workers_once_it_has_run_on_a_gpu():
    pixels = torch.arange(8, dtype=torch.uint8).view(2, 1, 2, 2)
    transform = ts.data.ImageTransform(0.5, 0.25)
    (expected,) = transform([pixels.cuda()], None)
    dataset = ts.data.Transformed(TensorDataset(pixels), transform)
    ((images,),) = DataLoader(dataset, 2, num_workers=1)
    assert_near(images, expected.cpu())


def with_expanded_rows(samples):
    x, y = default_collate(samples)
    return x[:, :1].expand_as(x), y


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_may_hold_an_expanded_tensor(workers):
    data = DataLoader(tiny.dataset(16), 8, num_workers=workers, collate_fn=with_expanded_rows)
    assert_near(trained("cuda", data), trained("cpu", data))


def zero_the_labels(dataset):
    dataset.tensors[1].zero_()


def replace_the_labels(dataset):
    dataset.tensors = dataset.tensors[0], torch.zeros_like(dataset.tensors[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", [zero_the_labels, replace_the_labels])
def test_a_change_to_a_tensor_dataset_is_seen_by_the_next_step(change, device):
    dataset, batches = tiny.dataset(32), tiny.batches(4)
    relabel = tiny.Steps(2, lambda trainer: change(dataset))
    expected = batches[:2] + [(x, torch.zeros_like(y)) for x, y in batches[2:]]
    assert_identical(
        trained(device, DataLoader(dataset, 8), 1, [relabel]), trained(device, expected, 1)
    )


def masked_error(network, batch):
    x, mask = batch
    errors = nn.functional.mse_loss(network(x), x[:, : tiny.CLASSES], reduction="none")
    return (errors * mask).sum() / mask.sum()


MASKED_LOSSES = {
    "declared": ts.Objective(masked_error, count=lambda batch: batch[1].sum()),
    "returned": ts.Objective(lambda n, batch: ts.Loss(masked_error(n, batch), batch[1].sum())),
    "read": ts.Objective(masked_error),
}


@pytest.mark.cuda
@pytest.mark.parametrize("count", MASKED_LOSSES)
@pytest.mark.parametrize("held_on", ["cpu", "cuda"])
def test_a_batch_without_targets_leaves_the_rest_of_its_step_alone(count, held_on):
    def data(device):
        return DataLoader(TensorDataset(tiny.samples(32)[0].to(device), mask.to(device)), 8)

    mask = torch.ones(32, tiny.CLASSES)
    mask[:8] = 0
    options = {"loss": MASKED_LOSSES[count], "gradient_accumulation_steps": 2}
    weights, skipped = trained("cuda", data(held_on), **options)
    assert skipped == [0, 0]
    assert_near(weights, trained("cpu", data("cpu"), **options)[0])
