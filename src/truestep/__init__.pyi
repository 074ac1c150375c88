# The public names. Type checkers read this file, and so does `__init__.py`.

from truestep import data as data
from truestep import interop as interop
from truestep import metrics as metrics
from truestep import optim as optim
from truestep import schedules as schedules
from truestep._support.launcher import placement as placement
from truestep.callbacks.base import Callback as Callback
from truestep.callbacks.checkpoint import Checkpoint as Checkpoint
from truestep.callbacks.early_stopping import EarlyStopping as EarlyStopping
from truestep.callbacks.logs import JsonLinesLog as JsonLinesLog
from truestep.callbacks.logs import TensorBoardLog as TensorBoardLog
from truestep.callbacks.monitors import LossMonitor as LossMonitor
from truestep.callbacks.monitors import TimeMonitor as TimeMonitor
from truestep.callbacks.progress import ProgressBar as ProgressBar
from truestep.callbacks.trackers.logs import MLflowLog as MLflowLog
from truestep.callbacks.trackers.logs import WandbLog as WandbLog
from truestep.errors import CheckpointError as CheckpointError
from truestep.errors import InputError as InputError
from truestep.errors import NonFiniteError as NonFiniteError
from truestep.factory import create_trainer as create_trainer
from truestep.interop.weights import load_weights as load_weights
from truestep.losses import CrossEntropy as CrossEntropy
from truestep.model.objectives.base import Loss as Loss
from truestep.model.objectives.causal_lm import CausalLM as CausalLM
from truestep.model.objectives.custom import Objective as Objective
from truestep.model.objectives.custom import WholeStep as WholeStep
from truestep.model.objectives.figures import log as log
from truestep.optim.clipping import ClipNorm as ClipNorm
from truestep.optim.clipping import ClipTensorNorm as ClipTensorNorm
from truestep.optim.clipping import ClipValue as ClipValue
from truestep.optim.ema import EMA as EMA
from truestep.optim.thor import THOR as THOR
from truestep.parallel.data_parallel import DataParallel as DataParallel
from truestep.parallel.local_sgd import LocalSGD as LocalSGD
from truestep.parallel.sharded import Sharded as Sharded
from truestep.parallel.tensor_parallel import TensorParallel as TensorParallel
from truestep.planning.planner import plan_parallelism as plan_parallelism
from truestep.precision.doctor.diagnosis import diagnose as diagnose
from truestep.precision.loss_scale import DynamicLossScale as DynamicLossScale
from truestep.recipes.common.base import Recipe as Recipe
from truestep.recipes.config.settings import Settings as Settings
from truestep.step.result import StepResult as StepResult
from truestep.training.phases import Phase as Phase
from truestep.training.trainer import Trainer as Trainer

__version__: str
