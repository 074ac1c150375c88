"""Which layers are in training mode, and which in eval mode."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter

from torch import Tensor, nn

from truestep._support import selection
from truestep._support.selection import Entries

logger = logging.getLogger("truestep")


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
        self, roots: list[nn.Module], keep_eval: Entries, trained: Collection[Tensor]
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
                set_mode(root, True)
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

    def _named_by(self, keep_eval: Entries) -> set[nn.Module]:
        paths = selection.paths_in(*self._roots)
        return {
            inner
            for entry in selection.entries_of("keep_eval", keep_eval)
            for module in selection.required("keep_eval", entry, paths)
            for inner in module.modules()
        }

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for root in self._roots for module in root.modules()}
        for root in self._roots:
            set_mode(root, False)
        try:
            yield
        finally:
            for root in self._roots:
                set_mode(root, modes[root])  # The user may have overridden that method.
            for module, training in modes.items():
                module.training = training


def set_mode(module: nn.Module, training: bool) -> None:
    """`module.train(training)`, but past any method that has taken that name for another job."""
    if all(map(_has_mode_methods, set(map(type, module.modules())))):
        module.train(True) if training else module.eval()
        return
    module.training = training
    for child in module.children():
        set_mode(child, training)


@functools.lru_cache(1024)
def _has_mode_methods(kind: type[nn.Module]) -> bool:
    """Whether its `train` takes a flag and its `eval` nothing, unlike `train(self, x, y)`."""
    of_train, of_eval = (
        list(inspect.signature(m).parameters.values()) for m in (kind.train, kind.eval)
    )
    if any(each.kind is each.VAR_POSITIONAL for each in of_train[:2]):
        return True
    takes_flag = len(of_train) > 1 and (
        of_train[1].name == "mode" or type(of_train[1].default) is bool
    )
    others = (
        each for each in of_train[2:] + of_eval[1:] if each.kind is each.POSITIONAL_OR_KEYWORD
    )
    return takes_flag and all(each.default is not each.empty for each in others)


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
