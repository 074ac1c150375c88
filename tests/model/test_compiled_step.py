"""`compile=True` takes in the network and its loss as one graph."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import truestep as ts
from support import tiny
from support.tiny import assert_identical, assert_near, batches, mlp, snapshot


@pytest.fixture
def backend(monkeypatch):
    """Makes any graph break an error."""
    counter = CompileCounterWithBackend("aot_eager")
    compiler = functools.partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compiler)
    return counter


def with_terms(network, batch):
    scores = network(batch[0])
    ts.log("largest", scores.max())
    return {"classes": F.cross_entropy(scores, batch[1]), "size": scores.square().mean()}


LOSSES = {
    "module": nn.CrossEntropyLoss(),
    "terms": ts.Objective(with_terms, count="samples"),
}
NATIVE = {"amp_level": "O2", "amp_dtype": "bfloat16", "amp_casting": "native"}


def run(loss, **options):
    trainer, steps = (
        tiny.trainer_for(mlp(batchnorm=True), loss=LOSSES[loss], **options),
        tiny.Steps(),
    )
    trainer.train(1, batches(6), callbacks=[steps])
    return snapshot(trainer), steps.rows


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("module", {}),
        ("module", NATIVE),
        ("module", NATIVE | {"amp_casting": "rules"}),
        ("terms", NATIVE),
    ],
)
def test_one_graph_holds_the_network_and_the_loss(loss, options, backend):
    assert_near(run(loss, compile=True, **options), run(loss, **options))
    (graph,) = backend.graphs
    operations = {getattr(node.target, "__name__", None) for node in graph.graph.nodes}
    assert {"linear", "cross_entropy"} <= operations


@pytest.mark.cuda
@pytest.mark.parametrize("loss", LOSSES)
def test_the_sink_replays_a_compiled_step(loss, backend, replays):
    options = {"device": "cuda", "compile": True, "deterministic": True}
    assert_identical(run(loss, sink=True, **options), run(loss, **options))
    assert (len(replays), backend.frame_count) == (3, 2)


@pytest.mark.cuda(needs="Inductor")
def test_the_sink_replays_inductors_kernels(caplog):
    options = NATIVE | {"device": "cuda", "compile": True, "deterministic": True}
    assert_identical(run("terms", sink=True, **options), run("terms", **options))
    assert "eagerly" not in caplog.text
