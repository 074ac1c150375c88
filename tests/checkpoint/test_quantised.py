"""Layers and optimizers of bitsandbytes and torchao train as in a plain loop, and resume."""

import pytest
import torch
from torch import nn

import truestep as ts
from support import ranks, tiny
from support.jobs import whole
from support.tiny import assert_identical, assert_near
from truestep._support.loading import load_state_dict

WIDTH = 64
"""Both libraries quantise an optimizer's state only from 4,096 elements on."""


def four_bit(**options):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(WIDTH, WIDTH, **options)
    layer.support_avx512bf16_for_cpu = False  # With that, eval mode rounds the scales for good.
    return layer


def eight_bit():
    return pytest.importorskip("bitsandbytes").nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)


def torchao_int8():
    quantization = pytest.importorskip("torchao.quantization")
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    quantization.quantize_(layers, quantization.Int8WeightOnlyConfig())
    return layers


class WithUnloadedEntry(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.largest"] = self.weight.detach().max()


LAYERS = {
    "nf4": lambda: four_bit(quant_type="nf4"),
    "fp4": lambda: four_bit(compress_statistics=False),
    "int8": eight_bit,
    "torchao": torchao_int8,
    "derived entry": lambda: WithUnloadedEntry(WIDTH, WIDTH),
}
OPTIMIZERS = [
    "bitsandbytes.optim:AdamW8bit",
    "torchao.optim:AdamW8bit",
    "torchao.optim:AdamW4bit",
    "torchao.optim:AdamWFp8",
]


@pytest.fixture(autouse=True)
def uncompiled():
    """torchao compiles its update, which takes many seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def data():
    generator = torch.Generator().manual_seed(0)
    return list(torch.randn(4, 2, 8, WIDTH, generator=generator).unbind())


def rate(update):
    return 0.01 / (1 + update)


def build(layer, optimizer="torch.optim:AdamW", seed=0):
    torch.manual_seed(seed)
    network = nn.Sequential(layer().requires_grad_(False), nn.Linear(WIDTH, WIDTH)).to("cpu")
    module, name = optimizer.split(":")
    return network, getattr(pytest.importorskip(module), name)(network[1].parameters(), rate(0))


def trainer_for(network, optimizer, **options):
    return tiny.trainer_for(network, optimizer, nn.MSELoss(), lr_schedule=rate, **options)


def train(trainer, folder, steps=None, **saving):
    batches = list(map(tuple, data()))
    trainer.train(1, batches, max_steps=steps, callbacks=[ts.Checkpoint(folder, **saving)])
    return whole(trainer.network[1].state_dict())


def by_hand(network, optimizer):
    for update, (x, y) in enumerate(data()):
        group = optimizer.param_groups[0]
        is_tensor = isinstance(group["lr"], torch.Tensor)
        group["lr"] = torch.tensor(rate(update)) if is_tensor else rate(update)
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x), y).backward()
        optimizer.step()
    return network[1].state_dict()


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_quantised_layer_resumes(layer, trainable_only, tmp_path):
    """A whole checkpoint also replaces other weights, and those of a layer that has already run."""
    expected = train(trainer_for(*build(layer)), tmp_path / "whole")
    assert_near(expected, by_hand(*build(layer)), 1e-6)
    train(trainer_for(*build(layer)), tmp_path / "broken", 2, trainable_only=trainable_only)
    resumed = trainer_for(*build(layer, seed=0 if trainable_only else 1))
    resumed.predict(data()[0][0])
    assert_identical(train(resumed, tmp_path / "broken", trainable_only=trainable_only), expected)


def test_the_record_of_a_four_bit_layer_may_have_another_length(tmp_path):
    def length(trainer):
        return len(trainer.network.state_dict()["0.weight.quant_state.bitsandbytes__nf4"])

    trainers = (trainer_for(*build(LAYERS["nf4"], seed=seed)) for seed in range(40))
    first, *_, resumed, loaded = sorted(trainers, key=length)
    assert length(first) < length(resumed)
    train(first, tmp_path)
    resumed.load_state_dict(first.state_dict())
    ts.load_weights(loaded.network, tmp_path)
    x = data()[0][0]
    assert_identical([resumed.predict(x), loaded.predict(x)], [first.predict(x)] * 2)


def test_an_entry_that_a_layer_neither_loads_nor_derives_is_refused():
    trainer = trainer_for(*build(LAYERS["derived entry"]))
    state = trainer.state_dict()
    state["network"]["0.weight.largest"] += 1
    with pytest.raises(RuntimeError, match=r"0\.weight\.largest"):
        trainer.load_state_dict(state)


@pytest.mark.parametrize("name", ["nf4", "int8", "torchao"])
def test_quantised_weights_load_from_a_checkpoint(name, tmp_path):
    trainer, x = trainer_for(*build(LAYERS[name])), data()[0][0]
    train(trainer, tmp_path)
    network, _ = build(LAYERS[name], seed=1)
    ts.load_weights(network, tmp_path)
    assert_identical(network.eval()(x), trainer.predict(x))


def plain():
    return nn.Linear(WIDTH, WIDTH)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_quantised_optimizer_resumes(optimizer, tmp_path):
    expected = train(trainer_for(*build(plain, optimizer)), tmp_path / "whole")
    assert_identical(expected, dict(by_hand(*build(plain, optimizer))))
    first, from_memory, from_files = (trainer_for(*build(plain, optimizer)) for _ in range(3))
    train(first, tmp_path / "broken", 2)
    from_memory.load_state_dict(first.state_dict())
    assert_identical(train(from_memory, tmp_path / "other"), expected)
    assert_identical(train(from_files, tmp_path / "broken"), expected)


def test_a_failed_update_of_quantised_moments_is_undone(tmp_path):
    def fail_once(*_):
        calls.append(None)
        if len(calls) == 3:
            raise ZeroDivisionError

    calls, (network, optimizer) = [], build(plain, "torchao.optim:AdamW8bit")
    optimizer.register_step_post_hook(fail_once)
    trainer = trainer_for(network, optimizer)
    with pytest.raises(ZeroDivisionError):
        train(trainer, tmp_path / "first")
    expected = by_hand(*build(plain, "torchao.optim:AdamW8bit"))
    assert_identical(train(trainer, tmp_path / "second"), dict(expected))


def sharded_steps(folder, steps):
    """The weights, and the class of a moment, after each of those numbers of steps."""
    results = []
    for count in steps:
        strategy = ts.Sharded(block_parameters=1)
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH))
        optimizer = pytest.importorskip("torchao.optim").AdamW8bit(network.parameters(), rate(0))
        trainer = trainer_for(network, optimizer, strategy=strategy, samples_per_step=8)
        batches = torch.utils.data.TensorDataset(*torch.cat(data(), 1))
        with torch.compiler.set_stance("force_eager"):
            loader = torch.utils.data.DataLoader(batches, 4)
            trainer.train(1, loader, max_steps=count, callbacks=[ts.Checkpoint(folder)])
        moment = optimizer.state[network[0].weight]["exp_avg"]
        kind = type(getattr(moment, "_local_tensor", moment)).__name__
        results.append((whole(network.state_dict()), kind))
    return results


def test_quantised_moments_go_between_one_process_and_shards(tmp_path):
    ((expected, _),) = sharded_steps(tmp_path / "whole", [4])
    sharded_steps(tmp_path / "broken", [1])
    on_two = ranks.run(2, sharded_steps, tmp_path / "broken", [2, 3])[0]
    ((weights, kind),) = sharded_steps(tmp_path / "broken", [4])
    assert {kind, *(own for _, own in on_two)} == {"OptimState8bit"}
    # The last three updates move a weight by about 0.01, and a moment is rounded by about 1%.
    assert_near(weights, expected, 5e-4)


def test_an_entry_that_a_layer_saves_and_does_not_load_must_be_unchanged():
    def build(scale):
        network = nn.Sequential(nn.Linear(2, 2))
        network.register_state_dict_post_hook(
            lambda _, state, *rest: state.update({"0.scale": torch.tensor(scale)})
        )
        return network

    load_state_dict(same := build(1.0), saved := build(1.0).state_dict())
    assert same[0].weight.equal(saved["0.weight"])
    with pytest.raises(RuntimeError, match=r"0\.scale"):
        load_state_dict(build(2.0), saved)
