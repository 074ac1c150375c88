"""`truestep explain`, on runs in which three samples of 5,000 were spoilt."""

import json
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import truestep as ts
from support import planted, ranks
from support.command import refusal, truestep
from support.commands_in_turn import run_all
from support.planted import HUGE, MISLABELLED, NOT_A_NUMBER

STEPS_PER_EPOCH = 50


def train(folder, *settings):
    recipe = f"{planted.__file__}:Planted"
    usual = ["epochs=2", "batch_size=100", "lr=0.02", "skip_spikes=10", "amp_level=O0"]
    truestep("train", recipe, *usual, *settings, "--out", folder)
    return folder


@pytest.fixture(scope="module", params=["batchnorm=false", "batchnorm=true"])
def run(request, tmp_path_factory):
    return train(tmp_path_factory.mktemp("explain") / "run", request.param)


def step_of(index):
    """In the second epoch."""
    network = torch.nn.Linear(1, 1)
    trainer = ts.create_trainer(network, None, torch.optim.SGD(network.parameters()))
    data = DataLoader(range(5000), 100, shuffle=True)
    steps = range(STEPS_PER_EPOCH + 1, 2 * STEPS_PER_EPOCH + 1)
    return next(step for step in steps if index in trainer.samples_of(step, data))


def explained(run, *options):
    return json.loads(truestep("explain", run, "--trust-code", "--json", *options).out)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.mark.parametrize(
    ("index", "fault"),
    [(MISLABELLED, "None"), (HUGE, "times the usual"), (NOT_A_NUMBER, "holds NaN")],
)
def test_each_planted_sample_is_first_at_its_step(run, index, fault):
    before = contents(run)
    found = explained(run, "--step", step_of(index))
    first, *others = found["samples"]
    assert (first["index"], first["name"]) == (index, f"points/{index}.npy")
    assert fault in str(first["fault"])
    assert len(others) == 99
    assert not any(sample["fault"] for sample in others)
    assert found["from_step"] == STEPS_PER_EPOCH
    assert (found["loss"], found["grad_norm"]) == tuple(
        found["logged"][name] for name in ("loss", "grad_norm")
    )
    assert contents(run) == before


def test_the_worst_step_is_the_first_that_was_not_finite(run):
    text = truestep("explain", run, "--trust-code").out
    assert "in epoch 1, was skipped, as it was not finite" in text
    assert "from the start, it gives the same figures" in text
    assert f"points/{NOT_A_NUMBER}.npy is the likeliest cause: it holds NaN" in text
    assert "not finite is the input of 0 (Linear)" in text


@pytest.mark.parametrize("run", ["batchnorm=false"], indirect=True)
class TestOneRun:
    def test_a_damaged_checkpoint_is_passed_over(self, run, tmp_path):
        copy = shutil.copytree(run, tmp_path / "run")
        (copy / "checkpoints" / f"step-{STEPS_PER_EPOCH:08d}" / "state.json").write_text("{}")
        found = explained(copy, "--step", STEPS_PER_EPOCH + 1)
        assert (found["from_step"], found["matches_log"]) == (0, True)

    def test_figures_that_differ_from_the_log_are_owned_up_to(self, run):
        text = truestep("explain", run, "--trust-code", "--step=9", "--set", "lr=0.001").out
        assert "differs from the log" in text

    def test_mistakes(self, run, tmp_path):
        assert "--trust-code" in refusal("explain", run)
        assert "has steps 1 to 100" in refusal("explain", run, "--trust-code", "--step=101")
        assert "not a run folder" in refusal("explain", tmp_path)


def test_the_steps_of_two_ranks_are_found_again_in_any_layout(tmp_path):
    layouts = {
        "replicated": ["strategy=data_parallel"],
        "split": ["strategy=tensor_parallel"],
        "planned": ["strategy=plan", "plan.memory_gb=0.0001", "plan.headroom=0"],
    }
    start = ["train", f"{planted.__file__}:Planted", "dropout=0", "batch_size=500", "--max-steps=3"]
    ranks.run(2, run_all, *([*start, *own, "--out", tmp_path / n] for n, own in layouts.items()))
    [plan] = (tmp_path / "planned" / "files").glob("plan-2-*.json")
    assert json.loads(plan.read_text())["settings"]["batch_size"] < 500
    for name, samples in zip(layouts, (1000, 500, 1000), strict=True):
        found = explained(tmp_path / name, "--step", 3)
        assert (len(found["samples"]), found["matches_log"]) == (samples, True), name


def test_the_step_that_ended_a_run_is_explained(tmp_path):
    with pytest.raises(AssertionError, match="drop_overflow_update"):
        train(tmp_path / "run", "drop_overflow_update=false")
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    found = explained(tmp_path / "run", "--step", last["step"] + 1)
    assert found["samples"][0]["index"] == NOT_A_NUMBER
