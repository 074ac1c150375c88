"""A scheduler that is resumed with other arguments, against a loop that had them from the start."""

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from torch.optim import lr_scheduler

import truestep as ts
from support import tiny

SCHEDULERS = {
    "cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "step": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, steps // 2),
    "restarts": lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / steps),
    "timm": lambda optimizer, steps: CosineLRScheduler(optimizer, steps, t_in_epochs=False),
}


def start(build, steps, until, state=None):
    network, seen = tiny.mlp(), []
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    trainer = tiny.trainer_for(network, optimizer, lr_schedule=build(optimizer, steps))
    if state:
        trainer.load_state_dict(state)
    while trainer.global_step < until:
        momentum = optimizer.param_groups[0]["momentum"]
        seen.append((trainer.step(tiny.samples(4)).lr, momentum))
    return seen, trainer.state_dict()


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_longer_schedule_gives_the_rates_that_it_would_have_had(kind):
    build = SCHEDULERS[kind]
    first, state = start(build, 10, 12 if kind == "restarts" else 8)
    assert start(build, 20, 16, state)[0] == start(build, 20, 16)[0][len(first) :]


def test_a_schedule_that_cannot_be_worked_out_again_is_refused():
    def two(optimizer, steps):
        return [SCHEDULERS[kind](optimizer, steps) for kind in ("cosine", "step")]

    with pytest.raises(ts.CheckpointError, match="can't be stepped to the same place"):
        start(SCHEDULERS["one cycle"], 5, 0, start(SCHEDULERS["one cycle"], 10, 8)[1])
    with pytest.raises(ts.CheckpointError, match="shares its optimizer"):
        start(two, 20, 0, start(two, 10, 2)[1])
