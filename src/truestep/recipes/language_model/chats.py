"""Finding the assistant's answers in a chat's text, and ending each with a token that stops it."""

import bisect
import itertools
import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from os.path import commonprefix
from typing import NamedTuple

from truestep.errors import InputError
from truestep.recipes.language_model.documents import Chat
from truestep.recipes.language_model.inlining import REASONING_KEYS, SYSTEM_ROLES
from truestep.recipes.language_model.messages import Message
from truestep.recipes.language_model.template import PROBE, PROBE_CALL, Template

logger = logging.getLogger("truestep")

Parts = list[str]
"""A text cut into pieces that alternate between prompt and answer, starting with a prompt."""

_HEADER_CHARACTERS = 16
_QUESTION, _ANSWER = f"{PROBE}q", f"{PROBE}a"
_TURN: list[Message] = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
]


class _Frame(NamedTuple):
    """What a template writes around an answer.

    Attributes:
        header: The end of the prompt, after the user's message.
        lead: The start of the answer, before the message's content.
        tail: The text after the content, when the answer is the chat's last message.
        ending: The text that is learnt in place of `tail`. Its last token stops generation.
        ending_of_call: The same for an answer that calls a tool.
        is_stable: Whether the text up to an answer's end stays the same once more follows.
    """

    header: str
    lead: str
    tail: str
    ending: str
    ending_of_call: str
    is_stable: bool = False


