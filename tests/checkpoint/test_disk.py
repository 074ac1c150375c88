"""What only a disk does: it fills up, has links and locks, and may be shared over a network."""

import errno
import fcntl
import os
import shutil
import signal

import pytest

import truestep as ts
from support import jobs, ranks, tiny
from support.jobs import Job
from support.saving_runs import assert_resumes, in_a_folder_of_its_own, killed_after_a_fork, run
from support.stores import Place
from support.tiny import assert_identical, batches, mlp, trainer_for
from truestep.checkpoint import snapshot
from truestep.recipes.common import files


@pytest.fixture
def folder(tmp_path):
    return Place(tmp_path / "run")


def test_a_full_disk_is_a_clear_error_and_the_older_checkpoint_is_intact(folder):
    jobs.train_one(Job(checkpoint={"directory": folder.location}, max_steps=2))
    before = folder.contents()
    (error,) = ranks.run(1, jobs.on_a_full_disk, folder.location)
    assert "step-00000003" in error and "intact" in error
    assert folder.contents() == before


@pytest.mark.parametrize("same_callback", [True, False])
def test_a_second_train_makes_the_save_that_failed(same_callback, folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def train(epochs, checkpoint):
        used.train(epochs, batches(2), eval_data=batches(2), callbacks=[checkpoint])

    used, checkpoint = trainer_for(mlp()), folder.checkpoint(best="loss")
    train(1, checkpoint)
    with monkeypatch.context() as patch, pytest.raises(ts.CheckpointError, match="No space"):
        patch.setattr(snapshot, "save_file", full)
        train(2, checkpoint)
    assert folder.steps() == [2]
    train(2, checkpoint if same_callback else folder.checkpoint(best="loss"))
    assert folder.steps() == [2, 4]
    assert_identical(folder.weights(best=same_callback), dict(used.network.state_dict()))


def test_a_finished_trainer_saves_again_if_its_last_checkpoint_is_lost(folder):
    used = run(folder, 4)
    shutil.rmtree(folder.location / "step-00000004")
    run(folder, 4, going_on=used)
    assert_resumes(folder, after=4, until=5)


def test_an_unwritable_folder_is_reported_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    steps = tiny.Steps()
    with pytest.raises(ts.CheckpointError, match="Can't write checkpoints to"):
        run(Place(tmp_path / "file" / "run"), 2, [steps])
    assert not steps.rows


def test_a_linked_checkpoint_is_resumed_from_and_never_pruned(folder, tmp_path):
    run(folder, 2)
    link = folder.location / "step-00000002"
    archive = Place(link.rename(tmp_path / "archive"))
    link.symlink_to(archive.location)
    (folder.location / ".removing-step-00000001").symlink_to(archive.location)
    before = archive.contents()
    assert_resumes(folder, after=2, until=10)
    assert folder.steps() == [2, 6, 8, 10]
    assert archive.contents() == before


def test_a_fork_that_outlives_training_does_not_keep_the_lock(folder):
    """As a loader's worker does after a kill."""
    (outcome,) = ranks.outcomes(1, killed_after_a_fork, folder)
    assert outcome == -signal.SIGKILL
    try:
        assert_resumes(folder, after=0, until=2)
    finally:
        os.kill(int((folder / "fork").read_bytes()), signal.SIGKILL)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_costs_a_warning(number, folder, monkeypatch):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.warns(UserWarning, match="has no locks"):
        run(folder, 2)
    assert folder.steps() == [2]


def test_a_folder_that_nfs_remembers_as_absent_is_found(folder, tmp_path, monkeypatch):
    """As on NFS, the name appears only once its parent has been opened again."""
    run(Place(tmp_path / "server"), 2)
    scandir = os.scandir

    def revalidating(path):
        if path == tmp_path and not folder.location.exists():
            folder.location.symlink_to(tmp_path / "server")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", revalidating)
    assert folder.checkpoint().latest_path == folder.location / "step-00000002"


def test_ranks_that_do_not_share_the_folder_are_told_so(tmp_path):
    for outcome in ranks.outcomes(2, in_a_folder_of_its_own, tmp_path):
        assert "rank 1 can't see what rank 0 writes" in str(outcome)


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


def test_a_rank_finds_a_run_file_that_nfs_remembers_as_absent(tmp_path, monkeypatch):
    scandir = os.scandir

    def revalidating(path):
        if path == tmp_path:
            (tmp_path / "classes.txt").write_text("cat\n")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", revalidating)
    monkeypatch.setattr(files, "is_main_process", lambda: False)
    assert files.RunFiles(tmp_path, timeout_seconds=5).keep_lines("classes.txt", []) == ["cat"]
