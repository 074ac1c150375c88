"""Generating text: for `predict`, and as samples for the report."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.predictions import LiteralInput
from truestep.recipes.language_model.documents import Chat, read_prompts
from truestep.recipes.language_model.encoding import Example
from truestep.recipes.language_model.models import Description, quietly

logger = logging.getLogger("truestep")

_TOKENS_OF_A_TEXTS_PROMPT = 32


def generate(
    trainer: ts.Trainer,
    model: Description,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
) -> Iterator[str]:
    """The text that follows each prompt. One at a time, so that none depends on the others."""
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}

    def answer(network: Any, batch: Tensor) -> list[str]:
        if not batch.numel():
            return [""]
        prompt, room = _within(model.most_positions, batch[0].tolist(), max_new_tokens)
        tokens = batch[:, -len(prompt) :]
        with quietly():
            output = network.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                generation_config=model.generation,
                max_new_tokens=room,
                use_cache=True,
                synced_gpus=False,  # The trainer lets ranks stop at different lengths.
                **{"do_sample": False, "num_beams": 1} | sampling,
            )
        return [text_after(model, prompt, output[0, len(prompt) :].tolist())]

    for first in range(0, len(prompts), trainer.world_size):
        batches = [torch.tensor([prompt]) for prompt in prompts[first : first + trainer.world_size]]
        yield from trainer.predict_all(batches, answer)


def text_after(model: Description, prompt: list[int], answer: list[int]) -> str:
    """Decoded after its prompt, since some tokenizers drop the space that a text starts with."""
    before, whole, alone = (
        model.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for tokens in (prompt, prompt + answer, answer)
    )
    return whole[len(before) :] if whole.startswith(before) else alone


def prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """The last answer and all before it. Of a text, its start and the rest."""
    tokens, is_learnt = example.tokens.tolist(), example.is_learnt
    starts = (is_learnt[1:] & ~is_learnt[:-1]).nonzero()[0] + 1
    start = starts[-1] if starts[-1] > 1 else min(len(tokens) // 2, _TOKENS_OF_A_TEXTS_PROMPT)
    return tokens[:start], tokens[start:]


def prompts_in(word: str) -> list[tuple[str, str | Chat]]:
    """The origin and the prompt of an INPUT, or of each line of the file that it names."""
    if not isinstance(word, LiteralInput):
        try:
            if Path(word).is_file():
                return read_prompts(Path(word))
        except OSError:  # A prompt can be too long for a file's name.
            pass
        if re.fullmatch(r"\S+\.(txt|jsonl?|gz)", word):
            raise InputError(f"{word} looks like a file, but there is none. Check the path.")
    try:
        word.encode()
    except UnicodeError:
        raise InputError(f"the prompt {word[:30]!a} is not UTF-8 text.") from None
    return [(f"the prompt {word[:30]!r}", word)]


def _within(positions: int | None, prompt: list[int], wanted: int) -> tuple[list[int], int]:
    """The end of the prompt, and how many new tokens fit after it."""
    if positions is None:
        return prompt, wanted
    if len(prompt) >= positions:
        kept = positions - min(wanted, positions // 2)
        message = "A prompt of %d tokens is cut to its last %d, since the model takes %d in all."
        logger.warning(message, len(prompt), kept, positions)
        prompt = prompt[-kept:]
    return prompt, min(wanted, positions - len(prompt))
