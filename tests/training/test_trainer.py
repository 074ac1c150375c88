"""The epoch loop, evaluation, modes and options."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.tiny import assert_identical, batches, dataset, mlp, snapshot, trainer_for


class Hooks(ts.Callback):
    def __init__(self):
        self.calls = []

    def on_train_begin(self, trainer):
        self.calls.append("begin")

    def on_step_end(self, trainer, result):
        self.calls.append(result.step)

    def on_eval_end(self, trainer, scores):
        self.calls.append("eval")

    def on_epoch_end(self, trainer, summary):
        self.calls.append(f"epoch {summary['epoch']}")

    def on_train_end(self, trainer):
        self.calls.append("end")


@pytest.mark.parametrize(
    ("limits", "calls"),
    [
        ({"epochs": 2}, [1, 2, "eval", "epoch 1", 3, 4, "eval", "epoch 2"]),
        ({"epochs": None, "max_steps": 3}, [1, 2, "eval", "epoch 1", 3, "eval"]),
        ({"epochs": None, "max_items": 20}, [1, 2, "eval", "epoch 1", 3, "eval"]),
        ({"epochs": 9, "max_steps": 2}, [1, 2, "eval", "epoch 1"]),
        ({"epochs": 2, "eval_every_epochs": 2}, [1, 2, "epoch 1", 3, 4, "eval", "epoch 2"]),
        ({"epochs": 2, "eval_every_steps": 3}, [1, 2, "epoch 1", 3, "eval", 4, "epoch 2", "eval"]),
    ],
)
def test_the_order_of_hooks(limits, calls):
    hooks = Hooks()
    trainer_for(mlp()).train(data=batches(2), eval_data=batches(1), callbacks=[hooks], **limits)
    assert hooks.calls == ["begin", *calls, "end"]


def test_limits_count_in_all_and_a_stopped_run_goes_on(caplog):
    data = DataLoader(tiny.Augmented(30), 8, shuffle=True)
    whole, parts = trainer_for(mlp(dropout=0.3)), trainer_for(mlp(dropout=0.3))
    whole.train(3, data)
    assert parts.train(3, data, callbacks=[tiny.Steps(2, lambda trainer: trainer.stop())]) == []
    assert parts.global_step == 2
    parts.train(2, data)
    assert [summary["step"] for summary in parts.train(3, data)] == [4, 8, 12]
    assert "already finished" not in caplog.text
    parts.train(3, data)
    assert "already finished" in caplog.text
    assert_identical(snapshot(parts), snapshot(whole))
    assert parts.count_steps(3, data) == 12


def test_evaluation_counts_each_sample_once_whatever_the_loader():
    network, (x, y) = mlp(), tiny.samples(101)
    output = network(x).detach()
    metrics = {
        "top_1": "acc",
        "top_5": "top_5_accuracy",
        "perplexity": "perplexity",
        "confidence": lambda output, target: output.softmax(1).amax(1),
    }
    scores = trainer_for(network, metrics=metrics).eval(
        DataLoader(dataset(101), 16, True, drop_last=True)
    )
    loss = F.cross_entropy(output, y).item()
    assert scores == pytest.approx(
        {
            "loss": loss,
            "top_1": (output.argmax(1) == y).sum().item() / 101,
            "top_5": 1,
            "perplexity": math.exp(loss),
            "confidence": output.softmax(1).amax(1).mean().item(),
        }
    )
    assert {type(score) for score in scores.values()} == {float}


def test_miou_and_top_5_match_torchmetrics():
    classification = pytest.importorskip("torchmetrics.classification")
    torch.manual_seed(0)
    network = nn.Conv2d(2, 8, 1)
    data = [(torch.randn(n, 2, 5, 5), torch.randint(8, (n, 5, 5))) for n in (3, 1)]
    data[0][1][:, 0] = 255
    metrics = {
        "miou": "miou",
        "top_5": "top_5_accuracy",
        "their miou": classification.MulticlassJaccardIndex(8, ignore_index=255),
        "their top_5": classification.MulticlassAccuracy(8, 5, "micro", ignore_index=255),
    }
    scores = trainer_for(network, loss=nn.CrossEntropyLoss(ignore_index=255), metrics=metrics).eval(
        data
    )
    assert scores["miou"] == pytest.approx(scores["their miou"])
    assert scores["top_5"] == pytest.approx(scores["their top_5"])


def test_eval_and_predict_use_the_average_and_leave_the_weights():
    trainer, data = trainer_for(mlp(batchnorm=True), ema=ts.EMA(0.9, 0)), batches(4)
    history = trainer.train(1, data, eval_data={"a": data[:1], "b": data[1:]})
    before, average, (x, y) = snapshot(trainer), mlp(batchnorm=True).eval(), data[0]
    average.load_state_dict(trainer.ema_state_dict())
    assert_identical(trainer.predict(x), average(x))
    assert history[0]["eval"]["a"]["loss"] == pytest.approx(F.cross_entropy(average(x), y).item())
    assert_identical(trainer.predict(x, ema=False), trainer.network.eval()(x))
    assert_identical(snapshot(trainer), before)


def test_evaluation_disturbs_nothing_in_training():
    data = DataLoader(tiny.Augmented(30), 8, shuffle=True)
    plain, evaluated = (trainer_for(mlp(True, 0.3), ema=True) for _ in range(2))
    plain.train(2, data)
    evaluated.train(2, data, eval_data=data, eval_every_steps=1)
    assert_identical(snapshot(evaluated), snapshot(plain))
    assert evaluated.eval(data) == evaluated.eval(DataLoader(data.dataset, 8))


def test_the_callers_generators_are_left_alone():
    def draw_after(work):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        work()
        return torch.rand(()).item(), np.random.rand(), random.random()

    trainer, data = trainer_for(mlp(dropout=0.5), deterministic=True), batches(2)
    for work in (
        lambda: trainer.train(1, data),
        lambda: trainer.step(*data),
        lambda: trainer.eval(data),
    ):
        assert draw_after(work) == draw_after(lambda: None)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_layer_in_eval_mode_stays_so():
    network = mlp(batchnorm=True)
    network[1].eval()
    trainer_for(network).train(2, batches(2), eval_data=batches(1))
    assert network[1].num_batches_tracked == 0
    assert network.training and network[3].training

    network.eval()
    trainer_for(network).step(*batches(1))
    assert network[1].num_batches_tracked == 1


def test_schedules_by_epoch_and_on_plateaus():
    steps = tiny.Steps()
    trainer = trainer_for(mlp(), lr_schedule_interval="epoch")
    trainer.set_lr_schedule([0.3, 0.2])
    trainer.train(3, batches(2), callbacks=[steps])
    assert steps.column("lr") == [0.3, 0.3, 0.2, 0.2, 0.2, 0.2]

    network, steps = mlp(), tiny.Steps()
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-6)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=0, threshold=0.5
    )
    trainer = trainer_for(network, optimizer, lr_schedule=plateau)
    trainer.train(4, batches(1), eval_data=batches(1), callbacks=[steps])
    assert steps.column("lr") == [1e-6, 1e-6, 5e-7, 2.5e-7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amp_level": "02"}, "amp_level.*'O2'.*'02'"),
        ({"loss_scale": 0.5}, "loss_scale.*at least 1.*0.5"),
        ({"loss_scale": math.nan}, "loss_scale.*nan"),
        ({"loss_scale": True}, "loss_scale.*True"),
        ({"loss_scale_type": "dinamic"}, "loss_scale_type.*Did you mean 'dynamic'"),
        ({"loss_scale_type": "DYNAMIC", "drop_overflow_update": False}, "contradicts"),
        ({"loss_scale_type": "fixed", "loss_scale": ts.DynamicLossScale(8)}, "contradicts"),
        ({"clip_grad": 1.0}, "clip_grad.*1.0"),
        ({"clip_grad": True, "clip_value": 0}, "clip_value.*above 0"),
        ({"ema": 0.99}, "ema must be"),
        ({"ema": True, "ema_decay": 1.5}, "ema_decay.*below 1.*1.5"),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps.*at least 1"),
        ({"gradient_accumulation_steps": 2.0}, "whole number"),
        ({"lr_schedule": []}, "empty"),
        ({"lr_schedule": [0.1, -1]}, r"lr_schedule\[1\]"),
        ({"lr_schedule": "cosine"}, "lr_schedule must be"),
        ({"lr_schedule_interval": "step"}, "'update', 'epoch'"),
        ({"strategy": "ddp"}, "strategy.*'ddp'"),
        ({"device": "npu"}, "device.*'npu'"),
        ({"device": "cuda:99"}, "GPU number 99"),
        ({"metrics": {"top1_accuracy"}}, "Did you mean 'top_1_accuracy'"),
        ({"loss": nn.CrossEntropyLoss}, "loss must be"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "reduction='none'"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "neither the network nor the loss"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer_for(mlp(), **options)


def test_optimizers_that_cannot_work_are_refused():
    network = mlp()
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        trainer_for(network, torch.optim.LBFGS(network.parameters()))
    with pytest.raises(ValueError, match=r"two hold '0\.bias'"):
        trainer_for(network, [torch.optim.SGD(network.parameters()) for _ in range(2)])


@pytest.mark.parametrize("option", ["clip_value", "ema_decay"])
def test_an_option_without_effect_is_reported(option):
    with pytest.warns(UserWarning, match=f"{option}=0.5 has no effect"):
        trainer_for(mlp(), **{option: 0.5})


def test_importing_loads_little_and_changes_nothing():
    script = """
import logging, signal, sys, torch
state = lambda: (torch.get_rng_state().tolist(), signal.getsignal(15), logging.root.handlers[:])
before, loaded = state(), set(sys.modules)
import truestep
truestep.create_trainer, truestep.Checkpoint
assert state() == before
print(*{name.split(".")[0] for name in set(sys.modules) - loaded} - sys.stdlib_module_names)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert set(done.stdout.split()) <= {"truestep", "torch", "numpy", "safetensors"}
