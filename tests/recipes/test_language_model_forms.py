"""The formats of files and the forms of records: each gives the tokens of the plainest form."""

import csv
import gzip
import json
import logging
from unittest import mock

import pytest

from support import chat_model
from support.chat_model import chat, write_lines
from support.corpora import corpus, marked
from truestep.errors import InputError
from truestep.recipes.language_model import documents, packing, records
from truestep.recipes.language_model.documents import Chat, Reader

pytest.importorskip("transformers")

TOOL_TEMPLATE = chat_model.TEMPLATE.replace(
    "{% for m", "{{ tools | tojson if tools }}{% for m"
).replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}",
)
FIRST, SECOND = "<s><user>a</s>\n<assistant>", "\n<user>c</s>\n<assistant>"
SYSTEM = "<s><system>s</s>\n<user>a</s>\n<assistant>"
A, B, C, D = chat("a", "b", "c", "d")["messages"]
WORSE = {"role": "assistant", "content": "x"}
TOOL = {"name": "f", "parameters": {}}
TOOLS = [{"type": "function", "function": TOOL}]
CALLED = (
    '<s>[{"type": "function", "function": {"name": "f", "parameters": {}}}]<user>a</s>\n'
    '<assistant>[f{"n": 1}</s>]\n<tool>r</s>\n<assistant>[b</s>]'
)


def shared(*turns):
    return [
        {"from": role, "value": value} for role, value in zip(turns[::2], turns[1::2], strict=True)
    ]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def read(tmp_path, *rows, **keys):
    path = write_lines(tmp_path / "data.jsonl", rows)
    return marked(path, chat_model.tokenizer(TOOL_TEMPLATE), **keys)


