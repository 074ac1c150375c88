"""How long a checkpoint holds training up, its memory, and the time to resume inside an epoch."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import truestep as ts
from benchmarks import loops, networks
from benchmarks.measuring import (
    Measured,
    argument_parser,
    in_new_process,
    interleave,
    memory_mb,
    print_table,
    save,
    say,
    scaled,
    tensors_mb,
)

SAVE_EVERY_STEPS = 2


class _TimedCheckpoint(ts.Checkpoint):
    """After each of its own saves has reached the disk, it times `torch.save` of the same state."""

    def __init__(self, folder: Path, compare: bool) -> None:
        super().__init__(folder / "ours", every_steps=SAVE_EVERY_STEPS, every_epochs=None, keep=1)
        self._folder, self._compare = folder, compare
        self.ms: dict[str, list[float]] = {"wait": [], "on_disk": [], "torch_save": []}

    def on_step_settled(self, trainer: ts.Trainer) -> None:
        began = time.perf_counter()
        super().on_step_settled(trainer)
        if trainer.global_step % SAVE_EVERY_STEPS:
            return
        self._note("wait", began)
        while not any(self._folder.glob(f"ours/step-*0{trainer.global_step}")):
            if time.perf_counter() - began > 300:
                raise TimeoutError(f"Step {trainer.global_step} was not saved.")
            time.sleep(0.005)
        self._note("on_disk", began)
        if self._compare:
            weights = trainer.network.state_dict(), trainer.ema_state_dict()
            state = *weights, trainer.optimizers[0].state_dict()
            began = time.perf_counter()
            torch.save(state, self._folder / "theirs.pt")
            self._note("torch_save", began)
            # Unlinked, its pages are not written back during our next save.
            (self._folder / "theirs.pt").unlink()

    def _note(self, what: str, began: float) -> None:
        self.ms[what].append(1000 * (time.perf_counter() - began))


def _train_and_save(saves: int, scratch: Path | None, compare: bool) -> dict[str, Any]:
    network = networks.resnet50()
    trainer = loops.truestep_trainer(network, torch.optim.AdamW(network.parameters()))
    # The last step is not one that saves, so that every timed save is in the middle of training.
    steps = SAVE_EVERY_STEPS * (saves + 1) + 1
    batches = [(torch.randn(2, 3, 64, 64), torch.randint(1000, (2,)))] * steps
    trainer.train(1, batches, max_steps=SAVE_EVERY_STEPS)
    before = memory_mb()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        checkpoint = _TimedCheckpoint(Path(folder), compare)
        trainer.train(1, batches, callbacks=[checkpoint])
    return {
        "peak_rise_mb": round(memory_mb() - before),
        "state_mb": round(tensors_mb(trainer.state_dict())),
        "ms": {what: Measured(values) for what, values in checkpoint.ms.items()},
    }


class _OneByOne(Dataset):
    """Loads a sample at a time, so that loading those already seen would show."""

    def __init__(self, tensors: TensorDataset) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return self._tensors[index]


class _StopAtFirstStep(ts.Callback):
    def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
        self.step, self.time = result.step, time.perf_counter()
        trainer.stop()


def _resume_times(samples: int, repeats: int, scratch: Path) -> dict[str, Measured]:
    """From the call of `train` to the end of its first step."""
    tensors = TensorDataset(torch.randn(samples, 4), torch.randint(10, (samples,)))
    steps_per_epoch = 1000

    def train(dataset: Dataset, callbacks: list[ts.Callback], stop: int | None = None) -> float:
        network = nn.Linear(4, 10)
        trainer = loops.truestep_trainer(network, torch.optim.AdamW(network.parameters()))
        loader = DataLoader(dataset, samples // steps_per_epoch, shuffle=True)
        began = time.perf_counter()
        trainer.train(1, loader, callbacks=callbacks, max_steps=stop)
        return began

    def trial(step: int) -> float:
        folder = shutil.copytree(scratch / str(step), scratch / "resumed")
        began = train(_OneByOne(tensors), [first := _StopAtFirstStep(), ts.Checkpoint(folder)])
        shutil.rmtree(folder)
        if first.step != step + 1:
            raise RuntimeError(f"The run went on at step {first.step}, not {step + 1}.")
        return 1000 * (first.time - began)

    stops = {f"{percent}%": steps_per_epoch * percent // 100 for percent in (1, 90)}
    for step in stops.values():
        train(tensors, [ts.Checkpoint(scratch / str(step))], step)
    return interleave({name: partial(trial, step) for name, step in stops.items()}, repeats)


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to write to")
    options = parser.parse_args(arguments)

    say("Saving ResNet-50 with AdamW and EMA")
    ms = _train_and_save(options.repeats, options.scratch, compare=True)["ms"]
    memory = in_new_process(_train_and_save, min(options.repeats, 2), options.scratch, False)
    rise, size = memory["peak_rise_mb"], memory["state_mb"]
    samples = 1000 * scaled(1000, options.scale)
    say(f"Resuming inside an epoch of {samples:,} samples")
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        resume = _resume_times(samples, options.repeats, Path(folder))

    first_wait = ms["wait"].values[0]
    rows = [
        ("Training waits for torch.save, which does not sync, ms", ms["torch_save"], ""),
        (
            "Training waits for truestep, ms",
            ms["wait"],
            f"{ms['wait'].median / ms['torch_save'].median:.2f}x torch.save",
        ),
        (
            "The same at the first save, ms",
            f"{first_wait:.0f}",
            f"{first_wait / ms['torch_save'].median:.2f}x torch.save",
        ),
        ("Until that checkpoint is checksummed and synced, ms", ms["on_disk"], ""),
        ("Rise in peak memory, MB", rise, f"{rise / size:.2f}x the state's {size} MB"),
        (f"Resume at 1% of {samples:,} samples, to the first step's end, ms", resume["1%"], ""),
        (
            "The same at 90%, ms",
            resume["90%"],
            f"{resume['90%'].median / resume['1%'].median:.2f}x that at 1%",
        ),
    ]
    print_table(["Measure", "Value", "Ratio"], rows)
    results = {"save_ms": ms, "state_mb": size, "peak_rise_mb": rise, "resume_ms": resume}
    save(options.out, "checkpoints", results, whole=options.scale >= 1)


if __name__ == "__main__":
    main()
