"""`token_logprobs`: a causal language model's log-probabilities, without all its logits."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep._support import private
from truestep._support.floats import to_fp32, widest_float_dtype
from truestep._support.forwards import WrappedForwards, has_patched_forward
from truestep.devices import device_for
from truestep.devices.randomness import GeneratorStates
from truestep.errors import InputError
from truestep.model.objectives.alignment import IGNORED_LABEL, is_integer
from truestep.model.objectives.base import describe
from truestep.model.objectives.causal_head import output_layer
from truestep.model.objectives.chunked_loss import ScaleAndCap, cross_entropies, rows_in_chunk


@private.compiled_only_within
def token_logprobs(network: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Return the log-probability that a causal language model gives each label of a batch.

    Each label is scored by the logits of the position before it, as in Hugging Face's loss. The
    result has gradients, so objectives such as REINFORCE, GRPO and KTO can be built on it, inside
    an `Objective` or without a trainer.

    The logits are computed for a few positions at a time. That needs a model with Hugging Face's
    `get_output_embeddings`, which at most scales and caps the result of that layer, and no hook on
    the layer. For any other model the function warns, and computes all the logits at once.

    Args:
        network: The model, with any adapter.
        batch: The model's keyword arguments, such as `input_ids` and `attention_mask`, and
            `labels` of shape (samples, positions). A label of -100 is ignored.

    Returns:
        A tensor in the shape of `labels`, in at least fp32. It is 0 for an ignored label, and at
        the first position.
    """
    labels = check_causal_batch("token_logprobs's batch", batch)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    with contextlib.ExitStack() as stack:
        head, options = _replace_head(network, stack)
        output = network(**options | inputs)
    if head is None:
        return _of_logits(_logits_in(output), labels)
    if head.accepts(output):
        return head.logprobs(labels)
    return token_logprobs(network, batch)


