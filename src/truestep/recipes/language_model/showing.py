"""Showing examples as text, with the tokens that the loss covers marked."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from truestep.recipes.common.findings import MarkedText, MarkedTexts
from truestep.recipes.common.mistakes import spread_over
from truestep.recipes.language_model.encoding import Example
from truestep.recipes.language_model.examples import Examples

OPEN, CLOSE = "⟦", "⟧"
_EXAMPLES_SHOWN = 3
_MOST_PARTS, _MOST_CHARACTERS = 8, 400


def learnt_examples(examples: Examples, tokenizer: Any) -> MarkedTexts:
    """Return a few of the training `examples`, as a section of the report."""
    texts = []
    for index in spread_over(len(examples), _EXAMPLES_SHOWN):
        sides = examples.sides(index)
        origin = Path(examples.sample_name(index)).name.encode(errors="replace").decode()
        for side, label in zip(
            sides, [", chosen", ", rejected"] if sides[1:] else [""], strict=True
        ):
            caption = f"{origin}{label} ({side.is_learnt.sum():,} of {len(side.tokens):,} tokens)"
            texts.append(MarkedText(caption=caption, parts=_shortened(parts_of(side, tokenizer))))
    return MarkedTexts(
        title="What is learnt", note=f"the loss covers the text in {OPEN}{CLOSE}", texts=texts
    )


def as_lines(section: MarkedTexts) -> Iterator[str]:
    """Yield the lines that show `section` in a terminal, with control characters escaped."""
    yield f"{section.title}: {section.note}."
    for text in section.texts:
        marked = "".join(
            f"{OPEN}{part}{CLOSE}" if index % 2 else part for index, part in enumerate(text.parts)
        )
        yield from ("", f"  {_printable(text.caption)}")
        yield from (f"    {_printable(line)}" for line in marked.split("\n"))
    yield ""


def parts_of(example: Example, tokenizer: Any) -> list[str]:
    """Return an example's text in parts that alternate between unlearnt and learnt."""

    def decoded(start: int, end: int) -> str:
        tokens = example.tokens[start:end].tolist()
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    changes = (np.flatnonzero(np.diff(example.is_learnt)) + 1).tolist()
    parts = []
    for start, end in itertools.pairwise([0, *changes, len(example.tokens)]):
        # Some tokenizers drop the space that begins a text, so the token before is decoded too.
        before, whole = decoded(max(start - 1, 0), start), decoded(max(start - 1, 0), end)
        parts.append(whole[len(before) :] if whole.startswith(before) else decoded(start, end))
    return parts


def _shortened(parts: list[str]) -> list[str]:
    """Return `parts` without the middle of a long part, and without the middle of a long chat."""
    if len(parts) > _MOST_PARTS:
        last = (len(parts) - 2) // 2 * 2
        parts = [*parts[: _MOST_PARTS - 2], f" [… more turns …] {parts[last]}", *parts[last + 1 :]]
    half = _MOST_CHARACTERS // 2
    return [
        f"{part[:half]} […] {part[-half:]}" if len(part) > _MOST_CHARACTERS + 20 else part
        for part in parts
    ]


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
