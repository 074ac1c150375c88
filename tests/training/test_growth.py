"""Work that must not grow with a size. `benchmarks/growth.py` has the times."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support.tiny import batches, mlp, trainer_for
from truestep._support.tree import tensors_in
from truestep.metrics import MeanIoU


class Largest(TorchDispatchMode):
    """Notes the most elements that any operation has taken or given."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tensors_in((args, result)))])
        return result


@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("table", [torch.ones, lambda size: torch.from_numpy(np.ones(size))])
def test_a_step_does_not_touch_a_large_constant_buffer(table, ema):
    network, data = mlp(batchnorm=True), batches(2)
    network.register_buffer("table", table(100_000))
    trainer = trainer_for(network, ema=ema)
    trainer.step(data[0])
    with Largest() as largest:
        trainer.step(data[1])
    assert 0 < largest.elements < 1000


@pytest.mark.parametrize("classes", [5, 20_000])
def test_miou_over_many_classes_holds_no_matrix_of_them(classes):
    last, metric = classes - 1, MeanIoU()
    guesses, targets = torch.tensor([0, 0, last, 2, 3]), torch.tensor([0, last, last, 255, 0])
    with Largest() as largest:
        for _ in range(2):
            metric.update(nn.functional.one_hot(guesses, classes).float(), targets)
    assert metric.compute() == pytest.approx((1 / 3 + 0 + 1 / 2) / 3)  # Classes 0, 3 and the last.
    assert largest.elements <= 5 * classes
