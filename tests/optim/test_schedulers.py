"""A scheduler that is resumed with other arguments, against a loop that had them from the start."""

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.measured_runs import Seen

SCHEDULERS = {
    "cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "step": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, steps // 2),
    "restarts": lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / steps),
    "factor": lambda optimizer, steps: lr_scheduler.MultiplicativeLR(
        optimizer, lambda n: 1 - 1 / steps
    ),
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


COUNTED = SCHEDULERS | {
    "function": lambda _, steps: ts.schedules.cosine(0.1, steps),
    "list": lambda _, steps: [0.1 / (1 + step / steps) for step in range(steps)],
}


def counted_run(kind, batch_size, state=None, max_steps=None):
    """Train four epochs of 24 samples, with a schedule whose length is counted before a resume."""
    trainer, seen = tiny.trainer_for(tiny.mlp()), Seen()
    data = DataLoader(tiny.dataset(24), batch_size)
    steps = 4 * trainer.count_steps(1, data) if kind == "list" else trainer.count_steps(4, data)
    trainer.set_lr_schedule(COUNTED[kind](trainer.optimizers[0], steps))
    resume = tiny.Calls("on_train_setup", lambda t: state and t.load_state_dict(state))
    trainer.train(4, data, callbacks=[resume, seen], max_steps=max_steps)
    return seen.column("lr"), trainer.state_dict()


@pytest.mark.parametrize("kind", COUNTED)
def test_a_counted_schedule_follows_the_data_through_resumes_with_other_batches(kind):
    small, large = counted_run(kind, 4)[0], counted_run(kind, 8)[0]
    state = counted_run(kind, 4, max_steps=14)[1]
    for batch_size, max_steps, expected in [
        (8, 16, large[7:9]),
        (8, 17, large[9:10]),
        (4, None, small[20:]),
    ]:
        rates, state = counted_run(kind, batch_size, state, max_steps)
        assert rates == pytest.approx(expected)


def test_a_schedule_that_cannot_be_worked_out_again_is_refused():
    def two(optimizer, steps):
        return [SCHEDULERS[kind](optimizer, steps) for kind in ("cosine", "step")]

    with pytest.raises(ts.CheckpointError, match="can't be stepped to the same place"):
        start(SCHEDULERS["one cycle"], 5, 0, start(SCHEDULERS["one cycle"], 10, 8)[1])
    with pytest.raises(ts.CheckpointError, match="shares its optimizer"):
        start(two, 20, 0, start(two, 10, 2)[1])
