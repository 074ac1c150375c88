"""Rendering a chat with the model's template, and finding the assistant's answers in the text."""

from os.path import commonprefix
from typing import Any

from truestep.errors import InputError
from truestep.recipes.language_model.documents import Chat

Parts = list[str]
"""A text cut into pieces that alternate between prompt and answer, starting with a prompt."""


def chat_parts(tokenizer: Any, chat: Chat) -> list[Parts]:
    """Render `chat` as texts to train on, each cut into alternating prompts and answers.

    There is usually one text. Some templates rewrite an answer once a later message follows it, for
    example to drop its reasoning. A new text then starts, so that each answer is trained on exactly
    the context that the model would see when generating it.
    """
    texts: list[Parts] = []
    for index in chat.answers:
        whole = _render(tokenizer, chat, index + 1, add_generation_prompt=False)
        asked = _render(tokenizer, chat, index, add_generation_prompt=True)
        prompt = commonprefix([asked, whole])  # noqa: RUF071
        answer = whole[len(prompt) :]
        if answer.rstrip().endswith(tuple(tokenizer.all_special_tokens)):
            answer = answer.rstrip()  # Generation stops at that token.
        last_line = chat.messages[index]["content"].strip().rpartition("\n")[2].strip()
        if not answer or last_line.rpartition("</think>")[2].strip() not in answer:
            raise InputError(
                f"{chat.origin}: the chat template does not write message {index + 1} after those "
                "before it, so the answer can't be told from the prompt. Set chat_template=FILE."
            )
        earlier = "".join(texts[-1]) if texts else None
        if earlier is not None and prompt.startswith(earlier):
            texts[-1] += [prompt[len(earlier) :], answer]
        else:
            texts.append([prompt, answer])
    return texts


def chat_prompt(tokenizer: Any, chat: Chat) -> str:
    """Render `chat` as the prompt from which the assistant's next answer is generated."""
    return _render(tokenizer, chat, len(chat.messages), add_generation_prompt=True)


def _render(tokenizer: Any, chat: Chat, count: int, *, add_generation_prompt: bool) -> str:
    """Apply the tokenizer's chat template to the first `count` messages of `chat`."""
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
