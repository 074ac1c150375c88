"""The scripts of docs/tutorial.md do what the page says, on less data."""

import re
import signal
from pathlib import Path

import pytest
import torch

from support import ranks
from support.processes import python
from truestep.checkpoint import read_weights

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
SHORTER = {"EPOCHS = 8": "EPOCHS = 4", "rings(32_000)": "rings(320)"}
NOT_RANDOM = {"shuffle=True": "shuffle=False", "Dropout(0.1)": "Dropout(0.0)"}
# An epoch has 10 training and 4 validation batches, so this kills the run in its last epoch.
KILL = """
import itertools, os, signal
calls = itertools.count()
network.register_forward_hook(
    lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 45 else None
)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_scripts(changes=None):
    code = "\f".join(re.findall(r"(?s)```python\n(.*?)```", PAGE))
    for old, new in (SHORTER | (changes or {})).items():
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    for name, script in zip(("task", "plain", "train", "custom"), code.split("\f"), strict=True):
        Path(f"{name}.py").write_text(script)


def run(*arguments, status=0):
    process = python(*arguments)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output


def test_a_killed_run_resumes_to_the_bits_of_an_unbroken_one():
    write_scripts()
    checksum = re.search(r"weights \w{12}", run("train.py", "runs/first"))[0]
    write_scripts({"T_max=EPOCHS)\n": "T_max=EPOCHS)\n" + KILL})
    assert "weights" not in run("train.py", "runs/second", status=-signal.SIGKILL)
    write_scripts()
    output = run("train.py", "runs/second")
    assert "Resuming from runs/second/step-" in output and "Resuming from runs/second/step-" in PAGE
    assert "epoch 4/4" in output and checksum in output
    torch.testing.assert_close(
        read_weights("runs/second"), read_weights("runs/first"), rtol=0, atol=0
    )


def test_two_ranks_and_one_reach_the_weights_of_the_plain_loop():
    write_scripts(NOT_RANDOM)
    run("-c", "import plain, torch; torch.save(plain.network.state_dict(), 'plain.pt')")
    run("train.py", "runs/one")
    write_scripts(NOT_RANDOM | {"gradient_accumulation_steps=2": "samples_per_step=64"})
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    with ranks.reserved_port() as port:
        output = run(*torchrun, f"--master-port={port}", "train.py", "runs/two")
    assert "strategy='auto' is data parallel on 2 ranks" in output
    for folder in ("runs/one", "runs/two"):
        # Adam divides by the gradient's size, which magnifies rounding. Weights move by about 0.1.
        torch.testing.assert_close(read_weights(folder), torch.load("plain.pt"), rtol=0, atol=1e-4)


def test_the_custom_script_logs_its_terms_and_keeps_its_best_weights():
    best = """
ts.load_weights(network, checkpoint.best_path)
assert trainer.eval(val_loader)["error"] == min(epoch["eval"]["error"] for epoch in history)
"""
    write_scripts({"% 4000": "% 20", '["error"])\n': '["error"])\n' + best})
    output = run("custom.py")
    assert re.search(r"step 20  loss [\d.]+  lr 0.005\d  confidence 0.\d\d\n", output), output
    assert "validation error 0." in output
    assert '"size"' in Path("runs/custom/metrics.jsonl").read_text()
