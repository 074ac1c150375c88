"""Damage, full disks, other processes and other people's files."""

import itertools
import json
import os
import shutil
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch

import truestep as ts
from support import jobs, ranks, tiny
from support.jobs import Job
from support.tiny import assert_identical, batches, mlp, snapshot, trainer_for
from truestep.checkpoint import read_weights
from truestep.checkpoint.storage.disk import Disk
from truestep.checkpoint.store import Store


def run(folder, steps, callbacks=(), network=None, **options):
    trainer = trainer_for(network or mlp(batchnorm=True), metrics={"acc"}, ema=True)
    checkpoint = ts.Checkpoint(folder, **{"every_steps": 2} | options)
    trainer.train(None, batches(20), max_steps=steps, callbacks=[*callbacks, checkpoint])
    return trainer


def listing(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def change(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_the_latest_are_kept_and_sort_last_after_a_resume(tmp_path):
    run(tmp_path, 7)
    assert listing(tmp_path) == ["step-00000004", "step-00000006", "step-00000007"]
    run(tmp_path, 10, keep=2)
    assert listing(tmp_path) == ["step-00000008", "step-00000010"]


def test_saving_by_minutes(tmp_path):
    run(tmp_path / "often", 3, every_steps=None, every_minutes=1e-9)
    run(tmp_path / "seldom", 3, every_steps=None, every_minutes=60)
    assert [len(listing(tmp_path / name)) for name in ("often", "seldom")] == [3, 1]


@pytest.mark.parametrize("damage", [cut, change, Path.unlink])
@pytest.mark.parametrize("name", ["manifest.json", "state.json", "state.safetensors"])
def test_damage_is_named_and_the_checkpoint_before_is_used(name, damage, tmp_path):
    run(tmp_path / "hit", 6)
    damage(tmp_path / "hit" / "step-00000006" / name)
    steps = tiny.Steps()
    with pytest.warns(UserWarning, match=f"step-00000006/{name}.*Using step-00000004"):
        resumed = run(tmp_path / "hit", 8, [steps])
    assert steps.column("step") == [5, 6, 7, 8]
    assert_identical(snapshot(resumed), snapshot(run(tmp_path / "clean", 8)))
    assert "step-00000006.damaged" in listing(tmp_path / "hit")


def test_without_a_good_checkpoint_nothing_starts_and_nothing_is_deleted(tmp_path):
    run(tmp_path, 4)
    for path in tmp_path.glob("*/state.safetensors"):
        change(path)
    before = contents(tmp_path)
    with pytest.raises(ts.CheckpointError, match=r"No checkpoint.*is whole"):
        run(tmp_path, 8)
    assert contents(tmp_path) == before


class Killed(BaseException):
    pass


def test_a_kill_between_any_two_file_operations_leaves_a_checkpoint(tmp_path, monkeypatch):
    """The save replaces step 4, which a signal had saved before its evaluation."""
    run(tmp_path / "start", 4, keep=2)
    expected = read_weights(tmp_path / "start")
    for survivors in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(survivors))
        store, left = Store(Disk(folder)), itertools.count(survivors, -1)
        shutil.copytree(folder / "step-00000004", folder / store.begin(4), dirs_exist_ok=True)

        def mortal(function, left=left):
            def call(*args, **kwargs):
                if next(left) <= 0:
                    raise Killed
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "unlink", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                store.commit(4)
                store.prune(4, keep=1, spared=())
                break
            except Killed:
                pass
        assert_identical(dict(run(folder, 4).network.state_dict()), expected)
        assert set(listing(folder)) <= {"step-00000002", "step-00000004"}
    assert survivors > 10


def test_a_full_disk_is_a_clear_error_and_the_older_checkpoint_is_intact(tmp_path):
    jobs.train_one(Job(checkpoint={"directory": tmp_path}, max_steps=2))
    before = contents(tmp_path)
    (error,) = ranks.run(1, jobs.on_a_full_disk, tmp_path)
    assert "step-00000003" in error and "intact" in error
    assert contents(tmp_path) == before


def test_an_unwritable_folder_is_reported_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    steps = tiny.Steps()
    with pytest.raises(ts.CheckpointError, match="Can't write checkpoints to"):
        run(tmp_path / "file" / "run", 2, [steps])
    assert not steps.rows


def test_a_second_process_is_refused(tmp_path):
    refusals = []

    def intrude(trainer):
        refusals.extend(ranks.outcomes(1, jobs.train_one, Job(checkpoint={"directory": tmp_path})))

    run(tmp_path, 2, [tiny.Steps(1, intrude)])
    assert "in use by another process" in str(refusals[0])


def test_the_users_files_are_never_removed(tmp_path):
    run(tmp_path, 2, keep=1)
    mine = [tmp_path / name / "notes.txt" for name in (".", "step-00000002", "step-00000001-copy")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    run(tmp_path, 8, keep=1)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert "step-00000006" not in listing(tmp_path)


def test_refusals_by_name(tmp_path):
    run(tmp_path, 2)
    with pytest.raises(ts.CheckpointError, match=r"another network.*'0\.bias'"):
        run(tmp_path, 4, network=mlp())
    with pytest.raises(ts.CheckpointError, match="resume=False"):
        run(tmp_path, 4, resume=False)
    with pytest.raises(ts.CheckpointError, match="save_on='main'"):
        run(tmp_path, 4, save_on="rank")
    with pytest.raises(ValueError, match="best='acc' needs eval_data"):
        run(tmp_path, 4, best="acc")
    manifest = tmp_path / "step-00000002" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(ts.CheckpointError, match="format 99, which is newer"):
        run(tmp_path, 4)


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
    run(tmp_path, 2, [Keeps([plain, tensors])])
    restored = Keeps()
    run(tmp_path, 2, [restored])
    assert repr(restored.state[0]) == repr(plain)
    assert_identical(restored.state[1], tensors)


def test_state_that_would_need_pickle_is_named(tmp_path):
    with pytest.raises(ts.CheckpointError, match="Keeps 1/hook, which is a builtin_function"):
        run(tmp_path, 2, [Keeps({"hook": print})])


def test_all_of_a_checkpoint_is_on_the_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    """A power cut can't be made here, so this follows the calls that guard against one."""
    synced, fsync, target = [], os.fsync, tmp_path / "c" / "step-00000001"

    def noting(descriptor):
        synced.append((os.fstat(descriptor).st_ino, target.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    callbacks = [ts.JsonLinesLog(tmp_path / "log"), ts.Checkpoint(target.parent)]
    trainer_for(mlp()).train(1, batches(1), callbacks=callbacks)
    before = {(path.stat().st_ino, False) for path in (tmp_path / "log", target, *target.iterdir())}
    assert set(synced) >= before
    assert synced[-1] == (target.parent.stat().st_ino, True)
