"""An optimizer may have state before the trainer moves its parameters or gives them masters."""

import copy

import pytest
import torch
from torch import nn

from support import tiny
from support.tiny import assert_near, batches, mlp


def step_by_hand(network, optimizer, batch):
    x, y = batch
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(x.to(network[0].weight.dtype)), y).backward()
    optimizer.step()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("AdamW", {}),
        ("AdamW", {"fused": True}),
        ("Adagrad", {}),
        ("NAdam", {}),
        ("RMSprop", {}),
    ],
)
def test_state_made_on_the_cpu_follows_the_network(name, options):
    first, *rest = batches(3)
    network = mlp()
    optimizer = getattr(torch.optim, name)(network.parameters(), lr=0.01, **options)
    step_by_hand(network, optimizer, first)
    by_hand = copy.deepcopy((network, optimizer))
    for batch in rest:
        step_by_hand(*by_hand, batch)
    trainer = tiny.trainer_for(network, optimizer, device="cuda")
    trainer.train(1, rest)
    assert_near(trainer.full_state_dict(), by_hand[0].state_dict())


@pytest.mark.cuda
def test_masters_made_by_a_trainer_on_the_cpu_follow_the_network():
    def run(second_device):
        network = mlp().bfloat16()
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
        for device in ("cpu", second_device):
            options = {"device": device, "amp_level": "O2", "amp_dtype": "bfloat16"}
            tiny.trainer_for(network, optimizer, **options).train(1, batches(2))
        return [master.detach().cpu() for master in optimizer.param_groups[0]["params"]]

    assert_near(run("cuda"), run("cpu"), 2e-3)  # The gradients are rounded to 8 bits.


@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
def test_state_made_for_half_weights_serves_their_masters(name):
    first, second = batches(2)
    network = mlp().bfloat16()
    optimizer = getattr(torch.optim, name)(network.parameters(), lr=0.01)
    step_by_hand(network, optimizer, first)
    wide = copy.deepcopy(network).float()
    wide_optimizer = getattr(torch.optim, name)(wide.parameters(), lr=0.01)
    wide_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    tiny.trainer_for(network, optimizer, amp_level="O2", amp_dtype="bfloat16").step(second)
    for parameter, half in zip(wide.parameters(), network.parameters(), strict=True):
        parameter.grad = half.grad.float()
    wide_optimizer.step()
    assert_near(optimizer.param_groups[0]["params"], list(wide.parameters()), 1e-6)
    assert_near(optimizer.state_dict()["state"], wide_optimizer.state_dict()["state"], 1e-6)
