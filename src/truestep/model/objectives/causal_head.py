"""Standing in for a Hugging Face language model's last layer and its loss function."""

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
from truestep.model.objectives.chunked_loss import Squash, summed_cross_entropy

Run = Callable[..., Any]
"""Calls the network with keyword arguments."""


class Unsuited(Exception):
    """The model's loss can't be taken in chunks. The message says why."""


class ChunkedHead:
    """Has the model's head keep its input, from which the loss function then makes the logits.

    The rest of the model's `forward` is its own, so adapters, prompts and added losses work.
    """

    def __init__(self, network: nn.Module) -> None:
        self._model, self._head = _model_and_head(network)
        self._squash = Squash()
        self._kept: list[Any] = []
        # The same objects in every pass, since the compiler would compile anew for others.
        self._stand_ins = self._in_place_of_head(self._keep_input), self._cross_entropy

    def check_unwatched(self) -> None:
        if private.has_hooks(self._head) or has_patched_forward(self._head):
            raise Unsuited("a hook on its output layer expects all the logits")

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
        """Returns one position of NaN, so that any other use of the logits shows."""
        weight = self._head.weight
        dtype = F.linear(hidden[..., :0, :1], weight[:1, :1]).dtype  # That of the AMP level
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
        hidden, weight, bias, dtype = self._kept.pop()
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.reshape(hidden.shape[:-1]).flatten().long()
        counted = targets != ignore_index
        total = summed_cross_entropy(
            hidden.flatten(0, -2), weight, bias, targets, counted, self._squash, dtype
        )
        if num_items_in_batch is not None:
            return total / num_items_in_batch
        return total / counted.sum().clamp(min=1)

    def measure(self, run: Run, rounding: float) -> None:
        """Learn from three tiny passes what the model does with its logits, or raise `Unsuited`."""
        self.check_unwatched()
        tokens = torch.arange(6, device=self._head.weight.device).view(2, 3)
        tokens %= self._head.out_features

        def loss_with(forward: Any, loss_function: Any) -> Any:
            with self._replaced(self._in_place_of_head(forward), loss_function):
                output = run(input_ids=tokens, attention_mask=tokens * 0 + 1, labels=tokens)
            return output["loss"] if isinstance(output, dict) else output[0]

        self._squash = self._measure_squash(loss_with, tokens)
        if not loss_with(self._keep_input, self._cross_entropy).isfinite():
            raise Unsuited("its loss uses the logits for more than their cross-entropy")
        own_function, pairs = self._model.loss_function, []

        def both_heads(hidden: Tensor) -> Tensor:
            self._keep_input(hidden)
            return nn.Linear.forward(self._head, hidden)

        def both_losses(*args: Any, **named: Any) -> Tensor:
            pairs.append((own_function(*args, **named), self._cross_entropy(*args, **named)))
            return pairs[0][0].clone()

        loss_with(both_heads, both_losses)
        [(own, chunked)] = pairs
        if not math.isclose(own, chunked, rel_tol=1e-5 + 4 * rounding, abs_tol=1e-6):
            raise Unsuited(f"in a trial its loss was {own:.6g}, and {chunked:.6g} in chunks")

    def _measure_squash(self, loss_with: Callable[[Any, Any], Any], tokens: Tensor) -> Squash:
        """Give the model known logits, from tiny to huge, and see what reaches its loss."""
        powers = to_widest_float(torch.arange(-24, 25, 4, device=tokens.device)).exp2()
        known, words = torch.cat([powers, -powers]), self._head.out_features
        given = known.view(1, -1, 1).expand(len(tokens), -1, words)
        calls, seen = [], []

        def head(hidden: Tensor) -> Tensor:
            calls.append(hidden)
            return given.clone()

        def loss_function(logits: Tensor, labels: Tensor, *args: Any, **named: Any) -> Tensor:
            seen.append(logits.to(known))
            return logits.new_zeros(())

        loss_with(head, loss_function)
        if not len(calls) == len(seen) == 1:
            raise Unsuited("it does not call its output layer and its loss_function once each")
        [logits] = seen
        if logits.shape == given.shape:
            scale, top = float(logits[0, 0, 0] / powers[0]), float(logits[0, len(powers) - 1, 0])
            for squash in (Squash(scale), Squash(scale, top)):
                if scale and top and torch.allclose(logits, squash(given), rtol=1e-6, atol=0):
                    return squash
        raise Unsuited("it does more to its logits than to scale and cap them")


def _model_and_head(network: nn.Module) -> tuple[Any, nn.Linear]:
    for model in network.modules():
        is_theirs = isinstance(getattr(type(model), "loss_function", None), property)
        if is_theirs and (head := model.get_output_embeddings()) is not None:  # type: ignore[operator]
            break
    else:
        raise Unsuited("it is no Hugging Face model with an output layer")
    if type(head) is not nn.Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Unsuited(f"its output layer is a {kind}, not a plain torch.nn.Linear")
    if (name := getattr(model.loss_function, "__name__", "its own")) != "ForCausalLMLoss":
        raise Unsuited(f"its loss_function is {name}, not ForCausalLMLoss")
    return model, head
