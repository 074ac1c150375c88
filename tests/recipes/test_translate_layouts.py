"""Parallel text as it is published: in tables, in JSON Lines, and under other toolkits' names."""

import json
import re

import pytest

from support.readers import opened, started
from support.toy_language import toy_splits, write_toy
from truestep.errors import InputError

PAIRS = {
    "train": [("Ja, gut.", "Yes, fine."), ('"Öl", sagt er.', '"Oil", he says.')],
    "val": [("Nein.", "No.")],
}


def read(data, *keys):
    corpus = opened("translate-gru", data, *keys).corpus
    return {"train": corpus.train.pairs, "val": corpus.validation.pairs}


def quoted(text):
    return '"{}"'.format(text.replace('"', '""')) if '"' in text else text


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("{}.tsv", "", lambda de, en: f"{de}\t{en}"),
        ("{}.tsv", "", lambda de, en: f"12\t{de}\t34\t{en}"),
        ("{}.tsv", "\ufeffEN\tDE\r\n", lambda de, en: f"{quoted(en)}\t{quoted(de)}\r"),
        ("{}.csv", "source;target\n", lambda de, en: f"{quoted(de)};{quoted(en)}"),
        ("{}.jsonl", "", lambda de, en: json.dumps({"translation": {"en": en, "de": de}})),
        ("{}.jsonl", "", lambda de, en: json.dumps({"id": 1, "src": de, "tgt": en})),
    ],
    ids=["tsv", "tatoeba", "excel", "csv", "hugging face", "jsonl"],
)
def test_files_with_both_sides(tmp_path, name, header, line):
    for split, pairs in PAIRS.items():
        text = header + "".join(f"{line(*pair)}\n" for pair in pairs)
        (tmp_path / name.format(split)).write_bytes(text.encode())
    assert read(tmp_path) == PAIRS
    alone = read(tmp_path / name.format("train"))
    assert sorted(alone["train"] + alone["val"]) == sorted(PAIRS["train"])


def test_a_quoted_line_break_in_a_tsv_file_is_a_space_but_stray_quotes_are_text(tmp_path):
    (tmp_path / "val.tsv").write_text("ja\tyes\n")
    (tmp_path / "train.tsv").write_text('"ein\r\nhund"\ta dog\nkatze\t"a ""fat""\ncat"\nkuh\tcow\n')
    pairs = [("ein hund", "a dog"), ("katze", 'a "fat" cat'), ("kuh", "cow")]
    assert read(tmp_path)["train"] == pairs
    assert read(tmp_path, "tsv_line_breaks=false")["train"][0] == ('hund"', "a dog")
    (tmp_path / "train.tsv").write_text('hallo\t"hello\ndu"\tyou\n')
    assert read(tmp_path)["train"] == [("hallo", '"hello'), ('du"', "you")]


def write_sides(folder, names):
    for split, pairs in PAIRS.items():
        for name, lines in zip(names, zip(*pairs, strict=True), strict=True):
            (folder / name.format(split)).write_text("\n".join(lines))


@pytest.mark.parametrize(
    "names",
    [("{}.de-en.de", "{}.de-en.en"), ("src-{}.txt", "tgt-{}.txt"), ("{}.source", "{}.target")],
    ids=["fairseq", "opennmt", "source and target"],
)
def test_other_toolkits_names(tmp_path, names):
    write_sides(tmp_path, names)
    assert read(tmp_path) == PAIRS


def test_explicit_paths(tmp_path, monkeypatch):
    write_sides(tmp_path, ("x{}", "y{}"))
    keys = "train_files=[xtrain,ytrain]", "val_files=[xval,yval]"
    assert read(tmp_path, *keys) == PAIRS
    monkeypatch.chdir(tmp_path)
    assert read(None, *keys) == PAIRS
    assert opened("translate-gru", None, *keys).settings.val_files[0] == tmp_path / "xval"


def test_each_file_is_accounted_for(tmp_path, caplog):
    caplog.set_level("INFO", "truestep")
    write_sides(tmp_path, ("{}.de", "{}.en"))
    (tmp_path / "extra.tsv").write_text("ja\tyes\n")
    assert read(tmp_path) == PAIRS
    assert caplog.messages == [
        "Read as train: train.de, train.en.",
        "Read as val: val.de, val.en.",
        "Passed over: extra.tsv.",
    ]
    (tmp_path / "extra.tsv").rename(tmp_path / "test.tsv")
    with pytest.raises(InputError, match=r"test\.tsv is named as the test split.*test_files"):
        read(tmp_path)
    assert read(tmp_path, "test_files=test.tsv") == read(tmp_path, "ignore_files=test.*") == PAIRS


def test_a_lone_test_file_is_trained_on_only_if_it_is_named(tmp_path):
    (tmp_path / "test.tsv").write_text("ja.\tyes.\nnein.\tno.\n")
    with pytest.raises(InputError, match=r"would be trained on.*train_files=test\.tsv"):
        read(tmp_path)
    assert read(tmp_path, "train_files=test.tsv") == read(tmp_path / "test.tsv")


def test_a_stray_cr_does_not_shift_the_pairs(tmp_path):
    (tmp_path / "train.de").write_bytes(b"eins\rzwei\ndrei\nvier\n")
    (tmp_path / "train.en").write_bytes(b"one two\r\nthree\r\nfour\rfive\r\n")
    (tmp_path / "val.de").write_bytes(b"ja\r\r\nnein\r")
    (tmp_path / "val.en").write_bytes(b"yes\nno\n")
    assert read(tmp_path) == {
        "train": [("eins zwei", "one two"), ("drei", "three"), ("vier", "four five")],
        "val": [("ja", "yes"), ("nein", "no")],
    }
    (tmp_path / "pairs.tsv").write_bytes(b"eins\rzwei\tone two\ndrei\tthree\n")
    assert read(tmp_path, "val_files=pairs.tsv")["val"] == read(tmp_path)["train"][:2]


def test_sentences_that_end_in_cr_alone_are_refused(tmp_path):
    write_sides(tmp_path, ("{}.de", "{}.en"))
    (tmp_path / "val.de").write_bytes(b"ja\rnein\r")
    (tmp_path / "val.en").write_bytes(b"yes\rno\r")
    with pytest.raises(InputError, match=r"val\.de is a single line, since CR alone"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.tsv", "a\tb\nc\td\ne\tf\tg\n", "train.tsv:3: the row has more cells"),
        ("train.tsv", "fr\ten\noui\tyes\n", "Set source_language"),
        ("train.jsonl", '{"de": "a", "en": "b"}\n{"de": "a"', "train.jsonl:2: each line must be"),
        ("train.jsonl", '{"fr": "a", "en": "b"}', "has the keys 'fr', 'en'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path)


def test_the_holdout_follows_the_sentences(tmp_path):
    pairs, held = toy_splits()["train"], []
    for own in (pairs, pairs[1:] + toy_splits()["test"]):
        data = write_toy(tmp_path / "data", {"train": own})
        held.append(started("translate-gru", data, tmp_path / "files").corpus.validation.pairs)
    assert [pair for pair in held[0] if pair != pairs[0]] == held[1]


def test_a_header_of_language_names_does_not_choose_the_direction(tmp_path):
    (tmp_path / "train.csv").write_text("English,German\na dog,ein Hund\na cat,eine Katze\n")
    with pytest.raises(InputError, match="source_language=English target_language=German"):
        opened("translate-gru", tmp_path)
    keys = "source_language=German", "target_language=English"
    corpus = opened("translate-gru", tmp_path, *keys).corpus
    assert ("ein Hund", "a dog") in corpus.train.pairs + corpus.validation.pairs