@pytest.mark.parametrize(
    ("expected", "rows"),
    [
        (
            f"{FIRST}[b</s>]{SECOND}[d</s>]",
            [
                {"messages": [A, B, C, D], "label": True, "text": "unused"},
                {"messages": json.dumps([A, B, C, D]), "system": "", "tools": ""},
                {"conversations": shared("human", "a", "gpt", "b", "User", "c", "assistant", "d")},
                {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
            ],
        ),
        (
            f"{FIRST}[b</s>]",
            [
                {"prompt": "a", "completion": "b"} | part
                for part in ({"system": ""}, {"history": []})
            ],
        ),
        (
            "<s><user>a\n\nc</s>\n<assistant>[b</s>]",
            [chat("a\n\nc", "b"), {"instruction": "a", "input": "c", "output": "b", "text": "t"}],
        ),
        (
            f"{SYSTEM}[b</s>]",
            [
                {"messages": [{"role": "system", "content": "s"}, A, B]},
                {"messages": [{"role": "system", "content": "s"}, A, B], "system": "s"},
                {"messages": [A, B], "system": "s"},
                {"conversations": shared("system", "s", "human", "a", "gpt", "b")},
                {"instruction": "a", "output": "b", "system": "s"},
                {"prompt": "a", "completion": "b", "system": "s"},
            ],
        ),
        (
            f"{FIRST}b</s>{SECOND}[d</s>]",
            [
                {"messages": [A, B | {flag: value}, C, D | {flag: True}]}
                for flag, value in {"weight": 0, "train": False, "label": "FALSE"}.items()
            ]
            + [
                {"messages": [A, B | {"loss": False}, C, D]},
                {"prompt": "c", "completion": "d", "history": [["a", "b"]]},
            ],
        ),
        (
            CALLED,
            [
                {"tools": TOOLS, "messages": [A, calling(n), {"role": "tool", "content": "r"}, B]}
                for n in ({"n": 1}, '{"n":1}')
            ]
            + [
                {
                    "functions": [TOOL],
                    "messages": [
                        A,
                        {
                            "role": "assistant",
                            "function_call": {"name": "f", "arguments": '{"n":1}'},
                        },
                        {"role": "function", "name": "f", "content": "r"},
                        B,
                    ],
                },
                {
                    "tools": json.dumps([TOOL]),
                    "conversations": shared(
                        *("human", "a", "function_call", '{"name": "f", "arguments": {"n": 1}}'),
                        *("observation", "r", "gpt", "b"),
                    ),
                },
            ],
        ),
    ],
    ids=["turns", "empty parts", "input", "system", "flags", "tools"],
)
def test_each_form_of_a_chat_gives_the_same_tokens(tmp_path, expected, rows):
    assert read(tmp_path, *rows, max_length=512) == [expected] * len(rows)


@pytest.mark.parametrize(
    ("prompt", "rows"),
    [
        (
            f"{FIRST}b</s>{SECOND}",
            [
                {"prompt": [A, B, C], "chosen": [D], "rejected": [WORSE]},
                {"prompt": [A, B, C], "chosen": "d", "rejected": "x"},
                {"chosen": [A, B, C, D], "rejected": [A, B, C, WORSE], "messages": [A, B]},
                {"prompt": "c", "chosen": [A, B, C, D], "rejected": [A, B, C, WORSE]},
                {"prompt": [A, B, C], "chosen": [A, B, C, D], "rejected": [A, B, C, WORSE]},
                {"instruction": "c", "chosen": "d", "rejected": "x", "history": [["a", "b"]]},
                {
                    "conversations": shared("human", "a", "gpt", "b", "human", "c"),
                    "chosen": shared("gpt", "d")[0],
                    "rejected": shared("gpt", "x")[0],
                },
            ],
        ),
        (SYSTEM, [{"system": "s", "prompt": "a", "chosen": [D], "rejected": [WORSE]}]),
    ],
)
def test_each_form_of_a_pair_labels_only_its_answers(tmp_path, prompt, rows):
    assert read(tmp_path, *rows) == [f"{prompt}[d</s>]", f"{prompt}[x</s>]"] * len(rows)


def test_pairs_of_texts_are_collated_to_two_batches(tmp_path):
    explicit = {"prompt": "Hund =", "chosen": " dog", "rejected": " dull cat"}
    implicit = {"chosen": "Hund = dog", "rejected": "Hund = dull cat"}
    assert (
        read(tmp_path, explicit, implicit)
        == ["<s>Hund =[ dog</s>]", "<s>Hund =[ dull cat</s>]"] * 2
    )
    found = corpus(tmp_path / "data.jsonl", is_other=True)
    batch, tokenizer = packing.paired(list(found.examples["val"]), 0), chat_model.tokenizer()
    assert found.has_pairs and batch.keys() == {"chosen", "rejected"}
    for side, own in batch.items():
        tokens = tokenizer(f"{implicit[side]}</s>").input_ids
        assert own["input_ids"].tolist() == [tokens] * 2
        assert own["labels"].tolist() == [[-100] * 3 + tokens[3:]] * 2
    assert found.examples["val"].lengths().sum() == sum(b["labels"].numel() for b in batch.values())


def test_a_pair_is_left_out_whole_and_is_not_mixed_with_other_data(tmp_path, caplog):
    pairs = [{"prompt": p, "chosen": " dog", "rejected": " cat"} for p in ("Hund", "Hund = " * 9)]
    same = {"prompt": "Hund", "chosen": " dog", "rejected": " dog"}
    assert read(tmp_path, *pairs, same, max_length=8) == ["<s>Hund[ dog</s>]", "<s>Hund[ cat</s>]"]
    assert "1 of 2 examples are cut" in caplog.text and "same answer twice" in caplog.text
    with pytest.raises(InputError, match=r"jsonl:2 is a preference pair, but .*jsonl:1 is not"):
        read(tmp_path, {"text": "a"}, pairs[0])


def test_bad_answers_are_not_learnt_and_are_counted(tmp_path, caplog):
    rows = [chat("a", "x") | {flag: False} for flag in ("label", "kto_tag", "train")]
    rows[1] |= {"kto_tag": 0, "label": "a class"}
    rows += [{"prompt": "a", "completion": "x", "label": "False"}, {"text": "a", "label": False}]
    with caplog.at_level(logging.WARNING, "truestep"):
        found = read(tmp_path, *rows, {"messages": [A, WORSE | {"train": False}]})
    assert found == ["<s>[a</s>]"]
    assert "5 of 6 documents that are marked as not to be learnt" in caplog.text
    assert read(tmp_path, chat("a", "b") | {"label": 0}, columns={"label": False}) == [
        f"{FIRST}[b</s>]"
    ]


def test_columns_name_other_fields_and_choose_the_form(tmp_path):
    row = {"Question": "Hund =", "answer": " dog", "messages": [A, B]}
    columns = {"prompt": "Question", "completion": "answer"}
    assert read(tmp_path, row, columns=columns) == ["<s>Hund =[ dog</s>]"]
    assert Reader(columns).prompts(tmp_path / "data.jsonl")[0][1] == "Hund ="
    pair = {"chosen": [A, B], "rejected": [A, WORSE]}
    assert read(tmp_path, pair, columns={"messages": "chosen"}) == [f"{FIRST}[b</s>]"]
    with pytest.raises(InputError, match=r"columns\.system is 'sytem', but no record has"):
        corpus(write_lines(tmp_path / "a.jsonl", [chat("a", "b")]), columns={"system": "sytem"})


def test_a_named_input_that_would_not_be_read_is_refused(tmp_path):
    with pytest.raises(ValueError, match="only after an instruction"):
        corpus(tmp_path, columns={"prompt": "question", "input": "context"})


def test_a_records_prompt_is_the_record_without_its_answer(tmp_path):
    rows = [
        {"instruction": "a", "output": "b"},
        {"conversations": shared("human", "a", "gpt", "b")},
    ]
    rows += [{"chosen": [A, B], "rejected": [A, WORSE]}, {"prompt": [A]}]
    for origin, prompt in Reader().prompts(write_lines(tmp_path / "data.jsonl", rows)):
        assert prompt == Chat(origin, [A], [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("a", "b") | {"label": 0}, "may mark a bad answer or name a class"),
        (chat("a", "b") | {"images": ["a.png"]}, "learns only from text"),
        ({"messages": [A, B | {"train": "maybe"}]}, "message 2: 'train' must be true or false"),
        ({"messages": [A, calling("{n: 1}")]}, "message 2: a call's arguments must be a JSON obj"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, r"list of \[question, answer\]"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "columns.prompt=NAME"),
        ({"question": "a", "chosen": "It is b", "rejected": "It is c"}, "columns.prompt=NAME"),
        ({"chosen": [B], "rejected": [WORSE]}, "columns.prompt=NAME"),
        ({"messages": [A, B | {"content": [{"text": "x", "train": False}]}]}, "whole or not at"),
        ({"chosen": [A, B], "rejected": [C, D]}, "must begin with one prompt"),
    ],
)
def test_a_record_that_could_be_misread_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"data\.jsonl:1: .*{message}"):
        read(tmp_path, row)


