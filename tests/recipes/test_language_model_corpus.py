"""The language-model recipe's cache of tokens, its holdout and its sources."""

import os
import pickle
import re
import shutil
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import chat_model
from support.chat_model import PAIRS, chat, write_lines
from support.corpora import corpus, marked
from truestep.errors import InputError
from truestep.recipes.language_model import cache, encoding, records
from truestep.recipes.language_model.documents import Reader
from truestep.recipes.language_model.encoding import Encoder, Kind, Row

pytest.importorskip("transformers")

ROW = Row("a:1", "f" * 16, Kind.COMPLETION, [[5], [6, 7]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/truestep/tokens"


@pytest.fixture
def encodings(monkeypatch):
    """A list that grows by one for each file that is encoded."""
    calls, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *given: calls.append(1) or encode(*given))
    return calls


def test_data_is_encoded_again_only_if_its_tokens_could_differ(tmp_path, encodings, caplog):
    path = write_lines(tmp_path / "a.jsonl", [chat("a", "b"), {"text": ""}, PAIRS[0]])
    first = marked(path)
    assert marked(shutil.copy(path, tmp_path / "b.jsonl"), max_length=64) == first
    assert len(encodings) == 1 and "no text to learn. The first is" in caplog.messages[-1]
    assert caplog.messages[-1].endswith("b.jsonl:2.")

    other_words = chat_model.tokenizer()
    other_words.add_tokens(["<user>"])
    other_template = chat_model.tokenizer(chat_model.TEMPLATE.replace("\n", " "))
    for count, keys in enumerate(
        [{"tokenizer": other_words}, {"tokenizer": other_template}, {"as_chat": True}], 2
    ):
        marked(path, **keys)
        assert len(encodings) == count
    status = path.stat()
    path.write_text(path.read_text().replace('"b"', '"c"'))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert marked(path)[0].endswith("[c</s>]")


def test_a_killed_writer_and_a_damaged_entry_leave_nothing_that_is_used(folder):
    def dying(facts):
        yield from [(0, ROW)] * 100_000
        os._exit(0)

    if not (child := os.fork()):
        cache.cached("key", ["a"], dying)
    os.waitpid(child, 0)
    assert (folder / ".partial-key/tokens").stat().st_size
    for _ in range(2):
        entry = cache.cached("key", ["a"], lambda facts: [(0, ROW)])
        assert entry.arrays.tokens.tolist() == [5, 6, 7] and entry.origin(0) == "a:1"
        (folder / "key/tokens").write_bytes(b"1234")
    assert not (folder / ".partial-key").exists()


def test_a_writer_removes_what_killed_writers_left_and_says_what_the_cache_takes(folder, caplog):
    for key in ("killed", "living"):
        (folder / f".partial-{key}").mkdir(parents=True)
    (folder / ".partial-living/tokens").write_bytes(bytes(50_000))
    with cache.FileLock(folder / ".living.lock"), caplog.at_level("INFO", "truestep"):
        cache.cached("key", ["a"], lambda facts: [(0, ROW)])
    assert [each.name for each in folder.glob(".partial-*")] == [".partial-living"]
    assert f"bytes of the 50.1 kB in {folder}" in caplog.text


def test_a_writer_deletes_old_entries_unless_they_are_in_use(folder):
    def use(key):
        return cache.cached(key, ["a"], lambda facts: [(0, ROW)])

    days = {"old": 15, "recent": 13, "in use": 15, "used again": 15}
    in_use = {key: use(key) for key in days}["in use"]
    for key, age in days.items():
        os.utime(folder / key / "facts.json", (time.time() - age * 24 * 3600,) * 2)
    use("used again")
    use("new")
    assert {each.name for each in folder.glob("[!.]*")} == {*days, "new"} - {"old"}
    assert in_use.arrays.tokens.tolist() == [5, 6, 7]


def test_a_second_writer_waits_and_uses_the_first_writers_entry(monkeypatch):
    is_waiting, writers, lock = threading.Barrier(2), [], cache.FileLock
    monkeypatch.setattr(cache, "FileLock", lambda path: (is_waiting.wait(60), lock(path))[1])

    def write():
        return cache.cached("key", ["a"], lambda facts: writers.append(1) or [(0, ROW)])

    with ThreadPoolExecutor(2) as pool:
        entries = [future.result() for future in [pool.submit(write), pool.submit(write)]]
    assert len(writers) == 1 and [len(entry.arrays.tokens) for entry in entries] == [3, 3]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert marked(write_lines(tmp_path / "a.jsonl", PAIRS[:1])) == ["<s>Hund =[ dog</s>]"]
    assert "HF_DATASETS_CACHE" in caplog.text


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch, folder):
    path, encode = write_lines(tmp_path / "a.jsonl", PAIRS), Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *a: write_lines(path, PAIRS[1:]) and encode(*a))
    with pytest.raises(InputError, match="changed while it was read"):
        marked(path)
    assert not [each for each in folder.iterdir() if each.is_dir()]


