import gzip
import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch

from support.readers import opened
from support.toy_language import toy_splits, write_toy
from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.translate.batches import encode, pad
from truestep.recipes.translate.corpus import Split
from truestep.recipes.translate.records import find_records, read_records
from truestep.recipes.translate.text_files import TextFolder
from truestep.recipes.translate.tokens import END, MARKS, UNKNOWN
from truestep.recipes.translate.translator import TranslationScores
from truestep.recipes.translate.vocabulary import Pieces, Words

REFERENCE = Path(__file__).parents[1] / "reference"
LANGUAGES = "de", "en"


def read(folder, tokenizer="auto", test_split=None):
    return TextFolder(FileTree(folder), LANGUAGES).read(tokenizer, test_split).as_corpus(Holdout())


def words(tmp_path, *sentences, min_count=1):
    Words.learn(sentences, tmp_path / "words", min_count)
    return Words(tmp_path / "words")


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "toy")


SAVED_AS = {
    "byte-order mark": lambda name, text: (name, text.encode("utf-8-sig")),
    "CRLF": lambda name, text: (name, text.replace("\n", "\r\n").encode()),
    "no last newline": lambda name, text: (name, text.rstrip().encode()),
    "empty lines at the end": lambda name, text: (name, f"{text}\n \n".encode()),
    "stray spaces": lambda name, text: (name, text.replace("\n", " \t\n ").encode()),
    "accents apart": lambda name, text: (name, unicodedata.normalize("NFD", text).encode()),
    "gzip": lambda name, text: (f"{name}.gz", gzip.compress(text.encode())),
    "capitals in the name": lambda name, text: (name.upper(), text.encode()),
    "Notepad's ending": lambda name, text: (f"{name}.txt", text.encode()),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_files_as_people_save_them_give_the_same_pairs(toy, saved_as):
    for path in toy.glob("*.de"):
        name, content = SAVED_AS[saved_as](path.name, path.read_text(encoding="utf-8"))
        path.unlink()
        (toy / name).write_bytes(content)
    (toy / "._train.tok.de").write_bytes(b"\x00\x05\x16\x07\xff")
    assert {split.name: split.pairs for split in read(toy)[:3]} == toy_splits()


def test_unicode_line_separators_do_not_shift_the_pairs(tmp_path):
    pairs = [("a\u2028b\x0cc\x85d", "x"), ("e", "y")]
    assert read(write_toy(tmp_path, {"train": pairs, "dev": pairs})).train.pairs == pairs


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_another_encoding_is_named(toy, encoding):
    path = toy / "val.tok.de"
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding)
    with pytest.raises(InputError, match=r"val\.tok\.de is not UTF-8"):
        read(toy)


def test_files_of_unequal_length_are_named(toy):
    path = toy / "test.tok.en"
    path.write_text("\n" + path.read_text())
    with pytest.raises(InputError, match=r"tok\.de has 30 lines.*tok\.en has 31 lines, 1 of them"):
        read(toy)


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("val.tok.en", r"val\.tok\.en is missing"),
        ("train.tok.de", r"needs train\.de and train\.en\. It has train files for: en\."),
        ("train.*", r"needs train\.de and train\.en\. Write one sentence a line"),
    ],
)
def test_a_missing_file_is_named(toy, missing, message):
    for path in toy.glob(missing):
        path.unlink()
    with pytest.raises(InputError, match=message):
        read(toy)


def test_a_file_and_its_archive_must_agree(toy):
    text = (toy / "val.tok.en").read_bytes()
    (toy / "val.tok.en.gz").write_bytes(gzip.compress(text))
    assert read(toy).validation.pairs == toy_splits()["val"]
    (toy / "val.tok.en").write_bytes(text.upper())
    with pytest.raises(InputError, match=r"val\.tok\.en\.gz differ"):
        read(toy)


def test_one_of_several_test_splits_must_be_chosen(toy):
    write_toy(toy, {"test2017": [("neu", "new")]})
    with pytest.raises(InputError, match="several test splits: test, test2017"):
        read(toy)
    with pytest.raises(InputError, match="Did you mean 'test2017'"):
        read(toy, test_split="test2071")
    assert read(toy, test_split="test2017").test.pairs == [("neu", "new")]


def test_tok_files_are_preferred_unless_sentencepiece_is_asked_for(tmp_path):
    splits = {"train": [("sein hund .", "it &apos;s &quot; his &amp; hers .")] * 2}
    write_toy(write_toy(tmp_path, splits), {"train": [("sein hund .", "his .")] * 2}, tok=False)
    tokenised, raw = read(tmp_path), read(tmp_path, "sentencepiece")
    assert tokenised.tokenised and not raw.tokenised
    assert tokenised.train.pairs == [("sein hund .", "it 's \" his & hers .")]
    assert raw.train.pairs == [("Sein hund.", "His.")]


def test_without_a_validation_split_some_pairs_are_held_out(tmp_path, caplog):
    pairs = toy_splits()["train"]
    with caplog.at_level("INFO", "truestep"):
        corpus = read(write_toy(tmp_path, {"train": pairs}))
    assert sorted(corpus.train.pairs + corpus.validation.pairs) == sorted(pairs)
    assert "34 of 340 training pairs are held out" in caplog.text
    assert corpus == read(tmp_path)


