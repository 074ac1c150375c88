"""All that needs a GPU: the CUDA tests, each recipe, reproducibility, and the GPU benchmark.

It needs no network, ends within eight minutes, and writes one file, gpu-check.json. The exit status
is 1 if a part failed or ran out of time. A missed target of speed is only reported.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks.gpu_check import speed
from benchmarks.gpu_check.parts import Part
from benchmarks.measuring import argument_parser, print_table, save, say

RECIPES, SPEED = "benchmarks.gpu_check.recipes", "benchmarks.gpu_check.speed"
REPRODUCIBLE = "benchmarks.gpu_check.reproducible"
UNTIMED_SHARE = 0.5
"""Of the time limit, for the parts that run side by side. The timed ones then run in turn."""


def main(arguments: list[str] | None = None) -> int:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="cpu tries out this script on tiny networks, and its times mean nothing",
    )
    parser.add_argument("--seconds", type=float, default=450, help="the time limit")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device. To try out the script, add --device cpu.")

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = untimed_parts(folder, options.device, began + UNTIMED_SHARE * options.seconds)
        for workload in speed.RACES:
            say(f"Timing {workload}")
            with Part(folder, workload, SPEED, workload, options.device) as part:
                parts[workload] = part.outcome(began + options.seconds)

    times = {name: parts[name].get("found", {}).get("ms_per_step", {}) for name in speed.RACES}
    targets = speed.judge(times)
    passed = all(part["status"] == "passed" for part in parts.values())
    show(parts, targets)
    results = {"passed": passed, "seconds": round(time.monotonic() - began)}
    results |= {"targets": targets, "parts": parts}
    save(options.out, "gpu-check", results, whole=options.device == "cuda", device=options.device)
    return 0 if passed else 1


def untimed_parts(folder: Path, device: str, deadline: float) -> dict[str, Any]:
    """The tests and the recipes. Beside them, the compiler fills its cache for the timed parts."""
    say("Running the CUDA tests and the recipes")
    report = folder / "tests.xml"
    pytest = "-m", "cuda", "-q", "-p", "no:cacheprovider", f"--junitxml={report}"
    with ExitStack() as running:
        tests = running.enter_context(Part(folder, "tests", "pytest", *pytest))
        recipes = running.enter_context(Part(folder, "recipes", RECIPES, device))
        same_bits = running.enter_context(Part(folder, "reproducible", REPRODUCIBLE, device))
        compilers = [
            running.enter_context(Part(folder, f"{w}-{c}", SPEED, w, device, "--warm-up", c))
            for w, c in (speed.COMPILED if device == "cuda" else ())
        ]
        parts = {"tests": tests.outcome(deadline), "recipes": recipes.outcome(deadline)}
        parts["reproducible"] = same_bits.outcome(deadline)
        for compiler in compilers:
            compiler.outcome(deadline)  # If it fails, the timed part compiles, and says why not.
    if report.exists():
        parts["tests"]["found"] = found = read_tests(report)
        if device == "cuda" and "passed" not in found.values():
            parts["tests"]["status"] = "failed: no test passed"
    return parts


def read_tests(report: Path) -> dict[str, str]:
    """Each test's verdict, with the reason if it did not pass."""
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        reasons = [f"{n.tag}: {n.get('message')}" for n in case if n.get("message") is not None]
        found[f"{case.get('classname')}::{case.get('name')}"] = "; ".join(reasons) or "passed"
    return found


def show(parts: dict[str, Any], targets: list[dict[str, Any]]) -> None:
    rows = []
    for name, part in parts.items():
        verdicts = list(part.get("found", {}).values())
        count = f"{verdicts.count('passed')} of {len(verdicts)}" if name not in speed.RACES else ""
        rows.append([name, part["status"], count, part["seconds"]])
        if part["status"] != "passed":
            say(f"\n{name} {part['status']}:\n{part['output']}")
    print_table(["Part", "Status", "Passed", "Seconds"], rows)
    print_table(
        ["Workload", "Speed of", "Over that of", "Target", "Measured", "Met"],
        [["not measured" if value is None else value for value in row.values()] for row in targets],
    )


if __name__ == "__main__":
    sys.exit(main())
