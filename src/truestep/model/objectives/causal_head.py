"""Replaces a Hugging Face language model's output layer and loss function by a chunked loss."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep._support import private
from truestep._support.floats import to_widest_float
from truestep._support.forwards import WrappedForwards, has_patched_forward
from truestep.model.objectives.alignment import IGNORED_LABEL
from truestep.model.objectives.chunked_loss import ScaleAndCap, cross_entropies

Run = Callable[..., Any]
"""A function that calls the network with keyword arguments."""


class CannotChunk(Exception):
    """Raised when the model's loss can't be computed in chunks. The message says why."""


class ChunkedHead:
    """Makes a causal language model compute its loss without holding all the logits.

    Inside `applied()`, the output layer only stores its input, and the model's loss function
    computes the logits from that input a chunk at a time. The rest of the model's `forward` is
    unchanged, so adapters, prompts and added losses work.
    """

    def __init__(self, network: nn.Module) -> None:
        self._model, self._head = _model_and_head(network)
        self._transform = ScaleAndCap()
        self._kept: list[Any] = []
        # Made once, since new function objects would make the compiler recompile.
        self._stand_ins = self._in_place_of_head(self._keep_input), self._cross_entropy

    def require_no_hooks(self) -> None:
        """Raise `CannotChunk` if a hook or a patched `forward` on the output layer needs logits."""
        if private.has_hooks(self._head) or has_patched_forward(self._head):
            raise CannotChunk("a hook on its output layer expects all the logits")

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return self._replaced(*self._stand_ins)

    def _in_place_of_head(self, function: Callable[[Tensor], Tensor]) -> WrappedForwards:
        return WrappedForwards({self._head: [lambda forward, hidden: function(hidden)]})

    @contextlib.contextmanager
    def _replaced(self, head: WrappedForwards, loss_function: Any) -> Iterator[None]:
        model = vars(self._model)
        earlier, model["_loss_function"] = model.get("_loss_function"), loss_function
        try:
            with head.applied():
                yield
        finally:
            self._kept.clear()
            del model["_loss_function"]
            if earlier is not None:
                model["_loss_function"] = earlier

    def _keep_input(self, hidden: Tensor) -> Tensor:
        """Store the output layer's input for the loss, and return placeholder logits.

        The placeholder is one position of NaN, so that any other use of the logits shows.
        """
        weight = self._head.weight
        dtype = F.linear(hidden[..., :0, :1], weight[:1, :1]).dtype  # As the AMP level casts it.
        self._kept.append((hidden, weight, self._head.bias, dtype))
        return hidden.new_full((len(hidden), 1, len(weight)), math.nan, dtype=dtype)

    def _cross_entropy(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = IGNORED_LABEL,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """Compute Hugging Face's `ForCausalLMLoss` from the stored input, ignoring `logits`."""
        hidden, weight, bias, dtype = self._kept.pop()
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.reshape(hidden.shape[:-1]).flatten().long()
        counted = targets != ignore_index
        total = cross_entropies(
            hidden.flatten(0, -2),
            weight,
            bias,
            targets,
            counted,
            self._transform,
            dtype,
            summed=True,
        )
        if num_items_in_batch is not None:
            return total / num_items_in_batch
        return total / counted.sum().clamp(min=1)

    def measure(self, run: Run, rounding: float) -> None:
        """Find any scaling and soft cap that the model applies to its logits, and test the result.

        That takes three passes on six tokens, through `run`. Raises `CannotChunk` if the loss
        computed in chunks differs from the model's. `rounding` is the machine epsilon of any
        half-precision weights, which widens the tolerance.
        """
        self.require_no_hooks()
        tokens = torch.arange(6, device=self._head.weight.device).view(2, 3)
        tokens %= self._head.out_features

        def loss_with(forward: Any, loss_function: Any) -> Any:
            with self._replaced(self._in_place_of_head(forward), loss_function):
                output = run(input_ids=tokens, attention_mask=tokens * 0 + 1, labels=tokens)
            return output["loss"] if isinstance(output, dict) else output[0]

        self._transform = self._measure_transform(loss_with, tokens)
        if not loss_with(self._keep_input, self._cross_entropy).isfinite():
            raise CannotChunk("its loss uses the logits for more than their cross-entropy")
        builtin_function, pairs = self._model.loss_function, []

        def both_heads(hidden: Tensor) -> Tensor:
            self._keep_input(hidden)
            return nn.Linear.forward(self._head, hidden)

        def both_losses(*args: Any, **named: Any) -> Tensor:
            pairs.append((builtin_function(*args, **named), self._cross_entropy(*args, **named)))
            return pairs[0][0].clone()

        loss_with(both_heads, both_losses)
        [(builtin, chunked)] = pairs
        if not math.isclose(builtin, chunked, rel_tol=1e-5 + 4 * rounding, abs_tol=1e-6):
            raise CannotChunk(f"in a trial its loss was {builtin:.6g}, and {chunked:.6g} in chunks")

    def _measure_transform(
        self, loss_with: Callable[[Any, Any], Any], tokens: Tensor
    ) -> ScaleAndCap:
        """Find the scaling and soft cap that the model applies between its output layer and loss.

        The layer is made to return known logits, which are compared with what the loss function
        gets.
        """
        powers = to_widest_float(torch.arange(-24, 25, 4, device=tokens.device)).exp2()
        known, vocabulary = torch.cat([powers, -powers]), self._head.out_features
        given = known.view(1, -1, 1).expand(len(tokens), -1, vocabulary)
        calls, seen = [], []

        def head(hidden: Tensor) -> Tensor:
            calls.append(hidden)
            return given.clone()

        def loss_function(logits: Tensor, labels: Tensor, *args: Any, **named: Any) -> Tensor:
            seen.append(logits)
            return logits.new_zeros(())

        loss_with(head, loss_function)
        if not len(calls) == len(seen) == 1:
            raise CannotChunk("it does not call its output layer and its loss_function once each")
        if (transform := ScaleAndCap.between(given, seen[0])) is None:
            raise CannotChunk("it does more to its logits than to scale and cap them")
        return transform


def output_layer(network: nn.Module) -> tuple[Any, nn.Module] | None:
    """Return the network's Hugging Face model and its output layer, or None if it has none."""
    for model in network.modules():
        is_hugging_face = isinstance(getattr(type(model), "loss_function", None), property)
        if is_hugging_face and (head := model.get_output_embeddings()) is not None:  # type: ignore[operator]
            return model, head
    return None


def _model_and_head(network: nn.Module) -> tuple[Any, nn.Linear]:
    if (found := output_layer(network)) is None:
        raise CannotChunk("it is no Hugging Face model with an output layer")
    model, head = found
    if type(head) is not nn.Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise CannotChunk(f"its output layer is a {kind}, not a plain torch.nn.Linear")
    if (name := getattr(model.loss_function, "__name__", "its own")) != "ForCausalLMLoss":
        raise CannotChunk(f"its loss_function is {name}, not ForCausalLMLoss")
    return model, head
