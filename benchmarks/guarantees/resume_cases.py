"""Resumes, damaged checkpoints and signals. A case's docstring is its row's heading."""

import math
import random
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable

import torch

from benchmarks.guarantees.material import Samples, classifier, with_ballast, with_dropout
from benchmarks.guarantees.running import Outcome, Runner
from benchmarks.guarantees.step_cases import needs_fp16
from benchmarks.guarantees.task import Task
from benchmarks.guarantees.trainers import saved
from benchmarks.guarantees.verdict import Verdict, gap, unless

KILLS = 8


def _saving(run: Runner, task: Task, every: int, **changes: object) -> Task:
    return task.but(checkpoints=run.folder(), save_every=every, **changes)


def _difference(task: Task, resumed: Outcome, unbroken: Outcome) -> str:
    if resumed.last.number != unbroken.last.number:
        return f"ends at step {resumed.last.number}, not {unbroken.last.number}"
    return gap(task, resumed.last.weights, unbroken.last.weights, tolerance=0)


def _resumes_exactly(run: Runner, workers: int, later_workers: int) -> Verdict:
    task = Task(with_dropout, Samples(96, augment=True), epochs=3, shuffle=True, workers=workers)
    unbroken = run(_saving(run, task, 17))
    task = _saving(run, task, 17)
    run(task.but(crash_at=18))
    return unless(_difference(task, run(task.but(workers=later_workers)), unbroken))


def exact_resume(run: Runner) -> Verdict:
    """Resumed at step 17 of 36, with shuffling, dropout and augmentation, it ends on equal bits"""
    return _resumes_exactly(run, 0, 0)


def exact_resume_with_workers(run: Runner) -> Verdict:
    """The same with two loader workers"""
    return _resumes_exactly(run, 2, 2)


def exact_resume_without_workers(run: Runner) -> Verdict:
    """The same with two workers, then none"""
    return _resumes_exactly(run, 2, 0)


def fewer_ranks(run: Runner) -> Verdict:
    """Saved on two ranks and resumed on one, that epoch has each sample once"""
    task = _saving(run, Task(classifier, Samples(160), shuffle=True), 4)
    before = run(task.but(ranks=2, crash_at=5)).samples(up_to_step=4)
    counts = Counter(before + run(task).samples())
    repeated, missed = sum(count > 1 for count in counts.values()), 160 - len(counts)
    return unless(repeated > 0 and f"{repeated} repeated", missed > 0 and f"{missed} missed")


@needs_fp16
def dropped_scale(run: Runner) -> Verdict:
    """Saved after the scale has dropped, later scales and rates match the unbroken run's"""
    task = Task(classifier, Samples(128).spoil(17, 1e6), half=torch.float16)
    unbroken = run(task).steps[5:]
    task = _saving(run, task, 5)
    run(task.but(crash_at=6))
    expected, found = ([(s.scale, s.lr) for s in steps] for steps in (unbroken, run(task).steps))
    return unless(found != expected and "they differ")


def changed_rate(run: Runner) -> Verdict:
    """Another learning rate on resume is applied, or refused"""
    task = _saving(run, Task(classifier, Samples(64)), 4)
    old_rate = run(task.but(crash_at=5)).last.lr
    outcome = run.attempt(task.but(lr=task.lr / 2))
    if not outcome.steps:
        named = re.search(r"\b(lr|rate)\b", outcome.error) is not None
        return Verdict(named, "refused" if named else outcome.error.partition(":")[0])
    applied = math.isclose(outcome.steps[0].lr, old_rate / 2, rel_tol=1e-6)
    return Verdict(applied, "applied" if applied else "the old rate goes on")


def _goes_on_from(run: Runner, task: Task) -> int | None:
    """The step of the checkpoint that the next start resumes from, or None if it can't start."""
    steps = run.attempt(task.but(crash_at=0)).steps
    return steps[0].number - 1 if steps else None


def _kill_while_saving(run: Runner, delay: float) -> bool:
    task = _saving(run, Task(with_ballast, Samples(8000)), 1)
    deadline = math.inf

    def due() -> bool:
        nonlocal deadline
        if deadline == math.inf and len(saved(task.checkpoints)) > 1:
            deadline = time.monotonic() + delay
        return time.monotonic() > deadline

    run.attempt(task, kill_when=due)
    resumed = bool(_goes_on_from(run, task))
    shutil.rmtree(task.checkpoints)
    return resumed


def killed_in_a_save(run: Runner) -> Verdict:
    """Killed at a random moment of a run that saves at every step, it resumes"""
    moments = random.Random(0)
    resumed = sum(_kill_while_saving(run, moments.uniform(0.05, 0.4)) for _ in range(KILLS))
    return Verdict(resumed == KILLS, f"{resumed} times of {KILLS}")


def _falls_back(run: Runner, damage: Callable[[bytes], bytes]) -> Verdict:
    task = _saving(run, Task(with_ballast, Samples(80)), 2)
    run(task.but(crash_at=5))
    newest = saved(task.checkpoints)[-1]
    files = [path for path in (newest, *newest.rglob("*")) if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(damage(largest.read_bytes()))
    step = _goes_on_from(run, task)
    faults = {2: "", 4: "loads the damaged one", 0: "starts again", None: "fails to start"}
    return unless(faults[step])


def cut_checkpoint(run: Runner) -> Verdict:
    """With the newest checkpoint cut short, the one before is used"""
    return _falls_back(run, lambda content: content[: len(content) // 2])


def changed_checkpoint(run: Runner) -> Verdict:
    """With 64 bytes of it changed, the one before is used"""

    def change(content: bytes) -> bytes:
        middle = len(content) // 2
        return content[:middle] + b"\x3f" * 64 + content[middle + 64 :]

    return _falls_back(run, change)


def write_error(run: Runner) -> Verdict:
    """A write error while keeping one checkpoint is reported, and the older one still resumes"""
    task = _saving(run, Task(with_ballast, Samples(80)), 2, keep=1)
    run(task.but(crash_at=3))
    (older,) = saved(task.checkpoints)
    failed = run.attempt(task.but(file_size_limit=1_000_000))
    left = [path.name for path in saved(task.checkpoints)]
    fault = "a partial one blocks the resume" if older.name in left else "the older one is deleted"
    return unless(not failed.error and "no error", _goes_on_from(run, task) != 2 and fault)


def newest_sorts_last(run: Runner) -> Verdict:
    """After three saves, a resume and another save, the next resume takes the newest"""
    task = _saving(run, Task(classifier, Samples(160)), 3)
    run(task.but(crash_at=10))
    run(task.but(crash_at=13))
    step = _goes_on_from(run, task)
    return unless(step != 12 and f"goes on from step {step}, not 12")


def sigterm(run: Runner) -> Verdict:
    """On SIGTERM inside an epoch it saves, exits with 143, and resumes exactly"""
    task = Task(classifier, Samples(96), epochs=3)
    unbroken = run(task)
    task = _saving(run, task, 1000)
    stopped = run.attempt(task.but(sigterm_at=17))
    if not saved(task.checkpoints):
        return unless("does not save")
    return unless(
        stopped.exit_code != 143 and f"saves, and exits with {stopped.exit_code}",
        _difference(task, run(task), unbroken),
    )


CASES = {
    "Resume": [
        *(exact_resume, exact_resume_with_workers, exact_resume_without_workers),
        *(fewer_ranks, dropped_scale, changed_rate),
    ],
    "Store": [killed_in_a_save, cut_checkpoint, changed_checkpoint, write_error, newest_sorts_last],
    "Signal": [sigterm],
}
