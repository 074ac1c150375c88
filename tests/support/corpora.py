"""The language-model recipe's data, read without a model."""

from pathlib import Path

from support import chat_model
from truestep.recipes.common.files import RunFiles
from truestep.recipes.language_model.corpus import Corpus
from truestep.recipes.language_model.encoding import Encoder
from truestep.recipes.language_model.settings import ColumnSettings, LanguageModelSettings


def corpus(data, tokenizer=None, max_length=128, run=None, is_other=False, columns=(), **keys):
    """`run` is a folder for the run's files, in which the holdout is then kept."""
    tokenizer = tokenizer or chat_model.tokenizer()
    columns = ColumnSettings(**dict(columns))
    settings = LanguageModelSettings(data=Path(data), columns=columns, **keys)

    def encoder():
        return Encoder(tokenizer, max_length, len(tokenizer), settings.inline)

    found = Corpus(settings, RunFiles(run or Path(data, "absent")), encoder, is_other=is_other)
    if run:
        found.keep()
    return found


def encoded(data, tokenizer=None, **keys):
    """All the examples in order, with a pair's two sides one after the other."""
    examples = corpus(data, tokenizer, is_other=True, **keys).examples["val"]
    return [side for index in range(len(examples)) for side in examples.sides(index)]


def marked(data, tokenizer=None, **keys):
    """Each example as text, with what is learnt in square brackets."""
    tokenizer = tokenizer or chat_model.tokenizer()
    return [as_text(example, tokenizer) for example in encoded(data, tokenizer, **keys)]


def as_text(example, tokenizer):
    text = ""
    for token, is_learnt in zip(example.tokens.tolist(), example.is_learnt, strict=True):
        text += f"[{tokenizer.decode(token)}]" if is_learnt else tokenizer.decode(token)
    return text.replace("][", "")
