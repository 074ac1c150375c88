"""The parts of `make gpu-check` that decide what it reports, which need no GPU."""

import time

from benchmarks.gpu_check import recipes, speed
from benchmarks.gpu_check.parts import Part
from truestep.recipes.runner.registry import BUILT_IN


def test_every_recipe_has_a_trial():
    assert {trial.words.split()[0] for trial in recipes.TRIALS.values()} == BUILT_IN.keys()


def test_times_are_held_against_the_targets():
    times = {
        "mlp": {"sink": 1, "truestep": 5, "lightning": 4.5},
        "gpt2": {"truestep": 90, "compiled": 52, "hand-compiled": 50, "lightning": 100},
    }
    found = [(row["ratio"], row["met"]) for row in speed.judge(times)]
    assert found[:2] == [(4.5, True), (0.9, False)]
    assert found[-3:] == [(1.111, True), (1.923, True), (0.962, False)]
    assert set(found[2:-3]) == {(None, None)}


def test_a_part_that_fails_or_hangs_says_so(tmp_path):
    with Part(tmp_path, "fails", "no_such_module") as part:
        outcome = part.outcome(time.monotonic() + 60)
    assert outcome["status"] == "failed with status 1" and "no_such_module" in outcome["output"]
    with Part(tmp_path, "hangs", "timeit", "import time; time.sleep(600)") as part:
        assert part.outcome(time.monotonic())["status"] == "ran out of time"
