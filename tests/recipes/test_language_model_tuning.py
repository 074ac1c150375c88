"""Preferences, earlier runs, QLoRA and chats in the language-model recipe, on a tiny Llama."""

import csv
import io
import json
import math
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

from support.chat_model import ANIMALS, PAIRS, chat, write_lines, write_model, write_pairs
from support.command import findings, refusal, summary, truestep
from truestep.checkpoint import read_weights

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

OTHER = dict(zip(ANIMALS.values(), ["cat", "bear", "mouse", "dog dog"], strict=True))
PREFERENCES = [
    {"prompt": prompt, "chosen": f" {OTHER[answer.strip()]}", "rejected": answer}
    for prompt, answer in (pair.values() for pair in PAIRS[:8])
]
BRIEF = "samples=0", "workers=0", "max_new_tokens=3"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    write_model(folder / "base")
    write_pairs(folder / "answers")
    for split, rows in {"train": PREFERENCES[:3], "val": PREFERENCES[3:]}.items():
        write_lines(folder / "preferences" / f"{split}.jsonl", rows)
    return folder


def command(model, data, run, *keys):
    return "train", "language-model", f"model={model}", "--data", data, "--out", run, *BRIEF, *keys


def train(*arguments):
    return truestep(*command(*arguments))


def exported(run, *more):
    target = run.with_name(f"{run.name}-export")
    truestep("export", run, target, *more)
    return target


def loaded(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model)


