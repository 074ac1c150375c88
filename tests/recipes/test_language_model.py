"""The language-model recipe through the command line, on a tiny Llama."""

import datetime
import io
import json
import math
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

from support import ranks
from support.chat_model import (
    PAIRS,
    TEMPLATE,
    VALIDATION,
    chat,
    run_without_loading,
    write_lines,
    write_model,
    write_pairs,
)
from support.command import findings, refusal, summary, truestep
from truestep.checkpoint import read_weights
from truestep.recipes.language_model import models
from truestep.recipes.runner.trained import TrainedRun

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

BRIEF = "lr=0.01", "samples=0", "score_before=false"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


def command(model, data, run, *more):
    return ["train", "language-model", f"model={model}", "--data", data, "--out", run, *more]


def train(*arguments):
    return truestep(*command(*arguments))


@pytest.fixture(scope="module", params=["lora=false", "lora.rank=8"])
def trained(request, model, pairs, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    keys = "epochs=40", "batch_size=20", "lr=0.02", "max_new_tokens=4", "eval_every_steps=40"
    train(model, pairs, run, request.param, *keys, "checkpoint.every_epochs=40")
    return run


def loaded(folder):
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return network, transformers.AutoTokenizer.from_pretrained(folder)


def loss_by_hand(network, tokenizer, rows):
    """The mean over the completions' tokens, from one pass for each row."""
    losses = []
    for row in rows:
        ids = tokenizer(row["prompt"] + row["completion"] + "</s>", return_tensors="pt").input_ids
        given = len(tokenizer(row["prompt"]).input_ids)
        logits = network(ids).logits[0, given - 1 : -1]
        losses.append(F.cross_entropy(logits, ids[0, given:], reduction="none"))
    return torch.cat(losses).mean()


def perplexity_by_hand(network, tokenizer, rows=VALIDATION):
    return pytest.approx(math.exp(loss_by_hand(network, tokenizer, rows).item()), rel=1e-4)


def weights(run):
    return read_weights(run / "checkpoints")


@pytest.mark.parametrize("packing", ["true", "false"])
def test_training_equals_a_handwritten_loop(model, pairs, tmp_path, packing):
    keys = "epochs=3", "batch_size=7", "gradient_accumulation_steps=3", "weight_decay=0.5"
    train(model, pairs, tmp_path, *BRIEF, *keys, f"packing={packing}")

    network, tokenizer = loaded(model)
    matrices, others = ([p for p in network.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups)
    for step in range(3):
        optimizer.zero_grad()
        loss_by_hand(network, tokenizer, PAIRS[:8] + PAIRS[12:]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (1 - step / 3)
        optimizer.step()
    # Adam magnifies the rounding of a gradient that is nearly zero. Each step moves by up to 0.01.
    torch.testing.assert_close(weights(tmp_path), network.state_dict(), atol=1e-4, rtol=0)
    assert summary(tmp_path)["eval"]["perplexity"] == perplexity_by_hand(network, tokenizer)


def test_a_loaded_model_fetches_no_kernels_from_the_hub(model):
    config = models.describe(str(model)).config
    assert not models.load(str(model), None, config, "float32").use_kernels


def test_batches_are_packed_unless_the_model_cannot_keep_documents_apart(
    model, pairs, tmp_path, monkeypatch
):
    uneven = f"val_data={write_lines(tmp_path / 'uneven.jsonl', [PAIRS[-1], *PAIRS[:2]])}"
    shapes, embed = [], F.embedding
    monkeypatch.setattr(F, "embedding", lambda ids, *a: shapes.append(ids.shape) or embed(ids, *a))
    assert "padded" not in train(model, pairs, tmp_path / "llama", *BRIEF, uneven).text
    assert shapes[-1][0] == 2

    bloom, run = write_model(tmp_path / "model", "bloom"), tmp_path / "bloom"
    said = train(bloom, pairs, run, *BRIEF, uneven).text
    assert "Batches are padded, not packed, because in bloom" in said
    assert shapes[-1][0] == 3


def test_the_report_has_the_scores_before_and_after_and_samples(trained, model):
    before, after = findings(trained)["Before and after"]["rows"]
    assert before[-1] == perplexity_by_hand(*loaded(model))
    assert after[-1] == summary(trained)["eval"]["perplexity"] < before[-1] / 10
    assert findings(trained)["Sample generations"]["rows"][0] == [
        "<s>bitte bitte Hund =",
        " dog",
        " dog",
    ]


def test_eval_repeats_the_scores_and_takes_all_of_other_data(trained, tmp_path):
    scores = summary(trained)["eval"]
    assert json.loads(truestep("eval", trained, "--json").out) == scores
    other = write_lines(tmp_path / "other.jsonl", VALIDATION)
    found = truestep("eval", trained, "--data", other, "packing=false", "--json").out
    assert json.loads(found) == pytest.approx(scores, rel=1e-5)


def test_predict_takes_prompts_files_and_standard_input(trained, tmp_path, monkeypatch):
    (tmp_path / "prompts.txt").write_bytes("Bär =\r\n\r\nMaus =\r\n".encode("utf-8-sig"))
    lines = write_lines(tmp_path / "prompts.jsonl", PAIRS[1:2])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"bitte Hund =\n")))
    found = truestep("predict", trained, "Hund =", tmp_path / "prompts.txt", lines, "-").out
    assert found.splitlines() == [" dog", " bear", "", " mouse", " cat", " dog"]
    found = truestep("predict", trained, "Bär =", "--json").out
    assert json.loads(found) == {"input": "Bär =", "output": " bear"}
    assert truestep("predict", trained, "Bär =", "--set", "temperature=100").out != " bear\n"
    assert "looks like a file" in refusal("predict", trained, "absent.jsonl")


