"""The network's outputs live as long as someone can read them, and no longer."""

import weakref

import pytest
import torch
from torch import nn

import truestep as ts
from support import language_models, tiny
from support.devices import LateDevice
from support.tiny import batches, mlp
from support.tracing import Trace, aten
from truestep._support.tree import tensors_in


def watched(network):
    """A weak reference to the memory of each output."""
    seen = []
    network.register_forward_hook(
        lambda m, args, out: seen.append(weakref.ref(out.untyped_storage()))
    )
    return seen


def alive(references):
    return sum(reference() is not None for reference in references)


def test_results_that_have_not_arrived_hold_no_outputs(tmp_path):
    network, counts = mlp(), []
    outputs = watched(network)
    callbacks = [
        ts.JsonLinesLog(tmp_path / "log"),
        ts.ProgressBar(),
        tiny.Calls("on_step_end", lambda trainer, result: counts.append(alive(outputs))),
        tiny.Calls("on_step_settled", lambda trainer: counts.append(alive(outputs))),
    ]
    tiny.trainer_for(network, device=LateDevice(5)).train(1, batches(4), callbacks=callbacks)
    assert counts == [1, 0] * 4


@pytest.mark.parametrize(
    "loss", [None, ts.Objective(lambda n, b: n(b[0]).log_softmax(1).mean(), count="samples")]
)
def test_without_a_reader_they_are_gone_before_the_backward_pass(loss):
    network, counts = mlp(), []
    outputs = watched(network)
    network[0].weight.register_hook(lambda gradient: counts.append(alive(outputs)))
    tiny.trainer_for(network, loss=loss).train(1, batches(2), callbacks=[ts.ProgressBar()])
    assert counts == [0, 0]


def test_a_result_that_the_user_keeps_has_them():
    network, kept, data = mlp(), [], batches(3)
    keep = tiny.Calls("on_step_end", lambda trainer, result: kept.append(result))
    tiny.trainer_for(network, torch.optim.SGD(network.parameters(), 0)).train(
        1, data, callbacks=[keep]
    )
    tiny.assert_identical([r.outputs for r in kept], [network(x).detach() for x, _ in data])


def test_they_are_widened_only_for_a_reader():
    class OwnLoss(nn.Linear):
        def forward(self, x, y):
            return super().forward(x).mean(), super().forward(x[:5])

    network = OwnLoss(tiny.FEATURES, 7)
    options = {"amp_level": "O2", "amp_dtype": "bfloat16", "amp_casting": "native", "device": "cpu"}
    trainer = ts.create_trainer(network, None, torch.optim.SGD(network.parameters()), **options)
    with Trace() as trace:
        result = trainer.step(*batches(1))
    copies = [made for func, *_, made in trace.calls if func.overloadpacket is aten._to_copy]
    assert copies and (5, 7) not in [copy.shape for copy in copies]
    assert (result.outputs[0].shape, result.outputs[0].dtype) == ((5, 7), torch.float32)


def test_a_language_models_cache_is_detached_too():
    network = language_models.model()
    trainer = ts.create_trainer(network, None, language_models.sgd(network), device="cpu")
    outputs = trainer.step(language_models.tokens() | {"use_cache": True}).outputs
    (cache,) = [value for value in outputs.values() if hasattr(value, "layers")]
    assert not any(t.requires_grad for t in [*tensors_in(outputs), cache.layers[0].keys])