def test_neither_the_text_nor_its_tokens_are_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(encoding, "_CHARACTERS_AT_ONCE", 1000)
    monkeypatch.setattr(cache, "_TOKENS_AT_ONCE", 1000)
    peaks, words = [], chat_model.tokenizer()
    for lines in (1000, 1000, 40_000):  # The first pass does the imports.
        (tmp_path / "a.txt").write_text("".join(f"Hund {n} = dog\n" for n in range(lines)))
        tracemalloc.start()
        examples = corpus(tmp_path / "a.txt", words, max_length=2048).examples["train"]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 200_000 < examples.lengths().sum()
    assert len(pickled := pickle.dumps(examples)) < 20_000
    assert pickle.loads(pickled)[7].tokens.tolist() == examples[7].tokens.tolist()


def test_the_size_of_a_batch_changes_no_token(tmp_path, monkeypatch):
    rows = [chat("Hund", "dog", "a ", "b"), chat("Hund", "cat"), {"text": "Maus " * 500}, *PAIRS]
    path, found = write_lines(tmp_path / "a.jsonl", rows), []
    for characters in (1, 1 << 20):
        monkeypatch.setattr(encoding, "_CHARACTERS_AT_ONCE", characters)
        encoder = Encoder(chat_model.tokenizer(), 128, 1000)
        found.append(list(encoder.encode(Reader().documents(path))))
    assert found[0] == found[1] and len(found[0]) > len(rows)


def learnt_text(examples):
    tokens = [token for each in examples for token in each.tokens[each.is_learnt].tolist()]
    return chat_model.tokenizer().decode(tokens)


def words_of(examples):
    return re.findall(r"[a-z]+\d+", learnt_text(examples))


def test_whole_documents_are_held_out_whatever_the_max_length(tmp_path):
    texts = [" ".join([f"d{n}"] * (5 + 400 * (n % 2))) for n in range(60)]
    path = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    short, long = (corpus(path, max_length=length).examples for length in (64, 500))
    assert learnt_text(short["val"]) == learnt_text(long["val"])
    held = learnt_text(long["val"]).split("</s>")[:-1]
    assert len(held) == 3 and set(held) < set(texts)
    assert learnt_text(long["train"]).split("</s>")[:-1] == [t for t in texts if t not in held]


@pytest.mark.parametrize("others", [0, 30])
def test_a_book_is_held_out_in_the_same_spans_whatever_the_max_length(tmp_path, others):
    book = [f"w{n}" for n in range(8000)]
    rows = [{"text": " ".join(book)}, *({"text": f"short{n}"} for n in range(others))]
    path = write_lines(tmp_path / "a.jsonl", rows)
    short, long = (corpus(path, max_length=length).examples for length in (64, 5000))
    train, val = words_of(short["train"]), words_of(short["val"])
    assert val == words_of(long["val"]) and 100 < len(val) < 600
    assert sorted(train + val) == sorted(book + [row["text"] for row in rows[1:]])


@pytest.mark.parametrize("mix", [{}, {"a": 1}])
def test_the_pairs_of_one_prompt_are_held_out_together(tmp_path, mix):
    def pairs(prompts, answers):
        rows = [
            {"prompt": f"p{prompt}", "chosen": " dog", "rejected": f" cat {n}"}
            for n in range(answers)
            for prompt in range(prompts)
        ]
        found = corpus(write_lines(tmp_path / "a.jsonl", rows), mix=mix).examples
        decode = chat_model.tokenizer().decode
        return [[decode(pair.chosen.tokens) for pair in found[s]] for s in ("train", "val")]

    train, val = pairs(40, 5)
    assert (len(train), len(val)) == (190, 10) and not set(train) & set(val)
    assert list(map(len, pairs(1, 40))) == [38, 2]


def test_a_sources_holdout_does_not_depend_on_max_length(tmp_path):
    rows = [{"prompt": "Hund " * (1 + 40 * (n % 2)), "completion": f" d{n}"} for n in range(200)]
    path = write_lines(tmp_path / "a.jsonl", rows)
    short, long = (corpus(path, max_length=n, mix={"a": 1}).examples["val"] for n in (16, 500))
    assert words_of(short) == [word for word in words_of(long) if int(word[1:]) % 2 == 0]


def texts(*numbers):
    return [{"text": f"d{n}"} for n in numbers]


def words_by_split(data, **keys):
    return {split: words_of(own) for split, own in corpus(data, **keys).examples.items()}


