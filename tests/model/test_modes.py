"""What stays in eval mode, and optimizers and averages that need care."""

import copy

import pytest
import schedulefree
import timm.scheduler
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import truestep as ts
from support import real_jobs, tiny
from support.real_jobs import Distilled
from support.tiny import assert_identical, assert_near, batches, mlp, snapshot, trainer_for


class TeacherLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = Distilled().teacher

    def forward(self, output, x):
        return F.mse_loss(output, self.teacher(x))


def modes_seen(action, in_loss=False, hook="on_epoch_end", **options):
    """(student.training, teacher.training) in the last step, after `action(trainer)` in a hook."""
    network, loss = (nn.Linear(3, 2), TeacherLoss()) if in_loss else (Distilled(), None)
    student, teacher = getattr(network, "student", network), (loss or network).teacher
    seen, x = [], torch.randn(8, 3)
    teacher[1].register_forward_hook(lambda m, *_: seen.append((student.training, m.training)))
    trainer = ts.create_trainer(network, loss, real_jobs.sgd(student), **options)
    callback = tiny.Calls(hook, lambda *_: action(network, loss or network))
    trainer.train(2, [(x, x) if in_loss else x] * 2, callbacks=[callback])
    return seen[-1]


@pytest.mark.parametrize("hook", ["on_train_begin", "on_step_end", "on_epoch_end"])
@pytest.mark.parametrize("in_loss", [False, True])
def test_eval_on_the_whole_does_not_release_a_teacher(in_loss, hook):
    assert modes_seen(lambda network, owner: (network.eval(), owner.eval()), in_loss, hook) == (
        True,
        False,
    )


@pytest.mark.parametrize("in_loss", [False, True])
def test_the_users_own_train_releases_it_unless_keep_eval_names_it(in_loss):
    def release(network, owner):
        owner.train()

    path = "loss.teacher" if in_loss else "teach*"
    assert modes_seen(release, in_loss) == (True, True)
    assert modes_seen(release, in_loss, "on_step_end", keep_eval=[path]) == (True, False)
    assert modes_seen(lambda *_: None, in_loss, keep_eval=()) == (True, True)


def test_keep_eval_takes_modules_and_the_start_says_what_is_held(caplog):
    caplog.set_level("INFO", "truestep")
    network = mlp(batchnorm=True)
    trainer_for(network, keep_eval=network[1]).train(2, batches(2))
    assert network[1].num_batches_tracked == 0
    assert caplog.messages == ["These stay in eval mode: 1. keep_eval= sets that."]
    with pytest.raises(
        ts.InputError, match=r"'techer' in keep_eval matches no module.*Did you mean 'teacher'"
    ):
        trainer_for(Distilled(), keep_eval="techer")
    with pytest.raises(ts.InputError, match="A Linear in keep_eval matches no module"):
        trainer_for(network, keep_eval=[nn.Linear(1, 1)])


def test_a_pretrained_model_trains_only_if_its_parameters_do():
    network = nn.ModuleDict({name: real_jobs.llama().eval() for name in ("own", "frozen", "idle")})
    network["frozen"].requires_grad_(False)
    objective = ts.Objective(lambda network, batch: network["own"](**batch).loss)
    trainer = trainer_for(network, real_jobs.sgd(network["own"]), objective)
    data = real_jobs.job("LoRA").batches([range(2)])
    trainer.train(1, data)
    assert [model.lm_head.training for model in network.values()] == [True, False, False]
    network["own"].eval()
    trainer.train(2, data)
    assert not network["own"].lm_head.training


def schedule_free_run(folder, until=None, half=False, **train_options):
    network = mlp().bfloat16() if half else mlp()
    optimizer = schedulefree.AdamWScheduleFree(network.parameters(), lr=0.1)
    trainer = trainer_for(
        network, optimizer, **{"amp_level": "O2", "amp_dtype": "bf16"} if half else {}
    )
    saving = ts.Checkpoint(folder, every_steps=2, keep=None)
    trainer.train(2, batches(3), max_steps=until, callbacks=[saving], **train_options)
    return trainer


