"""How the language-model runs of format 1 turned files into tokens.

Such a run resumes on these tokens, and finds its holdout by these names. Its data has passed that
release's checks, so none is repeated here.
"""

import gzip
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

from truestep.errors import InputError

_TEXT, _JSON = (".txt", ".md"), (".jsonl", ".ndjson", ".json")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b", re.IGNORECASE)
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class TextRule:
    """The files, splits and examples of a language-model run of format 1.

    Args:
        max_length: The run's key `max_length`, on which the names of a text's examples depend.
    """

    def __init__(self, max_length: int | None) -> None:
        self.max_length = max_length

    def files(self, root: Path) -> list[Path]:
        """Return `[root]` for a file, or the data files in and below a folder."""
        if not root.is_dir():
            return [root]
        return [
            file
            for file in sorted(root.rglob("*"))
            if _suffix(file) in _TEXT + _JSON
            and not (file.is_dir() or _NOT_DATA.match(file.name))
            and not any(p.startswith((".", "__MACOSX")) for p in file.relative_to(root).parts)
        ]

    def splits(self, root: Path) -> dict[str, list[Path]]:
        """Group the data files by the split that the first such word in their path names."""
        splits: dict[str, list[Path]] = {}
        for file in self.files(root):
            words = re.findall("[a-z]+", file.relative_to(root).as_posix().lower())
            split = next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), "")
            splits.setdefault(split, []).append(file)
        if "" in splits or not splits:
            splits.setdefault("train", splits.pop("", []))
        return splits

    def examples(
        self, path: Path, tokenizer: Any, max_length: int, as_chat: bool
    ) -> Iterator[tuple[str, str, list[list[int]]]]:
        """Yield each example's origin, name, and token ids as unlearnt and learnt parts."""

        def tokens(text: str) -> list[int]:
            return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

        def tokenised(parts: list[str]) -> list[list[int]]:
            found = [tokens(parts[0])]
            for before, part in itertools.pairwise(parts):
                known, joined = tokens(before), tokens(before + part)
                found.append(
                    joined[len(known) :] if joined[: len(known)] == known else tokens(part)
                )
            return found

        first = tokens("a")[:1]
        start = list(itertools.takewhile(lambda t: t not in first, tokenizer("a")["input_ids"]))
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        origin = str(path)
        try:
            for origin, document in _documents(path, as_chat):
                if len(document) == 3:
                    for parts in _chat_parts(tokenizer, *document):
                        yield origin, _digest(repr(document)), tokenised(parts)
                    continue
                given, learnt = tokenised(["", *document][-2:])
                given = given if (given + learnt)[: len(start)] == start else start + given
                learnt += end if learnt[-1:] != end else []
                if len(document) == 2:
                    yield origin, _digest(repr(document)), [given, learnt]
                    continue
                whole = given + learnt
                for at in range(0, len(whole) - 1, max_length - 1):
                    window, unlearnt = whole[at : at + max_length], max(len(given) - at, 0)
                    name = _digest("".join(t.to_bytes(4, "little").hex() for t in window))
                    yield origin, name, [window[:unlearnt], window[unlearnt:]]
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{origin}: it or the next line can't be read ({error!r:.100}). This run began "
                "under a release that read only text, and JSON Lines of 'text', 'messages', or "
                "'prompt' and 'completion'."
            ) from None


def _documents(path: Path, as_chat: bool) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield each origin with (text,), (prompt, completion) or (messages, answers, tools)."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        if _suffix(path) in _TEXT:
            if text := file.read().lstrip("\n").rstrip():
                yield str(path), (text,)
            return
        for number, line in enumerate(file, 1):
            line = line.removeprefix("\ufeff").strip()
            if line and (document := _document(_without_nulls(json.loads(line)), as_chat)):
                yield f"{path}:{number}", document


def _document(row: dict[str, Any], as_chat: bool) -> tuple[Any, ...] | None:
    is_completion = row.keys() >= {"prompt", "completion"}
    if "messages" in row or (is_completion and isinstance(row["prompt"], list)):
        given = [] if "messages" in row else row["prompt"]
        messages = list(map(_message, given + (row.get("messages") or row["completion"])))
        answers = [
            index
            for index, each in enumerate(messages)
            if index >= max(len(given), 1)
            and each["role"] == "assistant"
            and each.get("weight") != 0
        ]
        learns = any(
            messages[i]["content"].strip() or messages[i].get("tool_calls") for i in answers
        )
        return (messages, answers, row.get("tools") or None) if learns else None
    texts = (row["prompt"], row["completion"]) if is_completion else (row["text"],)
    if not texts[-1].strip():
        return None
    turns = zip(("user", "assistant"), texts, strict=False)
    chat = [{"role": role, "content": text} for role, text in turns], [1], None
    return chat if as_chat and is_completion else texts


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = _without_nulls(given)
    if isinstance(message.setdefault("content", ""), list):
        message["content"] = "".join(part["text"] for part in message["content"])
    return message


def _chat_parts(
    tokenizer: Any, messages: list[Any], answers: list[int], tools: Any
) -> list[list[str]]:
    """Return a chat's texts, each cut into prompts and answers by turns."""
    texts: list[list[str]] = []
    for index in answers:
        asked, whole = (
            tokenizer.apply_chat_template(
                messages[:count], tools=tools, add_generation_prompt=count == index, tokenize=False
            )
            for count in (index, index + 1)
        )
        prompt = commonprefix([asked, whole])  # noqa: RUF071
        answer = whole[len(prompt) :]
        if answer.rstrip().endswith(tuple(tokenizer.all_special_tokens)):
            answer = answer.rstrip()
        if texts and prompt.startswith(earlier := "".join(texts[-1])):
            texts[-1] += [prompt[len(earlier) :], answer]
        else:
            texts.append([prompt, answer])
    return texts


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value is not None}


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
