"""The examples and the README's code, run as they are."""

import re
import runpy
import sys
from pathlib import Path

import pytest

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


def test_hugging_face(example, tmp_path):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = ["end", "a", "dog", "runs", "on", "the", "grass"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "end")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="end"
    ).save_pretrained(tmp_path / "model")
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


def test_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["history"][-1]["eval"]["acc"] > 0.9


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page} links to {target}"