# A reader that infers a type for each column would parse these dates and numbers, and merge these
# arguments.
AS_WRITTEN = [
    {"prompt": "007", "completion": "2024-01-02"},
    {"prompt": "NA", "completion": "2024-01-03 10:00"},
    {"prompt": ' "a", b;\n', "completion": "1.50"},
]
CALLS = [
    {"messages": [A, calling(each)]} for each in ({"n": 1}, {"n": 0.123456789012}, {"m": None})
]


def write_table(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        names = list(dict.fromkeys(key for row in rows for key in row))
        table = csv.DictWriter(file, names, **dialect)
        table.writeheader()
        table.writerows(
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows
        )


def test_each_format_gives_the_records_as_they_were_written(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 7)
    rows, tokenizer = AS_WRITTEN + CALLS, chat_model.tokenizer(TOOL_TEMPLATE)
    expected = read(tmp_path, *rows)
    assert expected[:1] + expected[3:] == [
        "<s>007[2024-01-02</s>]",
        *(f"{FIRST}[f{each}</s>]" for each in ('{"n": 1}', '{"n": 0.123456789012}', '{"m": null}')),
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode("utf-8-sig")))
    (tmp_path / "c.json").write_text("\n".join(json.dumps(row, indent=1) for row in rows))
    write_table(tmp_path / "d.csv", rows)
    write_table(tmp_path / "e.csv", rows, delimiter=";", quoting=csv.QUOTE_ALL)
    write_table(tmp_path / "f.tsv", rows, delimiter="\t")
    titled = (tmp_path / "d.csv").read_text("utf-8-sig").replace("prompt,", "Prompt ,")
    (tmp_path / "g h.csv").write_text(f"My data,,\n\n{titled},,\n")
    assert marked(tmp_path, tokenizer) == expected * 8


def test_parquet_and_arrow_lose_the_null_keys_that_they_add(tmp_path):
    datasets = pytest.importorskip("datasets")
    import pyarrow.parquet

    rows = [{"messages": [A, calling(each)]} for each in ({"n": 1}, {"m": "x"})]
    rows = [row | {"text": None} for row in rows] + [{"messages": None, "text": "a"}]
    expected, table = read(tmp_path, *rows), pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    assert marked(tmp_path, chat_model.tokenizer(TOOL_TEMPLATE)) == expected * 3
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", None]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet: record 2: it needs"):
        marked(tmp_path / "a.parquet")


