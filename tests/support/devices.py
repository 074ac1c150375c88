"""Stand-ins for an accelerator, which show on a CPU what a real one would do to the trainer."""

import torch

from truestep._support.tensors import to_device
from truestep.devices import Device, Transfer
from truestep.step.result import Figures


class LateDevice(Device):
    """Computes on the CPU, but a step's figures arrive only `lag` steps later, as a GPU's may.

    Attributes:
        waits: How often the host has read figures that had not arrived.
    """

    def __init__(self, lag=3):
        super().__init__(torch.device("cpu"))
        self.lag, self.sent, self.arrived, self.waits = lag, 0, 0, 0

    def fetch(self, tensor):
        self.sent += 1
        self.arrived = max(self.arrived, self.sent - self.lag)
        return _LateTransfer(tensor.clone(), self)


class _LateTransfer(Transfer):
    def __init__(self, tensor, device):
        super().__init__(tensor)
        self._device, self._number = device, device.sent

    @property
    def ready(self):
        return self._number <= self._device.arrived

    def values(self):
        if not self.ready:
            self._device.waits += 1
            self._device.arrived = self._number
        return super().values()


class MetaDevice(Device):
    """Tensors without values: reading one on the host raises, and so does mixing in a CPU's."""

    is_host = False

    def __init__(self):
        super().__init__(torch.device("meta"))
        self.type = "cpu"  # Autocast has no flag for `meta`.

    def receive(self, batches):
        return to_device(batches, self.location)

    def fetch(self, tensor):
        assert tensor.is_meta and len(tensor) >= len(Figures._fields)
        return Transfer(torch.ones(tensor.shape))


def _all_on_meta(*args, **kwargs):
    lists = [value if isinstance(value, list) else [value] for value in (*args, *kwargs.values())]
    assert all(t.is_meta for each in lists for t in each if isinstance(t, torch.Tensor))


# PyTorch has no `meta` kernels for the fused optimizers that take their rate as a tensor.
_KERNELS = torch.library.Library("aten", "IMPL")
for _name in ("sgd", "adam", "adamw"):
    _KERNELS.impl(f"_fused_{_name}_.tensor_lr", _all_on_meta, "Meta")