def test_the_export_is_the_trained_model_in_transformers_own_classes(trained, tmp_path):
    folder = tmp_path / "tuned-0.1b"
    truestep("export", trained, folder)
    network, tokenizer = loaded(folder)
    assert summary(trained)["eval"]["perplexity"] == perplexity_by_hand(network, tokenizer)
    assert {type(m).__module__.split(".")[0] for m in network.modules()} == {
        "torch",
        "transformers",
    }
    assert not any(b"truestep" in path.read_bytes() for path in folder.iterdir())
    assert tokenizer.chat_template == TEMPLATE
    assert "no empty folder" in refusal("export", trained, folder)


@pytest.mark.parametrize("trained", ["lora.rank=8"], indirect=True)
def test_lora_keeps_and_can_export_the_adapter_alone(trained, model, tmp_path, monkeypatch):
    assert {min(tensor.shape) for tensor in weights(trained).values()} == {8}
    assert all("lora_" in name for name in weights(trained))
    truestep("export", trained, tmp_path, "--set", "lora.merge=false")
    assert not any(bytes(model.parent) in path.read_bytes() for path in tmp_path.iterdir())
    monkeypatch.chdir(model.parent)  # The adapter names its base by the folder's name.
    network = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert summary(trained)["eval"]["perplexity"] == perplexity_by_hand(network, loaded(model)[1])


def test_lora_refuses_another_base_and_a_whole_model_needs_none(pairs, tmp_path):
    base = write_model(tmp_path / "base")
    for lora in ("true", "false"):
        train(base, pairs, tmp_path / lora, *BRIEF, f"lora={lora}", "--max-steps", 1)
    moved = base.rename(tmp_path / "moved")
    assert "If it has moved, set model" in refusal("eval", tmp_path / "true")
    truestep("eval", tmp_path / "true", f"model={moved}")
    write_model(base, initializer_range=0.1)
    assert "not those that this run's LoRA" in refusal("eval", tmp_path / "true")
    shutil.rmtree(base)
    train(base, pairs, tmp_path / "false", *BRIEF)


@pytest.mark.parametrize("validation", [False, True])
def test_moved_data_is_not_scored_on_its_training_examples(model, tmp_path, validation):
    data, run = write_lines(tmp_path / "data.jsonl", PAIRS), tmp_path / "run"
    keys = [f"val_data={write_lines(tmp_path / 'more.jsonl', VALIDATION)}"] * validation
    train(model, data, run, *BRIEF, *keys, "--max-steps", 1)
    moved = write_lines(tmp_path / "moved.jsonl", [*PAIRS, chat("Hund", "dog")])
    assert json.loads(truestep("eval", run, "--data", moved, "--json").out) == summary(run)["eval"]


