"""One workload's race on the GPU, and the targets that the times are held against."""

import argparse
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from benchmarks import networks
from benchmarks.gpu_check.parts import report
from benchmarks.peers import GPU_STEP_FACTOR
from benchmarks.race import CONTENDERS, Race, check_agreement
from benchmarks.workloads import WORKLOADS, Images, Workload

# (contender, rival): the least speed of the first, over that of the second.
HOST_BOUND = {("sink", "lightning"): 4.0, ("truestep", "lightning"): 1.0}
GPU_BOUND = {
    ("truestep", "lightning"): 1.0,
    ("compiled", "lightning"): 1.5,
    ("compiled", "hand-compiled"): 1 / 1.03,
}
RACES = dict.fromkeys(["mlp", "cnn", "resnet18"], HOST_BOUND)
RACES |= dict.fromkeys(["resnet50", "gpt2"], GPU_BOUND)
COMPILED = [(w, c) for w in ("resnet50", "gpt2") for c in ("compiled", "hand-compiled")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=RACES)
    parser.add_argument("device", choices=("cuda", "cpu"))
    parser.add_argument("--warm-up", choices=CONTENDERS, help="only fill the compiler's cache")
    options = parser.parse_args()

    name, workload = options.workload, WORKLOADS[options.workload]
    # Each repeat traces a compiled network anew, and steps that the GPU paces vary little.
    repeats, scale = 1 if RACES[name] is GPU_BOUND else 3, GPU_STEP_FACTOR
    if options.device == "cpu":
        torch.compiler.set_stance(force_backend="aot_eager")
        workload, repeats, scale = miniature(workload), 1, 0
    race = Race(workload, Images.load(), torch.device(options.device))
    names = [options.warm_up] if options.warm_up else [n for pair in RACES[name] for n in pair]
    contenders = {name: CONTENDERS[name] for name in names}

    found: dict[str, Any] = {"loss_after_same_batches": race.losses(contenders)}
    if options.warm_up:
        return
    report(found)
    check_agreement({name: found["loss_after_same_batches"]}, options.device)
    times = {name: own.median for name, own in race.times(contenders, repeats, scale).items()}
    items = workload.batch_size * (workload.context or 1)
    rates = {name: round(1000 * items / ms) for name, ms in times.items()}
    unit = "tokens" if workload.context else "samples"
    report(found | {"ms_per_step": times, f"{unit}_a_second": rates})


def miniature(workload: Workload) -> Workload:
    """The same kind of work, at a size for a CPU."""
    if workload.context:
        build = partial(networks.GPT2, layers=1, width=64, context=8)
        return dataclasses.replace(workload, build=build, batch_size=2, context=8)
    if workload.image_size != 28:
        build = partial(networks.resnet, (1,), bottleneck=True, classes=10)
        return dataclasses.replace(workload, build=build, batch_size=8, image_size=16)
    return workload


def judge(times: Mapping[str, Mapping[str, float]]) -> list[dict[str, Any]]:
    """A row for each comparison, from each workload's milliseconds a step."""
    rows = []
    for workload, targets in RACES.items():
        own = times.get(workload)
        for (contender, rival), least in targets.items():
            ratio = own[rival] / own[contender] if own else None
            rows.append(
                {
                    "workload": WORKLOADS[workload].title,
                    "contender": CONTENDERS[contender].title,
                    "rival": CONTENDERS[rival].title,
                    "least_ratio": round(least, 3),
                    "ratio": ratio and round(ratio, 3),
                    "met": ratio and ratio >= least,
                }
            )
    return rows


if __name__ == "__main__":
    main()
