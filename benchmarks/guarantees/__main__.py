"""Run the cases that trainers get wrong on truestep, Lightning and Accelerate. Nothing is timed.

Exits with 1 if truestep gets one wrong. Linux only.
"""

import dataclasses
import tempfile
from pathlib import Path

import torch

from benchmarks.guarantees import material, resume_cases, step_cases
from benchmarks.guarantees.running import Failed, Runner
from benchmarks.guarantees.trainers import TRAINERS
from benchmarks.guarantees.verdict import Verdict
from benchmarks.measuring import argument_parser, print_table, save, say

CASES = {
    case.__name__: (kind, case)
    for kind, cases in (step_cases.CASES | resume_cases.CASES).items()
    for case in cases
}


def judge(name: str, trainer: str) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return CASES[name][1](Runner(trainer, Path(scratch)))
        except Failed as failure:
            say(f"{trainer}: {failure}")
            return Verdict(False, f"stops with {str(failure).partition(':')[0]}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS)
    options = parser.parse_args()
    trainers = options.trainers or list(TRAINERS)

    # A forked process can't use its parent's threads. It can use the imports that this triggers.
    torch.set_num_threads(1)
    torch.optim.SGD(material.language_model().parameters())

    verdicts = {}
    for name in options.cases or CASES:
        verdicts[name] = {trainer: judge(name, trainer) for trainer in trainers}
        say(f"{name}: {' | '.join(map(str, verdicts[name].values()))}")

    rows = [
        (CASES[name][0], CASES[name][1].__doc__, *own.values()) for name, own in verdicts.items()
    ]
    marks = [[own[trainer].right for own in verdicts.values()] for trainer in trainers]
    totals = [f"{own.count(True)} of {len(own) - own.count(None)}" for own in marks]
    print_table(["Kind", "Right outcome", *trainers], [*rows, ("All", "", *totals)])
    results = {
        name: {trainer: dataclasses.asdict(verdict) for trainer, verdict in own.items()}
        for name, own in verdicts.items()
    }
    save(options.out, "guarantees", results, whole=not (options.cases or options.trainers))
    if "truestep" in trainers and not all(marks[trainers.index("truestep")]):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
