"""The examples and the README's code, run as they are."""

import base64
import collections
import html
import io
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import truestep as ts
from support import tiny
from truestep.checkpoint import read_weights

ROOT = Path(__file__).parents[1]


@pytest.fixture
def example(capsys, monkeypatch, tmp_path):
    """Runs an example, and returns the numbers that end the lines of its output."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        lines = re.findall(r"^([a-z ]+) ([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
        return {name: float(value) for name, value in lines}

    return run


def test_own_loop(example):
    assert example("own_loop.py")["accuracy"] > 0.95


def test_own_data(example):
    first = example("own_data.py")
    assert first["accuracy"] > 0.95
    assert example("own_data.py") == first


def test_detector(example):
    assert example("detector.py")["average precision"] > 0.8


def test_gan(example, tmp_path):
    assert example("gan.py", "run", 8)["error of the mean image"] < 0.05
    last = max((tmp_path / "run" / "images").iterdir())
    page = (tmp_path / "run" / "report.html").read_text()
    shown = [
        base64.b64decode(html.unescape(png))
        for png in re.findall(r'src="data:image/png;base64,([^"]+)"', page)
    ]
    pictures = [Image.open(io.BytesIO(png)).convert("L") for png in shown]
    assert any(np.array_equal(picture, Image.open(last)) for picture in pictures)


def test_contrastive(example):
    assert example("contrastive.py")["recall at one"] > 0.8


def save_tokenizer(folder, words):
    """The first word ends each text, and pads it."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, words[0])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {words[0]}", special_tokens=[(words[0], 0)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=words[0], pad_token=words[0]
    ).save_pretrained(folder)
    return transformers


def test_t5_with_bleu(example, tmp_path):
    sentences = {"a dog runs": "ein Hund rennt sehr schnell", "a cat": "eine Katze sitzt da"}
    words = dict.fromkeys(" ".join(["end", *sentences, *sentences.values()]).split())
    transformers = save_tokenizer(tmp_path / "model", list(words))
    transformers.set_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    tokens = {"eos_token_id": 0, "pad_token_id": 0, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=len(words), dropout_rate=0, **sizes, **tokens)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    files = []
    for copies in (48, 2):
        for side in (sentences, sentences.values()):
            files.append(tmp_path / f"{len(files)}.txt")
            files[-1].write_text("".join(f"{line}\n" for line in side) * copies)

    options = ["--model", "model", "--prefix", "", "--lr", 0.01, "--epochs", 6]
    assert example("t5_bleu.py", *files, *options)["best bleu"] == 100
    best, last = sorted((tmp_path / "runs/t5/checkpoints").glob("step-*"))
    saved = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "runs/t5/best")
    assert saved.shared.weight.equal(read_weights(best)["shared.weight"])
    assert not saved.shared.weight.equal(read_weights(last)["shared.weight"])


def test_hugging_face(example, tmp_path):
    words = ["end", "a", "dog", "runs", "on", "the", "grass"]
    transformers = save_tokenizer(tmp_path / "model", words)
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=7, n_embd=16, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    text = tmp_path / "text.en"
    text.write_text("a dog runs\na dog runs on the grass\n" * 20)

    scores = example("hugging_face.py", text, text, "--model", tmp_path / "model", "--lr", 0.01)
    assert scores["perplexity before"] > 5
    assert scores["perplexity after"] < 2


def test_on_policy(example):
    pytest.importorskip("transformers")
    rewards = example("on_policy.py")
    assert rewards["reward before"] < 0.2 and rewards["reward after"] > 0.9


def test_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["history"][-1]["eval"]["acc"] > 0.9


def test_the_page_on_objectives():
    network = tiny.mlp()
    names = {"ts": ts, "torch": torch, "F": torch.nn.functional, "network": network}
    names["optimizer"] = torch.optim.SGD(network.parameters(), 0.1)
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/objectives.md").read_text(), re.DOTALL
    )
    terms = []
    for code in blocks:
        exec(code, names)
        terms.append(names["trainer"].train(1, tiny.batches(2))[0].get("terms", {}).keys())
    assert "confidence" in terms[0] and {"body", "head/classes"} <= terms[2]


def test_the_page_on_state(caplog):
    network = tiny.mlp()
    names = {"ts": ts, "collections": collections, "F": torch.nn.functional, "network": network}
    names["optimizer"] = torch.optim.SGD(network.parameters(), 0.1)
    page = (ROOT / "docs/state.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    with caplog.at_level("INFO", "truestep"):
        names["trainer"].train(1, tiny.batches(12))
    assert len(caplog.messages) == 1 and caplog.messages[0] in page


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page} links to {target}"
