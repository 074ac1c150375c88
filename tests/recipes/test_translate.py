import io
import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from support import ranks
from support.command import findings, refusal, summary, truestep
from support.commands_in_turn import run_all
from support.toy_language import as_typed, toy_splits, write_toy
from truestep.checkpoint import read_weights

RECORDS = Path(__file__).parents[1] / "reference" / "files" / "gru.mindrecord"
SMALL = {
    "translate-gru": ["embedding_width=24", "encoder_width=16", "width=32"],
    "translate-transformer": ["layers=1", "width=32", "heads=2", "feed_forward_width=32"],
}
STRATEGIES = {
    "data_parallel": "translate-gru",
    "sharded": "translate-transformer",
    "local_sgd": "translate-transformer",
}
UNEVEN_STEPS = "epochs=2", "batch_size=70", "dropout=0", "beam_size=1"
each_recipe = pytest.mark.parametrize("recipe", SMALL)


def command(recipe, data, run, *more):
    return ["train", recipe, *SMALL[recipe], "--data", data, "--out", run, *more]


def train(*arguments):
    return truestep(*command(*arguments))


def steps(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == "step"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    splits = toy_splits()
    splits["val"] += [("ein zebra .", "a zebra .")] * 3
    return write_toy(tmp_path_factory.mktemp("toy"), splits)


@pytest.fixture(scope="module", params=SMALL)
def trained(request, toy, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    train(request.param, toy, run, "epochs=8", "batch_size=16", "lr=0.008", "dropout=0")
    return run


def test_it_learns_to_translate_sentences_that_it_has_not_seen(trained):
    result = summary(trained)
    assert result["history"][0]["eval"]["bleu"] < 60
    assert result["eval"]["bleu"] > 95
    assert 0 < result["eval"]["normalized_loss"] < 0.1
    assert result["eval"]["perplexity"] == pytest.approx(math.exp(result["eval"]["loss"]))


def test_eval_repeats_the_final_scores_and_can_take_the_other_split(trained):
    assert json.loads(truestep("eval", trained, "--json").out) == summary(trained)["eval"]
    greedy = truestep("eval", trained, "score_on=validation", "beam_size=1", "--json")
    assert json.loads(greedy.out) == summary(trained)["history"][-1]["eval"]


def test_predict_translates_typed_sentences_and_files_line_for_line(trained, tmp_path):
    file = tmp_path / "input.txt"
    file.write_bytes("ein bär öl sucht .\r\n\r\nEin Kind Käse trägt.\r\n".encode("utf-8-sig"))
    assert truestep("predict", trained, "Ein weißer Hund Brot sieht.", file).out.splitlines() == [
        "a white dog sees bread .",
        "a bear seeks oil .",
        "",
        "a child carries cheese .",
    ]
    assert "looks like a file" in refusal("predict", trained, tmp_path / "absent.txt")
    assert "cut to max_length=100" in truestep("predict", trained, "hund " * 101).err


def test_predict_takes_sentences_from_standard_input(trained, monkeypatch):
    german, english = toy_splits()["train"][0]
    piped = f"{german}\r\n\r\nnotes.txt\r\n".encode("utf-8-sig")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    found = [json.loads(line) for line in truestep("predict", trained, "--json").out.splitlines()]
    assert found[0] == {"input": german, "translation": english}
    assert [one["input"] for one in found[1:]] == ["", "notes.txt"]


def test_the_report_shows_sample_translations(trained):
    rows, test = findings(trained)["Sample translations"]["rows"], dict(toy_splits()["test"])
    assert len(rows) == 16 and all(test[source] == reference for source, _, reference, _ in rows)
    assert rows[-1][1:] == [rows[-1][2], rows[-1][2], 100]


def test_the_vocabulary_holds_training_words_only(trained):
    words = (trained / "files" / "source.words").read_text(encoding="utf-8").split()
    assert set(words[4:]) == {word for pair in toy_splits()["train"] for word in pair[0].split()}


def test_raw_text_is_learned_in_shared_pieces_and_predict_needs_no_data(tmp_path):
    data, run = write_toy(tmp_path / "raw", tok=False), tmp_path / "run"
    options = "epochs=8", "batch_size=16", "lr=0.008", "dropout=0", "weight_sharing=all"
    train("translate-transformer", data, run, *options)
    vocabularies = [path.name for path in (run / "files").iterdir() if path.suffix != ".json"]
    assert vocabularies == ["joint.model"]
    assert summary(run)["eval"]["bleu"] > 90
    shutil.rmtree(data)
    source, target = map(as_typed, toy_splits()["test"][0])
    assert truestep("predict", run, source).out == f"{target}\n"


@each_recipe
def test_a_resumed_run_ends_with_the_same_bits(recipe, toy, tmp_path):
    options = ["epochs=2", "beam_size=1", *["teacher_forcing=0.5"] * (recipe == "translate-gru")]
    train(recipe, toy, tmp_path / "whole", *options)
    train(recipe, toy, tmp_path / "parts", *options, "--max-steps", 4)
    assert summary(tmp_path / "parts")["step"] == 4
    train(recipe, toy, tmp_path / "parts", *options)
    torch.testing.assert_close(
        read_weights(tmp_path / "parts"), read_weights(tmp_path / "whole"), rtol=0, atol=0
    )


@each_recipe
def test_mixed_precision_follows_fp32(recipe, toy, tmp_path):
    options = "epochs=1", "lr=0.02", "beam_size=2", "loss_scale=1024"
    train(recipe, toy, tmp_path / "full", *options)
    for level, dtype in (("O1", "bfloat16"), ("O2", "float16")):
        train(recipe, toy, tmp_path / level, *options, f"amp_level={level}", f"amp_dtype={dtype}")
        half, full = (summary(tmp_path / name)["eval"]["loss"] for name in (level, "full"))
        assert half != full, level
        assert half == pytest.approx(full, rel=0.02), level


def test_the_gru_logs_time_loss_overflow_and_scale(toy, tmp_path):
    options = "amp_level=O2", "amp_dtype=float16", f"loss_scale.initial={2**20}", "beam_size=1"
    train("translate-gru", toy, tmp_path, "epochs=2", *options)
    first, *_, last = steps(tmp_path)
    assert first["skipped"] and not last["skipped"]
    assert first["loss_scale"] == 2**20 > last["loss_scale"]
    assert first["time"] < last["time"]
    assert first["loss"] > last["loss"]


@pytest.fixture(scope="module")
def on_two_ranks(toy, tmp_path_factory):
    """A run folder for each strategy."""
    folder = tmp_path_factory.mktemp("ranks")
    commands = (
        command(recipe, toy, folder / strategy, *UNEVEN_STEPS, f"strategy={strategy}")
        for strategy, recipe in STRATEGIES.items()
    )
    ranks.run(2, run_all, *commands)
    return folder


@pytest.mark.parametrize("strategy", ["data_parallel", "sharded"])
def test_two_ranks_match_one_that_accumulates(strategy, on_two_ranks, toy, tmp_path):
    train(STRATEGIES[strategy], toy, tmp_path, *UNEVEN_STEPS, "gradient_accumulation_steps=2")
    two = summary(on_two_ranks / strategy)
    assert two["world_size"] == 2
    assert two["eval"] == pytest.approx(summary(tmp_path)["eval"], rel=1e-3)


def test_local_sgd_learns_and_saves_the_weights_that_it_scored(on_two_ranks):
    run = on_two_ranks / "local_sgd"
    first, second = summary(run)["history"]
    assert second["eval"]["loss"] < first["eval"]["loss"]
    assert json.loads(truestep("eval", run, "--json").out) == pytest.approx(summary(run)["eval"])


@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ("translate-gru", [1e-3 * (1 / 3 + 2 / 3 * i / 300) for i in range(3)]),
        ("translate-transformer", [2 * 32**-0.5 * t * 8000**-1.5 for t in (1, 2, 3)]),
    ],
)
def test_presets_follow_the_published_schedules(recipe, rates, toy, tmp_path):
    train(recipe, toy, tmp_path, "preset=published", "--max-steps", 3)
    assert [row["lr"] for row in steps(tmp_path)] == pytest.approx(rates)


