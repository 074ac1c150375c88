import math

import pytest
import torch
from torch import nn

from truestep.errors import InputError
from truestep.optim.adam import AdamWeightDecay, MindSporeAdam


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1}, {"amsgrad": True, "maximize": True}]
)
@pytest.mark.parametrize("kind", [MindSporeAdam, AdamWeightDecay])
def test_equals_pytorchs_adam_with_its_corrections_undone(kind, options):
    torch.manual_seed(0)
    lr, eps, betas = 0.1, 0.01, (0.8, 0.9)
    ours = nn.Parameter(torch.randn(5, dtype=torch.float64))
    theirs, unused = nn.Parameter(ours.detach().clone()), nn.Parameter(torch.ones(1))
    optimizer = kind([ours, unused], lr, betas, eps, **options)
    stock = torch.optim.Adam if kind is MindSporeAdam else torch.optim.AdamW
    reference = stock([theirs], betas=betas, **{"weight_decay": 0.0} | options)
    group, decay = reference.param_groups[0], options.get("weight_decay", 0.0)

    for t in range(1, 8):
        ours.grad = torch.randn_like(ours) / t
        theirs.grad = ours.grad.clone()
        root = math.sqrt(1 - betas[1] ** t)
        undo = (1 - betas[0] ** t) / root if kind is AdamWeightDecay else 1
        group.update(eps=eps / root, lr=lr * undo, weight_decay=decay / undo)
        optimizer.step()
        reference.step()
        assert torch.equal(ours.grad, theirs.grad)
    torch.testing.assert_close(ours, theirs)
    assert unused == 1


def test_bad_betas_are_named():
    with pytest.raises(InputError, match=r"betas\[1\] .* 1.0"):
        MindSporeAdam([nn.Parameter(torch.ones(1))], betas=(0.9, 1.0))
