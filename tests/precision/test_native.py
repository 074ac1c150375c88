"""Native casting: where it is chosen, that it runs no Python for an operation, and its way out."""

import sys

import pytest
import torch
from torch import nn

import truestep as ts
from support import tiny
from support.amp import HALF_LEVELS, Function, every_kind_of_layer, output_dtypes
from support.tiny import assert_identical, batches, mlp, snapshot
from truestep.devices import Device

FP16 = {"amp_level": "O1", "amp_dtype": "float16", "loss_scale": 128}


def like_cuda():
    device = Device(torch.device("cpu"))
    device.casts_natively = True
    return device


def test_o1_has_the_bits_of_a_plain_autocast_loop():
    network, by_hand = mlp(batchnorm=True), mlp(batchnorm=True)
    options = {"amp_level": "O1", "amp_dtype": "bfloat16", "amp_casting": "native"}
    optimizers = [torch.optim.SGD(n.parameters(), 0.1, fused=True) for n in (network, by_hand)]
    tiny.trainer_for(network, optimizers[0], **options).train(1, batches(4))
    for x, y in batches(4):
        optimizers[1].zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(by_hand(x), y)
        loss.backward()
        optimizers[1].step()
    assert_identical(network.state_dict(), by_hand.state_dict())


def python_calls_in_a_step(operations, **options):
    def forward(m, x):
        h = m.fc(x)
        for _ in range(operations):
            h = h.tanh() * 2
        return m.out(h)

    network = Function(forward, fc=nn.Linear(tiny.FEATURES, 4), out=nn.Linear(4, tiny.CLASSES))
    trainer, calls = tiny.trainer_for(network, **FP16 | options), []
    trainer.train(1, batches(2))
    (batch,) = batches(1)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        trainer.step(batch)
    finally:
        sys.setprofile(None)
    return sum(code.co_filename.startswith(ts.__path__[0]) for code in calls)


@pytest.mark.parametrize("black_list", [None, ["out"]])
@pytest.mark.parametrize("level", HALF_LEVELS)
def test_more_operations_cost_no_more_python(level, black_list):
    def growth(casting):
        options = {"amp_level": level, "amp_casting": casting, "amp_black_list": black_list}
        return python_calls_in_a_step(11, **options) - python_calls_in_a_step(1, **options)

    assert growth("native") == 0
    assert growth("rules") >= 20


@pytest.mark.parametrize(
    "options",
    [
        {"level": "O1", "black_list": ["5"]},
        {"level": "O1", "white_list": ["6"]},
        {"level": "O1", "cast_list": "Linear"},
        {"level": "O2", "black_list": [nn.Conv2d, "7"]},
        {"level": "O2", "white_list": [nn.BatchNorm2d]},
        {"level": "O2", "cast_list": "Linear"},
    ],
)
def test_a_listed_module_has_the_dtype_that_the_rules_give_it(options):
    x = torch.randn(6, 3, 4, 4)
    native, by_rules = (
        output_dtypes(every_kind_of_layer(), x, casting=casting, **options)
        for casting in ("native", "rules")
    )
    unlisted = output_dtypes(every_kind_of_layer(), x, level=options["level"])
    changed = [path for path in by_rules if by_rules[path] != unlisted[path]]
    assert changed and all(native[path] == by_rules[path] for path in changed)


def test_auto_is_native_only_where_autocast_is_the_table_and_only_modules_are_listed(caplog):
    def casting(**options):
        return tiny.trainer_for(mlp(), **FP16 | options).settings["amp_casting"]

    assert (casting(), casting(device=like_cuda())) == ("rules", "native")
    assert casting(device=like_cuda(), amp_black_list=["0"]) == "native" and not caplog.text
    assert casting(device=like_cuda(), amp_black_list=["linear"]) == "rules"
    assert "names the operation 'linear'" in caplog.text
    with pytest.raises(ts.InputError, match="'native' contradicts the operation 'linear'"):
        casting(amp_casting="native", amp_black_list=["linear"])


class MasksLargeInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(batchnorm=True, dropout=0.3)

    def forward(self, x):
        scores = self.layers(x)
        return scores.masked_fill(scores > 1e3, -1e9) if x.max() > 9 else scores


def test_a_step_that_raises_natively_is_run_again_by_rules_and_so_are_all_later(caplog, tmp_path):
    data = batches(6)
    data[2][0][0, 0] = 10

    def run(casting, *callbacks, max_steps=None):
        trainer = tiny.trainer_for(MasksLargeInputs(), **FP16, amp_casting=casting)
        trainer.train(1, data, max_steps=max_steps, callbacks=callbacks)
        return trainer

    switched = run("native", max_steps=2)
    assert "by rules" not in caplog.text
    by_rules = tiny.trainer_for(MasksLargeInputs(), **FP16, amp_casting="rules")
    by_rules.load_state_dict(switched.state_dict())
    switched.train(1, data)
    by_rules.train(1, data)
    assert caplog.text.count("Casting by rules from here on") == 1
    assert_identical(snapshot(switched), snapshot(by_rules))

    run("native", ts.Checkpoint(tmp_path), max_steps=4)
    assert_identical(snapshot(run("native", ts.Checkpoint(tmp_path))), snapshot(switched))


def test_an_error_that_the_rules_give_too_is_the_users_own(caplog):
    def forward(m, x):
        return m.fc(x)[x]  # The index has the wrong dtype.

    network = Function(forward, fc=nn.Linear(tiny.FEATURES, tiny.CLASSES))
    trainer = tiny.trainer_for(network, **FP16, amp_casting="native")
    with pytest.raises(IndexError):
        trainer.step(*batches(1))
    assert "by rules" not in caplog.text
