"""Going on from another run's checkpoint, or from an earlier one."""

import gc
import json
import weakref
from dataclasses import replace

import pytest

import truestep as ts
from support import jobs, logged_runs, ranks, tiny
from support.jobs import Job
from support.saving_runs import change, run, trainer, unbroken
from support.stores import Place
from support.tiny import assert_identical, batches, mlp, snapshot
from truestep.checkpoint import is_checkpoint


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = Place(tmp_path_factory.mktemp("parent"))
    run(folder, 6, [ts.JsonLinesLog(folder.location / "log.jsonl")])
    return folder


def test_a_branch_ends_on_its_parents_bits_and_leaves_it_untouched(parent, tmp_path):
    before, branch, log = parent.contents(), Place(tmp_path / "branch"), tmp_path / "log.jsonl"
    options = {"start_from": parent.location / "step-00000002", "keep": 1}
    for steps in (3, 6):
        other_weights = mlp(batchnorm=True, seed=5)
        used = run(branch, steps, [ts.JsonLinesLog(log)], other_weights, **options)
    assert_identical(snapshot(used), unbroken(6))
    assert_identical(branch.weights(), parent.weights())
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    assert [row["step"] for row in rows if row["event"] == "step"] == [3, 4, 5, 6]
    assert (branch.steps(), parent.contents()) == ([6], before)


def test_refusals_leave_the_parent_untouched(parent, tmp_path):
    before, step = parent.contents(), parent.location / "step-00000004"
    with pytest.raises(ValueError, match="Give the branch's log another path"):
        run(Place(tmp_path), 6, [ts.JsonLinesLog(parent.location / "log.jsonl")], start_from=step)
    with pytest.raises(ValueError, match="Give the branch a new folder"):
        run(parent, 8, start_from=step)
    with pytest.raises(ts.CheckpointError, match="is not a checkpoint, and holds none"):
        run(Place(tmp_path), 6, start_from=parent.location / "step-00000003")
    for name in ("step-00000004", "step-00000003"):
        with pytest.raises(ts.CheckpointError, match=r"one step's checkpoint.*start_from="):
            run(parent / name, 6)
    assert parent.contents() == before


def test_restore_loads_a_step_or_the_newest_and_checks_it(parent, tmp_path):
    used, steps = trainer(), tiny.Steps()
    used.restore(parent.location)
    assert_identical(snapshot(used), unbroken(6))
    used.restore(parent.location / "step-00000002")
    used.train(None, batches(20), max_steps=4, callbacks=[steps])
    assert steps.column("step") == [3, 4]
    assert_identical(snapshot(used), unbroken(4))
    change(Place(tmp_path).fill(parent.contents()) / "step-00000002/state.safetensors")
    with pytest.raises(ts.CheckpointError, match="checksum is wrong"):
        used.restore(tmp_path / "step-00000002")


def test_restore_needs_the_frozen_weights_that_a_checkpoint_left_out(tmp_path):
    def with_base(seed):
        network = mlp(seed=seed)
        network[0].requires_grad_(False)
        return trainer(network)

    saved = run(Place(tmp_path), 2, going_on=with_base(0), trainable_only=True)
    (used := with_base(0)).restore(tmp_path)
    assert_identical(snapshot(used), snapshot(saved))
    with pytest.raises(ts.CheckpointError, match="frozen"):
        with_base(1).restore(tmp_path)
    with used.evaluating(), pytest.raises(ts.InputError, match=r"inside trainer\.evaluating"):
        used.restore(tmp_path)


def test_a_restore_from_another_run_does_not_keep_a_run_from_resuming(parent, tmp_path):
    folder, used = Place(tmp_path).fill(parent.contents()), trainer()
    used.restore(parent.location / "step-00000002")
    assert used.restored_from == parent.location / "step-00000002"
    run(folder, 7, [steps := tiny.Steps()], going_on=used)
    assert (steps.column("step"), used.restored_from) == ([7], None)


def test_a_branch_of_shards_in_each_ranks_folder_ends_on_its_parents_bits(tmp_path):
    saving = {"directory": tmp_path / "parent", "every_steps": 2, "save_on": "rank"}
    job = Job(ts.Sharded(block_parameters=60), optimizer="AdamW", epochs=1, max_steps=4)
    start = {"start_from": tmp_path / "parent/rank-00000/step-00000002"}
    both = {"parent": saving, "branch": {"directory": tmp_path / "branch"} | start}
    both = {name: replace(job, checkpoint=options) for name, options in both.items()}
    for results in ranks.run(2, jobs.train_each, both):
        parent, branch = results.values()
        assert [row["step"] for row in branch["steps"]] == [3, 4]
        assert_identical(branch["weights"], parent["weights"])


