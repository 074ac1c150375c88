"""The recipes of `make gpu-check`, on the simulated device."""

import pytest

from benchmarks.gpu_check import recipes


@pytest.mark.simulated
@pytest.mark.parametrize("name", recipes.TRIALS)
def test_a_recipe_trains_resumes_and_predicts(name):
    recipes.run(name, "cuda")
