"""Several objectives in one step."""

import copy
import json
import math
import signal

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import truestep as ts
from support import phased_runs, ranks, tiny
from support.devices import LateDevice
from support.phased_runs import Gan, d_loss, g_loss, gan_data, gan_trainer
from support.tiny import assert_identical, assert_near


def gan_by_hand(steps, bad_step=None):
    gan = Gan()
    average, terms = copy.deepcopy(gan.state_dict()), []
    optimizers = {
        "d": torch.optim.SGD(gan.d.parameters(), 1, momentum=0.5),
        "g": torch.optim.Adam(gan.g.parameters(), 1, eps=0.1),
    }
    updates = {"d": 0, "g": 0}

    def update(name, loss, rate):
        gan.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(getattr(gan, name).parameters(), 0.3)
        optimizers[name].param_groups[0]["lr"] = rate / (1 + updates[name])
        optimizers[name].step()
        updates[name] += 1
        decay = 0.9 * (1 - math.exp(-updates[name] / 3))
        for key, value in gan.state_dict().items():
            if key.startswith(name):
                average[key] = decay * average[key] + (1 - decay) * value

    for step, batch in enumerate(steps, 1):
        losses = d_loss(gan, batch)
        row = {f"d/{name}": value.item() for name, value in losses.items()}
        row |= {"d": sum(row.values()), "d_of_real": gan.d(batch[0]).mean().item()}
        update("d", sum(losses.values()), 0.3)
        if step % 2 == 0 and step != bad_step:
            row["g"] = g_loss(gan, batch).item()
            update("g", g_loss(gan, batch), 0.1)
        terms.append(row)
    return [gan.state_dict(), average, terms]


@pytest.mark.parametrize(("size", "accumulation"), [(1, 1), (1, 3), (2, 1), (2, 2)])
def test_a_gan_matches_a_handwritten_loop(size, accumulation):
    expected = gan_by_hand(DataLoader(gan_data(37), 12))
    gan = Gan()
    gan.load_state_dict(expected[1])
    losses = {f"d/{k}": v.item() for k, v in d_loss(gan, gan_data(37).tensors).items()}
    scores = losses | dict.fromkeys(("loss", "d"), sum(losses.values()))
    scores["g"] = g_loss(gan, gan_data(37).tensors).item()
    scores["d_of_real"] = gan.d(gan_data(37).tensors[0]).mean().item()
    if size == 1:
        each_rank = [phased_runs.train_gan(["auto"], accumulation)]
    else:
        strategies = ["auto", ts.Sharded(), ts.Sharded(block_parameters=10)]
        each_rank = ranks.run(2, phased_runs.train_gan, strategies, accumulation)
    for outcome in (outcome for outcomes in each_rank for outcome in outcomes):
        assert_near(outcome, [*expected, scores])


@pytest.mark.parametrize("late", [False, True])
def test_a_phase_is_skipped_and_scaled_on_its_own(late, caplog):
    batches = list(DataLoader(gan_data(48), 6))

    def bad_in_step_4(gan, batch):
        return g_loss(gan, batch) * (math.inf if batch[0] is batches[3][0] else 1)

    trainer = gan_trainer(
        Gan(),
        bad_in_step_4,
        loss_scale=ts.DynamicLossScale(8),
        device=LateDevice() if late else "cpu",
    )
    results = []
    keep = tiny.Calls("on_step_end", lambda _, result: results.append(result))
    (summary,) = trainer.train(1, batches, callbacks=[keep])
    weights, average, terms = gan_by_hand(batches, bad_step=4)
    assert_near([trainer.network.state_dict(), trainer.ema_state_dict()], [weights, average])
    assert [result.skipped for result in results] == [step == 4 for step in range(1, 9)]
    assert [result.loss for result in results] == pytest.approx([row["d"] for row in terms])
    assert summary["skipped"] == 1
    assert summary["terms"]["g"] == pytest.approx(sum(row.get("g", 0) for row in terms) / 3)
    state = trainer.state_dict()
    assert [state[f"phases/{name}/loss_scale"]["value"] for name in "dg"] == [8, 4]


def test_a_phase_that_only_skips_is_named():
    trainer = gan_trainer(Gan(), lambda *a: g_loss(*a) * math.nan, max_consecutive_skips=2)
    with pytest.raises(ts.NonFiniteError, match="skipped in phase 'g', up to step 4"):
        trainer.train(1, DataLoader(gan_data(), 4))
    assert all(parameter.requires_grad for parameter in trainer.network.parameters())


