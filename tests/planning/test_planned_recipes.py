"""`strategy=plan`, and the recipes' keys for layouts."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import truestep as ts
from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_splits
from support.processes import python
from truestep.recipes.runner.plan import make_plan


@pytest.fixture
def command(tmp_path):
    data = write_splits(tmp_path / "data")
    keys = ("model=cnn_nobn", "image_size=32", "optimizer=sgd", "epochs=2", "mixup=0")
    return "train", "classify", *TINY, *keys, "--data", data


def weights(run):
    truestep("export", run, run / "weights.safetensors")
    return load_file(run / "weights.safetensors")


def kept_plan(run):
    (path,) = (run / "files").glob("plan-*.json")
    return json.loads(path.read_text())["settings"]


def test_keys_become_strategies():
    def strategy(*keys):
        return make_plan("demo", keys).settings.trainer_options()["strategy"]

    assert strategy() == "auto"
    assert strategy("strategy=sharded", "sharded.replicas=2") == ts.Sharded(replicas=2)
    split = ("strategy=tensor_parallel", "tensor_parallel.size=4")
    assert strategy(*split) == ts.TensorParallel(4)
    both = strategy(*split, "tensor_parallel.sharded=true", "sharded.replicas=2")
    assert both == ts.TensorParallel(4, data=ts.Sharded(replicas=2))
    with pytest.warns(UserWarning, match="plan has no effect without strategy=plan"):
        strategy("plan.memory_gb=80")


def test_a_dry_run_shows_the_table_for_its_ranks(command, tmp_path):
    arguments = (*command, "strategy=plan", "--dry-run", "--nproc", 4, "--out", tmp_path / "run")
    shown = truestep(*arguments, "plan.memory_gb=80").out
    assert re.search(r"# DataParallel\(\) .* chosen\n", shown)
    assert "Sharded(replicas=2)" in shown and "32 samples a step on 4 x 80 GB" in shown
    assert "would do" in refusal(*arguments, "plan.memory_gb=1e-6")
    assert not (tmp_path / "run").exists()


def test_a_run_in_less_memory_ends_alike_and_resumes_by_its_first_plan(
    command, tmp_path, monkeypatch
):
    truestep(*command, "--out", tmp_path / "whole")
    shown = truestep(*command, "strategy=plan", "--dry-run").out
    needed = float(re.search(r"It needs about ([\d.]+) MB", shown)[1])
    planned = (
        *command,
        "strategy=plan",
        f"plan.memory_gb={needed / 1e3}",
        "--out",
        tmp_path / "run",
    )
    truestep(*planned, "--max-steps", 2)
    kept = kept_plan(tmp_path / "run")
    assert kept["batch_size"] < 8 == kept["samples_per_step"]

    sizes = set()
    monkeypatch.setattr(ts, "plan_parallelism", None, raising=False)
    with noting_batch_sizes(sizes):
        truestep(*planned)
    assert max(sizes) == kept["batch_size"]
    assert summary(tmp_path / "run")["step"] == summary(tmp_path / "whole")["step"]
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"))


def noting_batch_sizes(sizes):
    def note(module, inputs):
        if module.training and isinstance(module, torch.nn.Conv2d):
            sizes.add(len(inputs[0]))

    return torch.nn.modules.module.register_module_forward_pre_hook(note)


def test_two_ranks_follow_one_plan(command, tmp_path):
    arguments = (
        *command,
        "strategy=plan",
        "--max-steps",
        1,
        "--nproc",
        2,
        "--out",
        tmp_path / "run",
    )
    with python("-m", "truestep", *arguments) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert "Chosen: DataParallel()" in output and "16 samples a step on 2 x" in output
    assert kept_plan(tmp_path / "run")["strategy"] == "data_parallel"
