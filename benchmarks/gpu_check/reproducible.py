"""Checks that `reproducible=True` gives the tests' small jobs the same bits on 1, 2 and 3 ranks.

With too few GPUs the ranks share one, and gloo takes NCCL's place.
"""

import os
import sys

import torch
import torch.distributed as dist

from benchmarks.gpu_check.parts import report
from support import ranks, reproducible


def outcomes(device: str) -> dict[str, object]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if device == "cuda" and size > torch.cuda.device_count():
        dist.init_process_group("gloo")
        device = "cuda:0"
    return {job.__name__: reproducible.outcome(job, device=device) for job in reproducible.JOBS}


def main(device: str) -> int:
    from benchmarks.gpu_check.reproducible import outcomes  # A name that the ranks can import.

    (alone,), found = ranks.run(1, outcomes, device), {}
    for size in (2, 3):
        by_rank = ranks.run(size, outcomes, device)
        for name, expected in alone.items():
            is_same = all(each[name] == expected for each in by_rank)
            found[f"{name} on {size} ranks"] = "passed" if is_same else "failed: other bits"
        report(found)
    return 0 if set(found.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
