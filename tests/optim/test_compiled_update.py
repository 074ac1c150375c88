"""Under `compile=True` on a GPU, each large weight is updated by one compiled call.

Most tests here give a CPU that path, and run the traced graph without Inductor.
"""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils._pytree import tree_map_only

import truestep as ts
from support import ranks, tiny
from support.tiny import assert_identical, assert_near, batches, poisoned, snapshot
from support.tracing import Trace
from truestep._support.private import local
from truestep.devices import Device
from truestep.model.network import NetworkWithLoss
from truestep.optim import compiled

OPTIONS = {"ema": ts.EMA(0.9, 0), "clip_grad": True, "clip_value": 0.3}


class Compiler:
    """Takes the place of `torch.compile` for the update alone, and counts graphs and their runs."""

    def __init__(self, monkeypatch):
        self.graphs, self.runs, self.real = [], 0, torch.compile
        monkeypatch.setattr(torch, "compile", functools.partial(self.real, backend=self))
        monkeypatch.setattr(NetworkWithLoss, "runnable", lambda model, function: function)
        monkeypatch.setattr(Device, "compiles_updates", True)
        monkeypatch.setattr(compiled, "LARGE", 64)

    def __call__(self, graph, inputs, options):
        self.graphs.append(graph)

        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run


@pytest.fixture
def compiler(monkeypatch):
    return Compiler(monkeypatch)


def build_network():
    """Its first two weights are large. The third is too, but is no multiple of 16."""
    torch.manual_seed(0)
    sizes = [(tiny.FEATURES, 16), (16, 17), (17, tiny.CLASSES)]
    return nn.Sequential(*(part for size in sizes for part in (nn.Linear(*size), nn.Tanh())))


def build(kind=AdamW, network=None, **options):
    network = network or build_network()
    return tiny.trainer_for(network, kind(network.parameters(), 0.01), **(OPTIONS | options))


def with_skips():
    data = batches(7)
    return [poisoned(data[0]), *data[1:4], poisoned(data[4]), *data[5:]]


def run(trainer, **options):
    trainer.train(1, with_skips(), **options)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, snapshot(trainer))


def assert_as_by_hand(make_optimizer):
    """Two groups, skips, clipping, an EMA, and options that change in each step."""

    def start():
        network = build_network()
        groups = [{"params": network[:2].parameters()}, {"params": network[2:].parameters()}]
        return network, make_optimizer([groups[0], groups[1] | {"lr": 0.02}], 0.01)

    def change(optimizer, step):
        group = optimizer.param_groups[0]
        group["weight_decay"] = 0.1 * step
        if "betas" in group:
            group["betas"] = 0.9 - 0.05 * step, 0.999 if step < 3 else 0.5

    (network, optimizer), (plain, plain_optimizer) = start(), start()
    trainer = tiny.trainer_for(network, optimizer, compile=True, loss_scale=8, **OPTIONS)
    average = copy.deepcopy(plain.state_dict())
    for step, (x, y) in enumerate(with_skips()):
        change(optimizer, step), change(plain_optimizer, step)
        trainer.step((x, y))
        plain.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        if nn.utils.clip_grad_norm_(plain.parameters(), 0.3).isfinite():
            plain_optimizer.step()
            for name, value in plain.state_dict().items():
                average[name].lerp_(value, 0.1)
    assert_near(network.state_dict(), plain.state_dict())
    assert_near(trainer.state_dict()["ema"], average)
    for ours, theirs in zip(network.parameters(), plain.parameters(), strict=True):
        assert_near(
            (ours.grad, optimizer.state[ours]), (theirs.grad, plain_optimizer.state[theirs])
        )


