"""Tokenising documents in batches, and marking the tokens that the loss covers."""

import enum
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from truestep.errors import InputError
from truestep.recipes.common.holdout import digest
from truestep.recipes.language_model.chats import Chats, Parts
from truestep.recipes.language_model.documents import WORD_BOUNDARY, Chat, Completion, Pair, Text
from truestep.recipes.language_model.template import Template

USUAL_MAX_LENGTH = 2048
_CHARACTERS_AT_ONCE = 1 << 20


class Kind(enum.IntEnum):
    """What a row of tokens is. `MORE_TEXT` and `REJECTED` belong with the row before them."""

    TEXT = 0
    MORE_TEXT = 1
    COMPLETION = 2
    CHAT = 3
    CHOSEN = 4
    REJECTED = 5


class Row(NamedTuple):
    """The tokens of a text's span, a completion or a chat, however long.

    Attributes:
        origin: The document's file and line, for messages.
        name: A hash that decides whether the row is held out. A chat's rows share it.
        kind: What the row is.
        parts: Lists of token ids that alternate between unlearnt and learnt, starting unlearnt.
        prompt_name: For a pair, a hash of the prompt. Pairs of one prompt are held out together.
    """

    origin: str
    name: str
    kind: Kind
    parts: list[list[int]]
    prompt_name: str = "0"


class Example(NamedTuple):
    """One training sequence of at most `max_length` tokens, which attend only to each other.

    Attributes:
        tokens: The token ids, as int32.
        is_learnt: For each token, whether the loss covers it. The first token is never covered.
    """

    tokens: np.ndarray
    is_learnt: np.ndarray


class _Rendered(NamedTuple):
    document: Text | Completion | Chat
    name: str
    kind: Kind
    parts: Parts
    prompt_name: str = "0"


