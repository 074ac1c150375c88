"""A tuned step never reads a value on the host, so it can be recorded once and replayed."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.amp import Function
from support.changed_networks import CHANGES, Scaled
from support.tiny import assert_identical, assert_near, batches, mlp, poisoned, snapshot
from support.tracing import HOST_READS, Trace, aten
from truestep.step.sink.base import MOST_CHANGES, WARM_UP

EVERYTHING = {
    "loss_scale": ts.DynamicLossScale(256, growth_interval=2),
    "clip_grad": [ts.ClipValue(0.5), ts.ClipTensorNorm(0.5), ts.ClipNorm(0.5)],
    "ema": ts.EMA(0.9, 3),
    "skip_spikes": 3,
    "lr_schedule": lambda update: 0.05 / (1 + update),
}


def build(optimizer="AdamW", device="cpu", dropout=0.0, network=None, **options):
    network = network or mlp(batchnorm=True, dropout=dropout)
    optimizer = getattr(torch.optim, optimizer)(network.parameters(), weight_decay=0.1)
    return tiny.trainer_for(network, optimizer, device=device, **(EVERYTHING | options))


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamW"])
def test_a_tuned_step_is_fused_and_reads_nothing(optimizer, level):
    trainer, data = build(optimizer, amp_level=level), batches(2)
    with Trace() as trace:
        trainer.step(*data)
        trainer.step(poisoned(data[0]))
    assert not trace.names() & HOST_READS
    assert getattr(aten, f"_fused_{optimizer.lower()}_") in trace.names()


def test_the_trace_sees_the_read_of_the_general_path():
    trainer = build("RMSprop")
    with Trace() as trace:
        trainer.step(*batches(1))
    assert trace.names() & HOST_READS


def test_tensors_are_indexed_a_batch_at_a_time():
    trainer = build()
    with Trace() as trace:
        trainer.train(1, DataLoader(tiny.dataset(64), 32, shuffle=True))
    assert [func.overloadpacket for func, *_ in trace.calls].count(aten.index_select) == 4


def on_cuda(**options):
    return build(device="cuda", deterministic=True, **options)


def varied_run(trainer):
    """Skips, unequal weights, a batch of another shape, and a changed option, among replays."""
    data, steps = batches(24), tiny.Steps()
    data[12], data[15] = poisoned(data[12]), tiny.samples(5)
    data[17][1][:3] = -100
    trainer.train(1, data, callbacks=[steps], eval_data=data[:1], eval_every_steps=5)
    trainer.optimizers[0].param_groups[0]["weight_decay"] = 0.5
    trainer.train(2, data, callbacks=[steps])
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, snapshot(trainer)), steps.rows


@pytest.mark.cuda
@pytest.mark.parametrize("level", ["O0", "O2"])
def test_replays_give_the_eager_run(level, replays):
    options = {"amp_level": level, "gradient_accumulation_steps": 2, "dropout": 0.2}
    replayed = varied_run(on_cuda(sink=True, **options))
    assert len(replays) == 2 * (12 - WARM_UP - 1)
    assert_identical(replayed, varied_run(on_cuda(**options)))


def reload_optimizer(trainer):
    optimizer = trainer.optimizers[0]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.cuda
@pytest.mark.parametrize("change", [*CHANGES, "optimizer's state"])
def test_a_change_is_captured_anew(change, replays):
    def make_change(trainer):
        CHANGES[change](trainer.network) if change in CHANGES else reload_optimizer(trainer)

    def run(**options):
        trainer = on_cuda(network=Scaled(), **options)
        trainer.train(1, batches(12), callbacks=[tiny.Steps(6, make_change)])
        return snapshot(trainer)

    assert_identical(run(sink=True), run())
    assert len(replays) == 12 - WARM_UP * (1 if change == "nothing" else 2)


@pytest.mark.cuda
def test_a_network_that_reads_the_trainer_runs_eagerly(replays, caplog):
    def run(**options):
        network = Function(lambda m, x: m.net(x) / (1 + trainer.global_step), net=mlp())
        trainer = on_cuda(network=network, **options)
        trainer.train(1, batches(8))
        return snapshot(trainer)

    assert_identical(run(sink=True), run())
    assert "can read" in caplog.text and not replays


@pytest.mark.cuda
def test_the_sink_says_if_each_step_finds_a_change(replays, caplog):
    def anneal(trainer, result):
        trainer.optimizers[0].param_groups[0]["weight_decay"] *= 0.9

    callbacks = [tiny.Calls("on_step_end", anneal)]
    on_cuda(sink=True).train(1, batches(MOST_CHANGES + 2), callbacks=callbacks)
    assert "changed between all steps" in caplog.text and not replays


@pytest.mark.cuda
def test_a_replay_leaves_earlier_results_alone(replays):
    def results_of(**options):
        trainer = on_cuda(**options)
        results = [trainer.step(batch) for batch in batches(8)]
        return [(result.loss, result.outputs) for result in results]

    assert_identical(results_of(sink=True), results_of())
    assert replays


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class HostRandom(nn.Linear):
    def forward(self, x):
        return super().forward(x * random.random())


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "optimizer", "reason"),
    [
        (Branching, "SGD", "can't be captured"),
        (HostRandom, "SGD", "random numbers on the host"),
        (nn.Linear, "RMSprop", "decides on the host"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly(kind, optimizer, reason, replays, caplog):
    def run(**options):
        torch.manual_seed(0)
        network = kind(tiny.FEATURES, tiny.CLASSES)
        own = getattr(torch.optim, optimizer)(network.parameters())
        tiny.trainer_for(network, own, device="cuda", **options).train(1, batches(8))
        return network.state_dict()

    assert_identical(run(sink=True), run())
    assert [reason in message for message in caplog.messages] == [True]
    assert not replays


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "RMSprop"])
def test_a_gpu_gives_the_run_of_a_cpu(optimizer):
    state, rows = varied_run(build(optimizer, "cuda"))
    expected_state, expected_rows = varied_run(build(optimizer))
    assert_near(state, expected_state, 1e-3)
    assert sum(row["skipped"] for row in expected_rows) == 2
    for row, expected in zip(rows, expected_rows, strict=True):
        assert row == pytest.approx(expected, abs=1e-3, nan_ok=row["skipped"])


@pytest.mark.cuda
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_the_host_does_not_wait_for_a_gpu(level):
    trainer = build(device="cuda", amp_level=level)
    data = [(x.cuda(), y.cuda()) for x, y in batches(4)]
    trainer.step(*data[:2])
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trainer.step(*data[2:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not result.skipped


@pytest.mark.cuda
@pytest.mark.parametrize("sunk", [False, True])
@pytest.mark.parametrize(
    "data", [tiny.Augmented(100), tiny.dataset(100)], ids=["from workers", "tensors"]
)
def test_resume_is_exact_on_a_gpu(data, sunk, tmp_path):
    def run(folder, until=None):
        trainer = on_cuda(amp_level="O2", dropout=0.2, sink=sunk)
        loader = DataLoader(data, 8, shuffle=True, num_workers=2)
        trainer.train(2, loader, max_steps=until, callbacks=[ts.Checkpoint(tmp_path / folder)])
        return snapshot(trainer)

    run("broken", until=17)
    assert_identical(run("broken"), run("whole"))
