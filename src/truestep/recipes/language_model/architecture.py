"""Checking on random weights that an architecture is causal and can take packed batches."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.errors import InputError
from truestep.recipes.language_model import models
from truestep.recipes.language_model.encoding import Example
from truestep.recipes.language_model.packing import packed_in, padded

TOLERANCE = 1e-3
"""The largest difference between logits that count as equal, relative to the largest logit."""
_ROUNDING = 1e-5
"""The largest relative difference between losses that count as equal."""


def obstacle_to_packing(config: Any) -> str | None:
    """Return why packing would change the loss of the model in `config`, or None if it won't.

    Raises `InputError` if the model can't be trained to predict the next token at all.
    """
    network, text = _with_random_weights(config), config.get_text_config(decoder=True)
    # Take ids from the middle of the vocabulary, where there are no special tokens.
    tokens = (text.vocab_size // 2 + np.arange(7, dtype=np.int32)) % text.vocab_size
    first, second, other = (_example(t) for t in (tokens[:3], tokens[3:], tokens[[3, 4, 0, 1]]))
    with torch.no_grad():
        batch = padded([second, other], pad=0)
        alone = network(**batch)
        if not are_equal(alone.logits[0, :2], alone.logits[1, :2]):
            raise InputError(
                f"{config.model_type} is no causal language model: what it predicts at a token "
                "depends on later tokens. Choose another model."
            )
        of_next, of_same = (_distance_of_loss(alone, batch["labels"], shift) for shift in (1, 0))
        if of_same <= _ROUNDING:
            raise InputError(
                f"the loss of {config.model_type} is not that of predicting each next token. "
                "Choose another model."
            )
        try:
            together = network(**packed_in([[first, second], [other]], pad=0)).logits
        except (TypeError, ValueError, RuntimeError) as error:
            return f"a packed batch raises {error!r}"
    if not are_equal(torch.stack([together[0, 3:], together[1, :4]]), alone.logits):
        return "a document's outputs depend on what stands before it in its row"
    if of_next > _ROUNDING:
        return "the loss has a further term, such as a router's, which would count the padding"
    if getattr(text, "attention_chunk_size", None):
        return "it attends within chunks that are counted from the start of the row"
    return None


def _with_random_weights(config: Any) -> nn.Module:
    """Build the model in eval mode with random weights, in about the memory of one block.

    All parameters of the same shape share one tensor.
    """
    generator = torch.Generator().manual_seed(0)

    @functools.cache
    def values(shape: torch.Size) -> nn.Parameter:
        if len(shape) < 2:
            return nn.Parameter(torch.rand(shape, generator=generator).add_(0.5))
        return nn.Parameter(torch.randn(shape, generator=generator).div_(shape[-1] ** 0.5))

    network = models.build_on_meta(config, "float32")
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, values(parameter.shape))
    return network.eval()


def _example(tokens: np.ndarray) -> Example:
    return Example(tokens, np.arange(len(tokens)) > 0)


def are_equal(logits: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors of logits agree to within `TOLERANCE`."""
    return bool((logits - expected).abs().max() <= TOLERANCE * expected.abs().max())


def _distance_of_loss(output: Any, labels: Tensor, shift: int) -> float:
    """Return the relative difference between `output.loss` and a reference cross-entropy.

    The reference scores each position's logits against the label `shift` positions ahead. So a
    result near 0 for `shift=1` shows that the model's loss is next-token prediction.
    """
    logits = output.logits.float()[:, : labels.shape[1] - shift].transpose(1, 2)
    return float((output.loss / F.cross_entropy(logits, labels[:, shift:]) - 1).abs())
