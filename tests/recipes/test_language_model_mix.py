"""`mix` gives each source its share of the learnt tokens, and `max_items` ends the run."""

import itertools
import json
import math
import shutil

import pytest
import torch

from support.chat_model import ANIMALS, write_lines, write_model
from support.command import refusal, summary, truestep
from support.tiny import assert_identical
from truestep.checkpoint import read_weights
from truestep.recipes.language_model import packing

transformers = pytest.importorskip("transformers")

KEYS = "lr=0.01", "samples=0", "score_before=false", "batch_size=4", "warmup_steps=0"
MIX = "mix.short=1", "mix.long=3"
LEARNT = {"short": 2, "long": 6, "new": 4}
"""The learnt tokens in each source's examples, with the end of the text."""


def rows_of(source, count=24):
    prompts = itertools.islice(itertools.product(ANIMALS, repeat=3), count)
    answer = " dog" * (LEARNT[source] - 1)
    return [{"prompt": " ".join(words) + " =", "completion": answer} for words in prompts]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def data(tmp_path):
    """One source has a validation file, and the other is a folder without any."""
    write_lines(tmp_path / "data/short_train.jsonl", rows_of("short")[3:])
    write_lines(tmp_path / "data/short_val.jsonl", rows_of("short")[:3])
    write_lines(tmp_path / "data/long/a.jsonl", rows_of("long", 12))
    return tmp_path / "data"


@pytest.fixture
def seen(monkeypatch):
    """Each source's examples that training has had, and under "items" each batch's count."""
    found, packed = {name: [] for name in (*LEARNT, "items")}, packing.packed
    source_of = {count: source for source, count in LEARNT.items()}

    def noting(examples, **options):
        if len(examples) >= 4:  # No validation set has as many.
            found["items"].append(sum(example.is_learnt.sum() for example in examples))
            for example in examples:
                found[source_of[example.is_learnt.sum()]].append(tuple(example.tokens))
        return packed(examples, **options)

    monkeypatch.setattr(packing, "packed", noting)
    return found


def command(model, data, run, *more):
    return ["train", "language-model", f"model={model}", "--data", data, "--out", run, *KEYS, *more]


def logged(run, event):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == event]


def assert_rates_fall_with_the_tokens(run, budget, seen):
    steps = logged(run, "step")
    before = [0, *itertools.accumulate(seen["items"])]
    assert before[-2] < budget <= before[-1] == summary(run)["items"]
    expected = [0.01 * (1 - items / budget) for items in before[:-1]]
    assert [row["lr"] for row in steps] == pytest.approx(expected, rel=1e-4)


def loss_by_hand(network, tokenizer, rows):
    total = 0
    for row in rows:
        ids = tokenizer(row["prompt"] + row["completion"] + "</s>", return_tensors="pt").input_ids
        given = len(tokenizer(row["prompt"]).input_ids)
        logits = network(ids).logits[0, given - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, given:]).item()
    return total / len(rows)


def test_shares_budget_and_scores(model, data, tmp_path, seen):
    run = tmp_path / "run"
    said = truestep(*command(model, data, run, *MIX, "max_items=3.2e2", "checkpoint.best=loss"))
    assert "long has 66 learnt tokens. At 75% of 320, that makes 3.64 passes." in said.text
    assert (2 * len(seen["short"]), 6 * len(seen["long"])) == (80, 240)
    assert_rates_fall_with_the_tokens(run, 320, seen)

    truestep("export", run, tmp_path / "tuned")
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    trained = {tokenizer.decode(tokens[1:]).partition(" =")[0] for tokens in seen["long"]}
    (held,) = [row for row in rows_of("long", 12) if row["prompt"][:-2] not in trained]
    short, long = (loss_by_hand(network, tokenizer, r) for r in (rows_of("short")[:3], [held]))
    evaluations, scores = logged(run, "eval"), summary(run)["eval"]
    assert [row["step"] for row in evaluations] == list(range(2, 21, 2))
    assert evaluations[-1]["eval"] == scores
    assert (scores["short"]["loss"], scores["long"]["loss"]) == pytest.approx((short, long), 1e-3)
    assert scores["loss"] == pytest.approx((3 * 2 * short + 6 * long) / 12, 1e-3)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    assert not summary(run)["stopped"]

    moved = shutil.copytree(data, tmp_path / "moved")
    again = json.loads(truestep("eval", run, "--data", moved, "--json").out)
    assert again["loss"] == pytest.approx(scores["loss"])
    assert "already finished, after 320 items" in truestep("resume", run).text
    truestep("resume", run, "max_items=330")
    assert summary(run)["step"] == 21


def test_a_resume_is_exact_and_may_change_weights_sources_and_batches(model, data, tmp_path, seen):
    whole, run = tmp_path / "whole", tmp_path / "run"
    keys = *MIX, "max_items=320", "eval_every_steps=100"
    truestep(*command(model, data, whole, *keys, "--max-steps", 5))
    truestep("verify", whole)
    for examples in seen.values():
        examples.clear()
    truestep(*command(model, data, run, *keys, "--max-steps", 2))
    truestep("resume", run, "--max-steps", 5)
    assert_identical(*(read_weights(each / "checkpoints") for each in (run, whole)))

    write_lines(data / "new.jsonl", rows_of("new", 9))
    truestep("resume", run, "mix.long=1", "mix.new=2", "batch_size=6")
    assert_rates_fall_with_the_tokens(run, 320, seen)
    assert 4 * len(seen["new"]) == pytest.approx(120, abs=12)
    for source, length in {"short": 21, "long": 11, "new": 8}.items():
        first, second = seen[source][:length], seen[source][length : 2 * length]
        assert len(set(first)) == len(set(seen[source])) == length
        assert len(set(second)) == len(second) > 0
    assert summary(run)["eval"].keys() == {"loss", "perplexity", "short", "long", "new"}


def test_a_budget_needs_no_mix_and_a_mix_no_budget(model, data, tmp_path, seen):
    truestep(*command(model, data / "long", tmp_path / "run", "max_items=48"))
    assert_rates_fall_with_the_tokens(tmp_path / "run", 48, seen)
    said = refusal("resume", tmp_path / "run", "mix.a=1", "max_items=99")
    assert "can't turn mix on or off" in said
    said = truestep(*command(model, data, tmp_path / "dry", *MIX, "epochs=2", "--dry-run")).text
    assert "short has 42 learnt tokens. At 25% of 216, that makes 1.29 passes." in said
    assert "the run has about 14 steps" in said


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("mix.shorts=1", "mix.long=1"), "Did you mean 'short'"),
        (("mix.long=1",), "mix has no weight for 'new_v2'"),
        (MIX, "as in mix.new_v2=1"),
        (("mix.long=0", "mix.short=0"), "at least one weight must be above 0"),
        (("mix.long=-1", "mix.short=1"), "bad value -1 for 'mix.long'"),
        (("max_items=2.5",), "bad value 2.5 for 'max_items'"),
    ],
)
def test_bad_keys_are_refused_before_training(model, data, tmp_path, keys, message):
    write_lines(data / "new.v2_train.jsonl", rows_of("new"))
    assert message in refusal(*command(model, data, tmp_path / "run", *keys))
    assert not (tmp_path / "run").exists()