def log_odds(network, model, rows):
    """For each pair, the chosen answer's log-probability minus the rejected answer's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def logprob(prompt, answer):
        ids = tokenizer(f"{prompt}{answer}</s>", return_tensors="pt").input_ids
        given = len(tokenizer(prompt).input_ids)
        logits = network(ids).logits[0, given - 1 : -1]
        return -F.cross_entropy(logits, ids[0, given:], reduction="sum")

    return torch.stack(
        [logprob(r["prompt"], r["chosen"]) - logprob(r["prompt"], r["rejected"]) for r in rows]
    )


def scores_by_hand(model, reference, beta=0.1):
    now, first = (log_odds(loaded(each), each, PREFERENCES[3:]) for each in (model, reference))
    margins = beta * (now - first).detach()
    assert margins.abs().min() > 1e-4
    each = {"loss": -F.logsigmoid(margins), "margin": margins, "accuracy": margins > 0}
    means = {k: v.float().mean().item() for k, v in (each | {"chosen_likelier": now > 0}).items()}
    return pytest.approx(means, abs=2e-5)


def scores(run, *keys):
    return json.loads(truestep("eval", run, "--json", *keys).out)


def test_pairs_are_trained_as_by_a_handwritten_loop_with_the_named_optimizer(folder, tmp_path):
    keys = "optimizer=sgd", "momentum=0.5", "schedule=cosine", "lr=0.1", "min_lr=0.02", "epochs=3"
    base, run = folder / "base", tmp_path / "run"
    train(base, folder / "preferences", run, *keys, "dpo.beta=0.3", "clip_grad=false")

    network = loaded(base)
    first = log_odds(network, base, PREFERENCES[:3]).detach()
    optimizer = torch.optim.SGD(network.parameters(), momentum=0.5)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.02 + 0.04 * (1 + math.cos(math.pi * step / 3))
        optimizer.zero_grad()
        (-F.logsigmoid(0.3 * (log_odds(network, base, PREFERENCES[:3]) - first)).mean()).backward()
        optimizer.step()
    torch.testing.assert_close(read_weights(run), network.state_dict(), atol=1e-5, rtol=0)
    assert summary(run)["eval"] == scores_by_hand(exported(run), base, beta=0.3)
    assert scores(run) == pytest.approx(summary(run)["eval"], abs=1e-6)
    before = (log_odds(loaded(base), base, PREFERENCES[3:]) > 0).double().mean().item()
    assert findings(run)["Before and after"]["rows"][0] == ["before training", before]


@pytest.mark.parametrize(
    ("keys", "lr"), [("", 2e-6), ("lora=true", 2e-5), ("lr=2e-5", 2e-5), ("dpo.lr=0.5", 0.5)]
)
def test_on_pairs_the_default_rate_is_lower(keys, lr):
    from truestep.recipes.runner.plan import make_plan

    assert make_plan("language-model", keys.split()).settings.lr_on_pairs == pytest.approx(lr)


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ("lora.bits=4", "lora.bits=4", "first_adapter.safetensors"),
        ("lora=true", "lora.alpha=8", "model.safetensors"),
        ("lora=false", "lora=false", "model.safetensors"),
    ],
)
def test_a_run_starts_from_an_earlier_run_and_then_does_without_it(
    folder, tmp_path, first, second, kept
):
    if "bits" in first:
        pytest.importorskip("bitsandbytes")
    tuned, run, data = tmp_path / "tuned", tmp_path / "run", folder / "preferences"
    train(folder / "base", folder / "answers", tuned, first, "lr=0.02")
    reference, keys = exported(tuned), (second, "lr=0.003", "batch_size=2")
    train(tuned, data, tmp_path / "unbroken", *keys)
    train(tuned, data, run, *keys, "--max-steps", 1)
    assert [path.name for path in (run / "files").glob("*.safetensors")] == [kept]
    shutil.rmtree(tuned)
    run = run.rename(tmp_path / "moved")

    truestep("resume", run)
    torch.testing.assert_close(
        read_weights(run), read_weights(tmp_path / "unbroken"), atol=0, rtol=0
    )
    model = exported(run)
    assert summary(run)["eval"] == scores_by_hand(model, reference)
    assert scores(run) == pytest.approx(summary(run)["eval"], abs=1e-6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer("Hund =", return_tensors="pt").input_ids
    answer = loaded(model).generate(prompt, max_new_tokens=3)[0, prompt.shape[1] :]
    found = json.loads(truestep("predict", run, "Hund =", "--json").out)["output"]
    assert found == tokenizer.decode(answer, skip_special_tokens=True)
    assert "quantization_config" not in (model / "config.json").read_text()
    assert any("absmax" in key for key in read_weights(run)) == ("bits" in first)


def test_a_run_starts_from_an_adapter_whose_base_may_move(folder, tmp_path):
    base, adapter = shutil.copytree(folder / "base", tmp_path / "base"), tmp_path / "adapter"
    config = peft.LoraConfig(r=2, lora_alpha=32, target_modules=["v_proj"], init_lora_weights=False)
    network = peft.get_peft_model(loaded(base), config)
    network.save_pretrained(adapter)
    network.merge_and_unload().save_pretrained(shutil.copytree(base, tmp_path / "merged"))
    run, keys = tmp_path / "run", ("lora.rank=2", "lora.targets=[v_proj]", "lr=0.003")
    assert "goes on with the adapter" in train(adapter, folder / "preferences", run, *keys).text

    moved = base.rename(tmp_path / "moved")
    assert f"the model {base} does not exist" in refusal("eval", run)
    expected = scores_by_hand(exported(run, "--set", f"model={moved}"), tmp_path / "merged")
    assert scores(run, f"model={moved}") == expected
    other = shutil.copytree(adapter, tmp_path / "other")
    (other / "adapter_model.safetensors").write_text("other weights")
    assert "can't change model" in refusal("resume", run, f"model={other}", "epochs=2")
    said = refusal(*command(adapter, folder / "preferences", tmp_path / "new"))
    assert "base of the adapter" in said and not (tmp_path / "new").exists()


def test_what_needs_whole_weights_is_refused_with_sharding(folder, tmp_path):
    for key in ("lora.bits=4", "optimizer=adamw8bit"):
        words = command(folder / "base", folder / "answers", tmp_path, key, "strategy=sharded")
        assert f"{key} needs whole weights" in refusal(*words)


class Typed(io.StringIO):
    def isatty(self):
        return True


def test_a_chat_remembers_its_turns_and_a_table_has_one_cell_an_answer(
    folder, tmp_path, monkeypatch
):
    odd, run = 'dog\n"ä"\t\r', tmp_path / "run"
    chats = [chat("Hund", odd, "Maus", "bear"), chat("Maus", "mouse")]
    for split, rows in {"train": chats, "val": [chat("Katze", "cat")]}.items():
        write_lines(tmp_path / "chats" / f"{split}.jsonl", rows)
    keys = "lr=0.03", "epochs=40", "eval_every_steps=40", "checkpoint.every_epochs=40"
    train(folder / "base", tmp_path / "chats", run, *keys)

    monkeypatch.setattr(sys, "stdin", Typed("Hund\n\nMaus\n/new\nMaus\n"))
    table = tmp_path / "answers.tsv"
    said = truestep("predict", run, "--set", "max_new_tokens=20", "--out", table).out
    assert said == 'dog\n"ä"\t\\r\nbear\nmouse\n'
    with table.open(newline="") as file:
        assert list(csv.reader(file, "excel-tab")) == [[odd], ["bear"], ["mouse"]]
    assert "convert_hf_to_gguf.py" in refusal("export", run, tmp_path / "model.gguf")
    assert "no .bin file" in refusal("export", run, tmp_path / "model.bin")
