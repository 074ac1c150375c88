"""A PyTorch trainer in which precision, accumulation, EMA, distribution and resume compose."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from truestep import data, interop, metrics, optim, schedules
    from truestep.callbacks.checkpoint import Checkpoint
    from truestep.callbacks.early_stopping import EarlyStopping
    from truestep.callbacks.logs import JsonLinesLog, TensorBoardLog
    from truestep.callbacks.monitors import LossMonitor, TimeMonitor
    from truestep.callbacks.progress import ProgressBar
    from truestep.errors import CheckpointError, InputError, NonFiniteError
    from truestep.interop.weights import load_weights
    from truestep.losses import CrossEntropy
    from truestep.optim.clipping import ClipNorm, ClipTensorNorm, ClipValue
    from truestep.optim.ema import EMA
    from truestep.optim.thor.optimizer import THOR
    from truestep.parallel.data_parallel import DataParallel
    from truestep.parallel.local_sgd import LocalSGD
    from truestep.parallel.sharded import Sharded
    from truestep.precision.doctor.diagnosis import diagnose
    from truestep.precision.loss_scale import DynamicLossScale
    from truestep.step.result import StepResult
    from truestep.training.factory import create_trainer
    from truestep.training.hooks import Callback
    from truestep.training.trainer import Trainer

# Names load on first use, so that `truestep --help` need not wait for PyTorch.
_MODULES = ("data", "interop", "metrics", "optim", "schedules")
_HOMES = {
    "Callback": "training.hooks",
    "Checkpoint": "callbacks.checkpoint",
    "CheckpointError": "errors",
    "ClipNorm": "optim.clipping",
    "ClipTensorNorm": "optim.clipping",
    "ClipValue": "optim.clipping",
    "CrossEntropy": "losses",
    "DataParallel": "parallel.data_parallel",
    "DynamicLossScale": "precision.loss_scale",
    "EMA": "optim.ema",
    "EarlyStopping": "callbacks.early_stopping",
    "InputError": "errors",
    "JsonLinesLog": "callbacks.logs",
    "LocalSGD": "parallel.local_sgd",
    "LossMonitor": "callbacks.monitors",
    "NonFiniteError": "errors",
    "ProgressBar": "callbacks.progress",
    "Sharded": "parallel.sharded",
    "StepResult": "step.result",
    "THOR": "optim.thor.optimizer",
    "TensorBoardLog": "callbacks.logs",
    "TimeMonitor": "callbacks.monitors",
    "Trainer": "training.trainer",
    "create_trainer": "training.factory",
    "diagnose": "precision.doctor.diagnosis",
    "load_weights": "interop.weights",
}
__all__ = [
    "EMA",
    "THOR",
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "ClipNorm",
    "ClipTensorNorm",
    "ClipValue",
    "CrossEntropy",
    "DataParallel",
    "DynamicLossScale",
    "EarlyStopping",
    "InputError",
    "JsonLinesLog",
    "LocalSGD",
    "LossMonitor",
    "NonFiniteError",
    "ProgressBar",
    "Sharded",
    "StepResult",
    "TensorBoardLog",
    "TimeMonitor",
    "Trainer",
    "create_trainer",
    "data",
    "diagnose",
    "interop",
    "load_weights",
    "metrics",
    "optim",
    "schedules",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"truestep.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'truestep' has no attribute {name!r}")
        return getattr(importlib.import_module(f"truestep.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
