"""`Profile`, and the FLOPs, rates and memory that the bar and the logs show."""

import contextlib
import re
import time

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import truestep as ts
from support import ranks, simulated, tiny
from support.logged_runs import Crash, CrashAt, read_rows
from support.profiled import NAP, Sleeps, figures_in, on_a_rank, only_sleeps_take_time
from truestep.callbacks import progress
from truestep.devices.peaks import known_tflops

PARTS = ["data", "forward", "backward", "reduce", "update", "hooks"]
MLP_FLOPS = 2 * 8 * (2 * 6 * 10 + 3 * 10 * 4)
"""For `tiny.mlp` and a batch of 8. The first layer computes no gradient of its input."""


def take_steps(trainer, loop, batches, callbacks, eval_data=None):
    if loop == "train":
        every = 2 if eval_data else None
        trainer.train(1, batches, callbacks=callbacks, eval_data=eval_data, eval_every_steps=every)
        return
    with trainer.running(callbacks):
        for batch in batches:
            if trainer.step(batch).step % 2 == 0 and eval_data:
                trainer.eval(eval_data)


@pytest.mark.parametrize("loop", ["train", "running"])
@pytest.mark.parametrize("steps", [(1, 3), (3, 5)])
@only_sleeps_take_time()
def test_each_planted_sleep_is_in_its_part_and_layer(loop, steps, tmp_path):
    class Slow(list):
        def __iter__(self):
            for batch in super().__iter__():
                time.sleep(3 * NAP)
                yield batch

    network = tiny.mlp().extend([Sleeps("forward"), nn.Sequential(*[Sleeps("backward")] * 2)])
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: time.sleep(4 * NAP))
    hook = tiny.Calls("on_step_end", lambda *_: time.sleep(5 * NAP))
    callbacks = [ts.Profile(tmp_path, steps), hook]
    trainer = tiny.trainer_for(network, optimizer)
    take_steps(trainer, loop, Slow(tiny.batches(7)), callbacks, eval_data=tiny.batches(2))

    figures = figures_in(tmp_path)
    naps = {part: seconds / NAP for part, seconds in figures["seconds"].items()}
    assert naps == pytest.approx(dict(zip(PARTS, [3, 1, 2, 0, 4, 5], strict=True)))
    assert figures["step_seconds"] == pytest.approx(15 * NAP)
    assert [list(layer.values()) for layer in figures["layers"][:2]] == [
        ["6.0", "Sleeps", 0, pytest.approx(2 * NAP)],
        ["5", "Sleeps", pytest.approx(NAP), 0],
    ]
    assert (figures["steps"], figures["flops_per_step"]) == (list(steps), MLP_FLOPS)
    names = [event.get("name") for event in figures_in(tmp_path, "trace.json")["traceEvents"]]
    assert {*PARTS, f"step {steps[1]}", "Sleeps 5"} <= set(names)
    assert names.count("aten::addmm") == 2 * 3  # The evaluations are left out.


