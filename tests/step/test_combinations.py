"""Drawn combinations of options, each against a short handwritten loop."""

import copy
import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import tiny
from support.devices import LateDevice, MetaDevice
from truestep._support.tree import tensors_in

OPTIMIZERS = [
    lambda p: torch.optim.SGD(p, lr=1),
    lambda p: torch.optim.SGD(p, lr=1, momentum=0.9, nesterov=True, weight_decay=0.01),
    lambda p: torch.optim.SGD(p, lr=1, momentum=0.9, dampening=0.2),
    lambda p: torch.optim.Adam(p, lr=1, eps=0.1, weight_decay=0.01, amsgrad=True),
    lambda p: torch.optim.AdamW(p, lr=1, eps=0.1),
    lambda p: torch.optim.RMSprop(p, lr=1, eps=0.1),
]
CLIPS = [[], [ts.ClipNorm(0.3)], [ts.ClipValue(0.05), ts.ClipNorm(0.2)], [ts.ClipTensorNorm(0.1)]]


def forward(network, x, level, half):
    """The levels, written out for Linear, BatchNorm, Tanh, Linear."""
    first, norm, _, _, last = network
    if level == "O0":
        return network(x)

    def linear(layer, x):
        weights = (None if p is None else p.to(half).float() for p in (layer.weight, layer.bias))
        return F.linear(x.to(half).float(), *weights).to(half)

    hidden = norm(linear(first, x).float())
    return linear(last, torch.tanh(hidden.to(half))).float()


def hidden_mean(logits, y):
    """Of the samples with an even label, which only the loss knows to count."""
    counted = y % 2 == 0
    return (logits.square().mean(1) * counted).sum() / counted.sum().clamp(min=1), counted.sum()


def spread_out(logits, y):
    return F.cross_entropy(logits, y) - 0.1 * logits.std(0).mean()


def two_terms(network, batch):
    logits = network(batch[0])
    return {"classes": F.cross_entropy(logits, batch[1]), "size": logits.square().sum() / 100}


def by_samples(pairs):
    return F.cross_entropy(*map(torch.cat, zip(*pairs, strict=True)))


def plus_size(pairs):
    return by_samples(pairs) + sum(logits.square().sum() for logits, _ in pairs) / 100


def joined(loss):
    return lambda pairs: loss(*map(torch.cat, zip(*pairs, strict=True)))


# Each is the trainer's `loss`, and a whole step's loss from each batch's (logits, labels).
OBJECTIVES = [
    (nn.CrossEntropyLoss(), by_samples),
    (
        lambda logits, y: F.cross_entropy(logits, y, ignore_index=1),
        joined(functools.partial(F.cross_entropy, ignore_index=1)),
    ),
    (ts.Objective(two_terms), plus_size),
    (ts.Objective(two_terms, count={"classes": "samples", "size": "sum"}), plus_size),
    (
        ts.Objective(lambda network, batch: ts.Loss(*hidden_mean(network(batch[0]), batch[1]))),
        joined(lambda logits, y: hidden_mean(logits, y)[0]),
    ),
    (
        ts.WholeStep(lambda network, b: (network(b[0]), b[1]), lambda _, *rows: spread_out(*rows)),
        joined(spread_out),
    ),
]


def by_hand(network, windows, case):
    level, half, clips, rates = case.level, case.half, case.clips, case.rates
    scale, dynamic = case.scale, case.dynamic
    optimizer, parameters = case.make_optimizer(network.parameters()), list(network.parameters())
    average, updates, clean, scales = copy.deepcopy(network.state_dict()), 0, 0, []
    for window in windows:
        scales.append(scale)
        before = copy.deepcopy(network.state_dict())
        optimizer.zero_grad()
        pairs = [(forward(network, x, level, half), y) for x, y in window]
        (case.step_loss(pairs) * scale).backward()
        if not all(p.grad.isfinite().all() for p in parameters):
            network.load_state_dict(before)
            scale, clean = max(scale / 2, 1) if dynamic else scale, 0
            continue
        for parameter in parameters:
            parameter.grad /= scale
        for clip in clips:
            if isinstance(clip, ts.ClipValue):
                nn.utils.clip_grad_value_(parameters, clip.limit)
            else:
                for part in [parameters] if isinstance(clip, ts.ClipNorm) else parameters:
                    nn.utils.clip_grad_norm_(part, clip.limit)
        optimizer.param_groups[0]["lr"] = rates[min(updates, len(rates) - 1)]
        optimizer.step()
        updates, clean = updates + 1, clean + 1
        decay = 0.9 * (1 - math.exp(-updates / 4))
        for key, value in network.state_dict().items():
            mixed = decay * average[key] + (1 - decay) * value
            average[key] = mixed if value.is_floating_point() else value.clone()
        if dynamic and clean == 3:
            scale, clean = scale * 2, 0
    return average, scales


