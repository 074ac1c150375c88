"""Tokenising documents in batches, and marking the tokens that the loss covers."""

import enum
import functools
import hashlib
import itertools
import json
import operator
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from truestep.errors import InputError
from truestep.recipes.common.holdout import digest
from truestep.recipes.language_model.chats import Chats, Parts
from truestep.recipes.language_model.documents import WORD_BOUNDARY, Chat, Completion, Pair, Text
from truestep.recipes.language_model.template import Template

USUAL_MAX_LENGTH = 2048
_CHARACTERS_AT_ONCE = 1 << 17
_BATCHES_AHEAD = 2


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
        parts: Lists of token ids that alternate: unlearnt first, and learnt last.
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

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer, the template and all else that decides the rows."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
        facts = [tokenizer.chat_template, tokenizer.special_tokens_map, self._start]
        facts += [getattr(tokenizer, "split_special_tokens", False), self._vocabulary, self._reach]
        facts += [sorted(self._inline), self._known, self._template.day]
        return hashlib.sha256((rules + json.dumps(facts, sort_keys=True)).encode()).hexdigest()

    def encode(self, documents: Iterable[Text | Completion | Chat | Pair]) -> Iterator[Row]:
        """Yield the rows of `documents` in order. Only a few batches of them are held at a time.

        A fast tokenizer releases the GIL. So it runs in threads while later batches are rendered.
        """
        with ThreadPoolExecutor(_BATCHES_AHEAD) as threads:
            started: deque[Iterator[Row]] = deque()
            for batch in self._batches(documents):
                started.append(self._start_rows(batch, threads))
                if len(started) > _BATCHES_AHEAD:
                    yield from started.popleft()
            yield from itertools.chain(*started)

    def encode_prompt(self, origin: str, prompt: str | Chat) -> list[int]:
        if isinstance(prompt, Chat):
            [tokens] = self._tokenize([self._chats.prompt(prompt)])
        else:
            [tokens] = self._tokenize([prompt])
            tokens = self._missing_start(tokens) + tokens
        self._check_known(origin, tokens)
        return tokens

    def _batches(
        self, documents: Iterable[Text | Completion | Chat | Pair]
    ) -> Iterator[list[_Rendered]]:
        batch: list[_Rendered] = []
        characters = 0
        for document in documents:
            for rendered in self._render(document):
                batch.append(rendered)
                characters += sum(map(len, rendered.parts))
                if characters >= _CHARACTERS_AT_ONCE:
                    yield batch
                    batch, characters = [], 0
        yield batch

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

    def _start_rows(self, batch: Sequence[_Rendered], threads: Executor) -> Iterator[Row]:
        """Have `threads` tokenise the batch, and return an iterator that waits for its rows."""
        # Chats often begin alike, with a system message or tools. That is tokenised only once.
        firsts = [each.parts[0] for each in batch if isinstance(each.document, Chat)]
        found = self._last_mark.match(commonprefix(firsts))  # noqa: RUF071
        shared = found[0] if found else ""
        end_of_shared = self._last_word(shared)
        words, texts = [""], [shared]
        for document, _, _, parts, _ in batch:
            if isinstance(document, Text):
                words.append(self._last_word(document.before))
                texts.append(document.text)
            elif isinstance(document, Chat):
                words += end_of_shared, *map(self._last_word, parts[:-1])
                texts += parts[0][len(shared) :], *parts[1:]
            else:
                words += "", self._last_word(parts[0])
                texts += parts
        return self._rows(batch, threads.submit(self._tokenize_after, words, texts))

    def _rows(self, batch: Sequence[_Rendered], work: Future[list[list[int]]]) -> Iterator[Row]:
        """Yield the rows of a batch, given the tokens of its chats' shared start and its parts."""
        encoded, end = work.result(), 1
        every_token = itertools.chain(self._start, self._end, *encoded)
        has_unknown = max(every_token, default=0) >= self._vocabulary
        for document, name, kind, rendered, prompt_name in batch:
            is_text = isinstance(document, Text)
            start, end = end, end + len(rendered) - is_text
            parts = [[], encoded[start]] if is_text else encoded[start:end]
            if isinstance(document, Chat):  # A chat template adds the special tokens itself.
                parts[0] = encoded[0] + parts[0]
                for answer in parts[1::2]:
                    if answer and answer[-1] in self._marks:
                        self.stops.add(answer[-1])
            else:
                if self._start and kind != Kind.MORE_TEXT:
                    parts[0] = self._missing_start(parts[0] + parts[1]) + parts[0]
                is_last = document.is_last if isinstance(document, Text) else True
                if is_last and parts[1][-1:] != self._end:
                    parts[1] += self._end
            if has_unknown:
                for tokens in parts:
                    self._check_known(document.origin, tokens)
            yield Row(document.origin, name, kind, parts, prompt_name)

    def _tokenize_after(self, words: list[str], texts: list[str]) -> list[list[int]]:
        """Return the token ids that each text adds, given the last word before each text.

        A text is tokenised together with its word, if that leaves the word's tokens unchanged.
        Otherwise a token would span the boundary, and the text is tokenised alone. Either way, a
        prompt has the same tokens in training as in generation.
        """
        distinct = list(dict.fromkeys(words))
        joined = self._tokenize([*map(operator.add, words, texts), *distinct])
        tokens_of = dict(zip(distinct, joined[len(texts) :], strict=True))
        del joined[len(texts) :]
        merged = []
        for index, (word, tokens) in enumerate(zip(words, joined, strict=True)):
            known = tokens_of[word]
            if tokens[: len(known)] == known:
                del tokens[: len(known)]
            else:
                merged.append(index)
        alone = self._tokenize([texts[index] for index in merged])
        for index, tokens in zip(merged, alone, strict=True):
            joined[index] = tokens
        return joined

    def _last_word(self, text: str) -> str:
        """Return the end of `text`, from its last word boundary or special token."""
        found = self._last_boundary.match(text)
        return text[found.end() :] if found else text

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):  # It skips the offsets.
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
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