@pytest.mark.parametrize(
    "options",
    [
        {"amp_level": "O1", "amp_dtype": "float16", "gradient_accumulation_steps": 2, "ema": True},
        {"amp_level": "O2", "amp_dtype": "bfloat16", "activation_checkpointing": "0"},
    ],
)
def test_no_bit_changes_and_no_pass_is_added(options, tmp_path):
    def run(callbacks, **more):
        torch.manual_seed(0)
        block = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.2)
        network, calls = nn.Sequential(block, *tiny.mlp(batchnorm=True, dropout=0.3)), []
        network.register_forward_hook(lambda *_: calls.append(None))
        trainer, steps = tiny.trainer_for(network, **options, **more), tiny.Steps()
        trainer.train(2, tiny.batches(4), callbacks=[*callbacks, steps])
        assert not any("forward" in vars(module) for module in network.modules())
        return tiny.snapshot(trainer), steps.rows, len(calls)

    (state, *plain), log = run([]), ts.JsonLinesLog(tmp_path / "log.jsonl")
    other_state, *profiled = run([log, ts.Profile(tmp_path, (1, 3))], peak_tflops=1)
    tiny.assert_identical(other_state, state)
    assert profiled == plain
    assert figures_in(tmp_path)["flops_per_step"]
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose1d(1, 4, 2, stride=2)
        self.attention = nn.MultiheadAttention(12, 3, batch_first=True)
        self.lstm = nn.LSTM(12, 4, batch_first=True)

    def forward(self, x):
        x = self.up(x[:, None])
        x = self.attention(x, x, x, need_weights=False)[0]
        return self.lstm(x, (x[None, :, 0, :4], x[None, :, 1, :4]))[0][:, -1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("recomputed", [False, "attention"])
def test_flops_are_those_of_plain_products(recomputed, device, tmp_path, monkeypatch):
    network, batches = Mixed(), tiny.batches(2)
    trainer = tiny.trainer_for(network, activation_checkpointing=recomputed, device=device)
    trainer.train(1, batches, callbacks=[ts.Profile(tmp_path, (2, 2))])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        F.cross_entropy(network.cpu()(batches[0][0]), batches[0][1]).backward()
    assert figures_in(tmp_path)["flops_per_step"] == counter.get_total_flops()


def test_a_grouped_convolutions_backward_costs_what_its_forward_does(tmp_path):
    network = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 3, groups=2), nn.Flatten())
    tiny.trainer_for(network).train(1, tiny.batches(1), callbacks=[ts.Profile(tmp_path, (0, 1))])
    assert figures_in(tmp_path)["flops_per_step"] == 2 * (2 * 8 * 4 * 3)


def test_phases_count_in_the_steps_that_run_them(tmp_path):
    network = nn.ModuleList([tiny.mlp(), tiny.mlp()])
    phases = {
        f"phase {i}": ts.Phase(
            ts.Objective(lambda net, batch, i=i: F.cross_entropy(net[i](batch[0]), batch[1])),
            torch.optim.SGD(network[i].parameters(), 0.1),
            every=i + 1,
        )
        for i in (0, 1)
    }
    trainer = ts.create_trainer(network, phases, None, device="cpu")
    trainer.train(1, tiny.batches(4), callbacks=[ts.Profile(tmp_path, (3, 4))])
    figures = figures_in(tmp_path)
    assert figures["flops_per_step"] == 1.5 * MLP_FLOPS
    assert {"0.0", "1.4"} <= {layer["name"] for layer in figures["layers"]}


def test_a_run_that_ends_or_resumes_around_the_steps(tmp_path, caplog):
    def run(steps, *more, folder=tmp_path / "profile"):
        profile = ts.Profile(folder, (3, 6))
        callbacks = [profile, ts.Checkpoint(tmp_path / "run"), *more]
        with contextlib.suppress(Crash):
            tiny.trainer_for(tiny.mlp()).train(
                None, tiny.batches(3), max_steps=steps, callbacks=callbacks
            )
        assert not torch.autograd._profiler_enabled()
        return profile.figures and profile.figures["steps"]

    assert run(2) is None
    assert "for steps 3 to 6, and training has ended with step 2" in caplog.text
    assert not list((tmp_path / "profile").iterdir())
    caplog.clear()
    assert [run(9, CrashAt(4)), run(4), run(7), run(8)] == [[3, 3], [4, 4], [5, 6], None]
    assert figures_in(tmp_path / "profile")["steps"] == [5, 6]
    assert "Profile" not in caplog.text
    run(9, folder=tmp_path / "late")
    assert "training begins after step 8" in caplog.text


def test_compiled_code_is_not_compiled_again(tmp_path, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))
    trainer = tiny.trainer_for(tiny.mlp(), compile=True)
    trainer.train(1, tiny.batches(2))
    before = len(graphs)
    trainer.train(2, tiny.batches(2), callbacks=[ts.Profile(tmp_path, (3, 4))])
    figures = figures_in(tmp_path)
    assert len(graphs) == before > 0
    assert (figures["is_compiled"], figures["flops_per_step"]) == (True, MLP_FLOPS)


