import gc
import os
from pathlib import Path

import pytest
import torch

SHARED = Path(__file__).parents[2] / "shared"

# Tests run two at a time, and bitwise comparisons need one thread count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Trackers send nothing, and a suite that runs inside a SLURM job neither joins nor requeues it.
os.environ.update(
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
for name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[name]


def pytest_configure(config):
    """Only `pytest -m cuda` sees a GPU. Other tests expect a CPU from `device="auto"`, and fork.

    A process can't change what it sees once CUDA has started, so the two kinds never share one.
    """
    if not config.option.markexpr.startswith("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise search all that the tests have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `pytest -m cuda`")


@pytest.fixture(scope="session")
def shared():
    """Other people's data sets and recipes, which the project does not ship."""
    if not SHARED.is_dir():
        pytest.skip("needs third-party data that is not part of the project")
    return SHARED