@private.never_compiled
def check_causal_batch(name: str, batch: Any) -> Tensor:
    """Return the labels of a causal model's batch, or raise an `InputError` that names `name`."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if labels is None:
        got = f"the keys {list(batch)}" if isinstance(batch, Mapping) else describe(batch)
        raise InputError(f"{name} must be a dict of the model's inputs and 'labels', got {got}.")
    shape = getattr(batch.get("input_ids"), "shape", None)
    if not is_integer(labels) or labels.ndim != 2 or shape not in (None, labels.shape):
        raise InputError(
            f"The 'labels' of {name} must be integers in the shape of 'input_ids', (samples, "
            f"positions), got {describe(labels)}. Mark the prompt and padding with -100."
        )
    return labels


class _DeferredHead:
    """Stands in for a model's output layer, and later applies that layer a chunk at a time.

    During the model's `forward`, the layer stores its input and returns known logits. What the
    model makes of those shows, in its first pass, how it scales and caps its logits.

    Attributes:
        obstacle: Why the logits can't be computed in chunks, or None.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.obstacle: str | None = None
        self._transform: ScaleAndCap | None = None
        self._forwards = WrappedForwards({layer: [self._keep_input]})
        self._kept: list[tuple[Tensor, Tensor]] = []

    def enter(self, stack: contextlib.ExitStack) -> None:
        """Stand in for the layer until `stack` is closed."""
        self._kept.clear()
        if self._transform is None:
            device = next(self.layer.parameters()).device
            self._generators = GeneratorStates(device_for(device))
            self._widest = widest_float_dtype(device)
        stack.enter_context(self._forwards.applied())

    def _keep_input(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        with torch.no_grad():
            no_logits = forward(hidden[:, :0])  # This has the dtype that the AMP level gives.
        self._kept.append((hidden, no_logits))
        return _known_logits(no_logits, self._widest)

    @private.never_compiled
    def accepts(self, output: Any) -> bool:
        """Return whether the pass that gave `output` can be finished in chunks.

        If not, the random generators are set back, so that the pass can be run again.
        """
        if self._transform is not None:
            return True
        if len(self._kept) != 1:
            self.obstacle = "the model does not call its output layer exactly once"
        elif private.is_fake(self._kept[0][0]):  # The planner's trace has no values to examine.
            return True
        else:
            known = _known_logits(self._kept[0][1], self._widest)
            self._transform = ScaleAndCap.between(known, _logits_in(output))
            if self._transform is not None:
                return True
            self.obstacle = "the model does more to its logits than to scale and cap them"
        self._kept.clear()
        self._generators.restore()
        return False

    def logprobs(self, labels: Tensor) -> Tensor:
        """Return the labels' log-probabilities, from the layer's input in the last pass."""
        (hidden, no_logits), layer = self._kept.pop(), self.layer
        transform = self._transform or ScaleAndCap()
        rows, targets = _before_each_label(hidden, labels)
        counted = targets != IGNORED_LABEL
        if type(layer) is nn.Linear and not has_patched_forward(layer):
            losses = cross_entropies(
                rows, layer.weight, layer.bias, targets, counted, transform, no_logits.dtype
            )
        else:  # A layer with an adapter or quantised weights is called, and called again later.
            size = rows_in_chunk(no_logits.shape[-1], rows.shape[-1])
            score = functools.partial(_losses, lambda chunk: transform(to_fp32(layer(chunk))))
            chunks = zip(rows.split(size), targets.split(size), strict=True)
            losses = torch.cat([checkpoint(score, *each, use_reentrant=False) for each in chunks])
        return _in_shape_of(labels, losses)


_heads: "weakref.WeakKeyDictionary[nn.Module, _DeferredHead]" = weakref.WeakKeyDictionary()


@private.never_compiled
def _replace_head(
    network: nn.Module, stack: contextlib.ExitStack
) -> tuple[_DeferredHead | None, dict[str, Any]]:
    """Replace the output layer until `stack` is closed, or warn that it can't be replaced.

    Returns the replacement or None, and keyword arguments that spare the network needless work.
    """
    obstacle: str | None = "the network is no Hugging Face model with an output layer"
    options = {}
    if (found := output_layer(network)) is not None:
        (model, layer), options = found, {"use_cache": False}
        if (head := _heads.get(model)) is None or head.layer is not layer:
            head = _heads[model] = _DeferredHead(layer)
        is_watched = private.has_hooks(layer)
        obstacle = "a hook on the output layer expects them" if is_watched else head.obstacle
        if obstacle is None:
            head.enter(stack)
            return head, options
    message = f"truestep.token_logprobs holds all the logits, because {obstacle}."
    warnings.warn(message, stacklevel=2)
    return None, options


def _known_logits(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return logits for one position, with the samples and words of `like`, from tiny to huge."""
    words = torch.arange(like.shape[-1], device=like.device)
    values = (words * 12 % 13 * 4 - 24).to(dtype).exp2() * (1 - words // 2 % 2 * 2)
    return values.repeat(len(like), 1, 1)


def _logits_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    return getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)


def _of_logits(logits: Any, labels: Tensor) -> Tensor:
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise InputError(
            "The network must return logits of shape (samples, positions, words), or an object "
            f"with such `logits`, got {describe(logits)}."
        )
    return _in_shape_of(labels, _losses(to_fp32, *_before_each_label(logits, labels)))


def _before_each_label(states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of `states` that predict the labels from the second on, and those labels.

    Any further positions of `states` are a prefix, such as a tuned prompt.
    """
    first = states.shape[1] - labels.shape[1]
    if first < 0 or len(states) != len(labels):
        raise InputError(
            f"The labels have the shape {tuple(labels.shape)}, but the network has scored "
            f"{len(states)} samples of {states.shape[1]} positions."
        )
    return states[:, first:-1].flatten(0, 1), labels[:, 1:].flatten().long()


def _losses(logits_of: Callable[[Tensor], Tensor], rows: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits_of(rows), targets, ignore_index=IGNORED_LABEL, reduction="none")


def _in_shape_of(labels: Tensor, losses: Tensor) -> Tensor:
    return F.pad(0 - losses.view(len(labels), labels.shape[1] - 1), (1, 0))
