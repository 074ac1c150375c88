"""Writing into the text of a chat's messages what the model's template has no place for."""

import json
from collections.abc import Collection
from typing import Any

from truestep.recipes.language_model.documents import Chat
from truestep.recipes.language_model.messages import Message

PARTS = ("system", "tools", "reasoning")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
SYSTEM_ROLES = ("system", "developer")
_OFFER = "You can call these tools:\n<tools>\n{}\n</tools>"


def inlined(chat: Chat, parts: Collection[str]) -> Chat:
    """Return `chat` with the `parts` that the setting `inline` names as plain text.

    Tools are listed in the system message, a call is JSON in `<tool_call>` tags, and a result is a
    user's message in `<tool_response>` tags. Reasoning leads the answer, in `<think>` tags. A
    system message leads the user's next message.
    """
    learnt = set(chat.answers)
    turns = [(message, index in learnt) for index, message in enumerate(chat.messages)]
    tools = chat.tools
    if "tools" in parts and tools:
        offer, tools = _OFFER.format("\n".join(map(_json, tools))), None
        has_system = turns[0][0]["role"] in SYSTEM_ROLES
        system = turns.pop(0)[0] if has_system else {"role": "system", "content": ""}
        turns.insert(0, (system | {"content": _joined(system["content"], offer)}, False))

    messages: list[Message] = []
    answers, was_moved = [], False
    for message, is_learnt in turns:
        is_moved = message["role"] in SYSTEM_ROLES and "system" in parts
        if "tools" in parts and message["role"] == "tool":
            is_moved, message = True, {"content": _tagged("tool_response", message["content"])}
        message = {"role": "user", "content": message["content"]} if is_moved else dict(message)
        if "reasoning" in parts:
            thoughts = [str(message.pop(key)) for key in REASONING_KEYS if message.get(key)]
            thought = _tagged("think", thoughts[0]) if thoughts else ""
            message["content"] = _joined(thought, message["content"])
        if "tools" in parts and "tool_calls" in message:
            calls = [_tagged("tool_call", _json(c["function"])) for c in message.pop("tool_calls")]
            message["content"] = _joined(message["content"], *calls)
        follows_user = messages and messages[-1]["role"] == message["role"] == "user"
        if follows_user and (is_moved or was_moved):
            message["content"] = _joined(messages.pop()["content"], message["content"])
        answers += [len(messages)] * is_learnt
        messages.append(message)
        was_moved = is_moved
    return Chat(chat.origin, messages, answers, tools)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
