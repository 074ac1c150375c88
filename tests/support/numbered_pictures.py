"""`classify` on pictures whose grey level is their number, which the network writes down."""

import json
import signal
from pathlib import Path

from PIL import Image
from torch import nn

import truestep as ts
from support.command import truestep
from truestep.recipes.classify import Classify

KEYS = "image_size=4", "mean=[0,0,0]", "std=[1,1,1]", "workers=0", "optimizer=sgd"
_start = {}


class Crash(Exception):
    pass


def write_pictures(folder, count):
    for number in range(count):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(folder / str(number % 2) / f"{number}.png")


class _Reader(nn.Linear):
    def forward(self, pixels):
        if self.training:
            _start["numbers"] += (pixels[:, 0, 0, 0] * 255).round().int().tolist()
        return super().forward(pixels.flatten(1))


class _Witness(ts.Callback):
    def on_train_begin(self, trainer):
        _start["numbers"].clear()

    def on_step_end(self, trainer, result):
        numbers = sum(trainer.gather(_start["numbers"]), [])  # noqa: RUF017
        _start["numbers"] = []
        if trainer.rank == 0:
            with Path(_start["file"]).open("a") as file:
                print(json.dumps([result.step, numbers]), file=file)
        if _start["stop"] == ("crash", result.step):
            raise Crash
        if _start["stop"] == ("signal", result.step):
            signal.raise_signal(signal.SIGTERM)


class Numbered(Classify):
    def build_model(self, *, download):
        return _Reader(48, 2)

    def callbacks(self):
        return [*super().callbacks(), _Witness()]


def start(command, file, stop):
    """Run a command, which appends each step and its pictures' numbers to `file`.

    `stop` is None, or "crash" or "signal" with the step after which that happens.
    """
    _start.update(file=file, stop=stop, numbers=[])
    try:
        truestep(*command, status=143 if stop and stop[0] == "signal" else 0)
    except Crash:
        assert stop[0] == "crash"
