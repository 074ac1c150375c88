"""The language-model recipe's way from files to batches."""

import gzip
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import chat_model, language_models
from support.chat_model import PAIRS, chat, write_lines
from support.command import refusal
from support.corpora import corpus, encoded, marked
from truestep.errors import InputError
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.language_model import packing, splits
from truestep.recipes.language_model.architecture import obstacle_to_packing
from truestep.recipes.language_model.encoding import Example

transformers = pytest.importorskip("transformers")


FIRST, SECOND = "<s><user>a</s>\n<assistant>", "\n<user>c</s>\n<assistant>"
TURNS = chat("a", "b", "c", "d")["messages"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Hund = dog"}, "<s>[Hund = dog</s>]"),
        ({"text": "<s>Hund</s>"}, "<s>[Hund</s>]"),
        ({"prompt": "Hund =", "completion": " dog", "text": None}, "<s>Hund =[ dog</s>]"),
        ({"prompt": "Hund = ", "completion": "dog"}, "<s>Hund = [dog</s>]"),
        ({"prompt": "", "completion": "dog"}, "<s>[dog</s>]"),
        ({"messages": TURNS}, f"{FIRST}[b</s>]{SECOND}[d</s>]"),
        ({"prompt": TURNS[:3], "completion": TURNS[3:]}, f"{FIRST}b</s>{SECOND}[d</s>]"),
        (
            {"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]},
            f"{FIRST}b</s>{SECOND}[d</s>]",
        ),
        (chat([{"type": "text", "text": "a"}], "b", "unanswered"), f"{FIRST}[b</s>]"),
    ],
)
def test_only_answers_are_learnt(tmp_path, row, expected):
    assert marked(write_lines(tmp_path / "data.jsonl", [row])) == [expected]


def test_a_prompt_has_the_tokens_that_it_has_alone(tmp_path):
    tokenizer = chat_model.tokenizer()
    rows = [{"prompt": "Hund = ", "completion": "dog"}, {"prompt": "Hund =", "completion": " dog"}]
    split_word, usual = encoded(write_lines(tmp_path / "data.jsonl", rows))
    assert split_word.tokens[~split_word.is_learnt].tolist() == tokenizer("Hund = ").input_ids
    assert usual.tokens.tolist() == tokenizer("Hund = dog</s>").input_ids


def test_as_chat_puts_a_completion_into_the_template(tmp_path):
    path = write_lines(tmp_path / "data.jsonl", [{"prompt": "a", "completion": "b"}])
    assert marked(path, as_chat=True) == [f"{FIRST}[b</s>]"]


def test_an_answer_that_the_template_later_shortens_is_learnt_in_full(tmp_path):
    shortened = "m.content if loop.last else m.content.split('!')[-1]"
    template = chat_model.TEMPLATE.replace("m.content", shortened)
    path = write_lines(tmp_path / "data.jsonl", [chat("a", "why!b", "c", "so!d")])
    assert marked(path, chat_model.tokenizer(template)) == [
        f"{FIRST}[why!b</s>]",
        f"{FIRST}b</s>{SECOND}[so!d</s>]",
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('no such roles') }}", "refuses it: no such roles"),
        ("{{ messages[0].content }}", "does not write message 2"),
    ],
)
def test_a_chat_that_the_template_cannot_write_is_named(tmp_path, template, message):
    path = write_lines(tmp_path / "data.jsonl", [PAIRS[0], chat("a", "b")])
    with pytest.raises(InputError, match=rf"data\.jsonl:2: .*{message}"):
        encoded(path, chat_model.tokenizer(template))


def test_each_token_of_a_long_text_is_learnt_once(tmp_path):
    text = "Hund = dog\n\nKatze = cat\n" * 3 + "Maus"
    (tmp_path / "book.txt").write_text(text)
    examples = encoded(tmp_path / "book.txt", max_length=8)
    learnt = [token for each in examples for token in each.tokens[each.is_learnt].tolist()]
    assert learnt == chat_model.tokenizer()(text + "</s>").input_ids[1:]
    assert max(len(each.tokens) for each in examples) == 8


