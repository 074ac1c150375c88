"""Seeded histories of one run: stops of each kind, changed and omitted keys, and moves."""

import json
import math
import random

import pytest

from support import numbered_pictures, ranks

PICTURES, HELD_OUT = 54, 6
EPOCH = PICTURES - HELD_OUT
WARMUP_EPOCHS = 1
CHOICES = {
    "batch_size": [3, 4, 5],
    "gradient_accumulation_steps": [1, 2],
    "lr": [0.01, 0.03, 0.1],
}
KEEPING = [
    {"checkpoint.keep": "null"},
    {"checkpoint.keep_every_steps": 4},
    {"checkpoint.best": "loss"},
]


def curve(lr, epochs, samples):
    """The rate after this many samples: a line up to `lr`, and then half a cosine down to 0."""
    done = samples / EPOCH
    if done < WARMUP_EPOCHS:
        return lr * max(done, 0) / WARMUP_EPOCHS
    share = min((done - WARMUP_EPOCHS) / (epochs - WARMUP_EPOCHS), 1)
    return lr * (1 + math.cos(math.pi * share)) / 2


class History:
    """A run that is started again and again, and what each start was asked to do."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.story = random.Random(seed), folder, []
        self.run, self.data = folder / "run", folder / "data"
        numbered_pictures.write_pictures(self.data, PICTURES)
        self.keys = {key: self.random.choice(values) for key, values in CHOICES.items()}
        self.keys["epochs"], self.keeping = 4, {}
        self.steps = {}  # By step: the pictures' numbers, and the keys that were in force.
        self.kept, self.evaluated, self.ranked = set(), set(), []

    def saved(self):
        return {int(path.name[5:]) for path in self.run.glob("checkpoints/step-*")}

    def logged(self, event):
        rows = map(json.loads, (self.run / "metrics.jsonl").read_text().splitlines())
        return [row for row in rows if row["event"] == event]

    def draw_command(self):
        """Draw changes, and a `resume` that names them or a `train` that omits what was kept."""
        draw, is_first = self.random, not self.story
        changes = {key: draw.choice(CHOICES[key]) for key in CHOICES if draw.random() < 0.4}
        changes |= {"epochs": self.keys["epochs"] + 1} if draw.random() < 0.3 else {}
        keeping = draw.choice(KEEPING) if is_first or draw.random() < 0.4 else {}
        self.keys = self.keys | changes
        if not is_first and draw.random() < 0.3:
            self.run = self.run.rename(self.folder / f"run{len(self.story)}")
            self.data = self.data.rename(self.folder / f"data{len(self.story)}")
        if is_first or draw.random() < 0.5:
            self.keeping, named = keeping, self.keys | keeping | {"warmup_epochs": WARMUP_EPOCHS}
            recipe = "support.numbered_pictures:Numbered"
            words = ["train", recipe, *numbered_pictures.KEYS, "--out", self.run]
        else:
            self.keeping, named = self.keeping | keeping, changes | keeping
            words = ["resume", self.run, "--trust-code"]
        return [*words, *(f"{key}={value}" for key, value in named.items()), "--data", self.data]

    def start(self, is_last):
        command, size = self.draw_command(), self.random.choice([1, 1, 1, 2])
        first = max(self.saved(), default=0)
        step_size = size * self.keys["batch_size"] * self.keys["gradient_accumulation_steps"]
        left = self.keys["epochs"] * EPOCH - self.samples_before(first + 1)
        kind = self.random.choice(["max-steps", "signal", "crash"])
        stop = kind, first + self.random.randint(1, max(left // step_size // 2, 1))
        if is_last or left <= 2 * step_size:
            is_last, stop = True, None
        elif kind == "max-steps":
            command, stop = [*command, "--max-steps", stop[1]], None
        self.story.append((size, stop, *map(str, command)))
        file = self.folder / f"seen{len(self.story)}"
        if size == 1:
            numbered_pictures.start(command, file, stop)
        else:
            ranks.run(size, numbered_pictures.start, command, file, stop)

        seen = dict(map(json.loads, file.read_text().splitlines()))
        self.steps = {step: facts for step, facts in self.steps.items() if step <= first}
        facts = self.keys | {"size": step_size}
        self.steps |= {step: facts | {"numbers": numbers} for step, numbers in seen.items()}
        self.check_kept(seen.keys() - {stop[1] if stop and kind == "crash" else None})
        return is_last

    def samples_before(self, step):
        return sum(len(self.steps[each]["numbers"]) for each in range(1, step))

    def check_kept(self, settled):
        epoch_ends = {step for step in settled if self.samples_before(step + 1) % EPOCH == 0}
        if "checkpoint.keep" in self.keeping:
            self.kept |= epoch_ends
        if every := self.keeping.get("checkpoint.keep_every_steps"):
            self.kept |= {step for step in settled if step % every == 0}
        for row in self.logged("eval"):
            is_new = row["step"] not in self.evaluated  # A signal can put it off to the next start.
            if is_new and self.samples_before(row["step"] + 1) % EPOCH == 0:
                self.evaluated.add(row["step"])
                if "checkpoint.best" in self.keeping:
                    self.ranked.append((row["eval"]["loss"], row["step"]))
        best = {step for _, step in sorted(self.ranked)[:1]}
        assert self.kept | best <= self.saved(), self.story

    def check_samples(self):
        held = json.loads((self.run / "files/holdout.json").read_text())
        trained = [n for n in range(PICTURES) if f"{n % 2}/{n}.png" not in held]
        numbers = [number for facts in self.steps.values() for number in facts["numbers"]]
        epochs = [sorted(numbers[first : first + EPOCH]) for first in range(0, len(numbers), EPOCH)]
        assert epochs == [trained] * self.keys["epochs"], self.story

    def check_rates(self):
        rows = self.logged("step")
        assert [row["step"] for row in rows] == list(self.steps), self.story
        for row in rows:
            facts, before = self.steps[row["step"]], self.samples_before(row["step"])
            # A curve is made of steps, so it can be off by the samples of the largest step so far.
            size = max(self.steps[step]["size"] for step in range(1, row["step"] + 1))
            near = range(before - size, before + size + 1)
            rates = [curve(facts["lr"], facts["epochs"], samples) for samples in near]
            assert min(rates) * 0.999 <= row["lr"] <= max(rates) * 1.001, (row, self.story)
            assert row["lr"] > 0, (row, self.story)


@pytest.mark.parametrize("seed", [1, 2])
def test_samples_rates_and_kept_checkpoints_survive_any_history(seed, tmp_path):
    history = History(seed, tmp_path)
    while not history.start(is_last=len(history.story) == 3):
        pass
    history.check_samples()
    history.check_rates()
