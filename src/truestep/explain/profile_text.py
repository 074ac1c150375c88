"""A profile as the lines that `truestep profile` prints."""

from collections.abc import Iterator
from typing import Any

from truestep.callbacks.reporter import format_bytes, format_rate

MOST_LAYERS = 8
_BAR_WIDTH = 30


def as_lines(profile: dict[str, Any], ranks: int) -> Iterator[str]:
    """Yield the step's totals, a table of its parts, and a table of its slowest layers."""
    first, last = profile["steps"]
    steps = f"Steps {first} to {last}" if first < last else f"Step {first}"
    where = profile["device"] + f", rank 0 of {ranks}" * (ranks > 1)
    yield f"{steps} on {where}: {_milliseconds(profile['step_seconds']).strip()} a step"
    yield ", ".join(_totals(profile))
    yield ""
    yield from _parts(profile)
    yield ""
    yield from _layers(profile)


def _totals(profile: dict[str, Any]) -> Iterator[str]:
    seconds, samples = max(profile["step_seconds"], 1e-9), profile["samples_per_step"]
    yield f"{format_rate(samples / seconds)} samples/s"
    if profile["items_per_step"] != samples:
        yield f"{format_rate(profile['items_per_step'] / seconds)} items/s"
    if flops := profile["flops_per_step"]:
        yield f"{_with_prefix(flops)}FLOP a step, {_with_prefix(flops / seconds)}FLOP/s"
    if profile["mfu"]:
        yield f"MFU {profile['mfu']:.1%}"
    yield f"peak memory {format_bytes(profile['peak_memory_bytes'])}"


def _parts(profile: dict[str, Any]) -> Iterator[str]:
    for part, seconds in profile["seconds"].items():
        share = seconds / max(profile["step_seconds"], 1e-9)
        bar = "#" * round(share * _BAR_WIDTH)
        yield f"  {part:9}{_milliseconds(seconds)} {share:4.0%}  {bar}".rstrip()
    if profile["replayed_steps"]:
        yield ""
        yield "Under sink=true, all that the graph runs counts as forward, the backward pass too."
        yield "Profile with sink=false to see its parts and layers."


def _layers(profile: dict[str, Any]) -> Iterator[str]:
    layers, parts = profile["layers"], ("forward", "backward")
    if layers:
        rows = [(f"{each['name']} ({each['type']})", each) for each in layers[:MOST_LAYERS]]
        if others := layers[MOST_LAYERS:]:
            sums = {part: sum(each[part] for each in others) for part in parts}
            rows.append((f"{len(others):,} more", sums))
        rest = {part: profile["seconds"][part] - sum(x[part] for x in layers) for part in parts}
        rows.append(("outside the layers", rest))
        width = max(len(name) for name, _ in rows)
        yield f"{'Slowest layers':{width + 2}}{'forward':>12}{'backward':>12}"
        for name, seconds in rows:
            share = sum(seconds[part] for part in parts) / max(profile["step_seconds"], 1e-9)
            times = "".join(_milliseconds(max(seconds[part], 0)) for part in parts)
            yield f"  {name:{width}}{times} {share:4.0%}"
    if profile["is_compiled"]:
        yield "Compiled layers are not timed. Profile without compiling to see them."


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:9,.2f} ms"


def _with_prefix(number: float) -> str:
    """Return a number such as 2.5e9 as "2.5 G"."""
    prefixes = ["", "k", "M", "G", "T", "P"]
    while number >= 999.5 and prefixes[1:]:
        number, prefixes = number / 1000, prefixes[1:]
    return f"{number:.3g} {prefixes[0]}"
