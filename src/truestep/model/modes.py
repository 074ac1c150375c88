"""Keeps track of which modules are in train mode, and which are held in eval mode."""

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
    """Switches the network and its loss between train mode and eval mode.

    A *held* module stays in eval mode while the rest trains. `keep_eval` selects the held modules.
    Without it, a module is held if it is in eval mode inside a network that is in train mode. The
    user's call of `train()` on that module then releases it, and `eval()` on the whole network
    doesn't change which modules are held.

    Args:
        roots: The network, and then the modules of the loss.
        trained: The parameters that the optimizers update.

    Attributes:
        logs: Whether this rank logs which modules are held.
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
        """Before a step, set train mode on every module except those that are to stay in eval mode.

        To save time, `train()` is called only if a module's mode may be wrong, or if `again` is
        set.
        """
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
        """Return the modules that the next step would leave in eval mode."""
        held = set(self._held)
        for root in self._roots if not self._is_explicit else ():
            if root.training:
                modules = set(root.modules())
                held -= modules
                held |= {m for m in modules - self._left_by_loading if not m.training}
        return held

    def set_held(self, module: nn.Module, is_held: bool) -> None:
        """Make one module stay in eval mode during training if `is_held`, and otherwise train.

        It acts like the user's call of `eval()` or `train()`, but not on the module's children. It
        does nothing if `keep_eval` was given.
        """
        if not self._is_explicit:
            (self._held.add if is_held else self._held.discard)(module)
            self._left_by_loading.discard(module)
            module.training = not is_held

    def _outermost(self) -> str:
        """Return the paths of the outermost modules that stay in eval mode, as text for the log."""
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
        """Put all modules in eval mode inside a block, and restore each module's mode on exit."""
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
    """Set train or eval mode like `module.train(training)`, even if `train` means something else.

    If a module's `train` or `eval` has another job, as `train(self, x, y)` does, that method is not
    called, and the module's flag is set directly.
    """
    if all(map(_has_mode_methods, set(map(type, module.modules())))):
        module.train(True) if training else module.eval()
        return
    module.training = training
    for child in module.children():
        set_mode(child, training)


@functools.lru_cache(1024)
def _has_mode_methods(kind: type[nn.Module]) -> bool:
    """Return whether a class's `train` takes just a flag and its `eval` needs no argument."""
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
    """Yield the submodules of a loss that have parameters, none of which is being trained.

    A distillation loss's teacher is such a module, and is to stay in eval mode. Nothing is yielded
    if the loss itself is in train mode.
    """
    for module in loss.modules() if not loss.training else ():
        parameters = list(module.parameters())
        if module is not loss and parameters and not any(p in trained for p in parameters):
            yield from module.modules()


def _left_by_from_pretrained(
    modules: Iterable[nn.Module], trained: Collection[Tensor]
) -> set[nn.Module]:
    """Return the modules of each Hugging Face model that is in eval mode but is to be trained.

    `from_pretrained` returns a model in eval mode, which doesn't mean that it should stay so.
    """
    return {
        inner
        for module in modules
        if not module.training
        and any(kind.__name__ in ("PreTrainedModel", "ModelMixin") for kind in type(module).__mro__)
        and any(p.requires_grad and p in trained for p in module.parameters())
        for inner in module.modules()
    }