def test_empty_sentences_are_counted_and_keep_the_others_paired(tmp_path, caplog):
    pairs = [("a", "x"), ("", "y"), ("c", " "), ("d", "z")]
    corpus = read(write_toy(tmp_path, {"train": pairs, "val": pairs[:1]}))
    assert corpus.train.pairs == [("a", "x"), ("d", "z")]
    assert "left out 2 of 4 pairs with an empty side (the first is number 2)" in caplog.text
    with pytest.raises(InputError, match=r"val\.tok\.en: there is no pair"):
        read(write_toy(tmp_path, {"val": pairs[1:3]}))


def test_long_pairs_are_left_out_of_training_but_scored_whole(tmp_path, caplog):
    both = [words(tmp_path, "a b")] * 2
    split = Split("some", [("a a", "b b"), ("a a a", "b"), ("a", "b b b")])
    assert encode(split, both, 2, training=True) == [([4, 4], [5, 5], "b b")]
    assert "left out 2 of 3 pairs that are longer than max_length=2" in caplog.text
    assert encode(split, both, 2, training=False)[1:] == [
        ([4, 4], [5], "b"),
        ([4], [5, 5], "b b b"),
    ]
    with pytest.raises(InputError, match="all 3 pairs of the some split are longer"):
        encode(split, both, 1, training=True)


def test_rare_words_and_typed_marks_are_unknown(tmp_path):
    vocabulary = words(tmp_path, "b a <pad> a", "a b <pad> c", min_count=2)
    assert vocabulary.words == [*MARKS, "a", "b"]
    assert vocabulary.encode("b  c\t<pad> <eos> a") == [5, UNKNOWN, UNKNOWN, UNKNOWN, 4]
    with pytest.raises(InputError, match="Set min_count=1"):
        words(tmp_path, "a b", min_count=2)


def test_typed_text_is_split_like_tokenised_text(tmp_path):
    tokenised = 'mr. o \'s t-shirt , " läuft " 3.5 km .'
    vocabulary = words(tmp_path, tokenised)
    typed = vocabulary.encode_typed('Mr. O\'s T-Shirt, "läuft" 3.5 km.')
    assert vocabulary.decode(typed) == tokenised


def test_pieces_spell_words_that_the_text_lacks(tmp_path):
    text = [source for source, _ in toy_splits()["train"]]
    Pieces.learn(text, tmp_path / "model", 60)
    vocabulary = Pieces(tmp_path / "model")
    assert len(vocabulary) == 60
    assert vocabulary.decode([*vocabulary.encode("weiche hölzer."), END]) == "weiche hölzer."
    with pytest.raises(InputError, match="more pieces than different characters"):
        Pieces.learn(text, tmp_path / "model", 10)


def test_scores_match_a_calculation_by_hand(tmp_path):
    vocabulary = words(tmp_path, "a b c d e f")
    scores = TranslationScores(vocabulary, 0.0)
    for written, reference in [("a b c d <unk>", "a b c d <unk>"), ("c d e f", "c d e f a")]:
        ids = pad([[*vocabulary.encode(written), END]])
        output = {"ids": ids, "logits": torch.zeros(*ids.shape, 10)}
        scores.update(output, {"ids": ids, "text": [reference]})
    precisions, brevity = 8 / 9 * 6 / 7 * 4 / 5 * 2 / 3, torch.e ** (1 - 10 / 9)
    assert scores.compute()["bleu"] == pytest.approx(100 * brevity * precisions**0.25)
    assert scores.compute()["perplexity"] == pytest.approx(10)


@pytest.fixture
def records(tmp_path):
    for name in ("gru.mindrecord", "gru.mindrecord.db"):
        shutil.copyfile(REFERENCE / "files" / name, tmp_path / name)
    return tmp_path / "gru.mindrecord"


def test_records_give_the_masked_ids_as_words(records):
    rows = json.loads((REFERENCE / "mindrecord.json").read_text())["datasets"][0]["rows"]
    records.with_name("vocab.en").write_text("".join(f"w{i}\n" for i in range(40_000)))

    def sentence(row, side, prefix):
        ids = row[f"{side}_ids"][: sum(row[f"{side}_mask"])]
        return " ".join(f"{prefix}{i}" for i in ids if i >= len(MARKS))

    corpus = opened("translate-gru", records.parent).corpus
    expected = [(sentence(row, "source", ""), sentence(row, "target", "w")) for row in rows]
    assert sorted(corpus.train.pairs + corpus.validation.pairs) == sorted(expected)


def test_the_scripts_names_tell_the_splits_apart(records):
    for split in ("test", "train"):
        for suffix in ("", ".db"):
            copy = records.with_name(f"multi30k_{split}_mindrecord_32{suffix}")
            shutil.copyfile(f"{records}{suffix}", copy)
    data = FileTree(records.parent)
    train = find_records(data)
    assert train.name == "multi30k_train_mindrecord_32"
    assert len(read_records(data, train, LANGUAGES, None).test.pairs) == 150


def test_records_that_do_not_fit_are_refused(records):
    records.with_name("vocab.de").write_text("\n".join(MARKS))
    with pytest.raises(InputError, match=r"row 0: source_ids holds 22061, but .*vocab\.de has 4"):
        opened("translate-gru", records)
    with pytest.raises(InputError, match="but translation needs source_ids, source_mask"):
        opened("translate-gru", REFERENCE / "files" / "one_blob.mindrecord")


def test_multi30k_is_read_as_it_is(shared):
    corpus = read(shared / "data" / "multi30k")
    sizes = {split.name: len(split.pairs) for split in corpus[:3]}
    assert sizes == {"train": 29_000, "val": 1014, "test2016": 1000}
    assert corpus.tokenised
