"""Which layers are in training mode, and which in eval mode."""

import contextlib
import fnmatch
import logging
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from truestep.errors import InputError, did_you_mean

logger = logging.getLogger("truestep")

KeepEval = str | nn.Module | Iterable[str | nn.Module] | None


class Modes:
    """Switches the network and its loss between training and evaluation.

    Without `keep_eval`, what is in eval mode inside a training network is held so. The user's own
    `train()` releases it, and `eval()` on the whole network changes nothing of what is held.

    Args:
        roots: The network, and then the modules of the loss.
        trained: The parameters that the optimizers update.

    Attributes:
        logs: Whether this rank says what it holds.
    """

    def __init__(
        self, roots: list[nn.Module], keep_eval: KeepEval, trained: Collection[Tensor]
    ) -> None:
        self._roots, self.logs = roots, True
        self._names: dict[nn.Module, str] = {}
        for root in roots:
            for name, module in root.named_modules(prefix="" if root is roots[0] else "loss"):
                self._names.setdefault(module, name)
        self._is_explicit = keep_eval is not None
        self._held = self._named_by(keep_eval) if self._is_explicit else set()
        self._left_by_loading = _left_by_from_pretrained(self._names, trained)
        self._flags: list[bool] | None = None
        if not self._is_explicit:
            self._held = {m for loss in roots[1:] for m in _teachers_in(loss, trained)}
        self._note_held()

    def enter_training(self, *, again: bool = False) -> None:
        """Before a step. Unless `again`, `train()` is called only if a mode needs mending."""
        flags = list(map(attrgetter("training"), self._names))
        if flags == self._flags and not again:
            return
        self._note_held()
        is_first = self._flags is None
        if again or is_first or self._is_explicit or not all(r.training for r in self._roots):
            for root in self._roots:
                root.train()
            for module in self._held:
                module.training = False
        self._flags = list(map(attrgetter("training"), self._names))
        self._left_by_loading = set()
        if is_first and self._held and self.logs:
            logger.info("These stay in eval mode: %s. keep_eval= sets that.", self._outermost())

    def _note_held(self) -> None:
        self._held = self.held()

    def held(self) -> set[nn.Module]:
        """The modules that the next step would leave in eval mode."""
        held = set(self._held)
        for root in self._roots if not self._is_explicit else ():
            if root.training:
                modules = set(root.modules())
                held -= modules
                held |= {m for m in modules - self._left_by_loading if not m.training}
        return held

    def set_held(self, module: nn.Module, is_held: bool) -> None:
        """As the user's own `eval()` or `train()` on that one module would."""
        if not self._is_explicit:
            (self._held.add if is_held else self._held.discard)(module)
            self._left_by_loading.discard(module)
            module.training = not is_held

    def _outermost(self) -> str:
        inner = {child for module in self._held for child in module.children()}
        names = [n for m, n in self._names.items() if m in self._held and m not in inner]
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        return ", ".join(name or "the whole network" for name in names[:8]) + more

    def _named_by(self, keep_eval: Any) -> set[nn.Module]:
        one = isinstance(keep_eval, str | nn.Module) or not isinstance(keep_eval, Iterable)
        held: set[nn.Module] = set()
        for entry in [keep_eval] if one else keep_eval:
            if not isinstance(entry, str | nn.Module):
                raise TypeError(f"keep_eval takes modules and their paths, got {entry!r}.")
            matches = [
                module
                for module, name in self._names.items()
                if module is entry or (isinstance(entry, str) and fnmatch.fnmatchcase(name, entry))
            ]
            if not matches:
                shown = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__}"
                hint = did_you_mean(entry, self._names.values()) if isinstance(entry, str) else ""
                raise InputError(
                    f"keep_eval has {shown}, which is no module of the network or the loss.{hint}"
                )
            held.update(inner for module in matches for inner in module.modules())
        return held

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for root in self._roots for module in root.modules()}
        for root in self._roots:
            root.eval()
        try:
            yield
        finally:
            for root in self._roots:
                root.train(modes[root])  # The user may have overridden that method.
            for module, training in modes.items():
                module.training = training


def _teachers_in(loss: nn.Module, trained: Collection[Tensor]) -> Iterator[nn.Module]:
    """Of a loss that is wholly in eval mode, the modules with parameters that nothing trains."""
    for module in loss.modules() if not loss.training else ():
        parameters = list(module.parameters())
        if module is not loss and parameters and not any(p in trained for p in parameters):
            yield from module.modules()


def _left_by_from_pretrained(
    modules: Iterable[nn.Module], trained: Collection[Tensor]
) -> set[nn.Module]:
    """The modules of each Hugging Face model that is in eval mode though it is to be trained."""
    return {
        inner
        for module in modules
        if not module.training
        and any(kind.__name__ in ("PreTrainedModel", "ModelMixin") for kind in type(module).__mro__)
        and any(p.requires_grad and p in trained for p in module.parameters())
        for inner in module.modules()
    }
