"""Drawn combinations of options, each against a short handwritten loop."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import tiny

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


def by_hand(network, make_optimizer, windows, level, half, scale, dynamic, clips, rates):
    optimizer, parameters = make_optimizer(network.parameters()), list(network.parameters())
    average, updates, clean, scales = copy.deepcopy(network.state_dict()), 0, 0, []
    for window in windows:
        scales.append(scale)
        before = copy.deepcopy(network.state_dict())
        optimizer.zero_grad()
        for x, y in window:
            share = len(y) / sum(len(y) for _, y in window)
            (F.cross_entropy(forward(network, x, level, half), y) * share * scale).backward()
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


@pytest.mark.parametrize("seed", range(80))
def test_a_combination_matches_a_handwritten_loop(seed):
    draw = random.Random(seed)
    level, half = (
        draw.choice(["O0", "O1", "O2", "O3"]),
        draw.choice([torch.float16, torch.bfloat16]),
    )
    scale, dynamic = draw.choice([1, 8, 256]), draw.random() < 0.5
    accumulation, clips, ema = draw.randint(1, 3), draw.choice(CLIPS), draw.random() < 0.7
    make_optimizer, rates = draw.choice(OPTIMIZERS), [draw.uniform(0.01, 0.05) for _ in range(5)]
    data = [tiny.samples(draw.randint(6, 12), seed=100 * seed + i) for i in range(11)]
    bad = draw.sample(range(len(data)), draw.randint(0, 2))
    for place in bad:
        data[place] = tiny.poisoned(data[place], draw.choice([math.nan, math.inf]))
    windows = [data[i : i + accumulation] for i in range(0, len(data), accumulation)]

    network, steps = tiny.mlp(batchnorm=draw.random() < 0.5, seed=seed), tiny.Steps()
    start, expected = copy.deepcopy(network.state_dict()), copy.deepcopy(network)
    average, scales = by_hand(
        expected, make_optimizer, windows, level, half, scale, dynamic, clips, rates
    )
    trainer = tiny.trainer_for(
        network,
        make_optimizer(network.parameters()),
        amp_level=level,
        amp_dtype=half,
        loss_scale=ts.DynamicLossScale(scale, growth_interval=3) if dynamic else scale,
        loss_scale_type="dynamic" if dynamic else "fixed",
        gradient_accumulation_steps=accumulation,
        clip_grad=clips,
        ema=ema and ts.EMA(0.9, ramp_updates=4),
        lr_schedule=rates,
    )
    trainer.train(1, data, callbacks=[steps])

    skipped = {place // accumulation for place in bad}
    assert steps.column("skipped") == [step in skipped for step in range(len(windows))]
    assert steps.column("loss_scale") == scales
    # In half, the two may round an activation to neighbouring values. The weights then differ by
    # a few such roundings of the distance that they have moved.
    moved = max((expected.state_dict()[k] - v).abs().max() for k, v in start.items() if v.ndim)
    tolerance = 1e-5 if level == "O0" else 2 * torch.finfo(half).eps * float(moved)
    tiny.assert_near(network.state_dict(), expected.state_dict(), tolerance)
    if ema:
        tiny.assert_near(trainer.ema_state_dict(), average, tolerance)
