"""Applying the model's chat template, and checking that it writes all of a chat."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from truestep.errors import InputError
from truestep.recipes.language_model.documents import Chat
from truestep.recipes.language_model.inlining import PARTS, REASONING_KEYS, inlined
from truestep.recipes.language_model.messages import Message

PROBE = "qzprobeqz"
"""A word to put into a chat, in order to find where the template writes it."""

PROBE_CALL = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": "probe", "arguments": {"probe": PROBE}},
}

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Template:
    """A tokenizer's chat template.

    Args:
        tokenizer: The model's Hugging Face tokenizer.
        inline: The parts of a chat to write into its messages' text. See `inlined`.
        day: The date that the template writes as today's, in ISO format. None: today.

    Attributes:
        day: That date, or None if the template writes no date.
    """

    def __init__(
        self, tokenizer: Any, inline: Collection[str] = (), day: str | None = None
    ) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._tokenizer, self._inline = tokenizer, inline
        self._render: Any = render_jinja_template
        self._special = tokenizer.special_tokens_map
        self._known_as_written: set[Any] = set()
        has_date = "strftime_now" in str(tokenizer.chat_template)
        self.day = (day or datetime.date.today().isoformat()) if has_date else None

    def prepared(self, chat: Chat) -> Chat:
        """Return `chat` as the template takes it, or raise if the template would drop a part."""
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{chat.origin}: this is a chat, but the model has no chat template. Choose a "
                "model that has one, or set chat_template=FILE."
            )
        if chat.answers:
            chat = chat._replace(messages=chat.messages[: chat.answers[-1] + 1])
        try:
            return self._checked(chat, self._inline)
        except InputError as error:
            raise InputError(f"{error} {self._repair(chat)}") from None

    def render(self, chat: Chat, messages: list[Message], *, asks: bool = False) -> str:
        """Return the text of `messages`, with the tools of `chat`.

        With `asks`, the text ends with the start of the assistant's next turn.
        """
        if any("tool_calls" in each for each in messages) and self._takes_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        try:
            return self._apply(messages, chat.tools, asks)
        except Exception as error:  # A template may raise anything.
            cause = str(error).rstrip(".")
            raise InputError(f"{chat.origin}: the chat template refuses it: {cause}.") from None

    def _apply(self, messages: list[Message], tools: Any, asks: bool) -> str:
        # `apply_chat_template` calls this too, after conversions that double a short chat's cost.
        template = self._tokenizer.get_chat_template(tools=tools)
        if self.day:
            template = _as_on(self.day, template)
        [text], _ = self._render(
            [messages], tools, chat_template=template, add_generation_prompt=asks, **self._special
        )
        return text

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template pastes a call's arguments in as they are, so that it needs JSON."""
        question = {"role": "user", "content": "a"}
        call = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        schema = {"type": "object", "properties": {}}
        function = {"name": "probe", "description": "a", "parameters": schema}
        tools = [{"type": "function", "function": function}]

        def text_of(message: Message) -> str:
            try:
                return self._apply([question, message], tools, asks=False)
            except Exception:  # A template may raise anything.
                return ""

        as_object, as_text = text_of(call), text_of(_with_arguments_as_text(call))
        is_misprinted = PROBE not in as_object or repr({"probe": PROBE}) in as_object
        return is_misprinted and json.dumps({"probe": PROBE}) in as_text

    def _checked(self, chat: Chat, inline: Collection[str]) -> Chat:
        """Return `chat` with the parts in `inline` as text, or raise if any part would be lost.

        A template may escape or trim a part. So the part is replaced by `PROBE`, which is then
        looked for. That is done once for each kind of part, not for each chat.
        """
        chat = inlined(chat, inline) if inline else chat
        learnt, known = set(chat.answers), self._known_as_written
        for index, message in enumerate(chat.messages):
            is_learnt = index in learnt
            place = message["role"], index == 0, is_learnt, "tool_calls" in message
            if len(message) == 2 and (place, "") in known and "</think>" not in message["content"]:
                continue  # Most messages have only their text, which is known to be written.
            for what, probe in _probes(message, is_learnt):
                if (place, what) not in known:
                    later = [] if is_learnt else chat.messages[index + 1 :]
                    messages = [*chat.messages[:index], message | probe, *later]
                    self._check_probe(chat, messages, f"{what}message {index + 1}")
                    known.add((place, what))
        if chat.tools and ("tools", chat.messages[0]["role"]) not in known:
            first = chat.tools[0]
            tool = first | {"name": PROBE}
            if isinstance(first.get("function"), dict):
                tool = first | {"function": first["function"] | {"name": PROBE}}
            self._check_probe(chat._replace(tools=[tool]), chat.messages, "its tools")
            known.add(("tools", chat.messages[0]["role"]))
        return chat

    def _check_probe(self, chat: Chat, messages: list[Message], what: str) -> None:
        if PROBE not in self.render(chat, messages, asks=not chat.answers):
            raise InputError(
                f"{chat.origin}: the chat template does not write {what}, which would be lost."
            )

    def _repair(self, chat: Chat) -> str:
        """Return the advice for a chat that the template can't write: the least that inlines it."""
        others = [part for part in PARTS if part not in self._inline]
        for count in range(1, len(others) + 1):
            for parts in itertools.combinations(others, count):
                with suppress(InputError):
                    trial = Template(self._tokenizer)._checked(chat, [*self._inline, *parts])
                    self.render(trial, trial.messages)
                    return (
                        f"Add 'inline=[{','.join([*self._inline, *parts])}]' to write that into "
                        "the messages' text, or set chat_template=FILE."
                    )
        return "Mend the chat, or set chat_template=FILE."


@functools.lru_cache(maxsize=8)
def _as_on(day: str, template: str) -> str:
    """Return `template` with `day` in place of today's date. A function can't be passed to it."""
    date = datetime.date.fromisoformat(day)
    return _TODAY.sub(lambda call: call[1] + date.strftime(call[2]) + call[1], template)


def _probes(message: Message, is_learnt: bool) -> Iterator[tuple[str, Message]]:
    """Yield, for each part of a message, its description and the keys that probe for it.

    The reasoning in earlier answers is left unchecked, since many templates drop it on purpose.
    """
    if message["content"].strip():
        yield "", {"content": PROBE}
    if is_learnt and "</think>" in message["content"]:
        yield "the reasoning in ", {"content": f"<think>\n{PROBE}\n</think>\n\na"}
    if len(message) == 2:
        return
    if is_learnt and (keys := [key for key in REASONING_KEYS if message.get(key)]):
        yield "the reasoning of ", dict.fromkeys(keys, PROBE)
    calls = message.get("tool_calls", [])
    for number, call in enumerate(calls[:2]):  # Some templates write only a message's first call.
        probe = call | {"function": call["function"] | {"arguments": {"probe": PROBE}}}
        probed = {"tool_calls": [*calls[:number], probe, *calls[number + 1 :]]}
        yield f"tool call {number + 1} of ", probed


def _with_arguments_as_text(message: Message) -> Message:
    def converted(function: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return {"function": function | {"arguments": arguments}}

    calls = [call | converted(call["function"]) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
