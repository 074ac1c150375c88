"""`truestep diff` and `truestep verify`, on runs of which some had a fault."""

import json
import shutil

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support import planted, ranks
from support.command import refusal, truestep
from support.commands_in_turn import run_all
from support.reproducible import flip_a_bit
from truestep.optim.gradients import Gradients

TRAIN = ["train", f"{planted.__file__}:Planted", "batchnorm=true", "batch_size=100", "epochs=2"]
TRAIN += ["reproducible=true", "samples_per_step=500", "fingerprint_every=4", "amp_level=O0"]


def train(folder, *settings):
    truestep(*TRAIN, *settings, "--out", folder)
    return folder


def verify(run, *options, status):
    return truestep("verify", run, "--trust-code", *options, status=status).out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("compare") / "run")


def test_a_run_of_two_ranks_is_verified_and_explained_by_one_process(run, tmp_path):
    two, ordinary = tmp_path / "two", tmp_path / "ordinary"
    others = "reproducible=false", "--max-steps=1", "--out", ordinary
    ranks.run(
        2, run_all, [*TRAIN, "--out", two], [*(a for a in TRAIN if "repro" not in a), *others]
    )
    before = {path: path.read_bytes() for path in two.rglob("*") if path.is_file()}
    text = verify(two, status=0)
    assert "steps 11 to 20 gave the same bits again, in the log, and the checkpoint" in text
    assert "steps 1 to 7" in verify(two, "--step=7", status=0)
    assert "to the last bit" in truestep("explain", two, "--trust-code", "--step=7").out
    assert before == {path: path.read_bytes() for path in two.rglob("*") if path.is_file()}

    text = truestep("diff", run, two).out
    assert "agree in steps 1 to 20" in text
    assert "weights after step 20 have the same bits" in text
    assert text.endswith("differ:\n  world_size: 1 and 2\n")
    assert "2 ranks without reproducible=true" in refusal("verify", ordinary, "--trust-code")


def test_the_lowest_bit_of_one_gradient_is_found_with_its_step(run, tmp_path, monkeypatch):
    calls, collect = iter(range(1, 99)), Gradients._collect

    def faulty(gradients):
        collect(gradients)
        if next(calls) == 14:
            flip_a_bit(gradients.tensors[0])

    with monkeypatch.context() as patched:
        patched.setattr(Gradients, "_collect", faulty)
        faulty_run = train(tmp_path / "run")
    assert "part at step 14, first in the gradients" in verify(faulty_run, status=1)
    assert "part at step 14" in truestep("diff", run, faulty_run, status=1).out
    verify(faulty_run, "--step=13", status=0)


def test_a_fault_that_the_log_does_not_show_is_found_in_the_checkpoint(run, tmp_path):
    calls = iter(range(1, 99))

    def flip(optimizer, *_):
        if next(calls) == 2:
            flip_a_bit(next(iter(optimizer.state.values()))["exp_avg_sq"], 4)

    settings = "fingerprint_every=0", "--max-steps=2", "seed=3"
    with register_optimizer_step_pre_hook(lambda *_: None):  # The optimizer's own step is used.
        sound = train(tmp_path / "sound", *settings)
    with register_optimizer_step_pre_hook(flip):
        faulty_run = train(tmp_path / "faulty", *settings)
    assert "part by step 2" in truestep("diff", sound, faulty_run, status=1).out
    assert "checkpoint differs in" in verify(faulty_run, status=1)


@pytest.mark.parametrize(
    ("setting", "found"),
    [("seed=1", "at step 1, first in the data"), ("lr=0.01", "first in the learning rate")],
)
def test_diff_says_what_parted_first_and_which_setting_differs(setting, found, tmp_path):
    usual = "--max-steps=2", "fingerprint_every=1"
    start = [word for word in TRAIN if not word.startswith("fingerprint")]
    truestep(*start, *usual, "--out", tmp_path / "a")
    truestep(*start, *usual, setting, "--out", tmp_path / "b")
    text = truestep("diff", tmp_path / "a", tmp_path / "b", status=1).out
    assert found in text
    assert f"  {setting.partition('=')[0]}: " in text


def test_steps_are_verified_with_the_settings_that_they_had(tmp_path):
    run = train(tmp_path / "run", "checkpoint.keep=1", "--max-steps=3")
    truestep("resume", run, "lr=0.03", "--max-steps=6", "--trust-code")
    assert "steps 1 to 6" in verify(run, status=0)


def test_a_damaged_last_checkpoint_is_not_verified(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    state = copy / "checkpoints" / "step-00000020" / "state.json"
    state.write_bytes(state.read_bytes()[:-1])
    assert "The checkpoint of step 20 is damaged" in verify(copy, status=1)


def test_a_changed_setting_is_not_blamed_on_a_device(run):
    text = truestep("verify", run, "--trust-code", "--set=lr=0.5", status=1).text
    assert "The replay has lr=0.5." in text
    assert ("faulty" in text, text.count("Importing")) == (False, 1)


def test_lone_logs_are_compared_in_the_steps_that_both_have(run, tmp_path):
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))

    def log_of(steps):
        kept = [row for row in rows if row["event"] == "step" and row["step"] in steps]
        (path := tmp_path / f"{steps[0]}.jsonl").write_text("\n".join(map(json.dumps, kept)))
        return path

    assert "agree in steps 5 to 9" in truestep("diff", log_of(range(5, 10)), run).out
    assert "no step in common" in refusal("diff", log_of(range(5, 10)), log_of(range(10, 12)))
    assert "memory://absent is neither a run" in refusal("diff", run, "memory://absent")
    copy = shutil.copytree(run, tmp_path / "run")
    assert "no step 21" in refusal("verify", copy, "--trust-code", "--step=21")