class Encoder:
    """A converter of documents to rows of tokens, which tokenises prompts in the same way.

    Args:
        tokenizer: The model's Hugging Face tokenizer.
        max_length: The most tokens in an example.
        vocabulary: The number of tokens that the model has embeddings for.
        inline: The parts of a chat to write into its messages' text.
        known_stops: For a model with a frozen output layer, the ids at which it already stops.
        day: The date that the chat template writes as today's, in ISO format. None: today.

    Attributes:
        stops: The ids of the tokens that have ended an answer in a chat so far.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        vocabulary: int,
        inline: Collection[str] = (),
        known_stops: Collection[int] = (),
        day: str | None = None,
    ) -> None:
        self.tokenizer, self._vocabulary, self._inline = tokenizer, vocabulary, inline
        self.max_length = max_length
        self.stops: set[int] = set()
        # A shorter `max_length` changes no row, so that it needs no other entry in the cache.
        self._reach = max(max_length, USUAL_MAX_LENGTH)
        # This call also turns off any truncation and padding that the tokenizer was saved with.
        marked, plain = tokenizer("a")["input_ids"], self._tokenize(["a"])[0]
        self._start = list(itertools.takewhile(lambda token: token not in plain[:1], marked))
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

        # A mark is a token that is added to the vocabulary whole, such as the end of a turn.
        added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self._marks = {n: token.content for n, token in added.items() if token.content.strip()}
        usual = [m for m in self._marks.values() if m in template or m == tokenizer.eos_token]
        any_mark = "|".join(map(re.escape, usual)) or "(?!)"
        self._last_mark = re.compile(f"(?s).*(?:{any_mark})")
        self._last_boundary = re.compile(f"(?s).*(?={any_mark}|{WORD_BOUNDARY})")
        marks, end_of_text = self._marks.values(), tokenizer.eos_token or ""
        self._known = sorted(self._marks[n] for n in known_stops if n in self._marks)
        self._template = Template(tokenizer, inline, day)
        self._chats = Chats(self._template, marks, end_of_text, self._known, self._is_too_long)

    def fingerprint(self) -> str:
        """Return a hash of the tokenizer, the template and all else that decides the rows."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
        facts = [tokenizer.chat_template, tokenizer.special_tokens_map, self._start]
        facts += [getattr(tokenizer, "split_special_tokens", False), self._vocabulary, self._reach]
        facts += [sorted(self._inline), self._known, self._template.day]
        return hashlib.sha256((rules + json.dumps(facts, sort_keys=True)).encode()).hexdigest()

    def encode(self, documents: Iterable[Text | Completion | Chat | Pair]) -> Iterator[Row]:
        """Yield the rows of `documents` in order. Only a batch of them is held at a time."""
        batch: list[_Rendered] = []
        characters = 0
        for document in documents:
            for rendered in self._render(document):
                batch.append(rendered)
                characters += sum(map(len, rendered.parts))
            if characters >= _CHARACTERS_AT_ONCE:
                yield from self._rows(batch)
                batch, characters = [], 0
        yield from self._rows(batch)

    def encode_prompt(self, origin: str, prompt: str | Chat) -> list[int]:
        if isinstance(prompt, Chat):
            [tokens] = self._tokenize([self._chats.prompt(prompt)])
        else:
            [tokens] = self._tokenize([prompt])
            tokens = self._missing_start(tokens) + tokens
        self._check_known(origin, tokens)
        return tokens

    def _render(self, document: Text | Completion | Chat | Pair) -> list[_Rendered]:
        if isinstance(document, Text):
            kind = Kind.MORE_TEXT if document.before else Kind.TEXT
            return [_Rendered(document, digest(document.text), kind, ["", document.text])]
        if isinstance(document, Pair):
            chosen, rejected = self._render(document.chosen), self._render(document.rejected)
            if len(chosen) + len(rejected) > 2:
                raise InputError(
                    f"{document.origin}: the chat template rewrites earlier answers, so the two "
                    "sides of a pair can differ only in their last message."
                )
            name = digest(chosen[0].name + rejected[0].name)
            side = document.chosen
            asked = side.messages[: side.answers[0]] if isinstance(side, Chat) else side.prompt
            prompt_name = digest(repr(asked))
            return [
                chosen[0]._replace(name=name, kind=Kind.CHOSEN, prompt_name=prompt_name),
                rejected[0]._replace(name=name, kind=Kind.REJECTED, prompt_name=prompt_name),
            ]
        name = digest(repr(document[1:]))
        if isinstance(document, Completion):
            parts = [document.prompt, document.completion]
            return [_Rendered(document, name, Kind.COMPLETION, parts)]
        return [_Rendered(document, name, Kind.CHAT, each) for each in self._chats.texts(document)]

    def _rows(self, batch: Sequence[_Rendered]) -> Iterator[Row]:
        # Chats often begin alike, with a system message or tools. That is tokenised only once.
        firsts = [each.parts[0] for each in batch if isinstance(each.document, Chat)]
        found = self._last_mark.match(commonprefix(firsts))  # noqa: RUF071
        shared = found[0] if found else ""
        [shared_tokens] = self._tokenize([shared])
        texts = []
        for document, _, _, rendered, _ in batch:
            if isinstance(document, Text):
                texts.append((document.before, document.text))
            else:
                start = shared if isinstance(document, Chat) else ""
                texts += [(start, rendered[0][len(start) :]), *itertools.pairwise(rendered)]
        encoded = iter(self._tokenize_after(texts))
        for document, name, kind, rendered, prompt_name in batch:
            is_text = isinstance(document, Text)
            parts = [[], next(encoded)] if is_text else [next(encoded) for _ in rendered]
            if isinstance(document, Chat):  # A chat template adds the special tokens itself.
                parts[0] = shared_tokens + parts[0]
                self.stops.update(p[-1] for p in parts[1::2] if p and p[-1] in self._marks)
            else:
                if kind != Kind.MORE_TEXT:
                    parts[0] = self._missing_start(parts[0] + parts[1]) + parts[0]
                is_last = document.is_last if isinstance(document, Text) else True
                if is_last and parts[1][-1:] != self._end:
                    parts[1] += self._end
            for tokens in parts:
                self._check_known(document.origin, tokens)
            yield Row(document.origin, name, kind, parts, prompt_name)

    def _tokenize_after(self, texts: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Return, for each (preceding text, text), the token ids that the text adds.

        A text is tokenised together with the last word before it, if that leaves the word's tokens
        unchanged. Otherwise a token would span the boundary, and the text is tokenised alone.
        Either way, a prompt has the same tokens in training as in generation.
        """
        words = [self._last_word(before) for before, _ in texts]
        distinct = list(dict.fromkeys(words))
        tokens_of = dict(zip(distinct, self._tokenize(distinct), strict=True))
        joined = self._tokenize([word + text for word, (_, text) in zip(words, texts, strict=True)])
        merged = []
        for index, (word, tokens) in enumerate(zip(words, joined, strict=True)):
            if tokens[: len(tokens_of[word])] == tokens_of[word]:
                del tokens[: len(tokens_of[word])]
            else:
                merged.append(index)
        alone = self._tokenize([texts[index][1] for index in merged])
        for index, tokens in zip(merged, alone, strict=True):
            joined[index] = tokens
        return joined

    def _last_word(self, text: str) -> str:
        """Return the end of `text`, from its last word boundary or special token."""
        found = self._last_boundary.match(text)
        return text[found.end() :] if found else text

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):  # It skips the offsets.
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _is_too_long(self, text: str) -> bool:
        return len(text) >= self._reach and len(self._tokenize([text])[0]) >= self._reach

    def _missing_start(self, tokens: list[int]) -> list[int]:
        """Return the tokenizer's start tokens, such as BOS, unless `tokens` begins with them."""
        return [] if tokens[: len(self._start)] == self._start else self._start

    def _check_known(self, origin: str, tokens: list[int]) -> None:
        if tokens and (highest := max(tokens)) >= self._vocabulary:
            raise InputError(
                f"{origin}: the tokenizer gives the token {highest}, "
                f"{self.tokenizer.convert_ids_to_tokens(highest)!r}, but the model has only "
                f"{self._vocabulary:,}. Remove it, or resize the model's embeddings."
            )
