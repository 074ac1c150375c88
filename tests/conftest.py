import atexit
import functools
import gc
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from support import processes, simulated
from truestep.devices.cuda import CudaGraph

SHARED = Path(__file__).parents[2] / "shared"
_frozen_modules = 0

# Tests run two at a time, and bitwise comparisons need one thread count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A shell starts its background jobs with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Trackers send nothing, and a suite that runs inside a SLURM job neither joins nor requeues it.
os.environ.update(
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
for name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[name]

# Encoded data stays out of the user's cache.
os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="truestep-tests-")
atexit.register(shutil.rmtree, os.environ["HF_DATASETS_CACHE"], ignore_errors=True)


def pytest_addoption(parser):
    parser.addoption(
        "--simulated",
        action="store_true",
        help="run only the tests marked cuda or simulated, on the simulated device",
    )
    parser.addoption(
        "--start-method",
        choices=multiprocessing.get_all_start_methods(),
        help="how the loaders of a test's own process start their workers",
    )


def pytest_configure(config):
    """Only `pytest -m cuda` sees a GPU. Other tests expect a CPU from `device="auto"`, and fork.

    A process can't change what it sees once CUDA has started, so the two kinds never share one.
    """
    if config.option.simulated or not config.option.markexpr.startswith("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not (config.option.simulated or config.option.markexpr.startswith("cuda")):
        # The first backward pass starts a thread for each device, a fake tensor's included. With
        # such a thread, no fork of this process could train, so let it come before any test.
        torch.ones((), requires_grad=True).backward()
    if config.option.start_method:
        multiprocessing.set_start_method(config.option.start_method)
        processes.server()  # With the imports done, a fork server's workers start at once.
    if config.option.simulated:
        os.environ[processes.FEW_IMPORTS] = "1"
        config.option.markexpr = config.option.markexpr or "cuda or simulated"
        runs_tests = not config.getoption("numprocesses", None)  # Otherwise xdist's workers do.
        if runs_tests and not simulated.reason_to_skip():
            simulated.install("cuda")


@functools.cache
def _may_use_a_device(path):
    return re.search(r"cuda|simulated|DEVICES", path.read_text(encoding="utf-8")) is not None


def pytest_ignore_collect(collection_path, config):
    """`--simulated` doesn't import the files that have no test for it."""
    is_tests = collection_path.match("test_*.py")
    return (config.option.simulated and is_tests and not _may_use_a_device(collection_path)) or None


def pytest_itemcollected(item):
    if item.get_closest_marker("cuda") or item.get_closest_marker("simulated"):
        assert _may_use_a_device(item.path), f"--simulated would miss {item.nodeid}"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make many objects and little garbage.
    try:
        return (yield)
    finally:
        _freeze_imports()
        gc.enable()


def _freeze_imports():
    """Keep the garbage collector from searching what has been imported, again and again."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 50:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


def pytest_runtest_logfinish():
    _freeze_imports()


def pytest_runtest_setup(item):
    cuda = item.get_closest_marker("cuda")
    if item.config.option.simulated:
        if reason := simulated.reason_to_skip():
            pytest.skip(reason)
        if cuda and "needs" in cuda.kwargs:
            pytest.skip(f"the simulated device lacks {cuda.kwargs['needs']}")
    elif item.get_closest_marker("simulated"):
        pytest.skip("runs in `make test-simulated`")
    elif cuda and not torch.cuda.is_available():
        pytest.skip("runs in `make test-simulated`, and on a GPU in `make test-cuda`")


@pytest.fixture(autouse=True)
def script_seed():
    """A trainer takes its seed from `torch.manual_seed`, which an earlier test may have called."""
    torch.manual_seed(0)


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one with each replay of a CUDA graph."""
    graphs, replay = [], CudaGraph.replay
    monkeypatch.setattr(CudaGraph, "replay", lambda graph: graphs.append(None) or replay(graph))
    return graphs


@pytest.fixture(scope="session")
def shared():
    """Other people's data sets and recipes, which the project does not ship."""
    if not SHARED.is_dir():
        pytest.skip("needs third-party data that is not part of the project")
    return SHARED
