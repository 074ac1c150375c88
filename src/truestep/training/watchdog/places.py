"""Reads off a thread's Python stack which part of the job the thread is in."""

import dataclasses
import functools
import linecache
import site
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from truestep._support import private, private_loaders, worker_stacks
from truestep._support.loading import without_garbage_collection
from truestep._support.private_loaders import AwaitedBatch
from truestep.training.hooks import Hooks

DEBUGGER, COMPILER, CHECKPOINT = "a debugger", "the compilation", "the save"
DATA, BACKWARD, OWN_LOOP = "the data loading", "the backward pass", "your own loop"

_ACTIVITIES = {
    DEBUGGER: ("bdb:", "pydevd", "_pydevd"),
    COMPILER: private.COMPILING_MODULES,
    CHECKPOINT: ("truestep.checkpoint.", "truestep.callbacks.checkpoint:"),
    DATA: ("torch.utils.data.", "truestep.data."),
    BACKWARD: ("torch.autograd:backward",),
    "the forward pass": ("truestep.model.network:", "truestep.model.objectives."),
    "the update": ("truestep.optim.", "torch.optim."),
}
"""How "module:function" begins for the frames of each activity. The first that matches counts."""

_ENTRIES = {
    f"truestep.training.trainer:{name}"
    for name in ("train", "running", "step", "eval", "predict_all")
}
_COLLECTIVES = ("torch.distributed.", "truestep.parallel.", "truestep.devices.", "torch.cuda.")
"""Where a rank waits for the others. On a GPU it does so by waiting for its device."""
_MOST_FRAMES = 20


class Frame(NamedTuple):
    """A line of a stack. `name` is "module:function", or only the function in another process."""

    file: str
    line: int
    name: str


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a thread is. Two places are equal if the stacks show no progress between them.

    Attributes:
        activity: What the thread is doing, such as "the forward pass", or "" if that has no name.
        hook: The hook that is running, as "Class.on_step_end", or "".
        is_evaluating: Whether an evaluation is running.
        is_waiting: Whether the thread is in a collective, or waits for a thread that is.
        batch: The batch that the thread has asked a `DataLoader` for.
        stacks: The stack of the thread, with its outermost frame first, and then those of the
            threads that work for it.
    """

    activity: str
    hook: str
    is_evaluating: bool
    is_waiting: bool
    batch: AwaitedBatch | None
    stacks: list[list[Frame]] = dataclasses.field(compare=False)

    @property
    def part(self) -> str:
        """The part of the job, in words such as "the forward pass of an evaluation"."""
        activity, hook = self.activity, self.hook and f"the hook {self.hook}"
        if activity == CHECKPOINT:
            is_resume = self.hook.endswith("on_train_setup")
            activity, hook = "the opening of the checkpoints" if is_resume else activity, ""
        part = " of ".join(filter(None, [activity, "an evaluation" * self.is_evaluating, hook]))
        if self.is_waiting:
            return f"a collective in {part}" if part else "a collective"
        return part or "the trainer's work"

    def describe(self, steps: int) -> str:
        """Return the part of the job with its step, given how many `steps` are done."""
        is_between = self.hook or self.is_evaluating or self.activity in (CHECKPOINT, OWN_LOOP)
        if self.hook.endswith("on_step_end"):
            return f"{self.part} of step {steps}"
        if self.hook.endswith("on_step_begin") or not is_between:
            return f"{self.part} of step {steps + 1}"
        return f"{self.part} after step {steps}" if steps else f"{self.part} before step 1"

    def ask_worker(self) -> list[Frame]:
        """Return the stack of the loader worker that the thread waits for, or else []."""
        pid = self.batch and self.batch.pid
        return [Frame(*frame) for frame in worker_stacks.stack_of(pid)] if pid else []

    def evidence(self, worker_stack: list[Frame]) -> tuple[str, str]:
        """Return the user's line at which the work stands, and the stacks, as text."""
        titles = ["Its stack", *["The stack of a thread that it waits for"] * len(self.stacks[1:])]
        stacks, missing = list(self.stacks), ""
        if self.batch and self.batch.pid:
            worker = f"loader worker {self.batch.worker} (process {self.batch.pid})"
            if worker_stack:
                titles.append(f"The stack of {worker}, which it waits for")
                stacks.append(worker_stack)
            else:
                missing = f"It waits for {worker}, which has not given its stack."
        texts = [
            f"{title}, most recent call last:\n{_formatted(stack)}"
            for title, stack in zip(titles, stacks, strict=True)
        ]
        line = _users_line([frame for stack in stacks for frame in stack])
        return line, "\n".join(filter(None, [*texts, missing]))


