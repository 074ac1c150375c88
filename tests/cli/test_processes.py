"""Commands in processes of their own, with real signals and ranks."""

import signal

import pytest
import torch
from safetensors.torch import load_file

from support.command import findings, refusal, summary, truestep
from support.picture_folders import TINY, write_splits
from support.processes import python

WAITS_FOR_A_SIGNAL = """
import sys, truestep, truestep.cli
from support.waiting import wait_until

def wait(callback, trainer, result):
    if result.step == 3:
        print("waiting", flush=True)
        wait_until(lambda: trainer.caught_signal)

truestep.ProgressBar.on_step_end = wait
sys.exit(truestep.cli.main(sys.argv[1:]))
"""


def start(*arguments):
    return python("-m", "truestep", *arguments)


def weights(run, *options):
    truestep("export", run, run / "weights.safetensors", *options)
    return load_file(run / "weights.safetensors")


def test_an_interrupted_demo_admits_no_second_process_and_ends_with_the_same_weights(tmp_path):
    command = ("train", "demo", "epochs=1", "--max-steps", 60, "--out")
    with python("-c", WAITS_FOR_A_SIGNAL, *command, tmp_path / "broken") as process:
        next(line for line in process.stdout if line == "waiting\n")
        try:
            second = refusal(*command, tmp_path / "broken", "lr=0.5")
        finally:
            process.send_signal(signal.SIGTERM)
        output = process.stdout.read()
    assert process.returncode == 143, output
    assert "another process is training" in second
    assert "lr: 0.003" in (tmp_path / "broken/config.yaml").read_text()
    assert not (tmp_path / "broken/summary.json").exists()
    truestep(*command, tmp_path / "broken")
    truestep(*command, tmp_path / "whole")
    for option in ("--ema", "--no-ema"):
        broken, whole = (weights(tmp_path / run, option) for run in ("broken", "whole"))
        torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    accuracy = summary(tmp_path / "whole")["eval"]["top_1_accuracy"]
    confusion = torch.tensor(findings(tmp_path / "whole")["Confusion matrix"]["counts"])
    assert accuracy > 0.7 and (confusion.sum(), confusion.trace()) == (2000, round(2000 * accuracy))


@pytest.fixture
def command(tmp_path):
    data = write_splits(tmp_path / "data")
    return (
        "train",
        "classify",
        *TINY,
        "model=cnn_nobn",
        "optimizer=sgd",
        "epochs=2",
        "--data",
        data,
    )


def test_two_ranks_train_as_one_does(command, tmp_path):
    with start(*command, "batch_size=4", "--nproc", 2, "--out", tmp_path / "two") as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert (output.count("Run folder:"), output.count("Report:")) == (1, 1)
    assert summary(tmp_path / "two")["world_size"] == 2
    truestep(*command, "--out", tmp_path / "one")
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"))
    two, one = (findings(tmp_path / run)["Confusion matrix"] for run in ("two", "one"))
    assert two == one


def test_a_mistake_that_one_rank_meets_is_shown_once(command, tmp_path):
    cut = tmp_path / "data/train/red/3.png"
    cut.write_bytes(cut.read_bytes()[:100])
    strict = ("check_images=false", "max_bad_pictures=0")
    with start(*command, *strict, "--nproc", 2, "--out", tmp_path / "run") as process:
        output = process.stdout.read()
    assert process.returncode == 2, output
    assert output.count(f"error: {cut} can't be read") == 1
    assert "Traceback" not in output
    assert "torch/distributed" not in output
