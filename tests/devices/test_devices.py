"""A device whose results arrive late, and accelerators that truestep has no code for."""

import json
import math
import time
import types

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import truestep as ts
from support import tiny
from support.devices import LateDevice
from support.tiny import assert_identical, assert_near, batches, mlp, poisoned, snapshot
from truestep.devices import Device, resolve_device
from truestep.step.counters import MOST_PENDING


def with_bad(count, bad):
    return [poisoned(batch) if i in bad else batch for i, batch in enumerate(batches(count))]


def run(device, optimizer="AdamW", schedule=None, data=None, callbacks=(), **options):
    network = mlp(batchnorm=True)
    optimizer = getattr(torch.optim, optimizer)(network.parameters(), lr=0.05)
    trainer = tiny.trainer_for(
        network,
        optimizer,
        device=device,
        ema=ts.EMA(0.9, 3),
        lr_schedule=schedule(optimizer) if schedule else lambda update: 0.05 / (1 + update),
        **options,
    )
    history = trainer.train(2, data or with_bad(9, {1, 2, 6}), callbacks=callbacks)
    return snapshot(trainer), [(summary["loss"], summary["skipped"]) for summary in history]


def test_the_tuned_path_waits_only_at_the_end_of_an_epoch(tmp_path):
    device = LateDevice(lag=3)
    logs = [ts.JsonLinesLog(tmp_path / "log"), ts.ProgressBar()]
    assert_identical(run(device, callbacks=logs), run("cpu"))
    assert device.waits == 2 * device.lag
    assert (tmp_path / "log").read_text().count('"event":"step"') == 18


def test_rates_stay_right_when_the_host_is_as_far_ahead_as_it_may_be():
    data = with_bad(MOST_PENDING + 20, set(range(1, 60, 2)))
    device = LateDevice(lag=1000)
    assert_identical(run(device, data=data), run("cpu", data=data))
    assert device.waits == 2 * len(data)


def test_the_host_never_gets_further_ahead():
    device, behind = LateDevice(lag=1000), []
    watch = tiny.Calls("on_step_end", lambda *_: behind.append(device.sent - device.arrived))
    run(device, data=batches(MOST_PENDING + 5), callbacks=[watch])
    assert max(behind) == MOST_PENDING


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "RMSprop"}, {"schedule": lambda optimizer: ExponentialLR(optimizer, 0.8)}],
    ids=["optimizer", "scheduler"],
)
def test_a_part_that_decides_on_the_host_knows_of_each_skip(options):
    assert_identical(run(LateDevice(), **options), run("cpu", **options))


def test_a_state_saved_while_results_are_pending_has_their_skips(tmp_path):
    stop = tiny.Calls("on_step_end", lambda trainer, result: result.step == 4 and trainer.stop())
    saving = ts.Checkpoint(tmp_path, every_steps=3)
    run(LateDevice(), callbacks=[stop, saving])
    (tmp_path / "step-00000004").rename(tmp_path / "unused")
    assert_identical(run(LateDevice(), callbacks=[ts.Checkpoint(tmp_path)]), run("cpu"))


def test_a_forbidden_skip_ends_the_run_before_any_later_step():
    trainer = tiny.trainer_for(mlp(), device=LateDevice(), drop_overflow_update=False)
    expected = tiny.trainer_for(mlp())
    expected.train(1, batches(9)[:2])
    with pytest.raises(ts.NonFiniteError, match="Step 3 was not finite"):
        trainer.train(1, with_bad(9, {2}))
    assert_identical(trainer.network.state_dict(), expected.network.state_dict())


def test_a_device_without_fused_kernels_gives_the_same_run():
    device = Device(torch.device("cpu"))
    device.has_fused_kernels = False
    with torch.profiler.profile() as profile:
        state, history = run(device, "SGD")
    assert not [event.name for event in profile.events() if "fused" in event.name]
    expected, expected_history = run("cpu", "SGD")
    assert_near([state["network"], state["ema"]], [expected["network"], expected["ema"]])
    assert_near(history, expected_history)
    assert math.isfinite(history[-1][0])


@pytest.fixture
def an_xpu(monkeypatch):
    """PyTorch as it is on a machine with two accelerators of a kind that truestep doesn't know."""
    calls = []
    module = types.SimpleNamespace(
        manual_seed=lambda seed: calls.append(("seed", seed)),
        get_rng_state=lambda device: f"state of {device}",
        set_rng_state=lambda state, device: calls.append((state, device)),
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.append)
    monkeypatch.setenv("LOCAL_RANK", "1")
    return calls


def test_another_accelerator_is_accepted_by_name_with_a_notice(an_xpu, caplog):
    device = resolve_device("xpu")
    assert "'xpu' is untested" in caplog.text
    assert (device.location, device.backend) == (torch.device("xpu:1"), "cpu:gloo,xpu:xccl")
    device.activate(deterministic=False)
    device.seed(7)
    device.set_generator_state(device.generator_state())
    assert an_xpu == [1, ("seed", 7), ("state of xpu:1", device.location)]


def test_auto_picks_no_other_accelerator_and_absent_ones_are_refused(an_xpu):
    assert resolve_device("auto").type == "cpu"
    with pytest.raises(ts.InputError, match="number 2, and PyTorch finds 2"):
        resolve_device("xpu:2")
    with pytest.raises(ts.InputError, match=r"here xpu.*'mps'"):
        resolve_device("mps")


@pytest.mark.parametrize("evaluates", [False, True])
def test_times_include_the_steps_that_were_still_queued(evaluates, tmp_path, monkeypatch):
    """The clock moves only while the host waits for the device, by a second for each step."""
    device, log = LateDevice(lag=1000), tmp_path / "log"
    monkeypatch.setattr(time, "perf_counter", lambda: float(device.waits))
    evaluation = {"eval_data": batches(1), "eval_every_steps": 4} if evaluates else {}
    trainer = tiny.trainer_for(mlp(), device=device)
    history = trainer.train(2, batches(6), callbacks=[ts.JsonLinesLog(log)], **evaluation)
    assert [summary["seconds"] for summary in history] == [6, 6]
    rows = map(json.loads, log.read_text().splitlines())
    assert sum(row["seconds"] for row in rows if row["event"] == "step") == 12
