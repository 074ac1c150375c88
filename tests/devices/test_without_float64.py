"""A device that lacks float64, as Apple's MPS and Ascend do, gives the run of a CPU."""

import pytest
import torch
import torch.nn.functional as F

import truestep as ts
from support import ranks, simulated, tiny
from support.tiny import assert_identical, assert_near

OPTIONS = {
    "plain": dict,
    "fp16": lambda: {"amp_level": "O2", "amp_dtype": "float16"},
    "everything": lambda: {
        "gradient_accumulation_steps": 2,
        "clip_grad": True,
        "ema": True,
        "lr_schedule": lambda update: 0.1 / (1 + update),
        "skip_spikes": 10,
    },
    "read counts": lambda: {
        "loss": lambda output, y: F.cross_entropy(output, y, ignore_index=2) + output.mean(),
        "gradient_accumulation_steps": 2,
    },
    "THOR": dict,
}


def run(name, device, folder=None, until=None):
    network = tiny.mlp(batchnorm=True)
    optimizer = ts.THOR(network, lr=0.05, damping=0.1) if name == "THOR" else None
    trainer = tiny.trainer_for(
        network, optimizer, metrics=["accuracy"], device=device, **OPTIONS[name]()
    )
    data = tiny.batches(8)
    data[2] = tiny.poisoned(data[2])
    callbacks = [ts.Checkpoint(f"{folder}/{name}", background=False)] if folder else []
    trainer.train(2, data, max_steps=until, callbacks=callbacks)
    return trainer.full_state_dict(), trainer.eval(tiny.batches(3, seed=9))


def unbroken_and_resumed(device, folder, names):
    with pytest.raises((RuntimeError, TypeError)):
        torch.zeros(1, dtype=torch.float64, device=device)
    for name in names:
        run(name, device, folder, until=3)
    return {name: (run(name, device), run(name, device, folder)) for name in names}


@pytest.mark.simulated
def test_training_evaluation_and_resume_need_no_float64(tmp_path):
    (runs,) = simulated.run(
        "sim", unbroken_and_resumed, "sim:0", tmp_path, [*OPTIONS], float64=False
    )
    for name, (unbroken, resumed) in runs.items():
        assert_identical(resumed, unbroken)
        assert_near(unbroken, run(name, "cpu"), 1e-2 if name == "fp16" else 1e-4)


def on_ranks(device):
    outcomes = []
    for strategy in (ts.DataParallel(sync_batchnorm=True), "sharded", ts.LocalSGD(2)):
        network = tiny.mlp(batchnorm=True)
        trainer = tiny.trainer_for(network, device=device, strategy=strategy)
        trainer.train(1, tiny.batches(8))
        outcomes.append((trainer.full_state_dict(), trainer.eval(tiny.batches(3, seed=9))))
    return outcomes


@pytest.mark.simulated
def test_nor_do_two_ranks():
    narrow, _ = simulated.run("sim", on_ranks, "sim:0", ranks=2, float64=False)
    assert_near(narrow, ranks.run(2, on_ranks, "cpu")[0], 1e-4)
