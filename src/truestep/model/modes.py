"""Which layers are in training mode, and which in eval mode."""

import contextlib
from collections.abc import Iterator

from torch import nn


class Modes:
    """Switches the network and its loss between training and evaluation."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._roots = model, list(model.children())
        self._entered = False

    def enter_training(self, *, again: bool = False) -> None:
        """Call `train()`, but for layers that were put in eval mode inside a training network.

        Unless `again`, that is done only the first time, and after the user's own `eval()`.
        """
        if again or not self._entered or not self._roots[0].training:
            self._entered = True
            for root in self._roots:
                held = [m for m in root.modules() if not m.training] if root.training else []
                root.train()
                for module in held:
                    module.training = False

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            yield
        finally:
            for root in self._roots:
                root.train(modes[root])  # The user may have overridden that method.
            for module, training in modes.items():
                module.training = training