def test_each_rank_is_profiled_and_a_wait_after_backward_is_reduce(tmp_path):
    for plain, profiled in ranks.run(2, on_a_rank, tmp_path):
        tiny.assert_identical(profiled, plain)
    first, second = figures_in(tmp_path), figures_in(tmp_path, "profile-1.json")
    assert first["flops_per_step"] == second["flops_per_step"] == 2 * MLP_FLOPS
    assert [second["seconds"][part] for part in ("backward", "reduce")] == [0, pytest.approx(NAP)]
    assert (tmp_path / first["trace"]).exists() and second["trace"] == "trace-1.json"


@pytest.mark.simulated
@pytest.mark.parametrize("sink", [False, True])
def test_on_a_gpu_the_seconds_and_the_memory_are_the_devices(sink, tmp_path):
    """The simulated device's clock gives each product a millisecond, and the host's sleep none."""
    network = tiny.mlp().append(Sleeps("forward"))
    trainer, waits = tiny.trainer_for(network, device="cuda", sink=sink), []
    watch = tiny.Calls("on_step_end", lambda *_: waits.append(simulated.STATE.waits))
    trainer.train(1, tiny.batches(6), callbacks=[ts.Profile(tmp_path, (4, 6)), watch])
    figures = figures_in(tmp_path)
    assert waits[-1] == waits[-3]
    assert figures["peak_memory_bytes"] == simulated.STATE.peak_bytes
    assert (figures["flops_per_step"], figures["replayed_steps"]) == (MLP_FLOPS, 3 * sink)
    if not sink:
        assert list(figures["seconds"].values()) == pytest.approx([0, 0.002, 0.003, 0, 0, 0])
        slowest = {"name": "4", "type": "Linear", "forward": 0.001, "backward": 0.002}
        assert figures["layers"][0] == pytest.approx(slowest)


@only_sleeps_take_time()
def test_the_bar_and_the_log_show_items_memory_and_mfu(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    network = nn.Sequential(Sleeps("forward"), *tiny.mlp(), nn.Unflatten(1, (2, 2)))
    batches = [(x, (x[:, :2] > 0).long()) for x, _ in [*tiny.batches(2), *tiny.batches(1, 4)]]
    trainer = tiny.trainer_for(network, peak_tflops=4e-12 * MLP_FLOPS / NAP)
    trainer.train(1, batches, callbacks=[ts.ProgressBar(), ts.JsonLinesLog(tmp_path / "log")])
    rows = [row for row in read_rows(tmp_path / "log") if row["event"] == "step"]
    assert [row.get("mfu") for row in rows] == [None, pytest.approx(0.25), pytest.approx(0.125)]
    assert [(row["items"], row["items_per_second"]) for row in rows[1:]] == [(16, 800), (8, 400)]
    assert rows[-1]["peak_memory_bytes"] > 0.9 * psutil.Process().memory_info().rss
    shown = r"800 items/s  peak [\d.]+ [MG]B  MFU 25.0%  data wait 0%  400 samples/s"
    assert re.search(shown, capsys.readouterr().out.splitlines()[1])


def test_flops_are_counted_again_when_a_layer_is_frozen(tmp_path):
    network, log = tiny.mlp(), ts.JsonLinesLog(tmp_path / "log")
    freeze = tiny.Steps(2, lambda _: network[0].requires_grad_(False))
    trainer = tiny.trainer_for(network, peak_tflops=1e-12)
    trainer.train(1, tiny.batches(4), callbacks=[log, freeze])
    flops = [row["mfu"] * row["seconds"] for row in read_rows(log.path) if "mfu" in row]
    assert flops == pytest.approx([MLP_FLOPS, *[2 * 8 * (6 * 10 + 2 * 10 * 4)] * 2])


def test_known_gpus_have_a_peak_rate():
    names = ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA L4"]
    names += ["NVIDIA A10G", "NVIDIA RTX A4000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "cpu"]
    assert list(map(known_tflops, names)) == [312, 989, 756, 121, None, None, None, None]


@pytest.mark.parametrize("steps", [10, (5, 4), (-1, 4), (1, 2, 3), (1.5, 3), "12"])
def test_bad_steps_are_refused(steps):
    with pytest.raises((ts.InputError, TypeError), match="steps must be"):
        ts.Profile("unused", steps)