@pytest.mark.parametrize("keys", ["ema=true", "lora.dropout=0.2 dtype=bfloat16"])
def test_a_resumed_run_equals_an_unbroken_one(model, pairs, tmp_path, keys):
    keys = pairs / "train.jsonl", *keys.split(), "lr=0.01", "samples=1", "max_new_tokens=2"
    data, *keys = *keys, "epochs=2"
    train(model, data, tmp_path / "unbroken", *keys)
    train(model, data, tmp_path / "resumed", *keys, "--max-steps", 2)
    said = train(model, data, tmp_path / "resumed", *keys).text
    assert "Resuming" in said and "Encoding" not in said
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert findings(resumed) == findings(unbroken)


def test_after_chats_a_prompt_is_a_users_message_and_text_stays_text(model, tmp_path):
    hostile, run = "<b>[red]\x1b[2J", tmp_path / "run"
    data = write_lines(tmp_path / "chats.jsonl", [chat("Hund", hostile)])
    keys = f"val_data={write_lines(tmp_path / 'more.jsonl', [chat('Maus', hostile)])}", "lr=0.03"
    train(model, data, run, *keys, "epochs=40", "eval_every_steps=40", "checkpoint.every_epochs=40")
    assert truestep("predict", run, "Hund", data).out == "<b>[red]\\x1b[2J\n" * 2
    page = (run / "report.html").read_text()
    assert "<td>&lt;b&gt;[red]" in page and "<b>[red]" not in page


