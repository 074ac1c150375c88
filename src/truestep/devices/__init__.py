"""Everything that differs from one kind of device to another."""

from truestep.devices.base import HOST, Device, Transfer
from truestep.devices.choice import device_for, resolve_device

__all__ = ["HOST", "Device", "Transfer", "device_for", "resolve_device"]
