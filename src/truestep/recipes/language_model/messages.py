"""Checking chat messages and tools, and bringing them into the form that chat templates take."""

from typing import Any

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.text import some
from truestep.recipes.language_model.records import Record, parse_json, shown

ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_OF = {role: role for role in ROLES} | {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_FLAGS = ("weight", "train", "training", "label", "loss")
_TRUTH = {"true": True, "false": False}

Message = dict[str, Any]


def read_messages(origin: str, record: Record, key: str) -> list[Message]:
    """Return the messages under `key`, each with a "role" and a "content" that is text.

    A message that the data marks as not to be learnt has `"weight": 0`.
    """
    messages = record[key]
    if isinstance(messages, str) and messages.lstrip().startswith("["):  # as a table stores them
        messages = parse_json(origin, messages, f"{key!r} must be a JSON list of messages")
    if not (isinstance(messages, list) and messages):
        raise InputError(f"{origin}: {key!r} must be a list of messages, not {shown(messages)}.")
    return [read_message(f"{origin}: message {n}", each) for n, each in enumerate(messages, 1)]


def read_message(origin: str, given: Any) -> Message:
    """Return one message of OpenAI's or ShareGPT's form in the form of `read_messages`."""
    if not isinstance(given, dict):
        raise InputError(f"{origin}: it must be an object, not {shown(given)}.")
    if len(given) == 2 and given.get("role") in ROLES and type(given.get("content")) is str:
        return {"role": given["role"], "content": given["content"]}
    rest = without_nulls(given)
    role, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", None)
    content = rest.pop("value", None) if content is None else content
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if role == "function_call" and not calls:
        calls, content = content, None
    if role is None or (content is None and not calls):
        raise lacks(origin, without_nulls(given), "'role' and 'content', or 'from' and 'value'")
    if "train_detail" in rest or "training_detail" in rest or _has_unlearnt_part(origin, content):
        raise InputError(
            f"{origin}: a message is learnt whole or not at all, so remove its detail, or the "
            "flags of its parts."
        )
    message: Message = {"role": _role(origin, role), "content": _content(origin, content)}
    if calls:
        message["tool_calls"] = [_call(origin, call) for call in _objects(origin, calls, "a call")]
    flags = [flag_of(origin, rest, key) for key in _FLAGS if key in rest]
    others = {key: value for key, value in rest.items() if key not in _FLAGS}
    return message | others | ({} if all(flags) else {"weight": 0})


def read_tools(origin: str, record: Record) -> list[Any] | None:
    """Return the tools that a record offers, each as `{"type": "function", "function": ...}`."""
    tools = record.get("tools") or record.get("functions")
    if not tools:
        return None
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in _objects(origin, tools, "a tool")
    ] or None


def flag_of(origin: str, record: Record, key: str) -> bool:
    """Return the truth of a flag such as `train`, which a table may spell as text."""
    value = record[key]
    if isinstance(value, str):
        value = (_TRUTH | {"1": True, "0": False, "": True}).get(value.strip().lower(), value)
    if isinstance(value, int | float):
        return bool(value)
    raise InputError(f"{origin}: {key!r} must be true or false, not {shown(value)}.")


def text_of(origin: str, record: Record, key: str) -> str:
    if not isinstance(record[key], str):
        raise InputError(f"{origin}: {key!r} must be text, not {shown(record[key])}.")
    return record[key]


def without_nulls(record: Record) -> Record:
    return {key: value for key, value in record.items() if value is not None}


def lacks(origin: str, record: Record, wanted: str, repair: str = "") -> InputError:
    """Return the error for an object that does not have the `wanted` keys."""
    found = some([key[:40] for key in record]) or "no value"
    return InputError(f"{origin}: it needs {wanted}, but has {found}. {repair}".rstrip())


def _role(origin: str, role: Any) -> str:
    if not isinstance(role, str):
        raise InputError(f"{origin}: 'role' must be text, not {shown(role)}.")
    if (name := role.strip().lower()) not in _ROLE_OF:
        raise InputError(
            f"{origin}: unknown role {role!r:.60}.{did_you_mean(name, ROLES, most=1)} "
            f"The roles are {', '.join(ROLES)}."
        )
    return _ROLE_OF[name]


def _content(origin: str, content: Any) -> str:
    """Return a message's content as one text. It may be a list of parts that are all text."""
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(text_of(origin, part, "text") for part in content)
    return "" if content is None else text_of(origin, {"content": content}, "content")


def _has_unlearnt_part(origin: str, content: Any) -> bool:
    """Return whether `content` is a list of parts, of which one has a flag that is false."""
    parts = [part for part in content if isinstance(part, dict)] if type(content) is list else []
    flagged = [(part, key) for part in parts for key in _FLAGS if part.get(key) is not None]
    return not all(flag_of(origin, part, key) for part, key in flagged)


def _objects(origin: str, value: Any, what: str) -> list[Record]:
    """Return a list of objects, from such a list or one object, either of which may be JSON."""
    wanted = f"{what} must be a JSON object"
    if isinstance(value, str):
        value = parse_json(origin, value, wanted) if value.strip() else []
    items = value if isinstance(value, list) else [value]
    items = [parse_json(origin, each, wanted) if isinstance(each, str) else each for each in items]
    for item in items:
        if not isinstance(item, dict):
            raise InputError(f"{origin}: {wanted}, not {shown(item)}.")
    return items


def _call(origin: str, call: Record) -> Record:
    """Return a tool call with a "function" that has a "name", and "arguments" as an object."""
    if "function" not in call:
        function = {key: call[key] for key in ("name", "arguments") if key in call}
        others = {key: value for key, value in call.items() if key not in function}
        call = {"type": "function", **others, "function": function}
    function = call["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"{origin}: a call needs its function's name, but is {shown(function)}.")
    arguments, wanted = function.get("arguments") or {}, "a call's arguments must be a JSON object"
    if isinstance(arguments, str):
        arguments = parse_json(origin, arguments, wanted)
    if not isinstance(arguments, dict):
        raise InputError(f"{origin}: {wanted}, not {shown(arguments)}.")
    return without_nulls(call) | {"function": function | {"arguments": arguments}}
