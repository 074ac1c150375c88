"""Chooses the sink that suits a step's device, or says why none does."""

from truestep.step.sink.base import Sink, say_why_not
from truestep.step.sink.cpu import CompilingSink, lacks_compiler
from truestep.step.sink.cuda import GraphSink
from truestep.step.step import Step


def sink_for(step: Step) -> Sink:
    """Return a sink that replays `step`, or with a warning, a `Sink` that only calls it."""
    ranks = step.engine.ranks
    if ranks.is_reproducible:
        say_why_not("reproducible=True seeds each batch on the host")
    elif ranks.size > 1:
        say_why_not("the ranks exchange their counts on the host before each step")
    elif step.update.observers:
        say_why_not(f"{type(step.update.observers[0]).__name__} watches the passes in Python")
    elif ranks.device.record_graph is not None:
        return GraphSink(step, ranks.device.record_graph)
    elif not ranks.device.is_host:
        say_why_not(f"the device {ranks.device.type!r} can't record a graph")
    elif lacks_compiler():
        say_why_not("no C++ compiler was found. Install g++, or name a compiler in CXX")
    else:
        return CompilingSink(step)
    return Sink(step)
