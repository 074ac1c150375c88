"""How long saving 400 MB holds training up: to a disk, and to an S3 server on loopback.

One run saves to the two in turn. `pause` is the time inside the hook that saves. `lost` adds how
much slower the steps were until the save was done, with the server on these same cores.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import truestep as ts
from benchmarks import stores
from benchmarks.measuring import Measured, argument_parser, print_table, save, scaled, tensors_mb

QUIET_STEPS = 20
"""Between two saves. They tell how long a step takes by itself."""


class _OnRequest(ts.Checkpoint):
    def __init__(self, directory: Path | str) -> None:
        super().__init__(directory, every_minutes=1e-9, keep=1)

    def on_step_settled(self, trainer: ts.Trainer) -> None:
        pass

    def on_train_end(self, trainer: ts.Trainer) -> None:
        pass

    def save(self, trainer: ts.Trainer) -> None:
        super().on_step_settled(trainer)

    @property
    def is_writing(self) -> bool:
        return self._writer.is_writing


class _Timer(ts.Callback):
    def __init__(self, places: dict[str, _OnRequest], repeats: int) -> None:
        self.ms = {name: defaultdict(list) for name in places}
        self._script = self._measure(places, repeats)

    def on_step_settled(self, trainer: ts.Trainer) -> None:
        self._trainer = trainer
        if next(self._script, "done") == "done":
            trainer.stop()

    def _measure(self, places: dict[str, _OnRequest], repeats: int):
        """Each `yield` lets one step run. The first turn, which allocates, is not counted."""
        for turn in range(repeats + 1):
            for name in sorted(places, reverse=turn % 2):
                quiet, busy = [], []
                while len(quiet) < QUIET_STEPS:
                    quiet.append((yield from self._step()))
                began = time.perf_counter()
                places[name].save(self._trainer)
                pause = time.perf_counter() - began
                while not busy or places[name].is_writing:
                    busy.append((yield from self._step()))
                usual = statistics.median(quiet)
                seconds = {
                    "pause": pause,
                    "longest step": max(busy),
                    "lost": pause + sum(busy) - usual * len(busy),
                    "until stored": time.perf_counter() - began,
                }
                for what, value in seconds.items() if turn else ():
                    self.ms[name][what].append(1000 * value)

    def _step(self):
        began = time.perf_counter()
        yield
        return time.perf_counter() - began


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.add_argument("--store", choices=stores.SERVERS, default="seaweedfs")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # The other core is the writer's and the server's.
    network = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    # Frozen, so that the steps are short and a stall between two of them shows.
    tables = (torch.randn(scaled(10**6, options.scale)) for _ in range(100))
    network[0].tables = nn.ParameterList(nn.Parameter(t, requires_grad=False) for t in tables)
    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 0.01)
    trainer = ts.create_trainer(network, nn.MSELoss(), optimizer, device="cpu")
    with tempfile.TemporaryDirectory() as folder, stores.s3_server(options.store):
        places = {"disk": _OnRequest(Path(folder)), "S3": _OnRequest("s3://runs/uploads")}
        timer = _Timer(places, options.repeats)
        batches = [(torch.randn(512, 512), torch.randn(512, 512))] * 10**6
        trainer.train(1, batches, callbacks=[*places.values(), timer])

    ms = {name: {what: Measured(v) for what, v in rows.items()} for name, rows in timer.ms.items()}
    rows = [
        (what, disk, ms["S3"][what], f"{ms['S3'][what].median / disk.median:.2f}")
        for what, disk in ms["disk"].items()
    ]
    size = round(tensors_mb(trainer.state_dict()))
    print_table([f"{size} MB, in ms", "Disk", options.store, "Ratio"], rows)
    results = {"store": options.store, "state_mb": size, "ms": ms}
    save(options.out, "uploads", results, whole=options.scale >= 1)


if __name__ == "__main__":
    main()
