"""Tokenising documents, and marking the tokens that the loss covers."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from truestep.errors import InputError
from truestep.recipes.common.holdout import digest
from truestep.recipes.language_model.chats import Parts, chat_parts, chat_prompt
from truestep.recipes.language_model.documents import Chat, Completion, Document, Text

logger = logging.getLogger("truestep")

_DOCUMENTS_AT_ONCE = 256


class Example(NamedTuple):
    """One training sequence of at most `max_length` tokens, which attend only to each other.

    Attributes:
        tokens: The token ids, as int32.
        is_learnt: For each token, whether the loss covers it. The first token is never covered.
        origin: The document's file and line, for messages.
        name: A hash that decides whether the example is held out. A chat's examples share it.
    """

    tokens: np.ndarray
    is_learnt: np.ndarray
    origin: str
    name: str


class Encoder:
    """A converter of documents to training examples, which tokenises prompts in the same way.

    Args:
        tokenizer: The model's Hugging Face tokenizer.
        max_length: The most tokens in an example.
        vocabulary: The number of tokens that the model has embeddings for.
    """

    def __init__(self, tokenizer: Any, max_length: int, vocabulary: int) -> None:
        self.tokenizer, self._max_length, self._vocabulary = tokenizer, max_length, vocabulary
        marked, plain = tokenizer("a")["input_ids"], self._tokenize(["a"])[0]
        self._start = list(itertools.takewhile(lambda token: token not in plain[:1], marked))
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, documents: Sequence[Document], split: str) -> list[Example]:
        """Return the examples for `documents`. `split` is the split's name, for messages.

        A text longer than `max_length` becomes several examples. A completion or chat is truncated.
        """
        examples: list[Example] = []
        too_long = []
        for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
            for document, whole in self._encode_uncut(
                documents[first : first + _DOCUMENTS_AT_ONCE]
            ):
                if isinstance(document, Text):
                    examples += self._windows(whole)
                    continue
                if len(whole.tokens) > self._max_length:
                    too_long.append(self._window(whole, 0))
                examples.append(self._window(whole, 0))
        if too_long:
            logger.warning(
                "%s split: %d of %d examples are cut to max_length=%d tokens, and %d of those are "
                "left out, since none of the answer remains. The first is %s.",
                *(split, len(too_long), len(examples), self._max_length),
                sum(not example.is_learnt.any() for example in too_long),
                too_long[0].origin,
            )
        if not (examples := [example for example in examples if example.is_learnt.any()]):
            repair = "Raise max_length." if too_long else "Check the data."
            raise InputError(f"the {split} split has no token to learn. {repair}")
        return examples

    def encode_prompt(self, origin: str, prompt: str | Chat) -> list[int]:
        if isinstance(prompt, Chat):
            [tokens] = self._tokenize([chat_prompt(self.tokenizer, prompt)])
        else:
            tokens = self._with_start_tokens(self._tokenize([prompt])[0])
        self._check_known(origin, tokens)
        return tokens

    def _encode_uncut(self, documents: Sequence[Document]) -> Iterator[tuple[Document, Example]]:
        """Yield each document with its example, which may still be longer than `max_length`."""
        texts = [(document, parts) for document in documents for parts in self._parts(document)]
        encoded = self._tokenize_parts([parts for _, parts in texts])
        for (document, _), parts in zip(texts, encoded, strict=True):
            if not isinstance(document, Chat):  # A chat template adds the special tokens itself.
                given, learnt = parts
                start = self._with_start_tokens(given + learnt)[: -len(given + learnt) or None]
                parts = [start + given, learnt + (self._end if learnt[-1:] != self._end else [])]
            tokens = list(itertools.chain.from_iterable(parts))
            self._check_known(document.origin, tokens)
            is_learnt = np.repeat(np.arange(len(parts)) % 2 == 1, list(map(len, parts)))
            name = digest(repr(document[1:]))
            yield document, Example(np.array(tokens, np.int32), is_learnt, document.origin, name)

    def _parts(self, document: Document) -> list[Parts]:
        if isinstance(document, Completion):
            return [[document.prompt, document.completion]]
        if isinstance(document, Text):
            return [["", document.text]]
        return chat_parts(self.tokenizer, document)

    def _tokenize_parts(self, texts: list[Parts]) -> Iterator[list[list[int]]]:
        """Yield, for each text, the token ids of each of its parts, which are prompts and answers.

        A part is tokenised together with the preceding part, if that leaves the preceding part's
        tokens unchanged. Otherwise a token would span the boundary, and the part is tokenised
        alone. Either way, a prompt has the same tokens in training as in generation.
        """
        pairs = [one + two for parts in texts for one, two in itertools.pairwise(parts) if one]
        each_pair = iter(self._tokenize(pairs))
        each_part = iter(self._tokenize([part for parts in texts for part in parts]))
        for parts in texts:
            alone = list(itertools.islice(each_part, len(parts)))
            encoded = alone[:1]
            for text, before, current in zip(parts, alone, alone[1:], strict=False):
                joined = next(each_pair) if text else current
                encoded.append(
                    joined[len(before) :] if joined[: len(before)] == before else current
                )
            yield encoded

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _with_start_tokens(self, tokens: list[int]) -> list[int]:
        """Prepend the tokenizer's start tokens, such as BOS, unless `tokens` begins with them."""
        return tokens if tokens[: len(self._start)] == self._start else self._start + tokens

    def _check_known(self, origin: str, tokens: list[int]) -> None:
        if (highest := max(tokens, default=0)) >= self._vocabulary:
            raise InputError(
                f"{origin}: the tokenizer gives the token {highest}, "
                f"{self.tokenizer.convert_ids_to_tokens(highest)!r}, but the model has only "
                f"{self._vocabulary:,}. Remove it, or resize the model's embeddings."
            )

    def _window(self, whole: Example, first: int) -> Example:
        """Return the slice of `whole` that has up to `max_length` tokens from the index `first`."""
        part = slice(first, first + self._max_length)
        is_learnt = whole.is_learnt[part].copy()
        is_learnt[:1] = False
        return whole._replace(tokens=whole.tokens[part], is_learnt=is_learnt)

    def _windows(self, whole: Example) -> Iterator[Example]:
        """Cut a long text into examples of up to `max_length` tokens.

        Consecutive examples overlap by one token, so that the loss covers each token exactly once.
        """
        for first in range(0, len(whole.tokens) - 1, self._max_length - 1):
            window = self._window(whole, first)
            yield window._replace(name=digest(window.tokens.tobytes().hex()))