class Combination:
    """Options, a network and data with some bad batches, all drawn from a seed."""

    def __init__(self, seed, optimizers=OPTIMIZERS, objectives=OBJECTIVES):
        draw = random.Random(seed)
        self.level = draw.choice(["O0", "O1", "O2", "O3"])
        self.half = draw.choice([torch.float16, torch.bfloat16])
        self.scale, self.dynamic = draw.choice([1, 8, 256]), draw.random() < 0.5
        self.accumulation, self.clips = draw.randint(1, 3), draw.choice(CLIPS)
        self.ema, self.make_optimizer = draw.random() < 0.7, draw.choice(optimizers)
        self.rates = [draw.uniform(0.01, 0.05) for _ in range(5)]
        self.data = [tiny.samples(draw.randint(6, 12), seed=100 * seed + i) for i in range(11)]
        self.bad = draw.sample(range(len(self.data)), draw.randint(0, 2))
        for place in self.bad:
            self.data[place] = tiny.poisoned(self.data[place], draw.choice([math.nan, math.inf]))
        self.network = tiny.mlp(batchnorm=draw.random() < 0.5, seed=seed)
        self.loss, self.step_loss = draw.choice(objectives)

    def train(self, device):
        """The trainer, and each step's result."""
        policy = ts.DynamicLossScale(self.scale, growth_interval=3)
        trainer = tiny.trainer_for(
            self.network,
            self.make_optimizer(self.network.parameters()),
            self.loss,
            device=device,
            amp_level=self.level,
            amp_dtype=self.half,
            loss_scale=policy if self.dynamic else self.scale,
            loss_scale_type="dynamic" if self.dynamic else "fixed",
            gradient_accumulation_steps=self.accumulation,
            clip_grad=self.clips,
            ema=self.ema and ts.EMA(0.9, ramp_updates=4),
            lr_schedule=self.rates,
        )
        results = []
        keep = tiny.Calls("on_step_end", lambda _, result: results.append(result))
        trainer.train(1, self.data, callbacks=[keep])
        return trainer, results


@pytest.mark.parametrize("seed", range(30))
def test_a_tuned_combination_reads_nothing_and_keeps_every_tensor_on_its_device(seed):
    case = Combination(
        seed, [OPTIMIZERS[i] for i in (0, 1, 3, 4)], OBJECTIVES[::3] + OBJECTIVES[5:]
    )
    case.network.to("meta")
    trainer, results = case.train(MetaDevice())
    assert len(results) == math.ceil(len(case.data) / case.accumulation)
    state = [list(own.values()) for own in trainer.optimizers[0].state.values()]
    assert all(tensor.is_meta for tensor in tensors_in([results[-1].outputs, state]))


def test_meta_shows_the_read_of_an_optimizer_without_a_fused_kernel():
    case = Combination(0, OPTIMIZERS[-1:], OBJECTIVES[:1])
    case.network.to("meta")
    with pytest.raises(RuntimeError, match="meta tensor"):
        case.train(MetaDevice())


@pytest.mark.parametrize("late", [False, True], ids=["cpu", "late"])
@pytest.mark.parametrize("seed", range(120))
def test_a_combination_matches_a_handwritten_loop(seed, late):
    case = Combination(seed)
    network, level, half, ema, size = (
        case.network,
        case.level,
        case.half,
        case.ema,
        case.accumulation,
    )
    windows = [case.data[i : i + size] for i in range(0, len(case.data), size)]
    start, expected = copy.deepcopy(network.state_dict()), copy.deepcopy(network)
    average, scales = by_hand(expected, windows, case)
    trainer, results = case.train(LateDevice() if late else "cpu")

    skipped = {place // size for place in case.bad}
    assert [result.skipped for result in results] == [i in skipped for i in range(len(windows))]
    assert [result.loss_scale for result in results] == scales
    # In half, the two may round an activation to neighbouring values. The weights then differ by
    # a few such roundings of the distance that they have moved.
    moved = max((expected.state_dict()[k] - v).abs().max() for k, v in start.items() if v.ndim)
    tolerance = 1e-5 if level == "O0" else 2 * torch.finfo(half).eps * float(moved)
    tiny.assert_near(network.state_dict(), expected.state_dict(), tolerance)
    if ema:
        tiny.assert_near(trainer.ema_state_dict(), average, tolerance)
