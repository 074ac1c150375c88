"""The functions of `torch.cuda` and `torch.accelerator`, for one device like an A100."""

import contextlib
import functools
import os
import types

import torch

from support.simulated import rules, streams
from support.simulated.state import STATE

_NAME, _CAPABILITY = "Simulated", (8, 0)


def _constant(value):
    return lambda *args, **options: value


def _properties(device=None):
    return types.SimpleNamespace(
        name=_NAME,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        multi_processor_count=108,
        total_memory=STATE.memory_bytes,
    )


def _reset_peak(device=None):
    STATE.peak_bytes = STATE.used_bytes


def _take_generator_state(state):
    STATE.generator.set_state(state)
    STATE.generator_is_capturing = False


class _DeviceGuard(contextlib.nullcontext):
    """`torch.cuda.device`. There is only one device to switch to."""


def _common_functions():
    """New ones on each call: the compiler refuses an object that it finds under two names."""
    return {
        "is_available": _constant(True),
        "device_count": _constant(1),
        "current_stream": lambda device=None: STATE.stream,
        "synchronize": lambda device=None: rules.wait("synchronize"),
        "empty_cache": _constant(None),
        "memory_allocated": lambda device=None: STATE.used_bytes,
        "max_memory_allocated": lambda device=None: STATE.peak_bytes,
        "reset_peak_memory_stats": _reset_peak,
    }


def accelerator_functions():
    return _common_functions() | {
        "current_accelerator": _constant(torch.device(STATE.device.type)),
        "current_device_index": _constant(0),
        "set_device_index": _constant(None),
        "get_memory_info": lambda device=None: (
            STATE.memory_bytes - STATE.used_bytes,
            STATE.memory_bytes,
        ),
    }


def module_functions():
    generator = types.SimpleNamespace(
        manual_seed=STATE.generator.manual_seed,
        clone_state=STATE.generator.get_state,
        graphsafe_set_state=_take_generator_state,
    )
    return _common_functions() | {
        **dict.fromkeys(("is_initialized", "is_bf16_supported"), _constant(True)),
        **dict.fromkeys(("init", "_lazy_init", "set_device", "_sleep"), _constant(None)),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), STATE.generator.manual_seed),
        "_is_in_bad_fork": lambda: os.getpid() != STATE.pid,
        "current_device": _constant(0),
        "device": _DeviceGuard,
        "get_device_properties": _properties,
        "get_device_capability": _constant(_CAPABILITY),
        "get_device_name": _constant(_NAME),
        "get_amp_supported_dtype": _constant([torch.float16, torch.bfloat16]),
        "default_generators": (generator,),
        "get_rng_state": streams.generator_state,
        "set_rng_state": streams.set_generator_state,
        "set_sync_debug_mode": functools.partial(setattr, STATE, "sync_debug_mode"),
        "Event": streams.Event,
        "Stream": type("Stream", (streams.Stream,), {}),
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "default_stream": _constant(STATE.stream),
        "is_current_stream_capturing": lambda: STATE.capture is not None,
        "CUDAGraph": streams.Graph,
        "graph": streams.Graph.capturing,
    }