def test_a_name_on_the_hub_is_read_as_written_and_stays_at_its_commit(tmp_path):
    pytest.importorskip("datasets")
    from support.hub import mock_hub

    rows, tokenizer = AS_WRITTEN + CALLS, chat_model.tokenizer(TOOL_TEMPLATE)
    expected, folder = read(tmp_path, *rows), tmp_path / "repository"
    scored = [{"text": "one"}, {"text": "two"}]
    val_data = write_lines(tmp_path / "val.jsonl", scored * 3)
    for split, own in {"train_a": rows, "train_b": rows[:1], "test": scored}.items():
        write_lines(folder / f"data/{split}-00000-of-00001.jsonl", own)
    keys = {"ignore_files": ["*_b"], "val_data": val_data, "run": tmp_path / "files"}
    with mock_hub(tmp_path / "cache") as hub:
        hub.push("me/chats", folder)
        with pytest.raises(InputError, match=r"several train splits.*ignore_files=\[train_b\]"):
            corpus("me/chats")
        assert marked("me/chats", tokenizer, ignore_files=["*_b"]) == expected
        first = corpus("me/chats", tokenizer, **keys).examples
        assert {split: len(own) for split, own in first.items()} == {
            "train": 6,
            "val": 6,
            "test": 2,
        }
        write_lines(folder / "data/train_a-00000-of-00001.jsonl", rows[:3])
        hub.push("me/chats", folder)
        assert len(corpus("me/chats", tokenizer, **keys).examples["train"]) == 6
        with pytest.raises(InputError, match=r"dta/train does not exist.*Check --data"):
            corpus("dta/train")
        hub.is_down = True
        assert len(corpus("me/chats", tokenizer, **keys).examples["train"]) == 6


def test_offline_a_name_is_read_from_the_cache_of_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    from support.hub import mock_hub

    with mock_hub(tmp_path / "cache") as hub:
        hub.push("me/chats", write_lines(tmp_path / "a/train.jsonl", [chat("a", "b")]).parent)
        datasets.load_dataset("me/chats")
        hub.is_down = True
        with (
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            mock.patch("datasets.config.HF_HUB_OFFLINE", True),
        ):
            assert marked("me/chats") == [f"{FIRST}[b</s>]"]
            with pytest.raises(InputError, match="dta/train does not exist"):
                marked("dta/train")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "a"},\n{"text": 7}]', ": record 2: 'text' must be text"),
        ("a.json", '[{"text": "a"},\n{"text" "b"}]', ": record 2: .*Expecting ':'.*line 2"),
        ("a.json", '[{"text": "a"}', ": record 2: .*closing ] is missing"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', ": more follows"),
        ("a.json", '[{"text": "\\ud83d"}]', ": record 1: .*half of a character"),
        ("a.json", "[" * 100_000, ": record 1: it nests too deeply"),
        ("a.json", '[{"text": "' + "a" * 300_000, ": record 1: it is longer than the limit"),
        ("a.jsonl", '{"text": "' + "a" * 300_000, ":1: it is longer than the limit"),
        ("a.csv", 'text\n"a\nb"\nc, d\n', ":4: the row has 2 cells, but the header has 1"),
        ("a.csv", 'text\na\n"b\nc\n', ":3: .*Is a quote left open"),
        ("a.csv", "body,kind\na,text\nb,code\n", ":2: .*has 'body', 'kind'"),
        ("a.csv", "question,answer\na,b\n", ":2: .*has 'question', 'answer'.*columns.prompt="),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_is_named_by_file_and_number(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 200_000)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=name + message):
        marked(tmp_path / name)


def test_a_book_is_tokenised_in_spans_and_has_the_tokens_that_it_has_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(documents, "SPAN_CHARACTERS", 20)
    book = "".join(f"bitte Hund{n} =  dog,\n{' ' * (n % 3)}Bär\n\n" for n in range(50)) + "Maus"
    (tmp_path / "a.txt").write_text(f"\n\n{book}{' ' * 200}\n")
    write_lines(tmp_path / "b.jsonl", [{"text": book}])
    write_table(tmp_path / "c.csv", [{"text": book}])
    for path in tmp_path.iterdir():
        assert max(len(span.text) for span in Reader().documents(path)) <= 80
        [example] = corpus(path, max_length=9999, is_other=True).examples["val"]
        assert example.tokens.tolist() == chat_model.tokenizer()(f"{book}</s>").input_ids
