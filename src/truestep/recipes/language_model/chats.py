"""A chat as the model's template writes it, cut where the assistant's answers begin and end."""

from os.path import commonprefix
from typing import Any

from truestep.errors import InputError
from truestep.recipes.language_model.documents import Chat

Parts = list[str]
"""A text in pieces, which are given and learnt in turn. The first is given."""


def chat_parts(tokenizer: Any, chat: Chat) -> list[Parts]:
    """One text, unless the template rewrites an answer once a later message follows it.

    Some drop the reasoning of earlier answers. A new text starts there, so that each answer is
    learnt after just what the model would be shown.
    """
    texts: list[Parts] = []
    for place in chat.answers:
        whole = _render(tokenizer, chat, place + 1, add_generation_prompt=False)
        asked = _render(tokenizer, chat, place, add_generation_prompt=True)
        prompt = commonprefix([asked, whole])  # noqa: RUF071
        answer = whole[len(prompt) :]
        if answer.rstrip().endswith(tuple(tokenizer.all_special_tokens)):
            answer = answer.rstrip()  # Generation stops at that token.
        last_line = chat.messages[place]["content"].strip().rpartition("\n")[2].strip()
        if not answer or last_line.rpartition("</think>")[2].strip() not in answer:
            raise InputError(
                f"{chat.origin}: the chat template does not write message {place + 1} after those "
                "before it, so the answer can't be told from the prompt. Set chat_template=FILE."
            )
        earlier = "".join(texts[-1]) if texts else None
        if earlier is not None and prompt.startswith(earlier):
            texts[-1] += [prompt[len(earlier) :], answer]
        else:
            texts.append([prompt, answer])
    return texts


def chat_prompt(tokenizer: Any, chat: Chat) -> str:
    """The text after which the assistant's next answer is to be generated."""
    return _render(tokenizer, chat, len(chat.messages), add_generation_prompt=True)


def _render(tokenizer: Any, chat: Chat, count: int, *, add_generation_prompt: bool) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{chat.origin}: this is a chat, but the model has no chat template. Choose a model "
            "that has one, or set chat_template=FILE."
        )
    try:
        return tokenizer.apply_chat_template(
            chat.messages[:count],
            tools=chat.tools,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )
    except Exception as error:  # A template may raise anything.
        raise InputError(f"{chat.origin}: the chat template refuses it: {error}") from None
