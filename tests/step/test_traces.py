"""Training traces and scale sequences that MindSpore, MindCV and Paddle recorded."""

import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import truestep as ts

REFERENCE = Path(__file__).parents[1] / "reference"
DEPARTED_FROM = {
    "mindcv_accumulate_adamw",
    "mindcv_accumulate_clip_ema",
    "mindcv_accumulate_across_epochs",
    "mindcv_overflow_accumulate",
    "momentum_l2_batchnorm",
}


def load(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())


FILES = {source: load(f"traces_{source}") for source in ("mindspore", "paddle")}
TRACES = [
    pytest.param(source, case, id=f"{source}-{case['name']}")
    for source, file in FILES.items()
    for case in file["cases"]
    if case["name"] not in DEPARTED_FROM
]


def build_network(file, batchnorm):
    size = file["model"]
    layers = OrderedDict(fc1=nn.Linear(size["inputs"], size["hidden"]))
    if batchnorm:
        layers["bn"] = nn.BatchNorm1d(size["hidden"])
    layers.update(relu=nn.ReLU(), fc2=nn.Linear(size["hidden"], size["classes"]))
    network = nn.Sequential(layers)
    values = file["init"] | (file["init_bn"] if batchnorm else {})
    network.load_state_dict({k: torch.tensor(v) for k, v in values.items()}, strict=False)
    return network


def build_optimizer(source, spec, network):
    named = dict(network.named_parameters())
    groups = [
        {"params": [p for name, p in named.items() if name not in spec["no_decay"]]},
        {"params": [named[name] for name in spec["no_decay"]], "weight_decay": 0.0},
    ]
    common = {"lr": 1.0 if isinstance(spec["lr"], list) else spec["lr"]}
    common["weight_decay"] = spec["weight_decay"]
    if spec["type"] in ("momentum", "sgd"):
        options = {key: spec[key] for key in ("momentum", "nesterov", "dampening")}
        return torch.optim.SGD(groups, **common, **options)
    kind = {
        "adam": ts.optim.MindSporeAdam if source == "mindspore" else torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "adam_weight_decay": ts.optim.AdamWeightDecay,
    }[spec["type"]]
    return kind(groups, **common, betas=tuple(spec["betas"]), eps=spec["eps"])


def trainer_options(case):
    options = {"gradient_accumulation_steps": case["accumulate"], "clip_grad": []}
    if isinstance(case["optimizer"]["lr"], list):
        options["lr_schedule"] = case["optimizer"]["lr"]
    if case["clip_value"]:
        options["clip_grad"].append(ts.ClipValue(case["clip_value"]))
    if case["clip_norm"]:
        options["clip_grad"].append(ts.ClipNorm(case["clip_norm"]))
    if case["ema"]:
        options["ema"] = ts.EMA(**case["ema"])
    if scale := case["loss_scale"]:
        options["drop_overflow_update"] = scale["drop_overflow_update"]
        options["loss_scale"] = scale["value"]
        if scale["type"] == "dynamic":
            options["loss_scale"] = ts.DynamicLossScale(
                scale["value"], scale["factor"], scale["window"], 1 / scale["factor"]
            )
    return options


def assert_weights(actual, expected, tolerance):
    for name, values in expected.items():
        torch.testing.assert_close(actual[name], torch.tensor(values), atol=tolerance, rtol=0)


def test_all_the_traces_that_we_follow_are_here():
    assert len(TRACES) == 33


@pytest.mark.parametrize(("source", "case"), TRACES)
def test_trace(source, case):
    file, expected, tolerance = FILES[source], case["expected"], case["tolerance"]
    network = build_network(file, case["batchnorm"])
    smooth_over = "others" if case["loss"]["type"] == "zoo" else "all"
    cross_entropy = ts.CrossEntropy(case["loss"]["smoothing"], smooth_over=smooth_over)
    losses, scales = [], []

    def loss(output, target):
        losses.append(cross_entropy(output, target))
        return losses[-1] * (torch.inf if len(losses) - 1 in case["overflow_at"] else 1)

    class Scales(ts.Callback):
        def on_step_end(self, trainer, result):
            scales.append(result.loss_scale)

    optimizer = build_optimizer(source, case["optimizer"], network)
    options = trainer_options(case) | {"loss_weight": lambda batch: len(batch[0])}
    trainer = ts.create_trainer(network, loss, optimizer, **options)
    batches = [(torch.tensor(b["x"]), torch.tensor(b["y"])) for b in file["batches"]]
    trainer.train(case["epochs"], batches, callbacks=[Scales()])

    for mine, theirs in zip(losses, expected["loss"], strict=True):
        assert theirs is None or mine.item() == pytest.approx(theirs, abs=tolerance)
    assert_weights(network.state_dict(), expected["weights"], tolerance)
    if case["ema"]:
        assert_weights(trainer.ema_state_dict(), expected["ema_weights"], tolerance)
    if case["overflow_at"]:
        assert scales[1:] == expected["scale_after"][:-1]


def scales_after(policy, overflows):
    network = nn.Linear(1, 1, bias=False)
    trainer = ts.create_trainer(
        network,
        lambda output, factor: (output * factor).mean(),
        torch.optim.SGD(network.parameters(), lr=0.0),
        loss_scale=policy,
        max_consecutive_skips=10_000,
    )
    factors = [torch.inf if overflow else 1e-3 for overflow in (*overflows, False)]
    return [trainer.step((torch.ones(1, 1), torch.tensor([f]))).loss_scale for f in factors][1:]


@pytest.mark.parametrize("case", load("loss_scale_mindspore")["cases"], ids=lambda c: c["name"])
def test_mindspore_scale(case):
    policy = ts.DynamicLossScale(case["init"], case["factor"], case["window"], 1 / case["factor"])
    assert scales_after(policy, case["overflow"]) == pytest.approx(case["update_cell"], rel=1e-5)


@pytest.mark.parametrize("case", load("loss_scale_paddle")["cases"], ids=lambda c: c["name"])
def test_paddle_scale(case):
    policy = ts.DynamicLossScale(
        case["init"],
        growth_factor=case["incr_ratio"],
        growth_interval=case["incr_every_n_steps"],
        backoff_factor=case["decr_ratio"],
        backoff_after=case["decr_every_n_nan_or_inf"],
    )
    assert scales_after(policy, case["overflow"]) == pytest.approx(case["update_op"], rel=1e-5)
