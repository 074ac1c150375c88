"""Each job's step is that of a handwritten loop, however its samples are split."""

import copy

import pytest
import torch
from torch import nn

import truestep as ts
from support import ranks, real_jobs
from support.devices import MetaDevice
from support.real_jobs import JOBS, SPLITS, job, sgd
from support.tiny import assert_near

UNEQUAL = SPLITS["unequal batches"]


def assert_right(name, split, outcome):
    (weights, loss, warned), (expected, expected_loss) = outcome, job(name).expected(split)
    start = job(name).network.state_dict()
    moved = max((expected[key] - value).abs().max() for key, value in start.items())
    assert moved > 0
    assert_near(weights, expected, 1e-4 * float(moved) + 2e-7)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert warned == []


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", JOBS)
def test_a_step_is_that_of_a_handwritten_loop(name, split):
    assert_right(name, SPLITS[split], job(name).trained(SPLITS[split]))


@pytest.mark.parametrize("name", [name for name in JOBS if name != "graphs"])
def test_so_it_is_with_batches_that_come_ready_made(name):
    assert_right(name, UNEQUAL, job(name).trained(UNEQUAL, ready=True))


def test_ready_batches_that_are_not_laid_out_in_rows_get_a_warning():
    (warning,) = job("graphs").trained(UNEQUAL, ready=True)[2]
    assert "loss_weight" in warning


def test_so_it_is_on_two_ranks():
    for outcomes in ranks.run(2, real_jobs.train_all, ["data_parallel", "sharded"]):
        assert len(outcomes) == 2 * len(JOBS)
        for (name, strategy), outcome in outcomes.items():
            try:
                assert_right(name, UNEQUAL, outcome)
            except AssertionError as error:
                raise AssertionError(f"{name}, {strategy}: {error}") from None


@pytest.mark.parametrize("name", [name for name in JOBS if name != "Faster R-CNN"])
def test_the_evaluation_loss_does_not_depend_on_the_split(name):
    task = job(name)
    network = copy.deepcopy(task.network)
    trainer = ts.create_trainer(network, task.loss, sgd(network), gradient_accumulation_steps=3)
    loader = torch.utils.data.DataLoader(
        task.samples, batch_sampler=UNEQUAL, collate_fn=task.collate
    )
    loss = trainer.eval(loader)["loss"]
    (batch,) = task.batches(SPLITS["one batch"])
    assert loss == pytest.approx(task.by_hand(network.eval(), batch).item(), rel=1e-5)


def test_lora_trains_its_base_in_training_mode():
    network, modes = copy.deepcopy(job("LoRA").network), []
    layer = network.base_model.model.model.layers[0].mlp
    assert network.training and not layer.training
    layer.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    ts.create_trainer(network, None, sgd(network)).train(2, job("LoRA").batches([range(8)]))
    assert modes == [True, True]


@pytest.mark.parametrize("name", ["Llava", "TrOCR", "prompt tuning", "LoRA"])
def test_token_accuracy_lines_up_labels_as_the_loss_does(name, recwarn):
    network, (batch,) = copy.deepcopy(job(name).network), job(name).batches([range(8)])
    trainer = ts.create_trainer(network, None, sgd(network), {"acc"})
    # The loss's gradient is lowest at the class that it wants at each position.
    output = network.eval()(**batch)
    (gradient,) = torch.autograd.grad(output.loss, output.logits)
    scored = gradient.abs().sum(2) > 0
    right = (output.logits.argmax(2) == gradient.argmin(2))[scored]
    assert trainer.eval([batch])["acc"] == pytest.approx(right.double().mean().item())

    def accuracy_if_right_at(places):
        push = 1e4 * torch.where(places[..., None], -gradient, gradient)
        head = network.get_output_embeddings()
        with head.register_forward_hook(lambda module, args, logits: logits + push):
            return trainer.eval([batch])["acc"]

    # A new network is hardly ever right. Only a share between 0 and 1 shows a label left out.
    some = scored & (scored.flatten().cumsum(0).view_as(scored) % 3 > 0)
    assert accuracy_if_right_at(some) == pytest.approx((some.sum() / scored.sum()).item())
    assert accuracy_if_right_at(scored) == 1
    assert not [warning for warning in recwarn if issubclass(warning.category, UserWarning)]


class Detections:
    def reset(self):
        self.pairs = []

    def update(self, output, target):
        self.pairs += zip(output, target, strict=True)

    def compute(self):
        return sum("scores" in found and "boxes" in wanted for found, wanted in self.pairs)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_detector_trains_and_is_scored_as_it_is(level):
    task, boxes = job("Faster R-CNN"), []
    network, batches = copy.deepcopy(task.network), task.batches(UNEQUAL)
    network.rpn.register_forward_pre_hook(lambda _, args: boxes.extend(t["boxes"] for t in args[2]))
    trainer = ts.create_trainer(
        network, None, sgd(network), {"images": Detections()}, amp_level=level, loss_scale=64
    )
    expected = copy.deepcopy(task.network)(*batches[0])
    result = trainer.step(batches[0])
    assert (result.skipped, result.samples) == (False, 5)
    assert result.terms == pytest.approx({k: v.item() for k, v in expected.items()}, abs=0.02)
    assert torch.equal(boxes[1], batches[0][1][1]["boxes"])
    assert trainer.eval(batches) == {"images": 8}


def test_a_detectors_four_counts_are_read():
    """Its samplers take every anchor and proposal here, so the whole batch has one right update."""
    task = copy.copy(job("Faster R-CNN"))
    task.options, task.by_sample = {}, False
    (weights, loss, warned), (expected, expected_loss) = (
        task.trained(UNEQUAL),
        task.expected(UNEQUAL),
    )
    assert_near(weights, expected, 1e-6)
    assert (loss, warned) == (pytest.approx(expected_loss, rel=1e-5), [])


def test_a_coupled_loss_is_pointed_to_whole_step():
    task = copy.copy(job("InfoNCE"))
    task.loss = ts.Objective(real_jobs.contrastive_loss)
    (warning,) = task.trained(UNEQUAL)[2]
    assert "WholeStep" in warning
    assert task.trained(SPLITS["one batch"])[2] == []


def test_a_batch_with_its_own_to_is_moved_by_it():
    class Batch:
        def __init__(self, x):
            self.x, self.num_graphs = x, len(x)

        def to(self, device):
            return Batch(self.x.to(device))

    network = nn.Linear(3, 1, device="meta")
    objective = ts.Objective(lambda network, batch: network(batch.x).mean(), count="samples")
    trainer = ts.create_trainer(network, objective, sgd(network), device=MetaDevice())
    assert trainer.step(Batch(torch.ones(5, 3)), Batch(torch.ones(2, 3))).samples == 7
