"""The simulated device refuses what the devices that it stands for refuse."""

import pytest
import torch

from support import simulated


@pytest.mark.cuda
@pytest.mark.parametrize(
    "read",
    [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.nonzero, bool, float],
)
def test_a_read_makes_the_host_wait(read):
    one = torch.ones(1, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            read(one)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_only_a_cpu_scalar_may_meet_a_tensor_on_the_device():
    ones = torch.ones(2, device="cuda")
    assert (ones + torch.tensor(1.0)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([ones[0], torch.tensor(1.0)])


def refusals_of_float64():
    ones, wide = torch.ones(2, device="sim"), torch.ones(2, dtype=torch.float64)
    uses = {
        "made": lambda: torch.zeros((), dtype=torch.float64, device="sim"),
        "cast": ones.double,
        "moved": lambda: wide.to("sim"),
        "summed": lambda: ones.sum(dtype=torch.float64),
        "cast on the way out": lambda: ones.to("cpu", torch.float64),
        "cast on the way in": lambda: wide.to("sim", torch.float32),
        "cast on the host": lambda: ones.cpu().double(),
        "with a Python float": lambda: ones * 0.5,
    }
    refused = []
    for name, use in uses.items():
        try:
            use()
        except TypeError:
            refused.append(name)
    return refused


@pytest.mark.simulated
def test_the_other_backend_can_lack_float64():
    assert simulated.run("sim", refusals_of_float64) == [[]]
    refused = ["made", "cast", "moved", "summed", "cast on the way out"]
    assert simulated.run("sim", refusals_of_float64, float64=False) == [refused]


def test_another_build_of_pytorch_is_a_reason_to_skip(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.140.0")
    assert "this is torch 2.140.0" in simulated.reason_to_skip()
