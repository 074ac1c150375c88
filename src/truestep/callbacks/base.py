"""The base class of callbacks."""

from truestep.training.hooks import Hooks
from truestep.training.trainer import Trainer


class Callback(Hooks[Trainer]):
    """Override the hooks you need. They run on every rank, in the order the callbacks were given.

    A callback whose state affects later steps also defines `state_dict()` and
    `load_state_dict(state)`; checkpoints then hold it. The state may nest dicts, lists, tuples,
    sets, numbers, text, tensors and NumPy arrays. It is loaded before `on_train_begin`.
    """