def test_long_and_empty_documents_are_counted(tmp_path, caplog):
    rows = [PAIRS[0], {"text": " "}, PAIRS[4], PAIRS[-4]]
    with caplog.at_level(logging.WARNING, "truestep"):
        found = marked(write_lines(tmp_path / "data.jsonl", rows), max_length=5)
    assert found == ["<s>Hund =[ dog</s>]", "<s>bitte Hund =[ dog]"]
    assert "1 of 4 documents that have no text" in caplog.text
    assert "2 of 3 examples are cut to max_length=5 tokens, and 1 of those" in caplog.text
    assert "data.jsonl:2" in caplog.text and "data.jsonl:3" in caplog.text


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_files_as_editors_save_them_give_the_same_tokens(tmp_path, name):
    rows = [PAIRS[2], {"text": "one\u2028line"}, chat("a\r\n", "b")]
    plain = write_lines(tmp_path / name, rows).read_bytes()
    expected = [each.tokens.tolist() for each in encoded(tmp_path / name)]
    forms = {
        name: b"\xef\xbb\xbf\r\n" + plain.replace(b"\n", b"\r\n") + b"\r\n",
        name.upper(): plain.rstrip(),
        f"{name}.gz": gzip.compress(plain.replace(b"\n", b"\r")),
        **({"joined.json": plain.replace(b"\n", b"\n \n\xef\xbb\xbf")} if "json" in name else {}),
    }
    for other, content in forms.items():
        (tmp_path / other).write_bytes(content)
        assert [each.tokens.tolist() for each in encoded(tmp_path / other)] == expected, other


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "one JSON object (Expecting ',' delimiter, column 13)"),
        (b'["a"]', 'one JSON object, not ["a"]'),
        (b"[" * 100_000, "nests too deeply"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": 7}', "'text' must be text, not 7"),
        (b'{"prompt": "a", "response": "b"}', "but has 'prompt', 'response'"),
        (b'{"messages": "hi"}', "must be a list of messages"),
        (b'{"messages": [{"from": "human"}]}', "message 1: it needs 'role' and 'content'"),
        (b'{"messages": [{"role": "asistant", "content": ""}]}', "Did you mean 'assistant'?"),
        (json.dumps(chat("a")).encode(), "no message of the assistant's"),
        (json.dumps(chat([{"type": "image"}], "b")).encode(), "'content' must be text"),
        ('{"text": "Bär"}'.encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_the_model_is_looked_for(tmp_path, line, message):
    data, run = tmp_path / "data.jsonl", tmp_path / "run"
    data.write_bytes(b'{"text": "a"}\r\n\r\n' + line)
    said = refusal("train", "language-model", "model=./absent", "--data", data, "--out", run)
    assert message in said and ("data.jsonl:3: " in said or "from line 3." in said)
    assert not run.exists()


@pytest.mark.parametrize(
    "layout",
    [
        {"train": ["a.txt", "more/b.jsonl.gz"], None: ["README.md", ".a.txt", "a.png"]},
        {"train": ["chats.jsonl"], "val": ["chats_dev.jsonl"]},
        {"train": ["Train-01.jsonl"], "test": ["test2016.csv"], None: ["latest.txt"]},
        {"train": ["train/a-test.txt"], "val": ["validation/a.txt"], "test": ["train/test.txt"]},
        {split: [f"training_data/{split}.jsonl"] for split in ("train", "val", "test")},
        {"train": ["chatsTrain.json"], "test": ["training_data_test.parquet"]},
        {"train": ["dev-tools/a.md", "dog-training.md", "license-server.md"], None: ["LICENSE.md"]},
        {"train": ["wiki.train.txt"], "val": ["wiki.valid.txt"], None: ["a-test.txt"]},
    ],
)
def test_names_say_the_splits(tmp_path, layout):
    for names in layout.values():
        for name in names:
            write_lines(tmp_path / name, [])
    expected = {split: [tmp_path / n for n in names] for split, names in layout.items() if split}
    found = splits.files_by_split(Inventory(tmp_path))
    assert {split: list(files) for split, files in found.items()} == expected


def test_an_example_and_its_copy_are_held_out_together(tmp_path):
    train, validation = corpus(write_lines(tmp_path / "a.jsonl", PAIRS[:10] * 2)).examples.values()
    assert len(train) == 18 and validation[0].tokens.tolist() == validation[1].tokens.tolist()


@settings(max_examples=50, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.integers(2, 40), min_size=1, max_size=12), st.integers(1, 64))
def test_rows_hold_each_example_once_and_no_more_padding(lengths, width):
    rows = packing.cheapest_rows(lengths, 40, width)
    longest = max(sum(lengths[place] for place in row) for row in rows)
    assert sorted(place for row in rows for place in row) == list(range(len(lengths)))
    assert longest <= 40 and len(rows) * longest <= len(lengths) * max(lengths)


@pytest.mark.parametrize(
    ("kind", "more", "packs"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 3}, True),
        ("bloom", {}, False),
        ("mamba", {}, False),
    ],
)
def test_a_model_is_packed_just_where_that_keeps_its_loss_and_gradients(kind, more, packs):
    network = language_models.model(kind, **more).eval()
    rows = language_models.tokens()["input_ids"]
    documents = [row[:length] for row, length in zip(rows, (2, 3, 9, 4, 5, 8), strict=True)]
    examples = [Example(d.numpy(), (torch.arange(len(d)) > 0).numpy()) for d in documents]
    batch = packing.packed(examples, pad=0, max_length=16, width=64)
    assert batch["input_ids"].shape == (2, 16)

    def with_gradients(loss):
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        return torch.cat([loss[None], *(gradient.flatten() for gradient in gradients)])

    alone = [
        F.cross_entropy(network(d[None]).logits[0, :-1], d[1:], reduction="none") for d in documents
    ]
    expected = with_gradients(torch.cat(alone).mean())
    assert with_gradients(network(**packing.padded(examples, 0)).loss).allclose(expected, atol=1e-5)
    assert with_gradients(network(**batch).loss).allclose(expected, atol=1e-5) == packs
    assert (obstacle_to_packing(network.config) is None) == packs


def test_a_model_with_a_routers_loss_is_not_packed():
    config = language_models.model("mixtral", output_router_logits=True).config
    assert "router" in obstacle_to_packing(config)


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("bert", {}, "depends on later tokens"),
        ("trocr", {"decoder_ffn_dim": 8}, "not that of predicting each next token"),
    ],
)
def test_a_model_that_does_not_predict_the_next_token_is_refused(kind, more, message):
    with pytest.raises(InputError, match=message):
        obstacle_to_packing(language_models.model(kind, **more).config)
