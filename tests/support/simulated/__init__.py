"""A simulated accelerator, whose tensors hold real values in the host's memory.

Each kernel checks what CUDA would check, and then runs the CPU's kernel. There are two backends:

    "cuda"  Its tensors say `cuda:0`. It has PyTorch's CUDA autocast, and truestep's `Cuda`.
            It can't run DDP, whose timer needs the driver.
    "sim"   A PrivateUse1 backend, whose tensors say `sim:0`. truestep drives it as it does any
            other accelerator. With `float64=False` it refuses that dtype, as Apple's MPS does.

A backend replaces parts of PyTorch for good, so a process has only one. `pytest --simulated` has
"cuda", and runs the tests with one of these marks:

    @pytest.mark.cuda         A real GPU can run it too. It just uses `device="cuda"`.
    @pytest.mark.simulated    Only the simulated device can run it.

For the other backend, or for several ranks, `run` starts processes:

    def train(device):
        ...

    @pytest.mark.simulated
    def test_training_needs_no_float64():
        (result,) = simulated.run("sim", train, "sim:0", float64=False)
"""

from support.simulated.installing import install, reason_to_skip, run
from support.simulated.state import STATE

__all__ = ["STATE", "install", "reason_to_skip", "run"]
