"""A training step's time: truestep, Lightning, Accelerate, the HF Trainer and handwritten loops.

All get the same network, shuffled DataLoader, AdamW, norm clipping, EMA, precision and threads.
"""

from collections.abc import Mapping
from pathlib import Path

import torch

from benchmarks.measuring import ROOT, Measured, argument_parser, print_table, save, say
from benchmarks.race import CHECK_STEPS, CONTENDERS, Race, check_agreement, disagreement
from benchmarks.workloads import WORKLOADS, Images

Times = Mapping[str, Mapping[str, Measured]]

GPU_ONLY = ("resnet50", "gpt2", "sink")
ON_REQUEST = ("compiled", "hand-compiled")
GPU_STEP_FACTOR = 10
RIVALS = {
    "the faster of Lightning and Accelerate": ("lightning", "accelerate"),
    "the fastest framework": ("lightning", "accelerate", "hf"),
    "the fastest tuned framework": ("lightning-tuned", "accelerate-tuned", "hf-tuned"),
    "the plain loop": ("plain",),
    "the hand-tuned loop": ("tuned",),
    "forward and backward alone": ("floor",),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--data", type=Path, help="a folder with Fashion-MNIST's .gz files")
    parser.add_argument("--chart", type=Path, help="by default, a whole run draws in docs/images/")
    options = parser.parse_args(arguments)

    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    left_out = ON_REQUEST + (GPU_ONLY if device == "cpu" else ())
    workloads = options.workloads or [name for name in WORKLOADS if name not in left_out]
    names = options.contenders or [name for name in CONTENDERS if name not in left_out]
    contenders = {name: CONTENDERS[name] for name in names}
    scale = options.scale * (GPU_STEP_FACTOR if device == "cuda" else 1)
    images = Images.load(options.data)

    times, losses = {}, {}
    for workload in workloads:
        say(f"{WORKLOADS[workload].title}, on {images.source} ({device})")
        race = Race(WORKLOADS[workload], images, torch.device(device))
        losses[workload] = race.losses(contenders)
        times[workload] = race.times(contenders, options.repeats, scale)

    print_times(times, losses)
    whole = not (options.workloads or options.contenders) and options.scale >= 1
    results = {"data": images.source, "ms_per_step": times, "loss_after_same_batches": losses}
    save(options.out, f"peers-{device}", results, whole=whole, device=device)
    if whole or options.chart:
        draw(times, options.chart or ROOT / "docs" / "images" / f"peers-{device}.png")
    check_agreement(losses, device)


def print_times(times: Times, losses: Mapping[str, Mapping[str, float]]) -> None:
    titles = [f"{WORKLOADS[name].title}, batch {WORKLOADS[name].batch_size}" for name in times]
    names = list(next(iter(times.values())))
    rows = [[CONTENDERS[name].title, *(own[name] for own in times.values())] for name in names]
    gaps = [f"{disagreement(own):.1g}" for own in losses.values()]
    rows.append([f"Widest relative gap in loss after the same {CHECK_STEPS} batches", *gaps])
    print_table(["ms a step (median ± half the interquartile range)", *titles], rows)
    if "truestep" in names:
        speeds = [
            [title, *(f"{_speed_over(own, present):.2f}x" for own in times.values())]
            for title, rivals in RIVALS.items()
            if (present := [name for name in rivals if name in names])
        ]
        print_table(["truestep's speed, over that of", *titles], speeds)


def _speed_over(times: Mapping[str, Measured], rivals: list[str]) -> float:
    return min(times[name].median for name in rivals) / times["truestep"].median


def draw(times: Times, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        say("No chart was drawn: that needs matplotlib, from the bench extra.")
        return
    figure = Figure(figsize=(2.2 + 2 * len(times), 3.4), layout="constrained")
    panels = figure.subplots(1, len(times), sharey=True, squeeze=False)[0]
    for panel, (workload, measured) in zip(panels, times.items(), strict=True):
        medians = [one.median for one in measured.values()]
        below = [one.median - one.quartiles[0] for one in measured.values()]
        above = [one.quartiles[1] - one.median for one in measured.values()]
        bars = panel.barh(
            [CONTENDERS[name].title for name in measured],
            medians,
            xerr=[below, above],
            color=[_colour(name) for name in measured],
            error_kw={"linewidth": 0.8, "ecolor": "#1b2330"},
        )
        panel.bar_label(bars, [str(one).split()[0] for one in measured.values()], padding=3, size=8)
        panel.set_title(WORKLOADS[workload].title, loc="left", size=10, weight="bold")
        panel.set(xticks=[], xlim=(0, 1.35 * max(medians)))
        panel.tick_params(left=False, labelsize=9)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Milliseconds a step: median and quartiles. Shorter is faster.", size=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    say(f"Wrote {path}")


def _colour(contender: str) -> str:
    if contender in ("truestep", "sink"):
        return "#2563eb"
    return "#e2e6ec" if contender == "floor" else "#b6bfcc" if "tuned" in contender else "#7c8799"


if __name__ == "__main__":
    main()
