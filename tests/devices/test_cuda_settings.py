"""What the trainer reads and sets of CUDA's and ROCm's settings."""

import contextlib
import types

import pytest
import torch

import truestep as ts
from support import ranks, tiny
from truestep.devices import device_for

SETTINGS = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
]


def read_settings():
    def older(read):
        with contextlib.suppress(RuntimeError):  # It disagrees with the newer setting.
            return read()

    backends, cudnn = torch.backends, torch.backends.cudnn
    of_cudnn = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    return {
        "products use tf32": backends.cuda.matmul.fp32_precision == "tf32",
        "cuDNN uses tf32": cudnn.enabled and "tf32" in of_cudnn,
        "older cuDNN flag": older(lambda: cudnn.allow_tf32),
        "older product flag": older(lambda: backends.cuda.matmul.allow_tf32),
        "older product level": older(torch.get_float32_matmul_precision),
        "others": (cudnn.enabled, backends.mkldnn.matmul.fp32_precision, *of_cudnn),
    }


def around_a_trial(setting, has_trial):
    """The settings inside, and those afterwards, also once the global one has changed."""
    exec(setting)
    with device_for("cuda:0").full_fp32() if has_trial else contextlib.nullcontext():
        inside = read_settings()
    after = [read_settings()]
    for precision in ("ieee", "tf32"):
        torch.backends.fp32_precision = precision
        after.append(read_settings())
    return inside, after


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_trial_has_no_tf32_and_leaves_the_settings_as_they_were(setting):
    """Each run has a new process, since some of these settings can't be taken back."""
    ((inside, after),) = ranks.run(1, around_a_trial, setting, True)
    ((outside, expected),) = ranks.run(1, around_a_trial, setting, False)
    assert not inside["products use tf32"] and not inside["cuDNN uses tf32"]
    assert inside["older cuDNN flag"] == outside["older cuDNN flag"]
    assert (inside["older product flag"], inside["older product level"]) == (False, "highest")
    assert after == expected


@pytest.mark.cuda
def test_a_loss_that_sets_cudnns_flags_is_weighed_by_its_own_count():
    """As transformers' CTC models do around their loss."""

    def loss(network, batch):
        with torch.backends.cudnn.flags(enabled=False):
            return torch.nn.functional.cross_entropy(network(batch[0]), batch[1], ignore_index=0)

    def trained(data):
        objective = ts.Objective(loss)
        options = {"device": "cuda", "gradient_accumulation_steps": len(data)}
        trainer = tiny.trainer_for(tiny.mlp(), loss=objective, **options)
        trainer.train(1, data)
        return trainer.full_state_dict()

    tiny.assert_near(trained(tiny.batches(4)), trained(tiny.batches(1, size=32)))


@pytest.mark.parametrize(
    ("architecture", "capability", "has_units"),
    [
        ("gfx906:sramecc+:xnack-", (9, 0), False),
        ("gfx90a:sramecc+:xnack-", (9, 0), True),
        ("gfx942:sramecc+:xnack-", (9, 4), True),
        ("gfx1030", (10, 3), False),
        ("gfx1100", (11, 0), True),
    ],
)
def test_an_amd_gpu_is_judged_by_its_architecture(architecture, capability, has_units, monkeypatch):
    major, minor = capability
    properties = types.SimpleNamespace(gcnArchName=architecture, major=major, minor=minor)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    device = device_for("cuda:0")
    assert device.has_half_units(torch.bfloat16) == device.has_half_units(torch.half) == has_units
    assert not device.prefers_channels_last(torch.bfloat16)
