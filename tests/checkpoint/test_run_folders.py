"""`truestep train` with a run folder in an object store, or with its last checkpoint lost."""

import json
import shutil
import signal
import threading

import pytest

from benchmarks import stores
from support.command import refusal, truestep
from support.picture_folders import TINY, write_splits
from support.processes import python
from support.saving_runs import change
from support.stores import Place
from support.tiny import assert_identical, assert_near


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Three steps an epoch."""
    data = write_splits(tmp_path_factory.mktemp("data"))
    settings = ("model=cnn_nobn", "optimizer=sgd", "epochs=2")
    return ("train", "classify", *TINY, *settings, "--data", data, "--out")


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = Place(tmp_path_factory.mktemp("unbroken"))
    truestep(*command, folder.location)
    return folder


def losses(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    return [(row["step"], row["loss"]) for row in rows if row["event"] == "step"]


def test_a_new_machine_goes_on_with_the_same_command(
    command, unbroken, s3, bucket, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run, reached, killed = bucket / "run", threading.Event(), threading.Event()

    def stop_in_the_second_upload(method, path):
        if path.endswith("step-00000006/state.safetensors"):
            reached.set()
            killed.wait(120)
            return "drop"

    s3.fault = stop_in_the_second_upload
    with python("-m", "truestep", *command, run.location) as process:
        assert reached.wait(120)
        process.send_signal(signal.SIGKILL)
    s3.fault = None
    killed.set()

    shown = truestep(*command, run.location).text
    assert f"Resuming from {run.location}/checkpoints/step-00000003" in shown
    assert f"Report: {run.location}/report.html" in shown
    assert_identical(run.weights(), unbroken.weights())
    assert losses(run) == losses(unbroken)
    stored = run.contents()
    assert stored.keys() == set(unbroken.files())
    for text in (shown.encode(), *stored.values()):
        assert stores.SECRET.encode() not in text and stores.KEY.encode() not in text

    assert "already finished" in truestep(*command, run.location).text
    assert f"{run.location} can't change model" in refusal(*command, run.location, "model=cnn")
    assert run.contents() == stored
    scores = json.loads(truestep("eval", run.location, "--json").out)
    assert scores == json.loads(stored["summary.json"])["eval"]
    assert truestep("report", run.location).out.strip() == f"{run.location}/report.html"
    assert not list(tmp_path.iterdir())


def test_the_last_report_is_written_while_the_run_is_locked(
    command, unbroken, tmp_path, monkeypatch
):
    def start_again(*_):
        refusals.append(refusal(*command, run, "epochs=3"))

    run, refusals = shutil.copytree(unbroken.location, tmp_path / "run"), []
    monkeypatch.setattr("truestep.report.page.write_report", start_again)
    for missing in ("report.html", "summary.json"):
        (run / missing).unlink()
        truestep(*command, run)
    assert ["another process is training" in text for text in refusals] == [True, True]


def test_two_ranks_share_nothing_but_the_store(command, unbroken, bucket):
    run = bucket / "run"
    with python("-m", "truestep", *command, run.location, "batch_size=4", "--nproc", 2) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert_near(run.weights(), unbroken.weights())


def test_a_refused_start_leaves_the_store_as_it_was(command, bucket):
    assert "the bucket 'misspelt' does not exist" in refusal(*command, "s3://misspelt/run")
    refusal(*command, (bucket / "run").location, "auto_augment=none-such")
    assert bucket.files() == []
    (bucket / "run/summary.json").write_bytes(b"mine")
    assert "holds summary.json" in refusal(*command, (bucket / "run").location)
    assert bucket.contents() == {"run/summary.json": b"mine"}


@pytest.mark.parametrize("how", ["lost", "damaged"])
def test_a_finished_run_without_its_last_checkpoint_does_those_steps_again(
    how, command, unbroken, tmp_path
):
    run = Place(shutil.copytree(unbroken.location, tmp_path / "run"))
    last = run / "checkpoints/step-00000006"
    shutil.rmtree(last.location) if how == "lost" else change(last / "state.safetensors")
    assert "steps after 3 are done again" in truestep(*command, run.location).text
    assert_identical(last.weights(), unbroken.weights())
    assert losses(run) == losses(unbroken)
