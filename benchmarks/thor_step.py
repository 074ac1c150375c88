"""What a step of THOR costs, with its defaults, over a step of momentum through the same trainer.

The networks are dense and 256 wide, and a batch has 256 samples. Each timing covers whole periods
between refreshes, so their cost is averaged in. The two optimizers take turns.
"""

import functools
import itertools
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import truestep as ts
from benchmarks.measuring import Measured, argument_parser, interleave, print_table, save, scaled

WIDTH, BATCH, CLASSES = 256, 256, 10
STEPS, REFRESH_STEPS, TARGET = 50, 10, 1.4

NETWORKS = {
    "784 inputs, 3 hidden layers": (784, 3),
    "256 inputs, 4 hidden layers": (256, 4),
    "64 inputs, 8 hidden layers": (64, 8),
}
OPTIMIZERS: dict[str, Callable[[nn.Module], Optimizer]] = {
    "momentum": lambda network: torch.optim.SGD(network.parameters(), 0.01, 0.9),
    "THOR": lambda network: ts.THOR(network, 0.003),
}

Batches = list[tuple[Tensor, Tensor]]


def dense(inputs: int, hidden: int) -> nn.Module:
    widths = itertools.pairwise([inputs] + [WIDTH] * hidden)
    layers = [layer for shape in widths for layer in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES))


def milliseconds(trainer: ts.Trainer, batches: Batches, clock: Callable[[], float]) -> float:
    """The mean time of a step in one more epoch."""
    start = clock()
    trainer.train(trainer.epoch + 1, batches)
    return 1e3 * (clock() - start) / len(batches)


def measure(
    inputs: int, hidden: int, steps: int, repeats: int, clock: Callable[[], float]
) -> dict[str, Measured]:
    torch.manual_seed(0)
    samples = torch.randn(steps, BATCH, inputs)
    batches, trials = [(x, x[:, :CLASSES].argmax(1)) for x in samples], {}
    for name, build in OPTIMIZERS.items():
        torch.manual_seed(0)
        network = dense(inputs, hidden)
        trainer = ts.create_trainer(network, nn.CrossEntropyLoss(), build(network), device="cpu")
        trials[name] = functools.partial(milliseconds, trainer, batches, clock)
        trials[name]()
    times = interleave(trials, repeats)
    pairs = zip(times["THOR"].values, times["momentum"].values, strict=True)
    return times | {"ratio": Measured([thor / momentum for thor, momentum in pairs])}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=9)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args(arguments)
    steps = REFRESH_STEPS * scaled(STEPS // REFRESH_STEPS, options.scale)
    clock = time.process_time if options.cpu_time else time.perf_counter
    results = {
        name: measure(*shape, steps, options.repeats, clock) for name, shape in NETWORKS.items()
    }
    print_table(
        ["Network", "Momentum, ms", "THOR, ms", f"THOR, x (target: at most {TARGET})"],
        ([name, *each.values()] for name, each in results.items()),
    )
    save(options.out, "thor-step", results, whole=options.scale == 1 and not options.cpu_time)


if __name__ == "__main__":
    main()