def test_the_gru_trains_from_mindrecord(tmp_path):
    options = "min_count=1", "max_length=36", "epochs=2", "lr=0.02", "beam_size=1"
    train("translate-gru", RECORDS, tmp_path, *options)
    first, second = summary(tmp_path)["history"]
    assert second["loss"] < first["loss"]
    assert "22061" in (tmp_path / "files" / "source.words").read_text().split()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("preprocess=na", "preprocess takes each of the letters 'nd'"),
        ("postprocess=dxa", "but got 'dxa'"),
        ("width=130", "width=130 must be a multiple of heads=4"),
        ("source_language=EN", "are both 'EN'"),
        ("target_language=fr", "It has train files for: de, en."),
        ("max_length=2", "all 340 pairs of the train split are longer"),
        ("min_count=999", "Set min_count=1"),
    ],
)
def test_mistakes_are_named_and_leave_no_run(override, message, toy, tmp_path):
    run = tmp_path / "run"
    assert message in refusal(
        "train", "translate-transformer", override, "--data", toy, "--out", run
    )
    assert not run.exists()


def test_a_resume_notices_reordered_pairs(tmp_path):
    splits, run = toy_splits(), tmp_path / "run"
    data = write_toy(tmp_path, splits)
    train("translate-gru", data, run, "batch_size=16", "beam_size=1", "--max-steps", 1)
    write_toy(tmp_path, splits | {"train": splits["train"][::-1]})
    assert "is not what it was" in truestep("resume", run, "--max-steps", 2).err
