"""Reading documents from text files, and from JSON Lines of texts, completions or chats."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.text import read_lines, some

logger = logging.getLogger("truestep")

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".txt", ".md")
ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


class Text(NamedTuple):
    """A document in which the loss covers every token. `origin` is its file and line."""

    origin: str
    text: str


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


Document = Text | Completion | Chat


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case, with the dot and ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_documents(path: Path, *, as_chat: bool) -> list[Document]:
    """Return a file's non-empty documents: one for a text file, or one per JSON line.

    With `as_chat`, each prompt and completion becomes a user's and an assistant's message.
    """
    if suffix_of(path) not in SUFFIXES:
        raise InputError(f"{path}: the name must end in {', '.join(SUFFIXES)}, or that and .gz.")
    documents: list[Document]
    if suffix_of(path) in JSON_SUFFIXES:
        documents = [_document(origin, row) for origin, row in _json_lines(path)]
    else:
        text = "\n".join(read_lines(path, tidied=False))
        documents = [Text(str(path), text.lstrip("\n").rstrip())]
    if empty := [document for document in documents if _is_empty(document)]:
        message = "Left out %d of %d documents that have no text to learn. The first is %s."
        logger.warning(message, len(empty), len(documents), empty[0].origin)
    return [_as_chat(d) if as_chat else d for d in documents if not _is_empty(d)]


def read_prompts(path: Path) -> list[tuple[str, str | Chat]]:
    """Return ("file:line", prompt) for each line. An answer in a JSON line is dropped."""
    if suffix_of(path) not in JSON_SUFFIXES:
        lines = enumerate(read_lines(path, tidied=False), 1)
        return [(f"{path}:{number}", line) for number, line in lines]
    return [(origin, _prompt(origin, row)) for origin, row in _json_lines(path)]


def _json_lines(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Return ("file:line", object) for each non-blank line, without the keys that are null."""
    rows: list[tuple[str, dict[str, Any]]] = []
    for number, line in enumerate(read_lines(path, tidied=False), 1):
        # Concatenated files have a byte-order mark wherever one of them began.
        origin, line = f"{path}:{number}", line.removeprefix("\ufeff")
        if not line.strip():
            continue
        if not rows and line.lstrip().startswith("["):
            raise InputError(f"{origin}: this is a JSON array. Write one object on each line.")
        try:
            row = json.loads(line)
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeError:
            raise InputError(f"{origin}: a \\u escape is half of a character. Remove it.") from None
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, column {error.colno}"
            raise InputError(f"{origin}: each line must be one JSON object ({cause}).") from None
        except (ValueError, RecursionError):
            raise InputError(f"{origin}: it nests too deeply, or a number is too long.") from None
        if not isinstance(row, dict):
            raise InputError(f"{origin}: each line must be one JSON object, not {_shown(row)}.")
        rows.append((origin, _without_nulls(row)))
    return rows


def _document(origin: str, row: dict[str, Any]) -> Document:
    if "messages" in row:
        return _chat(origin, [], _messages(origin, row, "messages"), row)
    if row.keys() >= {"prompt", "completion"}:
        if isinstance(row["prompt"], list):
            prompt, completion = (_messages(origin, row, key) for key in ("prompt", "completion"))
            return _chat(origin, prompt, completion, row)
        return Completion(origin, _text(origin, row, "prompt"), _text(origin, row, "completion"))
    if "text" in row:
        return Text(origin, _text(origin, row, "text"))
    raise _lacks(origin, row, "'text', or 'prompt' and 'completion', or 'messages'")


def _prompt(origin: str, row: dict[str, Any]) -> str | Chat:
    key = next((key for key in ("messages", "prompt", "text") if key in row), None)
    if key is None:
        raise _lacks(origin, row, "'prompt', 'text' or 'messages'")
    if key != "messages" and not isinstance(row[key], list):
        return _text(origin, row, key)
    messages = _messages(origin, row, key)
    if messages[-1]["role"] == "assistant":
        messages.pop()
    return Chat(origin, messages, [], _tools(origin, row))


def _chat(origin: str, given: list[Message], learnt: list[Message], row: dict[str, Any]) -> Chat:
    """Join `given` and `learnt` into a chat that trains on the assistant's messages in `learnt`.

    A message with `"weight": 0` is not trained on.
    """
    answers = [
        index
        for index, message in enumerate(learnt, len(given))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        raise InputError(f"{origin}: the chat has no message of the assistant's to learn.")
    if answers == [0]:
        raise InputError(f"{origin}: the assistant's only message answers nothing. Add a user's.")
    return Chat(origin, given + learnt, [index for index in answers if index], _tools(origin, row))


def _messages(origin: str, row: dict[str, Any], key: str) -> list[Message]:
    messages = row[key]
    if not (isinstance(messages, list) and messages):
        raise InputError(f"{origin}: {key!r} must be a list of messages, not {_shown(messages)}.")
    return [_message(f"{origin}: message {n}", each) for n, each in enumerate(messages, 1)]


def _message(origin: str, message: Any) -> Message:
    """Validate one chat message, and return it with its content as a single string."""
    if not isinstance(message, dict):
        raise InputError(f"{origin}: it must be an object, not {_shown(message)}.")
    message = _without_nulls(message)
    if "tool_calls" in message:
        message.setdefault("content", "")
    if not message.keys() >= {"role", "content"}:
        raise _lacks(origin, message, "'role' and 'content'")
    if (role := _text(origin, message, "role")) not in ROLES:
        raise InputError(
            f"{origin}: unknown role {role!r:.60}.{did_you_mean(role.lower(), ROLES, most=1)} "
            f"The roles are {', '.join(ROLES)}."
        )
    parts = message["content"]
    if isinstance(parts, list) and all(isinstance(p, dict) and p.get("text") for p in parts):
        message["content"] = "".join(_text(origin, part, "text") for part in parts)
    _text(origin, message, "content")
    return message


def _tools(origin: str, row: dict[str, Any]) -> list[Any] | None:
    if not isinstance(tools := row.get("tools", []), list):
        raise InputError(f"{origin}: 'tools' must be a list, not {_shown(tools)}.")
    return tools or None


def _text(origin: str, row: dict[str, Any], key: str) -> str:
    if not isinstance(row[key], str):
        raise InputError(f"{origin}: {key!r} must be text, not {_shown(row[key])}.")
    return row[key]


def _is_empty(document: Document) -> bool:
    if isinstance(document, Chat):
        answers = [document.messages[index] for index in document.answers]
        return not any(each["content"].strip() or each.get("tool_calls") for each in answers)
    return not (document.text if isinstance(document, Text) else document.completion).strip()


def _as_chat(document: Document) -> Document:
    if not isinstance(document, Completion):
        return document
    turns = {"user": document.prompt, "assistant": document.completion}
    return Chat(document.origin, [{"role": r, "content": text} for r, text in turns.items()], [1])


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value is not None}


def _lacks(origin: str, row: dict[str, Any], wanted: str) -> InputError:
    """Return the error for a JSON object that does not have the `wanted` keys."""
    found = some([key[:40] for key in row]) or "no value"
    return InputError(f"{origin}: it needs {wanted}, but has {found}.")


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:60]