def place_of(thread: int, *, has_peers: bool, on_host: bool) -> Place:
    """Return where the thread with that identifier is.

    `has_peers` is False in a single process, and `on_host` says that the job computes on the CPU.
    """
    # In Python 3.11, a collection that begins inside `_current_frames` can deadlock.
    with without_garbage_collection():
        tops = sys._current_frames()
    # No frame may outlive this call, since it would keep its tensors alive. This thread's frame
    # would refer to itself through `tops`, and so keep the others until a garbage collection.
    del tops[threading.get_ident()]
    frames = _frames(tops.pop(thread))
    stack = list(map(_summary, frames))
    names = [frame.name for frame in stack]
    activity = _activity(names)
    others = [] if on_host and activity == BACKWARD else _helpers(activity, set(tops))
    helpers = [list(map(_summary, _frames(tops[other]))) for other in others]
    return Place(
        activity,
        _hook(frames, names),
        any(name.startswith("truestep.training.evaluation.") for name in names),
        has_peers and any(map(_is_in_collective, [stack, *helpers])),
        private_loaders.awaited_batch(frames) if activity == DATA else None,
        [stack, *helpers],
    )


def _frames(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers, with the outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _summary(frame: FrameType) -> Frame:
    name = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, name)


def _activity(names: list[str]) -> str:
    found = set(map(_activity_of_frame, names))
    activity = next(filter(found.__contains__, _ACTIVITIES), "")
    return OWN_LOOP if _ENTRIES.isdisjoint(names) and activity != DATA else activity


@functools.lru_cache(4096)
def _activity_of_frame(name: str) -> str:
    return next((key for key, starts in _ACTIVITIES.items() if name.startswith(starts)), "")


def _helpers(activity: str, others: set[int]) -> list[int]:
    """Return those of the `others` threads that do the work of the activity."""
    if activity not in (CHECKPOINT, BACKWARD):
        return []
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # Autograd's thread for a device is not Python's, so it has no name or a dummy's.
    start = "checkpoint" if activity == CHECKPOINT else "Dummy"
    return [other for other in others if names.get(other, "Dummy").startswith(start)]


def _hook(frames: list[FrameType], names: list[str]) -> str:
    """Return the name of the outermost hook that is running, or ""."""
    for frame, name in zip(frames, names, strict=True):
        if name in ("truestep.training.hooks:fire", "truestep.training.run:_fire_with"):
            variables = frame.f_locals
            return f"{type(variables.get('callback')).__name__}.{variables.get('hook')}"
        if frame.f_code.co_name == Hooks.on_train_exit.__name__:  # An `ExitStack` calls it.
            return frame.f_code.co_qualname
    return ""


def _is_in_collective(stack: list[Frame]) -> bool:
    names = (f.name for f in reversed(stack) if not f.name.startswith(private.DISPATCHING_MODULES))
    return next(names, "").startswith(_COLLECTIVES)


def _users_line(frames: list[Frame]) -> str:
    """Return the innermost line outside Python, truestep and the installed packages, or ""."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    libraries = (*folders, str(Path(__file__).parents[2]), "<frozen ")
    for file, line, _ in reversed(frames):
        if not file.startswith(libraries):
            return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")
    return ""


def _formatted(stack: list[Frame]) -> str:
    shown = [(file, line, name.rpartition(":")[2], None) for file, line, name in stack]
    lines = traceback.format_list(shown[-_MOST_FRAMES:])
    return "".join(["  ...\n"] * (len(shown) > _MOST_FRAMES) + lines).rstrip()
