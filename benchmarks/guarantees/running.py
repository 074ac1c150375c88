"""Running a task in real processes, one for each rank."""

import contextlib
import multiprocessing
import os
import pickle
import resource
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.guarantees.task import Crash, Recorder, Step, Task
from benchmarks.guarantees.trainers import TRAINERS
from benchmarks.measuring import ONE_THREAD_ON_LOOPBACK

TIMEOUT_SECONDS = 120


class Failed(Exception):
    """A run that a case needs to finish did not."""


@dataclass
class Outcome:
    ranks: list[list[Step]]
    scores: dict[str, float]
    error: str
    exit_code: int | None
    output: str

    @property
    def steps(self) -> list[Step]:
        return self.ranks[0]

    @property
    def last(self) -> Step:
        return self.steps[-1]

    def samples(self, up_to_step: float = float("inf")) -> list[int]:
        steps = [step for own in self.ranks for step in own if step.number <= up_to_step]
        return sorted(round(sample) for step in steps for sample in step.samples)


@dataclass(frozen=True)
class Runner:
    trainer: str
    scratch: Path

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def __call__(self, task: Task) -> Outcome:
        """Run a task that has to end as planned."""
        outcome = self.attempt(task)
        if outcome.error or outcome.exit_code:
            raise Failed(outcome.error or f"exit {outcome.exit_code}")
        return outcome

    def attempt(self, task: Task, kill_when: Callable[[], bool] = lambda: False) -> Outcome:
        folder = self.folder()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        # Forking spares each of several hundred processes ten seconds of imports.
        fork = multiprocessing.get_context("fork")
        processes = [
            fork.Process(target=self._run_rank, args=(task, rank, port, folder))
            for rank in range(task.ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while any(process.is_alive() for process in processes) and not kill_when():
                if time.monotonic() > deadline:
                    raise Failed("a time-out")
                time.sleep(0.005)
        finally:
            for process in processes:
                process.kill()
                process.join()
        events = [_read(folder / f"{rank}.events") for rank in range(task.ranks)]
        return Outcome(
            ranks=[[event for event in own if isinstance(event, Step)] for own in events],
            scores=next((event for event in events[0] if isinstance(event, dict)), {}),
            error=next((event for own in events for event in own if isinstance(event, str)), ""),
            exit_code=processes[0].exitcode,
            output=(folder / "0.output").read_text(errors="replace"),
        )

    def _run_rank(self, task: Task, rank: int, port: int, folder: Path) -> None:
        output = os.open(folder / f"{rank}.output", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(folder)
        if task.ranks > 1:
            os.environ |= ONE_THREAD_ON_LOOPBACK | {"MASTER_ADDR": "127.0.0.1"}
            os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(task.ranks))
            os.environ["MASTER_PORT"] = str(port)
        if task.file_size_limit is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (task.file_size_limit,) * 2)
        record = Recorder(task, folder / f"{rank}.events")
        try:
            TRAINERS[self.trainer](task, record)
        except Crash:
            pass
        except Exception as error:
            traceback.print_exc()
            record.write(f"{type(error).__name__}: {error}")


def _read(path: Path) -> list[Any]:
    """The events that were written whole."""
    events = []
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            events.append(pickle.load(file))
    return events
