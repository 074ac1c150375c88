"""Making documents of records, in the forms that data sets for fine-tuning have."""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from truestep.errors import InputError
from truestep.recipes.common.text import read_lines
from truestep.recipes.language_model.messages import (
    Message,
    flag_of,
    lacks,
    read_message,
    read_messages,
    read_tools,
    text_of,
    without_nulls,
)
from truestep.recipes.language_model.records import (
    RECORD_SUFFIXES,
    TEXT_SUFFIXES,
    Record,
    parse_json,
    read_blocks,
    read_records,
    shown,
    suffix_of,
)
from truestep.recipes.language_model.settings import ColumnSettings

SPAN_CHARACTERS = 1000
WORD_BOUNDARY = r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)|(?<=\w)(?=[\u3002\uff0c])"
"""Matches where tokenizers end a token: before a space or a Chinese stop, or after a line."""

FORMS = (
    ("chosen", "rejected"),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
"""The fields that identify each form of record, in the order in which the forms are tried."""

_PROMPT_FORMS = (("messages",), ("conversations",), ("prompt",), ("instruction",), ("text",))
_HEADINGS = {*ColumnSettings.model_fields, "conversations"}
_OTHER_PROMPT_COLUMNS = ("question", "query", "input", "context", "system", "history")
_PARTS_OF_A_CHAT = ("system", "history", "tools", "functions")
_MEDIA = ("images", "videos", "audios")
_BOUNDARY, _WORD_END = re.compile(WORD_BOUNDARY), re.compile(r"(?s).*\S(?=\s)")
_BEFORE_SPACE = re.compile(r"(?<=\S) \S")
_LIST_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')


class Text(NamedTuple):
    """A span of a document in which the loss covers every token.

    Attributes:
        origin: The file, and the record's line or number.
        text: About `SPAN_CHARACTERS` characters of the document.
        before: The preceding span, which is empty at the document's start.
        is_last: Whether the document ends here.
    """

    origin: str
    text: str
    before: str = ""
    is_last: bool = True


class Completion(NamedTuple):
    """A prompt and its continuation. The loss covers only the continuation."""

    origin: str
    prompt: str
    completion: str


class Chat(NamedTuple):
    """A conversation. The loss covers only the messages whose indices are in `answers`."""

    origin: str
    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None


class Pair(NamedTuple):
    """A better and a worse answer to the same prompt."""

    origin: str
    chosen: Completion | Chat
    rejected: Completion | Chat


class LeftOut(NamedTuple):
    """A document with nothing to learn. `reason` continues the words "documents that"."""

    origin: str
    reason: str = "have no text to learn"


Document = Text | Completion | Chat | Pair | LeftOut
_MARKED = "are marked as not to be learnt"


class Reader:
    """A reader of the documents in files.

    Args:
        columns: For each field that has another name in the data, that name, or False to ignore it.
        as_chat: Whether a prompt and its completion become a user's and an assistant's message.

    Attributes:
        columns_found: The fields in `columns` whose column some record has had.
    """

    def __init__(self, columns: Mapping[str, str | bool] = {}, *, as_chat: bool = False) -> None:
        self.columns, self.as_chat = dict(columns), as_chat
        self.columns_found: set[str] = set()
        self._headings = _HEADINGS | {str(name).lower() for name in columns.values() if name}
        self._forms = sorted(FORMS, key=lambda form: not any(map(columns.get, form)))

    def documents(self, file: Path) -> Iterator[Document]:
        """Yield a file's documents in order, with a long text as several spans."""
        if suffix_of(file) in TEXT_SUFFIXES:
            yield from _spans(str(file), _without_blank_ends(read_blocks(file)))
            return
        for origin, record in read_records(file, self._headings):
            record = self._renamed(record)
            form = _form(record, self._forms)
            if form is None:
                wanted = "'messages', 'prompt' and 'completion', 'text', or another known form"
                repair = (
                    "Name the columns to use, as in columns.prompt=NAME columns.completion=NAME, "
                    "or leave the file out with ignore_files."
                )
                raise lacks(origin, record, wanted, repair)
            if "train" in record and not flag_of(origin, record, "train"):
                yield LeftOut(origin, _MARKED)
            elif form == "text":
                yield from _spans(origin, [text_of(origin, record, "text")])
            else:
                yield self._answered(origin, record, form)

    def prompts(self, path: Path) -> list[tuple[str, str | Chat]]:
        """Return (origin, prompt) for each line or record. A record's last answer is dropped."""
        if suffix_of(path) not in RECORD_SUFFIXES:
            lines = enumerate(read_lines(path, tidied=False), 1)
            return [(f"{path}:{number}", line) for number, line in lines]
        records = read_records(path, self._headings)
        return [(origin, self._prompt(origin, self._renamed(row))) for origin, row in records]

    def _renamed(self, record: Record) -> Record:
        """Return the record's values that are not null, under the names of their fields."""
        record = without_nulls(record)
        if not self.columns:
            return record
        columns = {name.lower(): name for name in record} | {name: name for name in record}
        found = {
            field: column
            for field, name in self.columns.items()
            if isinstance(name, str) and (column := columns.get(name) or columns.get(name.lower()))
        }
        self.columns_found.update(found)
        unused = {*found.values(), *(field for field, name in self.columns.items() if not name)}
        others = {name: value for name, value in record.items() if name not in unused}
        return others | {field: record[column] for field, column in found.items()}

    def _answered(self, origin: str, record: Record, form: str) -> Document:
        """Return the document of a record that has a prompt and an answer, or two answers."""
        if media := next(filter(record.get, _MEDIA), None):
            raise InputError(f"{origin}: it has {media}, but this recipe learns only from text.")
        if form == "chosen":
            return self._pair(origin, record)
        document: Completion | Chat
        if form in ("messages", "conversations"):
            document = _chat(origin, [], read_messages(origin, record, form), record)
        elif form == "instruction":
            answer = _answer(origin, record, "output")
            document = _chat(origin, [], _instruction(origin, record) + answer, record)
        else:
            document = self._completed(origin, record, "completion")
        if _is_bad_answer(origin, record) or (isinstance(document, Chat) and not document.answers):
            return LeftOut(origin, _MARKED)
        return LeftOut(origin) if _is_empty(document) else document

    def _completed(self, origin: str, record: Record, key: str) -> Completion | Chat:
        """Return the record's "prompt" with the answer under `key`."""
        if self.as_chat or _is_messages(record[key]) or _asks_in_a_chat(record):
            return _chat(origin, _asked(origin, record), _answer(origin, record, key), record)
        return Completion(origin, text_of(origin, record, "prompt"), text_of(origin, record, key))

    def _pair(self, origin: str, record: Record) -> Pair | LeftOut:
        keys = "chosen", "rejected"
        first, second = answers = [_answer(origin, record, key) for key in keys]
        if first == second:
            return LeftOut(origin, "have the same answer twice")
        sides: list[Completion | Chat]
        if first[0]["role"] != "assistant":  # Each side repeats the prompt, or a part of it.
            same = map(operator.eq, first[:-1], second[:-1])
            shared = first[: sum(itertools.takewhile(bool, same))]
            given = _asked(origin, record) if _is_messages(record.get("prompt")) else []
            given = ([] if given[:1] == first[:1] else given) + shared
            if not given:
                raise InputError(f"{origin}: 'chosen' and 'rejected' must begin with one prompt.")
            sides = [_chat(origin, given, answer[len(shared) :], record) for answer in answers]
        elif form := _form(record, _PROMPT_FORMS[:4]):
            if form == "prompt":
                sides = [self._completed(origin, record, key) for key in keys]
            else:
                given = _context(origin, record, form)
                sides = [_chat(origin, given, answer, record) for answer in answers]
        else:
            sides = _with_shared_start(origin, record)
        if any(isinstance(side, Chat) and not side.answers for side in sides):
            return LeftOut(origin, _MARKED)
        return LeftOut(origin) if all(map(_is_empty, sides)) else Pair(origin, *sides)

    def _prompt(self, origin: str, record: Record) -> str | Chat:
        forms = sorted(_PROMPT_FORMS, key=lambda form: not self.columns.get(form[0]))
        form = _form(record, forms)
        if form is None and _is_messages(record.get("chosen")):
            form = "chosen"
        if form is None:
            wanted = "'prompt', 'messages', 'instruction' or 'text'"
            raise lacks(origin, record, wanted, "Name its column with --set columns.prompt=NAME.")
        if form == "text" or (form == "prompt" and not _asks_in_a_chat(record)):
            return text_of(origin, record, form)
        messages = _context(origin, record, form)
        return Chat(
            origin, _system(origin, record, messages) + messages, [], read_tools(origin, record)
        )


def _form(record: Record, forms: Iterable[tuple[str, ...]]) -> str | None:
    """Return the first field of the record's form, or None if it has none of `forms`.

    A form that is filled in wins, since a table has empty cells for the forms of its other rows.
    """
    fitting = None
    for form in forms:
        if form[0] in record and form[-1] in record:
            if record[form[0]] != "" or record[form[-1]] != "":
                return form[0]
            fitting = fitting or form[0]
    return fitting


def _is_messages(value: Any) -> bool:
    if isinstance(value, str):
        return "[" in value and bool(_LIST_OF_OBJECTS.match(value))
    return isinstance(value, list | dict)


def _asks_in_a_chat(record: Record) -> bool:
    """Return whether the record's "prompt" is messages, or comes with other parts of a chat.

    An empty part counts too, so that a record without a system message is read as its neighbours.
    """
    return _is_messages(record["prompt"]) or not record.keys().isdisjoint(_PARTS_OF_A_CHAT)


def _asked(origin: str, record: Record) -> list[Message]:
    """Return the record's "prompt" as messages. A text follows the record's "history"."""
    if _is_messages(record["prompt"]):
        return read_messages(origin, record, "prompt")
    question = text_of(origin, record, "prompt")
    return [*_history(origin, record), {"role": "user", "content": question}]


def _answer(origin: str, record: Record, key: str) -> list[Message]:
    """Return the text, message or messages under `key` as messages."""
    if isinstance(record[key], dict):
        return [read_message(f"{origin}: {key!r}", record[key])]
    if _is_messages(record[key]):
        return read_messages(origin, record, key)
    return [{"role": "assistant", "content": text_of(origin, record, key)}]


def _context(origin: str, record: Record, form: str) -> list[Message]:
    """Return the messages of a record of this `form`, without an answer at their end."""
    if form == "instruction":
        return _instruction(origin, record)
    messages = _asked(origin, record) if form == "prompt" else read_messages(origin, record, form)
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _instruction(origin: str, record: Record) -> list[Message]:
    """Return the messages of Alpaca's form: its history, and then the instruction and input."""
    texts = [text_of(origin, record, key) for key in ("instruction", "input") if key in record]
    question = "\n\n".join(filter(str.strip, texts))
    return [*_history(origin, record), {"role": "user", "content": question}]


def _history(origin: str, record: Record) -> list[Message]:
    """Return the record's "history" of questions and answers as messages."""
    history = record.get("history") or []
    wanted = "'history' must be a list of [question, answer], unless columns.history=false"
    if isinstance(history, str):
        history = parse_json(origin, history, wanted)
    if not isinstance(history, list) or not all(
        isinstance(turn, list) and list(map(type, turn)) == [str, str] for turn in history
    ):
        raise InputError(f"{origin}: {wanted}, not {shown(history)}.")
    return [
        {"role": role, "content": content}
        for turn in history
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def _system(origin: str, record: Record, messages: list[Message]) -> list[Message]:
    """Return the record's "system" as a message, unless `messages` begin with the same."""
    if not record.get("system"):
        return []
    system = [{"role": "system", "content": text_of(origin, record, "system")}]
    return [] if messages[:1] == system else system


def _chat(origin: str, given: list[Message], learnt: list[Message], record: Record) -> Chat:
    """Join `given` and `learnt` into a chat that trains on the assistant's messages in `learnt`."""
    given = _system(origin, record, given or learnt) + given
    own = [i for i, message in enumerate(learnt, len(given)) if message["role"] == "assistant"]
    if not own:
        raise InputError(f"{origin}: the chat has no message of the assistant's to learn.")
    if own == [0]:
        raise InputError(f"{origin}: the assistant's only message answers nothing. Add a user's.")
    messages = given + learnt
    answers = [index for index in own if index and "weight" not in messages[index]]
    return Chat(origin, messages, answers, read_tools(origin, record))


def _with_shared_start(origin: str, record: Record) -> list[Completion | Chat]:
    """Return the sides of a pair of texts whose prompt is the words with which both begin."""
    texts = [record["chosen"], record["rejected"]]
    # Two answers may begin alike by chance, while the prompt is in a column of another name.
    is_alone = not any(map(record.get, _OTHER_PROMPT_COLUMNS))
    are_texts = all(isinstance(text, str) for text in texts)
    prompt = _WORD_END.match(commonprefix(texts)) if is_alone and are_texts else None  # noqa: RUF071
    if prompt is None:
        repair = "Name its column with columns.prompt=NAME."
        raise lacks(origin, record, "a 'prompt', or two texts that begin with it", repair)
    return [Completion(origin, prompt[0], text[prompt.end() :]) for text in texts]


def _is_bad_answer(origin: str, record: Record) -> bool:
    """Return whether the record's label is false, which marks a bad answer in data for KTO."""
    if "kto_tag" in record and not flag_of(origin, record, "kto_tag"):
        return True
    if "label" not in record:
        return False
    label = str(record["label"]).strip().lower()
    if label in ("0", "0.0", "no", "bad"):
        raise InputError(
            f"{origin}: 'label' is {label}, which may mark a bad answer or name a class. Write "
            "false for a bad answer, or ignore the labels with columns.label=false."
        )
    return label == "false"


def _is_empty(document: Completion | Chat) -> bool:
    if isinstance(document, Completion):
        return not document.completion.strip()
    answers = (document.messages[index] for index in document.answers)
    return not any(each["content"].strip() or "tool_calls" in each for each in answers)


def _without_blank_ends(blocks: Iterable[str]) -> Iterator[str]:
    """Yield a text without the empty lines at its start and the white space at its end."""
    blank: list[str] = []
    has_begun = False
    for block in blocks:
        block = block if has_begun else block.lstrip("\n")
        has_begun = has_begun or bool(block)
        if filled := block.rstrip():
            yield "".join(blank) + filled
            blank.clear()
        blank.append(block[len(filled) :])


def _spans(origin: str, blocks: Iterable[str]) -> Iterator[Text | LeftOut]:
    """Cut a document into spans, which are tokenised apart and may be held out for validation.

    A span ends at the first space after `SPAN_CHARACTERS`, where every tokenizer ends a token. If
    there is none, it ends at another word boundary, or else at four times that length.
    """
    longest, rest, before = 4 * SPAN_CHARACTERS, "", ""

    def cut(text: str, least_left: int) -> Iterator[Text]:
        nonlocal rest, before
        start = 0
        while len(text) - start > least_left:
            window = text, start + SPAN_CHARACTERS, start + longest
            found = _BEFORE_SPACE.search(*window) or _BOUNDARY.search(*window)
            end = found.start() if found else start + longest
            if end >= len(text):
                break
            yield Text(origin, text[start:end], before, is_last=False)
            start, before = end, text[start:end]
        rest = text[start:]

    for block in blocks:
        yield from cut(rest + block, longest)
    if not (before or rest.strip()):
        yield LeftOut(origin)
        return
    yield from cut(rest, 3 * SPAN_CHARACTERS // 2)
    yield Text(origin, rest, before)