def test_a_phase_computes_no_gradient_for_the_others():
    gan = Gan()
    gan_trainer(gan, every=1).step(gan_data()[:8])
    assert [p.grad is None for p in (gan.d[0].weight, gan.g[0].weight)] == [True, False]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", ["GAN", "contrastive"])
def test_a_run_that_is_killed_and_restarted_ends_on_the_same_bits(kind, size, tmp_path):
    def run(folder, kill_at=None):
        return ranks.outcomes(size, phased_runs.killed_run, kind, tmp_path / folder, kill_at)

    assert run("killed", 3) == run("killed", 7) == [-signal.SIGKILL] * size
    whole = run("whole")
    assert_identical(run("killed"), whole)
    assert any(skipped for _, skipped, _ in whole[0][1])


def simple_phases(gan, first_every=1, **g_options):
    return {
        "g": ts.Phase(
            ts.Objective(g_loss),
            torch.optim.SGD(gan.g.parameters(), 0.2),
            every=first_every,
            **g_options,
        ),
        "d": ts.Phase(ts.Objective(d_loss), torch.optim.SGD(gan.d.parameters(), 0.1)),
    }


def test_the_trainers_schedule_serves_the_phases_that_have_none():
    def rates(schedule, **g_options):
        phases = simple_phases(gan := Gan(), **g_options)
        trainer = ts.create_trainer(gan, phases, None, lr_schedule=schedule(phases))
        trainer.train(1, DataLoader(gan_data(8), 4))
        return [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]

    assert rates(lambda _: [1.0, 0.5]) == [0.5, 0.25]
    assert rates(lambda _: [1.0, 0.5], lr_schedule=[0.01]) == [0.01, 0.5]
    assert rates(lambda phases: ExponentialLR(phases["d"].optimizer, 0.5)) == [0.2, 0.025]


def test_every_log_copes_with_a_first_phase_that_is_not_due(tmp_path, capsys):
    trainer = ts.create_trainer(gan := Gan(), simple_phases(gan, first_every=2), None)
    logs = [ts.JsonLinesLog(tmp_path / "log"), ts.TensorBoardLog(tmp_path), ts.ProgressBar()]
    (summary,) = trainer.train(1, DataLoader(gan_data(16), 4), callbacks=[*logs, ts.LossMonitor()])
    rows = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()][1:5]
    assert [row["loss"] for row in rows] == [row["terms"].get("g") for row in rows]
    assert [(row["loss"] is None, row["lr"]) for row in rows] == [(True, 0.2), (False, 0.2)] * 2
    assert summary["loss"] == summary["terms"]["g"]
    assert f"d/real {summary['terms']['d/real']:.4f}" in capsys.readouterr().out


def test_phases_that_cannot_work_are_refused():
    gan = Gan()
    phases = simple_phases(gan)
    both = ts.Phase(ts.Objective(d_loss), torch.optim.SGD(gan.parameters()))
    with pytest.raises(ts.InputError, match=r"'g' and 'd' share the parameter 'g\.0\.weight'"):
        ts.create_trainer(gan, phases | {"d": both}, None)
    with pytest.raises(ts.InputError, match="Pass None"):
        ts.create_trainer(gan, phases, both.optimizer)
    with pytest.raises(TypeError, match=r"dict of name to truestep\.Phase"):
        ts.create_trainer(gan, {"d": ts.Objective(d_loss)}, None)
    with pytest.raises(ts.InputError, match="every must be"):
        ts.Phase(None, both.optimizer, every=0)
    single = ts.create_trainer(gan, both.objective, both.optimizer)
    with pytest.raises(ts.CheckpointError, match=r"phases are \['g', 'd'\], and this run's none"):
        single.load_state_dict(ts.create_trainer(gan, phases, None).state_dict())


def test_each_phase_draws_its_own_numbers():
    network, drawn = tiny.mlp(), []

    def compute(network, batch):
        drawn.append(torch.rand(()).item())
        return network(batch[0]).square().mean()

    phases = {
        name: ts.Phase(ts.Objective(compute, count="samples"), torch.optim.SGD(layer.parameters()))
        for name, layer in {"body": network[0], "head": network[4]}.items()
    }
    ts.create_trainer(network, phases, None, device="cpu").train(1, tiny.batches(2))
    assert len(set(drawn)) == 4
