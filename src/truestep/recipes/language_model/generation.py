"""Generating text, for `predict` and for the report's samples."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.predictions import LiteralInput
from truestep.recipes.language_model.documents import Chat, Reader
from truestep.recipes.language_model.encoding import Example
from truestep.recipes.language_model.models import Description, quietly

logger = logging.getLogger("truestep")

_TEXT_PROMPT_TOKENS = 32


def generate(
    trainer: ts.Trainer,
    model: Description,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
    show: Callable[[str], None] | None = None,
) -> Iterator[str]:
    """Yield the generated text for each prompt of token ids. `temperature=0` is greedy.

    Each rank generates one prompt at a time, so that no result depends on the other prompts. `show`
    is called with each new piece of the text.
    """
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}

    def answer(network: Any, batch: Tensor) -> list[str]:
        if not batch.numel():
            return [""]
        prompt, room = _fit_to_context(model.most_positions, batch[0].tolist(), max_new_tokens)
        tokens = batch[:, -len(prompt) :]
        with quietly():
            output = network.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                generation_config=model.generation,
                max_new_tokens=room,
                streamer=show and _Streamer(model, prompt, show),
                use_cache=True,
                synced_gpus=False,  # The trainer lets ranks stop at different lengths.
                **{"do_sample": False, "num_beams": 1} | sampling,
            )
        return [text_after(model, prompt, output[0, len(prompt) :].tolist())]

    for first in range(0, len(prompts), trainer.world_size):
        batches = [torch.tensor([prompt]) for prompt in prompts[first : first + trainer.world_size]]
        yield from trainer.predict_all(batches, answer)


class _Streamer:
    """A streamer for transformers' `generate`, which shows `text_after`'s text piece by piece."""

    def __init__(self, model: Description, prompt: list[int], show: Callable[[str], None]) -> None:
        self._model, self._prompt, self._show = model, prompt, show
        self._tokens: list[int] = []
        self._shown = 0

    def put(self, tokens: Tensor) -> None:
        self._tokens += tokens.flatten().tolist()
        self._show_rest(self._text().rstrip("\ufffd"))  # The next token may end that character.

    def end(self) -> None:
        self._show_rest(self._text())

    def _text(self) -> str:
        return text_after(self._model, self._prompt, self._tokens[len(self._prompt) :])

    def _show_rest(self, text: str) -> None:
        if len(text) > self._shown:
            self._show(text[self._shown :])
            self._shown = len(text)


def text_after(model: Description, prompt: list[int], answer: list[int]) -> str:
    """Return the text that the tokens `answer` add to the tokens `prompt`.

    The two are decoded together, since some tokenizers drop the space at the start of a text. The
    token that ends the answer is left out, even if it is no special token.
    """
    if answer and answer[-1] in (model.generation.eos_token_id or ()):
        answer = answer[:-1]
    before, whole, alone = (
        model.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for tokens in (prompt, prompt + answer, answer)
    )
    return whole[len(before) :] if whole.startswith(before) else alone


def prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """Split an example's tokens into a prompt and a reference answer, for a sample generation.

    The split is at the start of the last answer. A plain text is split after its first few tokens.
    """
    tokens, is_learnt = example.tokens.tolist(), example.is_learnt
    starts = (is_learnt[1:] & ~is_learnt[:-1]).nonzero()[0] + 1
    start = starts[-1] if starts[-1] > 1 else min(len(tokens) // 2, _TEXT_PROMPT_TOKENS)
    return tokens[:start], tokens[start:]


def prompts_in(argument: str, reader: Reader) -> list[tuple[str, str | Chat]]:
    """Return (origin, prompt) for an argument of `predict`, or for each line if it names a file."""
    if not isinstance(argument, LiteralInput):
        try:
            if Path(argument).is_file():
                return reader.prompts(Path(argument))
        except OSError:  # A prompt can be too long for a file's name.
            pass
        if re.fullmatch(r"\S+\.(txt|jsonl?|[ct]sv|parquet|gz)", argument):
            raise InputError(f"{argument} looks like a file, but there is none. Check the path.")
    require_text(argument)
    return [(f"the prompt {argument[:30]!r}", argument)]


def require_text(prompt: str) -> None:
    """Raise an `InputError` if a typed prompt has bytes that are not UTF-8."""
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError(f"the prompt {prompt[:30]!a} is not UTF-8 text.") from None


def _fit_to_context(positions: int | None, prompt: list[int], wanted: int) -> tuple[list[int], int]:
    """Fit a prompt and `wanted` new tokens into a model's limit of `positions` tokens.

    Return the prompt, without its start if it is too long, and the number of tokens to generate.
    """
    if positions is None:
        return prompt, wanted
    if len(prompt) >= positions:
        kept = positions - min(wanted, positions // 2)
        message = "A prompt of %d tokens is cut to its last %d, since the model takes %d in all."
        logger.warning(message, len(prompt), kept, positions)
        prompt = prompt[-kept:]
    return prompt, min(wanted, positions - len(prompt))