class Chats:
    """A converter of chats to the texts to train on.

    Args:
        template: The model's chat template.
        marks: The tokenizer's added tokens, which are those that may end a turn.
        end_of_text: The tokenizer's end-of-text token, or "" if it has none.
        known_stops: The only tokens that the model can learn to stop with. Empty: any token.
        is_too_long: Given a prompt, returns whether it leaves no room for an answer.
    """

    def __init__(
        self,
        template: Template,
        marks: Collection[str],
        end_of_text: str,
        known_stops: Collection[str],
        is_too_long: Callable[[str], bool],
    ) -> None:
        self._template, self._end_of_text, self._is_too_long = template, end_of_text, is_too_long
        self._marks = tuple(sorted(marks, key=len, reverse=True))
        self._known_stops = tuple(known_stops)
        self._frames: dict[tuple[str, bool], _Frame] = {}
        self._marks_around: dict[tuple[object, ...], tuple[str, list[str]]] = {}

    def prompt(self, chat: Chat) -> str:
        """Render `chat` as the prompt from which the assistant's next answer is generated."""
        chat = self._template.prepared(chat)
        return self._template.render(chat, chat.messages, asks=True)

    def texts(self, chat: Chat) -> list[Parts]:
        """Render `chat` as texts to train on, each cut into alternating prompts and answers.

        There is usually one text. Some templates rewrite an answer once a later message follows it,
        for example to drop its reasoning. A new text then starts, so that each answer is trained on
        exactly the context that the model would see when generating it.
        """
        chat = self._template.prepared(chat)
        kind = chat.messages[0]["role"], bool(chat.tools)
        if kind not in self._frames:
            self._frames[kind] = self._measure_frame(chat)
        frame = self._frames[kind]
        parts = self._in_one_rendering(chat, frame)
        return [parts] if parts else self._answer_by_answer(chat, frame)

    def _answer_by_answer(self, chat: Chat, frame: _Frame) -> list[Parts]:
        """Return `texts(chat)` by rendering the chat up to each answer, which is quadratic work."""
        texts: list[Parts] = []
        for index in chat.answers:
            prompt, answer = self._last_answer(chat, chat.messages[: index + 1])
            answer = self._ended(answer, chat.messages[index], frame)
            earlier = "".join(texts[-1]) if texts else None
            if earlier is not None and prompt.startswith(earlier):
                texts[-1] += [prompt[len(earlier) :], answer]
            else:
                texts.append([prompt, answer])
            if index != chat.answers[-1] and self._is_too_long(prompt):
                break
        return texts

    def _in_one_rendering(self, chat: Chat, frame: _Frame) -> Parts | None:
        """Render the chat once and find its answers there, or return None if one is not found."""
        messages, learnt, last = chat.messages, set(chat.answers), chat.answers[-1]
        if not (frame.is_stable if len(learnt) > 1 else _is_plain(messages, last)):
            return None
        whole = self._ended(self._template.render(chat, messages), messages[last], frame)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        parts: Parts = []
        cursor = end = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not index:
                # Moving past each message keeps a quotation of a later answer from being found.
                if (found := whole.find(content := message["content"].strip(), cursor)) >= 0:
                    cursor = found + len(content)
            elif index == last or len(learnt) > 1:
                start, answer = -1, ""
                if _is_plain(messages, index):
                    for text in (message["content"], message["content"].strip()):
                        answer = frame.lead + text + frame.ending
                        if (
                            start := _find(whole, frame.header, answer, cursor, index == last)
                        ) >= 0:
                            break
                if start < 0 and (
                    way := self._other_answer(chat, index, users, frame, whole, cursor)
                ):
                    header, answer = way
                    start = _find(whole, header, answer, cursor, index == last)
                if start < end:
                    return None
                cursor = start + len(answer)
                if index in learnt:
                    parts += [whole[end:start], answer]
                    end = cursor
        return parts

    def _other_answer(
        self, chat: Chat, index: int, users: list[int], frame: _Frame, whole: str, cursor: int
    ) -> tuple[str, str] | None:
        """Return (the end of the prompt, the answer) for an answer that is not written as it is.

        The answer is rendered after only the few messages that it needs: the system's, the user's
        last (`users` has their indices), and the last call with its results. Once that has shown
        the marks around an answer in the same situation, it is read off `whole`, after `cursor`.
        """
        messages, asked = chat.messages, bisect.bisect(users, index)
        first = index - 1
        while first and messages[first]["role"] == "tool":
            first -= 1
        message, nearby = messages[index], repr(messages[first : index + 1])
        place = messages[index - 1]["role"], asked == len(users), index == chat.answers[-1]
        situation = frame, place, tuple(message), bool(message["content"])
        is_bare = not ("</think>" in nearby or any(map(message.get, REASONING_KEYS)))
        if is_bare and situation in self._marks_around:
            header, marks = self._marks_around[situation]
            start = _find(whole, header, "", cursor)
            if start >= 0 and not any(mark in nearby for mark in marks):
                end = whole.find(marks[0], start)
                return (header, whole[start:end] + marks[0]) if end >= 0 else None

        needed = {*range(first, index + 1), *users[max(asked - 1, 0) : asked]}
        needed |= {0} if messages[0]["role"] in SYSTEM_ROLES else set()
        try:
            prompt, answer = self._last_answer(chat, [messages[i] for i in sorted(needed)])
        except InputError:
            return None
        answer = self._ended(answer, message, frame)
        if is_bare and situation not in self._marks_around:
            header = commonprefix([prompt[::-1], frame.header[::-1]])[::-1]  # noqa: RUF071
            opening = [mark for mark in self._marks if mark in header]
            closing = [m for m in self._marks if answer.endswith(m) and answer.count(m) == 1][:1]
            if opening and closing and _find(whole, header, answer, cursor) >= 0:
                self._marks_around[situation] = header, closing + opening
        return prompt[-_HEADER_CHARACTERS:], answer

    def _last_answer(self, chat: Chat, messages: list[Message]) -> tuple[str, str]:
        """Return the text of `messages`, cut where the model would begin to write the last."""
        whole = self._template.render(chat, messages)
        asked = self._template.render(chat, messages[:-1], asks=True)
        prompt = commonprefix([asked, whole])  # noqa: RUF071
        if len(prompt) < len(asked):  # The two may part inside a mark, as <think> and </think> do.
            prompt = prompt[: self._start_of_mark(whole, len(prompt))]
        answer = whole[len(prompt) :]
        last_line = messages[-1]["content"].strip().rpartition("\n")[2]
        if last_line.rpartition("</think>")[2].strip() not in answer or _QUESTION in answer:
            raise InputError(
                f"{chat.origin}: the chat template does not write an answer after the messages "
                "before it, so the answer can't be told from the prompt. Set chat_template=FILE."
            )
        return prompt, answer

    def _ended(self, text: str, message: Message, frame: _Frame) -> str:
        """Return a text whose last message is `message`, ended by a token that stops generation."""
        ending = frame.ending_of_call if "tool_calls" in message else frame.ending
        if text.endswith(frame.tail):
            return text.removesuffix(frame.tail) + ending
        return text.rstrip() + ("" if text.rstrip().endswith(self._marks) else ending)

    def _measure_frame(self, chat: Chat) -> _Frame:
        """Render a made-up chat with the system message and tools of `chat`, to find its frame.

        An answer ends with the template's end-of-turn token. If the template has none, it ends with
        the token that opens the next turn, or failing that with the end-of-text token.

        So it does if that token is no known stop. A base model's unused tokens have nearly the same
        output embedding, so while that is frozen, the model would write any of them and go on.
        """
        system = list(itertools.takewhile(lambda m: m["role"] in SYSTEM_ROLES, chat.messages))
        prompt, answer = self._last_answer(chat, system + _TURN)
        lead, _, tail = answer.partition(_ANSWER)
        later = ""
        with suppress(InputError):  # Some templates take only one turn.
            later = "".join(self._last_answer(chat, system + _TURN * 2))
        between = later.partition(_ANSWER)[2]
        # What a template writes only at the very end, such as an end of text, is no part of a turn.
        ending = self._up_to_marks(commonprefix([tail, between])) or self._up_to_marks(tail)  # noqa: RUF071
        ending_of_call = ending
        if not (ending or tail.strip()):
            ending = self._opening_mark(between)
            ending_of_call = self._opening_mark(self._after_call(chat, system, tail)) or ending
        known = self._known_stops
        if ending and known and self._end_of_text and not ending.endswith(known):
            if not self._frames:
                message = "Answers end with %s, since LoRA can't teach the model to write %s."
                logger.info(message, self._end_of_text, ending.strip())
            ending = ending_of_call = ""
        if not (ending := ending or self._end_of_text):
            raise InputError(
                f"{chat.origin}: neither the chat template nor the tokenizer has a token that ends "
                "an answer, so the model could not learn to stop. Set chat_template=FILE."
            )
        is_stable = later.startswith(prompt + lead + _ANSWER + ending)
        header = prompt.rpartition(_QUESTION)[2]
        return _Frame(header, lead, tail, ending, ending_of_call or ending, is_stable)

    def _after_call(self, chat: Chat, system: list[Message], tail: str) -> str:
        """Return the text that follows a tool call when its result comes next, or ""."""
        call = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        result = {"role": "tool", "tool_call_id": PROBE_CALL["id"], "content": _QUESTION}
        with suppress(InputError):
            before = self._template.render(chat, [*system, _TURN[0], call]).removesuffix(tail)
            whole = self._template.render(chat, [*system, _TURN[0], call, result], asks=True)
            return whole[len(before) :] if whole.startswith(before) else ""
        return ""

    def _start_of_mark(self, text: str, position: int) -> int:
        """Return where the mark that spans `position` in `text` starts, or else `position`."""
        starts = (
            text.find(mark, max(position - len(mark) + 1, 0), position + len(mark) - 1)
            for mark in self._marks
        )
        return min((start for start in starts if start >= 0), default=position)

    def _opening_mark(self, text: str) -> str:
        """Return the mark with which `text` begins, with any white space before it, or ""."""
        rest = text.lstrip()
        mark = next((mark for mark in self._marks if rest.startswith(mark)), None)
        return text.removesuffix(rest) + mark if mark else ""

    def _up_to_marks(self, text: str) -> str:
        """Return `text` up to the end of its first run of marks, or "" if it has no mark."""
        marks = "|".join(re.escape(mark) for mark in self._marks if mark in text)
        found = re.search(f"(?:{marks})+", text) if marks else None
        return text[: found.end()] if found else ""


def _find(whole: str, header: str, answer: str, cursor: int, is_last: bool = False) -> int:
    """Return where `answer` follows `header` in `whole`, from `cursor` or at the end, or -1."""
    least = len(whole) - len(answer) if is_last else cursor
    found = whole.find(header + answer, max(least - len(header), 0))
    return found + len(header) if found >= 0 else -1


def _is_plain(messages: list[Message], index: int) -> bool:
    """Return whether the message at `index` is only text, and answers a user."""
    message = messages[index]
    return len(message) - ("weight" in message) == 2 and messages[index - 1]["role"] == "user"