def test_an_optimizer_with_modes_is_evaluated_and_left_in_eval_mode(tmp_path):
    network, (x, y) = mlp(), tiny.samples(8, seed=5)
    optimizer = schedulefree.AdamWScheduleFree(network.parameters(), lr=0.1)
    optimizer.train()
    for batch in batches(3) * 2:
        optimizer.zero_grad()
        F.cross_entropy(network(batch[0]), batch[1]).backward()
        optimizer.step()
    optimizer.eval()

    trainer, loaded = schedule_free_run(tmp_path, eval_data=[(x, y)]), mlp()
    ts.load_weights(loaded, tmp_path)
    for weights in (trainer.network.state_dict(), trainer.full_state_dict(), loaded.state_dict()):
        assert_near(weights, network.state_dict())
    expected = pytest.approx(F.cross_entropy(network(x), y).item())
    assert trainer.history[-1]["eval"]["loss"] == trainer.eval([(x, y)])["loss"] == expected


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("until", [3, 5])
def test_its_run_does_not_depend_on_evaluations_or_stops(until, half, tmp_path):
    whole = schedule_free_run(tmp_path / "whole", half=half)
    stopped = schedule_free_run(tmp_path / "broken", until, half)
    resumed = schedule_free_run(
        tmp_path / "broken", None, half, eval_data=batches(1), eval_every_steps=1
    )
    stopped.train(2, batches(3))
    assert_identical([snapshot(resumed), snapshot(stopped)], [snapshot(whole)] * 2)


def two_optimizers(network):
    return [torch.optim.SGD(layer.parameters(), 0.1) for layer in (network[0], network[4])]


SCHEDULERS = {
    "one for each": lambda a, b: [
        lr_scheduler.StepLR(a, 2, 0.5),
        lr_scheduler.ExponentialLR(b, 0.9),
    ],
    "timm, by update": lambda a, b: [
        timm.scheduler.CosineLRScheduler(a, 12, warmup_t=3, warmup_lr_init=0.01, t_in_epochs=False),
        timm.scheduler.PolyLRScheduler(b, 12, t_in_epochs=False),
    ],
    "timm, by epoch": lambda a, b: [
        timm.scheduler.CosineLRScheduler(a, 4, warmup_t=1, warmup_lr_init=0.01),
        timm.scheduler.PlateauLRScheduler(b, patience_t=1, threshold=0.9, mode="min"),
    ],
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_move_as_in_their_own_loops_across_a_resume(name, tmp_path):
    expected, updates = mlp(), 0
    optimizers = two_optimizers(expected)
    schedulers = SCHEDULERS[name](*optimizers)
    for epoch in range(4):
        for x, y in batches(3):
            expected.zero_grad()
            F.cross_entropy(expected(x), y).backward()
            updates += 1
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step_update(updates) if "timm" in name else scheduler.step()
        for scheduler in schedulers if "timm" in name else ():
            scheduler.step(epoch + 1, F.cross_entropy(expected(x), y).item())

    for until in (7, None):
        optimizers = two_optimizers(network := mlp())
        trainer = trainer_for(network, optimizers, lr_schedule=SCHEDULERS[name](*optimizers))
        saving = ts.Checkpoint(tmp_path)
        trainer.train(4, batches(3), eval_data=[(x, y)], max_steps=until, callbacks=[saving])
    assert_near(network.state_dict(), expected.state_dict())


@pytest.mark.parametrize("apply", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_vectors_are_not_averaged(apply):
    network = mlp(batchnorm=True)
    apply(network[4])
    trainer = trainer_for(network, ema=ts.EMA(0.9, 0))
    trainer.train(1, batches(5))
    live, average = network.state_dict(), trainer.ema_state_dict()
    same = [key for key in live if live[key].is_floating_point() and live[key].equal(average[key])]
    assert [key[-2:] for key in same] == ["_u", "_v"]


def test_a_seed_that_decides_nothing_is_mentioned_once(caplog):
    def messages(seed_in_use, loader_options, **options):
        caplog.clear()
        trainer = trainer_for(copy.deepcopy(mlp(seed=seed_in_use)), **options)
        for epochs in (1, 2):
            trainer.train(epochs, DataLoader(tiny.dataset(8), 4, **loader_options))
        return caplog.messages

    (line,) = messages(0, {"shuffle": True, "generator": torch.Generator().manual_seed(3)})
    assert "loader's generator" in line
    assert messages(42, {"shuffle": True}) == messages(0, {"shuffle": True}, seed=42) == []


def test_a_loss_that_is_wholly_in_eval_mode_keeps_its_teacher_so():
    loss = TeacherLoss().eval()
    before, x = copy.deepcopy(loss.state_dict()), torch.randn(8, 3)
    trainer_for(nn.Linear(3, 2), loss=loss).step((x, x))
    assert not loss.teacher.training
    assert_identical(loss.state_dict(), before)
