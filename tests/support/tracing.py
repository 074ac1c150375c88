"""Recording the kernels that a step launches, and replaying them as a CUDA graph would."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HOST_READS = {aten._local_scalar_dense, aten.is_nonzero, aten.item, aten.equal, aten.nonzero}


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def names(self):
        return {func.overloadpacket for func, *_ in self.calls}


class TracedGraph:
    """Stands in for a CUDA graph: it repeats the recorded kernels, and none of the Python.

    As with the real thing, recording changes no tensor, and a read on the host is an error.
    """

    replays = 0

    def __init__(self, run):
        class Undoable(Trace):
            @classmethod
            def ignore_compile_internals(cls):
                return True  # Or compiled code would run eagerly in here.

            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if func.overloadpacket in HOST_READS:
                    raise RuntimeError("operation not permitted when stream is capturing")
                for leaf in tree_leaves((args, kwargs)):
                    if isinstance(leaf, torch.Tensor):
                        storage = leaf.untyped_storage()
                        if storage.data_ptr() not in originals:
                            originals[storage.data_ptr()] = storage, storage.clone()
                return super().__torch_dispatch__(func, types, args, kwargs)

        originals, self._trace = {}, Undoable()
        try:
            with self._trace:
                self._result = run()
        finally:
            for storage, original in originals.values():
                storage.copy_(original)

    @torch.no_grad()
    def replay(self):
        TracedGraph.replays += 1
        for func, args, kwargs, recorded in self._trace.calls:
            fresh = func(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.untyped_storage().copy_(new.untyped_storage())
        return self._result
