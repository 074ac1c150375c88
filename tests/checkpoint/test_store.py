"""What holds on a disk and in an object store alike: damage, pruning and other people's files."""

import dataclasses
import itertools
import json
import os
import signal
from collections import Counter, deque

import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import truestep as ts
from support import jobs, ranks, tiny
from support.jobs import Job
from support.saving_runs import (
    assert_resumes,
    change,
    cut,
    lose,
    run,
    trainer,
    unbroken,
    with_a_changed_shard,
    with_variables,
)
from support.stores import Place
from support.tiny import assert_identical, assert_near, batches, mlp, snapshot
from truestep.checkpoint import open_storage
from truestep.checkpoint.format import write_manifest
from truestep.checkpoint.storage import lease
from truestep.checkpoint.store import Store
from truestep.checkpoint.tree import Encoder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The files of steps 2 and 4, as a disk got them."""
    folder = Place(tmp_path_factory.mktemp("saved"))
    run(folder, 4)
    return folder.contents()


def test_the_latest_are_kept_and_sort_last_after_a_resume(folder):
    run(folder, 7)
    assert folder.listing() == ["step-00000004", "step-00000006", "step-00000007"]
    assert_identical(snapshot(run(folder, 10, keep=2)), unbroken(10))
    assert folder.listing() == ["step-00000008", "step-00000010"]
    assert folder.checkpoint().latest_path == (folder / "step-00000010").location


def test_what_a_start_kept_stays_until_its_argument_is_given(tmp_path):
    folder = Place(tmp_path)
    run(folder, 8, keep=None)
    run(folder, 16, keep_every_steps=5, every_steps=1)
    assert folder.steps() == [2, 4, 6, 8, 10, 14, 15, 16]
    run(folder, 20, every_steps=1)
    assert folder.steps() == [2, 4, 6, 8, 10, 15, 18, 19, 20]
    run(folder, 24, keep=2)
    assert folder.steps() == [10, 15, 22, 24]
    run(folder, 30, every_steps=1)
    assert folder.steps() == [10, 15, 22, 24, 28, 29, 30]


def test_a_manifest_without_reasons_may_have_been_kept_on_purpose(saved, tmp_path):
    """Format 1 had no "kept" or "rolling"."""
    folder = Place(tmp_path).fill(saved)
    for step in tmp_path.glob("step-*"):
        facts = json.loads((step / "manifest.json").read_text())
        old = {key: facts[key] for key in facts.keys() - {"kept", "rolling", "files", "sha256"}}
        write_manifest(open_storage(step), old | {"format": 1}, facts["files"])
    run(folder, 12)
    assert folder.steps() == [2, 4, 8, 10, 12]


def test_the_best_stay_when_a_start_leaves_best_out_or_follows_another_score(tmp_path):
    def score(trainer, scores):
        step = trainer.global_step
        scores |= {"early": {1: 8, 2: 9, 6: 10}.get(step, 0), "late": float(step)}

    def train(epochs, **options):
        checkpoint = ts.Checkpoint(tmp_path, keep=1, **options)
        callbacks = [tiny.Calls("on_eval_end", score), checkpoint]
        trainer().train(epochs, batches(1), eval_data=batches(1), callbacks=callbacks)
        return Place(tmp_path).steps(), int(checkpoint.best_path.name[5:])

    assert train(3, best="early", keep_best=2) == ([1, 2, 3], 2)
    assert train(5) == ([1, 2, 5], 2)
    assert train(7, best="early") == ([1, 2, 6, 7], 6)
    assert train(8, best="early", keep_best=1) == ([6, 8], 6)
    assert train(10, best="late") == ([6, 10], 10)


def test_a_default_save_by_the_clock_is_one_slot_outside_keep(tmp_path, monkeypatch):
    """Each step takes six minutes, and an epoch has seven."""
    folder, seen = Place(tmp_path), []
    monkeypatch.setattr(ts.Trainer, "clock", property(lambda used: 360.0 * used.global_step))
    look = tiny.Calls("on_step_settled", lambda _: seen.append(folder.steps()))
    saving = ts.Checkpoint(tmp_path, keep=1, background=False)
    trainer().train(None, batches(7), max_steps=11, callbacks=[saving, look])
    assert seen == [[], [2], [2], [4], [4], [6], [7], [7], [7, 9], [7, 9], [7, 11]]
    assert folder.steps() == [11]


def test_saving_by_minutes(tmp_path):
    often, seldom = Place(tmp_path / "often"), Place(tmp_path / "seldom")
    run(often, 3, every_steps=None, every_minutes=1e-9)
    run(seldom, 3, every_steps=None, every_minutes=60)
    assert (often.steps(), seldom.steps()) == ([1, 2, 3], [3])


@pytest.mark.parametrize("damage", [cut, change, lose])
@pytest.mark.parametrize("name", ["manifest.json", "state.json", "state.safetensors"])
def test_damage_is_named_and_the_checkpoint_before_is_used(name, damage, folder, saved):
    damage(folder.fill(saved) / "step-00000004" / name)
    with pytest.warns(UserWarning, match=f"step-00000004/{name}.*Using step-00000002"):
        assert_resumes(folder, after=2, until=4)
    assert folder.listing() == ["step-00000002", "step-00000004", "step-00000004.damaged"]


def test_without_a_good_checkpoint_nothing_starts_and_nothing_is_deleted(folder, saved):
    change(folder.fill(saved) / "step-00000002/state.safetensors")
    lose(folder / "step-00000004/manifest.json")
    before = folder.contents()
    with pytest.raises(ts.CheckpointError, match=r"No checkpoint.*is whole"):
        run(folder, 8)
    assert folder.contents() == before


def test_the_best_is_kept_and_can_be_loaded(folder):
    def score(trainer, scores):
        scores["score"] = [0, 1, 9, 2, 3][trainer.epoch + 1]

    for epochs in (3, 4):
        checkpoint, used = folder.checkpoint(keep=1, best="score"), trainer()
        callbacks = [tiny.Calls("on_eval_end", score), checkpoint]
        used.train(epochs, batches(1), eval_data=batches(1), callbacks=callbacks)
    assert (folder.steps(), checkpoint.best_path) == ([2, 4], (folder / "step-00000002").location)
    second, loaded = trainer(), mlp(batchnorm=True, seed=1)
    second.train(2, batches(1))
    ts.load_weights(loaded, checkpoint.best_path, storage_options=folder.options)
    assert_identical(loaded.state_dict(), second.network.state_dict())
    assert_identical(folder.weights(best=True, ema=True), second.ema_state_dict())


def test_shards_of_two_ranks_are_checked_and_resume_on_one(folder):
    """Only rank 1 checks its own shard, and rank 0 must hear of the damage."""
    saving = {"directory": folder.location, "storage_options": folder.options, "every_steps": 2}
    job = Job(ts.Sharded(block_parameters=60), optimizer="AdamW", epochs=1, max_steps=4)
    job = dataclasses.replace(job, checkpoint=saving)
    again = ranks.run(2, with_a_changed_shard, job, folder, dict(os.environ))
    assert [result["steps"][0]["step"] for result in again] == [3, 3]
    assert [result["checked"] for result in again] == [
        {"state.json", "state.safetensors", "rank-00000.json", "rank-00000.safetensors"},
        {"rank-00001.json", "rank-00001.safetensors"},
    ]
    alone = dataclasses.replace(job, strategy="auto", max_steps=6)
    resumed = jobs.train_one(alone)
    assert resumed["steps"][0]["step"] == 5
    expected = jobs.train_one(dataclasses.replace(alone, checkpoint=None))
    assert_near(resumed["weights"], expected["weights"])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("kind", ["disk", "memory"])
def test_a_kill_between_any_two_changes_leaves_a_checkpoint(kind, saved, tmp_path, monkeypatch):
    """The save replaces step 4, which a signal had saved before its evaluation."""
    owner, changes = os, ("rename", "unlink", "rmdir")
    if kind == "memory":
        owner, changes = MemoryFileSystem, ("pipe_file", "put_file", "cp_file", "rm_file")
    for survivors in itertools.count():
        place = tmp_path / str(survivors)
        folder = Place(place if kind == "disk" else f"memory://{place}").fill(saved)
        store, left = Store(open_storage(folder.location)), itertools.count(survivors, -1)

        def mortal(function, left=left):
            def call(*args, **kwargs):
                if next(left) <= 0:
                    raise Killed
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in changes:
                patch.setattr(owner, name, mortal(getattr(owner, name)))
            try:
                new = store.storage / store.begin(4)
                for name in ("state.json", "state.safetensors", "manifest.json"):
                    with new.writing(name) as path:
                        path.write_bytes(saved[f"step-00000004/{name}"])
                store.commit(4)
                store.prune(4, keep=1, spared=())
                break
            except Killed:
                pass
        assert_resumes(folder, after=4, until=4)
        assert folder.contents() in (saved, {k: v for k, v in saved.items() if "04/" in k})
    assert survivors > 10
    assert folder.steps() == [4]


def test_a_step_that_a_signal_saved_is_saved_again_after_its_evaluation(folder):
    def train(*callbacks):
        every = [*callbacks, folder.checkpoint(keep=1)]
        return trainer().train(1, batches(2), eval_data=batches(2), callbacks=every)

    with pytest.raises(SystemExit):
        train(tiny.Steps(2, lambda _: signal.raise_signal(signal.SIGTERM)))
    epochs = [json.loads((folder / "step-00000002/state.json").read_bytes())["progress"]["epoch"]]
    train()
    epochs += [json.loads((folder / "step-00000002/state.json").read_bytes())["progress"]["epoch"]]
    assert (epochs, folder.steps()) == ([0, 1], [2])


def test_a_second_process_is_refused_even_after_a_backup_of_the_folder(folder, monkeypatch):
    monkeypatch.setattr(lease, "RENEWALS", 120)  # The intruder waits until it sees one.
    refusals = []

    def intrude(trainer):
        (folder / ".lock").read_bytes()
        job = Job(checkpoint={"directory": folder.location, "storage_options": folder.options})
        refusals.extend(ranks.outcomes(1, with_variables, dict(os.environ), jobs.train_one, job))

    run(folder, 2, [tiny.Steps(1, intrude)])
    assert "in use by another process" in str(refusals[0])
    assert folder.steps() == [2]


def test_the_users_files_are_never_removed(folder, saved):
    names = ["notes.txt", ".writing-notes", "step-00000002/notes.txt", "step-00000001-copy/a.txt"]
    folder.fill(saved | dict.fromkeys(names, b"mine"))
    run(folder, 6, keep=1)
    assert [(folder / name).read_bytes() for name in names] == [b"mine"] * 4
    assert "step-00000004" not in folder.listing()
    assert (folder / "step-00000002").weights()


def test_a_finite_checkpoint_is_not_pruned_for_one_that_is_not(folder, caplog):
    """The mask is infinite by design, and is no reason to keep every checkpoint."""
    network = mlp()
    network.register_buffer("mask", torch.tensor([0, -torch.inf]))
    network.register_buffer("statistic", torch.zeros(3, dtype=torch.bfloat16))
    poison = tiny.Steps(4, lambda _: network.statistic[1:2].fill_(torch.nan))
    used = run(folder, 6, [poison], network, every_steps=1, keep=2)
    assert folder.steps() == [2, 3, 5, 6]
    assert caplog.text.count("holds values that are not finite") == 1
    network.statistic.zero_()
    run(folder, 7, going_on=used, every_steps=1, keep=2)
    assert folder.steps() == [3, 6, 7]


def test_a_trainer_that_is_ahead_prunes_only_its_own_checkpoints(folder):
    def ahead(network):
        used = trainer(network)
        used.train(3, batches(2))
        return used

    trainer(mlp()).train(1, batches(2), callbacks=[folder.checkpoint()])
    before = folder.contents()
    for kind, network in (("network", mlp(batchnorm=True)), ("run", mlp(seed=1))):
        with pytest.raises(ts.CheckpointError, match=f"another {kind}.*would prune"):
            ahead(network).train(4, batches(2), callbacks=[folder.checkpoint(keep=1)])
    assert folder.contents() == before
    ahead(mlp()).train(4, batches(2), callbacks=[folder.checkpoint(keep=1)])
    assert folder.steps() == [8]


def test_refusals_by_name(folder, saved):
    folder.fill(saved)
    with pytest.raises(ts.CheckpointError, match=r"another network.*'0\.bias'"):
        run(folder, 6, network=mlp())
    with pytest.raises(ts.CheckpointError, match="resume=False"):
        run(folder, 6, resume=False)
    with pytest.raises(ts.CheckpointError, match="save_on='main'"):
        run(folder, 6, save_on="rank")
    with pytest.raises(ValueError, match="best='acc' needs eval_data"):
        run(folder, 6, best="acc")
    manifest = folder / "step-00000004/manifest.json"
    manifest.write_bytes(json.dumps(json.loads(manifest.read_bytes()) | {"format": 99}).encode())
    with pytest.raises(ts.CheckpointError, match="format 99, which is newer"):
        run(folder, 6)


def test_a_save_encodes_only_the_latest_epochs_and_stores_all(tmp_path, monkeypatch):
    def annotate(trainer, summary):
        if summary["epoch"] > 1:
            trainer.history[-2]["next_loss"] = summary["loss"]
        if summary["epoch"] == 29:
            summary["weights"] = torch.arange(3.0)

    encoded, encode = Counter(), Encoder.encode

    def counting(self, value, path):
        if isinstance(value, dict) and path.startswith("progress/history") and "epoch" in value:
            encoded[value["epoch"]] += 1
        return encode(self, value, path)

    monkeypatch.setattr(Encoder, "encode", counting)
    callbacks = [tiny.Calls("on_epoch_end", annotate), ts.Checkpoint(tmp_path)]
    history = trainer().train(32, batches(1), callbacks=callbacks)
    assert {encoded[epoch] for epoch in range(1, 29)} == {2}
    assert repr(trainer().train(32, batches(1), callbacks=callbacks[1:])) == repr(history)


class Keeps(ts.Callback):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_callbacks_state_comes_back_as_it_was(tmp_path):
    plain = {
        "numbers": [1, 2**70, 0.1, float("-inf"), True, None, "Grüße"],
        (1, "a"): {3: {4, 5}, "$": b"\xff"},
        "milestones": Counter({30: 1}),
        "recent": deque([1.5], maxlen=3),
        "dtype": torch.bfloat16,
    }
    tensors = [
        torch.eye(3).bfloat16().T,
        torch.ones(2, dtype=torch.cfloat),
        torch.eye(2).to_sparse(),
        np.arange(3),
    ]
    run(Place(tmp_path), 2, [Keeps([plain, tensors])])
    restored = Keeps()
    run(Place(tmp_path), 2, [restored])
    assert repr(restored.state[0]) == repr(plain)
    assert_identical(restored.state[1], tensors)


def test_state_that_would_need_pickle_is_named(tmp_path):
    with pytest.raises(ts.CheckpointError, match="Keeps 1/hook, which is a builtin_function"):
        run(Place(tmp_path), 2, [Keeps({"hook": print})])