def test_two_ranks_start_from_meta_and_train_as_one_does(model, pairs, tmp_path):
    keys = "lr=0.01", "epochs=2", "samples=3", "max_new_tokens=3", "samples_per_step=8"
    layouts = {
        "sharded": ["strategy=sharded"],
        "split": ["strategy=tensor_parallel", "tensor_parallel.size=2"],
        "lora": ["strategy=sharded", "lora=true"],
    }
    commands = [command(model, pairs, tmp_path / n, *keys, *own) for n, own in layouts.items()]
    ranks.run(2, run_without_loading, [*commands[0], "--max-steps", 2], *commands)
    for lora in ("false", "true"):
        train(model, pairs, tmp_path / lora, *keys, f"lora={lora}")

    for name in layouts:
        one, two = tmp_path / ("true" if name == "lora" else "false"), tmp_path / name
        torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=0)
        assert findings(two)["Sample generations"] == findings(one)["Sample generations"]
    scores = json.loads(truestep("eval", tmp_path / "lora", "--json").out)
    assert scores == pytest.approx(summary(tmp_path / "lora")["eval"], rel=1e-5)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_code_that_a_model_names_is_never_run(model, pairs, tmp_path, monkeypatch):
    folder, sign = shutil.copytree(model, tmp_path / "model"), tmp_path / "it-ran"
    (folder / "own.py").write_text(f"open({str(sign)!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, auto_map=classes, attn_implementation="a kernel that is fetched")
    train(folder, pairs, tmp_path / "known", *BRIEF, "--max-steps", 1)
    edit_config(folder, model_type="own")
    assert "which truestep never runs" in refusal(*command(folder, pairs, tmp_path / "unknown"))
    assert not sign.exists()


@pytest.mark.parametrize(
    ("spoil", "keys", "message"),
    [
        (None, "max_length=129", "takes at most 128 tokens"),
        (None, "lora.targets=[q_proj,v_prj]", "Did you mean 'v_proj'"),
        (None, "model=null", "needs a model"),
        (lambda folder: edit_config(folder, num_hidden_layers=2), "", "has no weights for"),
        (lambda folder: edit_config(folder, vocab_size=260), "", "train.jsonl:1: the tokenizer"),
        (lambda folder: edit_config(folder, model_type="t5"), "", "no causal language model"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "", "can't be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "", "has no config.json"),
    ],
)
def test_mistakes_are_named_and_leave_no_run(model, pairs, tmp_path, spoil, keys, message):
    folder, run = shutil.copytree(model, tmp_path / "model"), tmp_path / "run"
    if spoil:
        spoil(folder)
    words = command(folder, pairs, run, *keys.split())
    if "model=" in keys:
        words.remove(f"model={folder}")
    assert message in refusal(*words)
    assert not run.exists()


def test_the_missing_extra_is_named(model, pairs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "truestep[language-model]" in refusal(*command(model, pairs, tmp_path))


def test_doctor_and_explain_work_on_it(model, pairs, tmp_path):
    said = truestep("doctor", "language-model", f"model={model}", "--data", pairs).out
    assert "amp_level=O2" in said
    train(model, pairs, tmp_path, *BRIEF, "--max-steps", 1)
    assert "train.jsonl:" in truestep("explain", tmp_path).out


def test_a_dry_run_counts_the_tokens(model, pairs, tmp_path):
    said = train(model, pairs, tmp_path / "run", "lora=true", "--dry-run").out
    assert "The val split has 5 examples and 34 tokens, of which the loss covers 10." in said
    assert "lr: 0.0002" in said and not (tmp_path / "run").exists()


def test_the_default_max_length_may_not_cut_most_examples(tmp_path):
    model = write_model(tmp_path / "model", max_position_embeddings=4096)
    data = write_lines(tmp_path / "a.jsonl", [chat(a, "?!" * 1100) for a in "abc"] + PAIRS[:2])
    said = refusal(*command(model, data, tmp_path / "run", "--dry-run"))
    assert "Raise it to at most 4096, or set max_length=2048" in said
    said = train(model, data, tmp_path / "run", "max_length=2048", "--dry-run").err
    assert "3 of 5 examples are cut" in said


def test_a_resume_notices_reordered_lines(model, tmp_path):
    data, run = tmp_path / "lines.jsonl", tmp_path / "run"
    write_lines(data, PAIRS)
    train(model, data, run, *BRIEF, "epochs=1", "batch_size=4", "--max-steps", 1)
    write_lines(data, PAIRS[::-1])
    assert "is not what it was" in truestep("resume", run, "--max-steps", 2).err


def test_a_base_model_learns_the_end_of_a_turn_and_stops_there(tmp_path):
    base, run = write_model(tmp_path / "base", template=None), tmp_path / "run"
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE.replace("{{ eos_token }}", "<s>"))
    data = write_lines(tmp_path / "chats.jsonl", [chat("Hund", "dog")])
    keys = f"val_data={write_lines(tmp_path / 'more.jsonl', [chat('Maus', 'dog')])}", "lr=0.03"
    keys += f"chat_template={template}", "epochs=30", "eval_every_steps=30", "max_new_tokens=9"
    train(base, data, run, *keys, "checkpoint.every_epochs=30")
    assert truestep("predict", run, "Hund").out == "dog\n"
    truestep("export", run, tmp_path / "out")
    stops = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert stops["eos_token_id"] == [1, 0]
    said = train(base, data, tmp_path / "lora", *keys, "lora=true", "--dry-run").text
    assert "<assistant>⟦dog</s>⟧" in said and "LoRA can't teach the model to write <s>" in said


def test_a_dry_run_and_the_report_mark_what_is_learnt(model, tmp_path):
    data = write_lines(tmp_path / "data/train.jsonl", [chat("a\x1b[2J", "<b>\nb", "c", "d")]).parent
    write_lines(data / "val.jsonl", PAIRS)
    said = train(model, data, tmp_path / "run", "--dry-run").out
    lines = (
        "<s><user>a\\x1b[2J</s>",
        "<assistant>⟦<b>",
        "b</s>⟧",
        "<user>c</s>",
        "<assistant>⟦d</s>⟧",
    )
    assert "".join(f"#     {line}\n" for line in lines) in said and "train.jsonl:1" in said
    train(model, data, tmp_path / "run", *BRIEF)
    assert "<mark>⟦&lt;b&gt;\nb&lt;/s&gt;⟧</mark>" in (tmp_path / "run/report.html").read_text()


def test_a_template_writes_the_date_of_the_first_start_when_the_run_goes_on(model, tmp_path):
    template, run = tmp_path / "dated.jinja", tmp_path / "run"
    template.write_text('{{ strftime_now("%d %b %Y") }}' + TEMPLATE)
    data = write_lines(tmp_path / "a.jsonl", [chat("a", "b"), chat("c", "d")])
    train(model, data, run, f"chat_template={template}", *BRIEF)

    def first_example():
        recipe = TrainedRun(run).recipe
        recipe.read_data()
        return recipe.model.tokenizer.decode(recipe.corpus.examples["train"][0].tokens)

    path = run / "files/first_start.json"
    facts = json.loads(path.read_text())
    assert first_example().startswith(f"{datetime.date.fromisoformat(facts['day']):%d %b %Y}<s>")
    path.write_text(json.dumps(facts | {"day": "2020-02-03"}))
    assert first_example().startswith("03 Feb 2020<s>")
