"""The base class of callbacks."""

from weakref import WeakKeyDictionary

from truestep.training.hooks import Hooks
from truestep.training.trainer import Trainer

_RUN_TOKENS: WeakKeyDictionary[Trainer, object] = WeakKeyDictionary()
"""An object that identifies each trainer. A reference to the trainer would keep it in memory."""


class Callback(Hooks[Trainer]):
    """The base class of callbacks, whose hooks `Trainer.train` and `running` call at fixed points.

    Override the hooks that you need. They run on every rank, in the order in which the callbacks
    were given.

    A callback whose state affects later steps also defines `state_dict()` and
    `load_state_dict(state)`, and checkpoints then hold that state. It may nest dicts, lists,
    tuples, sets, numbers, text, tensors and NumPy arrays. It is loaded before `on_train_begin`.
    """


class OfOneRun(Callback):
    """A base for callbacks whose state belongs to one trainer, and is reset for the next."""

    _run: object = None

    def on_attach(self, trainer: Trainer) -> None:
        run = _RUN_TOKENS.setdefault(trainer, object())
        if self._run not in (None, run):
            self._forget_run()
        self._run = run

    def _forget_run(self) -> None:
        """Return to the state of a new callback."""
