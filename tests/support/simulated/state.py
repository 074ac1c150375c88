"""The state of this process's simulated device."""

import dataclasses
from typing import Any

import torch


@dataclasses.dataclass
class State:
    """Tests may read the counters, and lower `memory_bytes`.

    Attributes:
        device: None until a backend is installed.
        pid: The process that installed it. A fork of that process can't use the device.
        capture: The graph that is being recorded.
        generator_is_capturing: Set while a graph is recorded. A capture that fails leaves it set.
        sync_debug_mode: With "error", an operation for which the host must wait raises.
        has_asserted: Whether an index was out of range, which spoils a CUDA process for good.
        waits: How often the host has waited for the device.
        products: How many matrix products and convolutions have been launched outside a replay.
    """

    device: torch.device | None = None
    has_float64: bool = True
    pid: int = 0
    generator: torch.Generator = dataclasses.field(default_factory=torch.Generator)
    stream: Any = None
    capture: Any = None
    generator_is_capturing: bool = False
    sync_debug_mode: str = "default"
    has_asserted: bool = False
    waits: int = 0
    products: int = 0
    memory_bytes: int = 24 * 2**30
    used_bytes: int = 0
    peak_bytes: int = 0


STATE = State()
