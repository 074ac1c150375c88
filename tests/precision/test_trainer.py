"""Levels and the doctor, as a user of `create_trainer` and of the command line meets them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import truestep as ts
from support.amp import DEVICES, HALF_LEVELS, Function, relative_error
from support.command import refusal, truestep


def make_batch():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(8, 2, 4, 4, generator=generator), torch.randint(3, (8,), generator=generator)


def make_trainer(middle=None, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), middle or nn.GELU(), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(16, 3))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    options = {"amp_dtype": "float16", "loss_scale": 128, "device": "cpu", **options}
    return ts.create_trainer(network, nn.CrossEntropyLoss(), optimizer, **options)


def weights(trainer):
    return parameters_to_vector(trainer.network.parameters()).detach()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("level", HALF_LEVELS)
def test_steps_follow_fp32_with_fp32_weights(level, device):
    exact, half = make_trainer(device=device), make_trainer(amp_level=level, device=device)
    start = weights(exact)
    for _ in range(3):
        exact.step(make_batch())
        half.step(make_batch())
    assert weights(half).dtype == half.predict(make_batch()[0]).dtype == torch.float32
    assert 1e-5 < relative_error(weights(half) - start, weights(exact) - start) < 4 * 2**-10


def test_updates_too_small_for_fp16_reach_the_master_weights():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), 2**-16)
    options = {"amp_level": "O3", "amp_dtype": "float16", "loss_scale": 1, "device": "cpu"}
    trainer = ts.create_trainer(layer, lambda output, _: output.mean(), optimizer, **options)
    trainer.step((torch.ones(1, 1), torch.zeros(1)))
    assert layer.weight.item() == 1 - 2**-16


def test_operation_that_never_ran_is_reported_after_the_first_step():
    trainer = make_trainer(amp_level="O2", amp_black_list=["pool2d"])
    with pytest.warns(UserWarning, match="'pool2d' in amp_black_list matches no"):
        trainer.step(make_batch())


def test_run_that_only_skips_names_the_layer_and_the_repair():
    planted = Function(lambda m, x: (20 * x).exp().add(1).log() / 20)
    options = {"amp_level": "O2", "max_consecutive_skips": 2}
    trainer = make_trainer(planted, **options)
    with pytest.raises(ts.NonFiniteError, match=r"`exp` in '2'.*amp_black_list=\['2'\]"):
        trainer.train(30, [make_batch()])
    mended = make_trainer(copy.deepcopy(planted), amp_black_list=["2"], **options)
    assert [epoch["skipped"] for epoch in mended.train(3, [make_batch()])] == [0, 0, 0]


def test_run_on_bad_data_names_the_sample():
    images, labels = make_batch()
    images[3, 1, 0, 2] = torch.inf
    with pytest.raises(ts.NonFiniteError, match=r"holds inf at index \[3, 1, 0, 2\]"):
        make_trainer(max_consecutive_skips=2).train(30, [(images, labels)])


def test_doctor_on_a_sound_recipe():
    text = truestep("doctor", "demo", "batch_size=8", "amp_dtype=float16").out
    assert "O2 in float16: This batch runs well" in text
    assert "Safe loss scales: 1 to " in text


def test_doctor_on_a_scale_that_is_too_large():
    scale = ["loss_scale_type=fixed", "loss_scale=1e9"]
    text = truestep(
        "doctor", "demo", "batch_size=8", "amp_level=O1", "amp_dtype=float16", *scale
    ).out
    assert "overflows float16 at loss scale 1000000000" in text


def test_doctor_refuses_an_entry_in_both_lists():
    lists = ["amp_white_list=[conv2d]", "amp_black_list=[conv2d]"]
    assert "in both" in refusal("doctor", "demo", "batch_size=8", *lists)
