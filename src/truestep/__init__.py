"""A PyTorch trainer in which precision, accumulation, EMA, distribution and resume compose."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "create_trainer": "factory",
    "Trainer": "trainer",
    "StepResult": "result",
    "Callback": "hooks",
    "Checkpoint": "callbacks.checkpoint",
    "EarlyStopping": "callbacks.early_stopping",
    "ProgressBar": "callbacks.progress",
    "LossMonitor": "callbacks.monitors",
    "TimeMonitor": "callbacks.monitors",
    "JsonLinesLog": "callbacks.logs",
    "TensorBoardLog": "callbacks.logs",
    "CheckpointError": "errors",
    "NonFiniteError": "errors",
    "InputError": "errors",
    "DynamicLossScale": "precision.loss_scale",
    "diagnose": "precision.diagnosis",
    "ClipValue": "optim.clipping",
    "ClipNorm": "optim.clipping",
    "ClipTensorNorm": "optim.clipping",
    "EMA": "optim.ema",
    "THOR": "optim.thor",
    "load_weights": "interop.weights",
    "DataParallel": "parallel.data_parallel",
    "LocalSGD": "parallel.local_sgd",
    "Sharded": "parallel.sharded",
    "CrossEntropy": "losses",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"truestep.{_HOMES[name]}"), name)
    if name in ("schedules", "optim", "data", "interop", "losses", "metrics"):
        return importlib.import_module(f"truestep.{name}")
    raise AttributeError(name)