OPTIMIZERS = {
    "SGD": SGD,
    "momentum": functools.partial(SGD, momentum=0.9, maximize=True),
    "Nesterov": functools.partial(SGD, momentum=0.9, nesterov=True),
    "Adam": functools.partial(Adam, amsgrad=True, maximize=True, eps=1e-3),
    "AdamW": functools.partial(AdamW, eps=1e-3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_graph_gives_the_update_of_a_plain_loop(name, compiler):
    assert_as_by_hand(OPTIMIZERS[name])
    assert (len(compiler.graphs), compiler.runs) == (1, 2 * 7)


def test_inductors_code_gives_it_too(compiler, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", compiler.real)
    assert_as_by_hand(OPTIMIZERS["AdamW"])
    assert "can't be compiled" not in caplog.text


@pytest.mark.cuda
def test_the_graph_also_writes_the_average_and_the_half_weight(compiler):
    def run_in_half(**options):
        network = build_network().bfloat16()
        network.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        state = run(build(SGD, network, device="cuda", **options))
        return state["network"], state["ema"]

    assert_near(run_in_half(compile=True), run_in_half(), 2**-9)
    (graph,) = compiler.graphs
    written = [node.args[0] for node in graph.graph.nodes if node.target == "copy_"]
    dtypes = [node.meta["example_value"].dtype for node in written]
    # These are the gradient, the master weight, the network's weight and the average.
    assert dtypes == [torch.float32, torch.float32, torch.bfloat16, torch.float32]


@pytest.mark.cuda
def test_it_is_replayed_and_resumed_exactly(compiler, replays, tmp_path):
    options = {"device": "cuda", "compile": True, "deterministic": True}
    whole = run(build(**options))
    assert_identical(run(build(sink=True, **options)), whole)
    assert compiler.runs and len(replays) == 4
    run(build(**options), max_steps=3, callbacks=[ts.Checkpoint(tmp_path)])
    assert_identical(run(build(**options), callbacks=[ts.Checkpoint(tmp_path)]), whole)


@pytest.mark.cuda(needs="Inductor")
@pytest.mark.parametrize("sink", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_tritons_kernels_give_the_fused_update(name, sink, compiler, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", compiler.real)
    on_gpu = functools.partial(build, OPTIMIZERS[name], device="cuda")
    assert_near(run(on_gpu(compile=True, sink=sink)), run(on_gpu()))
    assert "can't be compiled" not in caplog.text and "eagerly" not in caplog.text


def test_a_change_of_layout_or_of_the_trained_weights_compiles_nothing_again(compiler):
    def run_images(**options):
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 16, 2), nn.Conv2d(16, 4, 2), nn.Flatten()
        trainer = build(SGD, nn.Sequential(*layers), channels_last=True, **options)
        data = [(torch.randn(2, 2, 3, 3), torch.tensor([0, 3])) for _ in range(5)]
        freeze = tiny.Steps(3, lambda _: layers[1].requires_grad_(False))
        trainer.train(1, data, callbacks=[freeze])
        return snapshot(trainer)

    assert_near(run_images(compile=True), run_images())
    assert compiler.runs == 2 * 3 + 2 and len(compiler.graphs) <= 2  # With a divisor and without.


def test_a_failing_compiler_leaves_the_fused_kernels(compiler, monkeypatch, caplog):
    monkeypatch.setattr(Compiler, "__call__", lambda *args, **options: 1 / 0)
    assert_identical(run(build(compile=True)), run(build()))
    assert caplog.text.count("the update can't be compiled") == 1


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch._dynamo.config.patch(disable=True),
        lambda: torch._dynamo.config.patch(recompile_limit=0),
        Trace,
    ],
    ids=["stance", "disabled", "limit", "dispatch mode"],
)
def test_each_update_is_made_once_where_the_compiler_stands_aside(context, compiler):
    with context():
        state = run(build(SGD, compile=True))
    assert_near(state, run(build(SGD)))
    assert not compiler.runs


def on_each_strategy():
    with pytest.MonkeyPatch.context() as monkeypatch:
        compiler, results = Compiler(monkeypatch), []
        monkeypatch.setattr(compiled, "LARGE", 32)
        for strategy in ts.DataParallel(), ts.Sharded(), ts.LocalSGD(2):
            compiler.runs, states = 0, []
            for compiles in True, False:
                trainer = build(SGD, strategy=strategy, compile=compiles)
                trainer.train(1, batches(8))
                states.append(tree_map_only(torch.Tensor, local, snapshot(trainer)))
            assert_near(*states)
            results.append(compiler.runs > 0)
        return results


def test_several_ranks_get_the_fused_update():
    assert ranks.run(2, on_each_strategy) == [[True, True, False]] * 2