@pytest.mark.parametrize("hook", ["on_step_begin", "on_step_end", "on_eval_end", "on_epoch_end"])
def test_a_restore_in_the_middle_of_train_is_refused_and_changes_nothing(hook, tmp_path):
    def go_back(trainer, *_):
        if trainer.global_step == 12:
            with pytest.raises(ts.InputError, match="middle of train"):
                trainer.restore(tmp_path / "step-00000006")
            with pytest.raises(ts.InputError, match="middle of train"):
                trainer.load_state_dict(trainer.state_dict())
            refused.append(hook)

    refused, data = [], logged_runs.loader()
    (plain := logged_runs.make_trainer()).train(3, data)
    callbacks = [ts.Checkpoint(tmp_path, background=False), tiny.Calls(hook, go_back)]
    (trainer := logged_runs.make_trainer()).train(3, data, eval_data=data, callbacks=callbacks)
    assert refused and trainer.network.weight.equal(plain.network.weight)
    trainer.restore(tmp_path / "step-00000006")
    assert trainer.global_step == 6


def test_a_branch_of_a_run_that_stopped_early_has_fresh_patience(tmp_path):
    def epochs_done(folder, **options):
        stopping, data = ts.EarlyStopping(patience=2, min_delta=1e9), logged_runs.loader()
        callbacks = [stopping, ts.Checkpoint(tmp_path / folder, **options)]
        (trainer := logged_runs.make_trainer()).train(9, data, eval_data=data, callbacks=callbacks)
        return trainer.epoch

    assert [epochs_done("parent"), epochs_done("parent")] == [3, 3]
    assert [epochs_done("late", start_from=tmp_path / "parent") for _ in range(2)] == [5, 5]
    assert epochs_done("early", start_from=tmp_path / "parent/step-00000012") == 3


@pytest.mark.parametrize("text", ['{"name": "my app"}', "[]", "no JSON"])
def test_a_users_manifest_is_no_checkpoint(text, parent, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    assert not is_checkpoint(tmp_path) and is_checkpoint(parent.location / "step-00000004")


def logged_steps(path):
    return [row["step"] for row in logged_runs.read_rows(path) if row["event"] == "step"]


def test_going_back_loses_no_row_and_is_not_undone(parent, tmp_path):
    folder, used = Place(tmp_path).fill(parent.contents()), trainer()
    before, log = folder.contents(), ts.JsonLinesLog(tmp_path / "log.jsonl")
    used.restore(tmp_path / "step-00000002")
    with pytest.raises(ts.CheckpointError, match=r"undo the restore.*start_from="):
        used.train(1, batches(8), callbacks=[log, ts.Checkpoint(tmp_path)])
    with used.running([log]):
        used.eval(batches(1))
        with pytest.raises(ts.InputError, match=r"middle of train or running.*start_from="):
            used.restore(tmp_path)
    assert folder.contents() == before
    used.restore(tmp_path / "step-00000002")
    with used.running([log]):
        scores = used.eval(batches(1))
        used.step(*batches(1))
    assert [row["eval"] for row in logged_runs.read_rows(log.path) if "eval" in row] == [scores]
    assert logged_steps(log.path) == [1, 2, 3]
    assert (tmp_path / "log.1.jsonl").read_bytes() == (parent.location / "log.jsonl").read_bytes()


def test_a_branch_that_saved_nothing_starts_again_from_a_later_step(parent, tmp_path):
    log, dies = ts.JsonLinesLog(tmp_path / "log.jsonl"), tiny.Calls("on_step_end", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(Place(tmp_path), 8, [log, dies], start_from=parent.location / "step-00000002")
    run(Place(tmp_path), 8, [log], start_from=parent.location)
    assert (logged_steps(log.path), logged_steps(tmp_path / "log.1.jsonl")) == ([7, 8], [3])
    with pytest.raises(ts.InputError, match="Give the branch a new folder"):
        ts.Checkpoint(tmp_path / "checkpoints", start_from=tmp_path)


def test_a_last_step_between_evaluations_is_scored_and_a_new_callback_finds_it(tmp_path):
    used, monitors = trainer(), [ts.LossMonitor(), ts.ProgressBar()]
    with pytest.raises(ts.InputError, match="best_path is None"):
        used.restore(ts.Checkpoint(tmp_path, best="loss").best_path)
    callbacks = [*monitors, ts.Checkpoint(tmp_path, best="loss")]
    used.train(1, batches(3), eval_data=batches(1), eval_every_steps=5, callbacks=callbacks)
    assert used.scores == used.eval(batches(1))
    assert ts.Checkpoint(tmp_path, best="loss").best_path == tmp_path / "step-00000003"
    alive = weakref.ref(used)
    del used, callbacks
    gc.collect()
    assert alive() is None