def test_scored_documents_are_left_out_of_training(tmp_path, caplog):
    files = {"all": texts(0, 1, 2, 3, 4, 2), "testset": texts(5, 2), "heldout": texts(4, 6)}
    for name, rows in files.items():
        write_lines(tmp_path / f"data/{name}.jsonl", rows)
    (tmp_path / "data/cache-0123456789abcdef.arrow").write_text("what Dataset.map leaves")
    expected = {"train": ["d0", "d1", "d3"], "val": ["d4", "d6"], "test": ["d5", "d2"]}
    assert words_by_split(tmp_path / "data") == expected
    [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert re.search(r"train split: 3 of 6 examples are left out.*all\.jsonl:3", warning)

    write_lines(tmp_path / "data/all.jsonl", texts(2, 4))
    with pytest.raises(InputError, match="all the examples of the train split are left out"):
        corpus(tmp_path / "data")


@pytest.mark.parametrize("mix", [{}, {"main": 1}])
def test_test_documents_stay_out_of_training_beside_a_holdout(tmp_path, mix):
    write_lines(tmp_path / "data/train.jsonl", texts(*range(40)))
    write_lines(tmp_path / "data/test.jsonl", texts(*range(30, 50)))
    found = words_by_split(tmp_path / "data", mix=mix)
    assert set(found["train"]) == {f"d{n}" for n in range(30)} - set(found["val"])


def test_the_scored_start_of_a_longer_text_is_left_out_of_training(tmp_path):
    book = [f"w{n}" for n in range(1000, 3000)]
    for name, words in {"train": book, "val": book[:1000]}.items():
        write_lines(tmp_path / f"data/{name}.jsonl", [{"text": " ".join(words)}])
    train = words_by_split(tmp_path / "data")["train"]
    assert train == book[-len(train) :] and 1000 <= len(train) <= 1250  # A span is 167 words.


@pytest.mark.parametrize(("prompts", "left"), [("abc", 2), ("aaa", 3)])
def test_pairs_of_a_scored_prompt_are_left_out_unless_all_have_it(tmp_path, prompts, left):
    rows = [
        {"prompt": p, "chosen": " dog", "rejected": f" {n}"} for n, p in enumerate("a" + prompts)
    ]
    write_lines(tmp_path / "data/train.jsonl", rows)
    write_lines(tmp_path / "data/val.jsonl", rows[:1])
    assert len(corpus(tmp_path / "data").examples["train"]) == left


def test_a_started_run_is_never_scored_on_what_it_has_trained_on(tmp_path, caplog):
    data, run = write_lines(tmp_path / "a.jsonl", texts(0, 1, 2, 3)), tmp_path / "files"
    val = tmp_path / "b.jsonl"
    for numbers, scored in {(0, 4): ["d0", "d4"], (1, 5): ["d5"], (0, 2): ["d0"]}.items():
        found = words_by_split(data, run=run, val_data=write_lines(val, texts(*numbers)))
        assert found == {"train": ["d1", "d2", "d3"], "val": scored}
    with pytest.raises(InputError, match="val split are left out, since the run may have trained"):
        corpus(data, run=run, val_data=write_lines(val, texts(3)))
    with pytest.raises(InputError, match="trained on all the examples that it could hold out"):
        corpus(data, run=run)
    assert len(corpus(data, run=run, is_other=True).examples["val"]) == 4
    assert "has trained on this data" in caplog.messages[-1]


def test_a_run_keeps_its_holdout_when_data_is_added(tmp_path):
    rows = [{"text": f"d{n}"} for n in range(400)]
    path, run = write_lines(tmp_path / "a.jsonl", rows[:40]), tmp_path / "files"
    held = words_of(corpus(path, run=run).examples["val"])
    assert words_of(corpus(write_lines(path, rows), run=run).examples["val"]) == held
    assert words_of(corpus(path).examples["val"]) != held


@pytest.mark.parametrize("is_other", [False, True])
def test_data_without_a_record_is_refused(tmp_path, is_other):
    (tmp_path / "a.json").write_text("[]")
    with pytest.raises(InputError, match="no token to learn"):
        corpus(tmp_path / "a.json", is_other=is_other)


def test_of_other_data_with_splits_only_the_validation_split_is_encoded(tmp_path, encodings):
    assert len(marked(chat_model.write_pairs(tmp_path / "data"))) == 5 and len(encodings) == 1


def test_each_source_is_a_dataset(tmp_path):
    names = ["train/wiki/a.md", "train/wiki/b.md", "chat_train-01-of-02.jsonl", "chat_val.jsonl"]
    for number, name in enumerate([*names, "code/train.jsonl"]):
        write_lines(tmp_path / "data" / name, [{"text": name}] * (number + 1))
    found = corpus(tmp_path / "data")
    sizes = {name: len(examples) for name, examples in found.sources("train").items()}
    assert sizes == {"chat": 3, "code": 5, "wiki": 2} and list(found.sources("val")) == ["chat"]
    assert found.sources("train")["code"].sample_name(4).endswith("code/train.jsonl:5")


@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"text": f"d{n} " * 500},
        lambda n: {"prompt": f"p{n}", "chosen": " dog", "rejected": " cat"},
    ],
    ids=["long texts", "pairs"],
)
def test_a_copy_of_the_runs_data_is_scored_on_its_holdout(tmp_path, record):
    path, run = write_lines(tmp_path / "a.jsonl", map(record, range(40))), tmp_path / "files"
    held = corpus(path, run=run).examples["val"]
    copy = corpus(shutil.copy(path, tmp_path / "b.jsonl"), run=run, is_other=True)
    assert copy.examples["val"].fingerprint() == held.fingerprint()
