import os
from pathlib import Path

import pytest
import torch

SHARED = Path(__file__).parents[2] / "shared"

# Tests run two at a time, and bitwise comparisons need one thread count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    """Other people's data sets and recipes, which the project does not ship."""
    if not SHARED.is_dir():
        pytest.skip("needs third-party data that is not part of the project")
    return SHARED
