"""What the server of `support.processes` imports, once for all the processes that it forks."""

import contextlib
import gc
import importlib
import logging
import os

from support.processes import FEW_IMPORTS

gc.disable()  # Imports make many objects and little garbage.
for name in (
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.distributed.tensor.parallel",
    "truestep.callbacks.checkpoint",
    "truestep.cli.app",
    "truestep.recipes.classify",
    "truestep.recipes.runner.training",
    "truestep.report.live",
    "truestep.factory",
    "support.jobs",
):
    importlib.import_module(name)

optional = "s3fs", "torchmetrics", "transformers.models.llama.modeling_llama"
logging.disable(logging.WARNING)  # It would land in the output of whichever test is running.
for name in () if FEW_IMPORTS in os.environ else optional:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
logging.disable(logging.NOTSET)

# With more ranks than cores, gloo's thread spins whenever it has preempted the thread that holds
# its lock. Under this policy a thread that wakes preempts none.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# A collection in a fork would otherwise write to, and so copy, every page of these objects.
gc.freeze()
gc.enable()
