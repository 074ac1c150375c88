"""What the server of `support.processes` imports, once for all the processes that it forks."""

import gc
import importlib

for name in (
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "truestep.callbacks.checkpoint",
    "truestep.cli.app",
    "truestep.recipes.classify",
    "truestep.recipes.runner.training",
    "truestep.factory",
    "support.jobs",
):
    importlib.import_module(name)

# A collection in a fork would otherwise write to, and so copy, every page of these objects.
gc.freeze()
