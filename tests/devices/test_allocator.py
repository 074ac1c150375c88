"""`keep_freed_memory`, as the page faults of a process show it."""

import platform
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest

import truestep as ts
from support import allocations, processes, tiny

library, version = platform.libc_ver()
pytestmark = pytest.mark.skipif(
    library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35),
    reason="Older glibc keeps no block above 32 MiB, and other allocators are left alone.",
)


def seen_by(function):
    with ProcessPoolExecutor(1, processes.server()) as pool:
        return pool.submit(function).result()


def test_memory_is_kept_only_while_training_and_returned_afterwards():
    assert seen_by(allocations.around_train) == {
        "inside": True,
        "huge": False,
        "returned": True,
        "after": False,
        "small after": True,
        "after an error": False,
        "running": True,
        "after running": False,
    }


def test_the_option_and_the_users_variables_leave_the_allocator_alone():
    seen = seen_by(allocations.left_alone)
    assert seen == {"option": False, "MALLOC_TRIM_THRESHOLD_": False, "GLIBC_TUNABLES": False}


def test_a_language_models_large_blocks_are_not_kept():
    seen = seen_by(allocations.with_a_vocabulary)
    assert seen == {"logits": False, "smaller blocks": True, "beside another trainer": False}


def test_memory_is_kept_until_the_last_trainer_has_ended():
    assert seen_by(allocations.with_other_trainers) == {
        "after an inner train": True,
        "while another thread trains": True,
        "after both": False,
    }


def test_a_forked_worker_gets_neither_the_thresholds_nor_the_kept_pages():
    seen = seen_by(allocations.in_a_forked_worker)
    assert seen == {"worker": False, "returned": True, "parent": True}


def test_the_option_is_not_a_setting_that_a_resume_compares(tmp_path, caplog):
    for epochs, keeps in (1, True), (2, False):
        trainer = tiny.trainer_for(tiny.mlp(), keep_freed_memory=keeps)
        with warnings.catch_warnings(action="error"), caplog.at_level("INFO", "truestep"):
            trainer.train(epochs, tiny.batches(1), callbacks=[ts.Checkpoint(tmp_path)])
    assert trainer.global_step == 2
    assert "keep_freed_memory" not in caplog.text
