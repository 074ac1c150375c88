"""A tiny language model with a tokenizer and a chat template, and data for it."""

import functools
import itertools
import json
from unittest import mock

from support import language_models
from support.commands_in_turn import run_all

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
ANIMALS = {"Hund": "dog", "Katze": "cat", "Bär": "bear", "Maus": "mouse"}
PAIRS = [
    {"prompt": f"{'bitte ' * count}{german} =", "completion": f" {english}"}
    for count, (german, english) in itertools.product(range(6), ANIMALS.items())
]
VALIDATION = [*PAIRS[8:12], {"prompt": "Hund Hund =", "completion": " dog"}]


@functools.cache
def _learnt_pieces():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    learning = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces.train_from_iterator([pair["prompt"] + pair["completion"] for pair in PAIRS], learning)
    return pieces


def tokenizer(template=TEMPLATE):
    """It starts a text with <s>, and has a token for each word of `PAIRS` and for each byte."""
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_learnt_pieces(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    )


def write_model(folder, kind="llama", template=TEMPLATE, **settings):
    words = tokenizer(template)
    sizes = {"vocab_size": len(words), "hidden_size": 32, "eos_token_id": 1, "pad_token_id": None}
    sizes |= {"initializer_range": 0.2, "max_position_embeddings": 128}
    language_models.model(kind, **sizes | settings).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def write_pairs(folder):
    write_lines(folder / "train.jsonl", PAIRS[:8] + PAIRS[12:])
    write_lines(folder / "val.jsonl", VALIDATION)
    return folder


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": r, "content": c} for c, r in zip(contents, roles, strict=False)]}


def run_without_loading(*commands):
    """Fails if a command has transformers load a whole model."""
    with mock.patch("transformers.PreTrainedModel.from_pretrained", side_effect=AssertionError):
        run_all(*commands)
