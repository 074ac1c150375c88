"""Flags, help, the dry run, and values that no run could use."""

import re

import pytest
from ruamel.yaml import YAML

from support.command import refusal, truestep
from truestep.cli.app import COMMANDS
from truestep.recipes.runner.plan import make_plan
from truestep.recipes.runner.registry import BUILT_IN

CNN = ("classify", "model=cnn")


def dry_run(*arguments):
    return truestep("train", *arguments, "--dry-run").out


def test_flags_work_as_keys():
    flags = "--lr 0.1 --batch-size=8 --ema --no-check-images --checkpoint.keep 1 --mean [-1,0,0]"
    keys = "lr=0.1 batch_size=8 ema=true check_images=false checkpoint.keep=1 mean=[-1,0,0]"
    assert dry_run(*CNN, *flags.split()) == dry_run(*CNN, *keys.split())
    assert dry_run("--lr", 0.1, "classify", "--ema", "model=cnn") == dry_run(
        "classify", "lr=0.1", "ema=true", "model=cnn"
    )
    after_dashes = truestep("train", "--dry-run", "--lr", 0.125, "--", "classify", "model=cnn")
    assert "lr: 0.125" in after_dashes.out
    assert "Did you mean 'weight_decay'" in refusal("train", *CNN, "--weight-decy", 1)
    assert "--max-steps" in refusal("train", *CNN, "--max-step", 1)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "recipes"])
def test_help_has_examples_and_no_names_of_types(command):
    text = truestep(command, "--help").out
    assert f"Examples:\n  truestep {command} " in text
    assert not re.search(r"[<>{}]|\[required|\[default|\.\.\.\]\.\.\.", text)


def test_the_list_of_commands_has_each_summary_whole():
    listing = " ".join(truestep("--help").out.split())
    for name, command in COMMANDS.items():
        assert f" {name} {command.__doc__.splitlines()[0]}" in listing


@pytest.mark.parametrize(
    "words",
    [
        "train demo --data a --data b",
        "train --data=a demo data=b --nproc 2",
        "resume run data=a data=b",
        "eval run data=a --data b",
        "doctor demo --data a --data a",
    ],
)
def test_data_given_twice_is_refused(words):
    assert "--data (or data=) is given twice" in refusal(*words.split())


@pytest.mark.parametrize("command", ["predict", "eval"])
def test_a_run_without_a_checkpoint_says_so(tmp_path, command):
    (tmp_path / "config.yaml").write_text(make_plan("classify", ["model=cnn"]).to_yaml())
    inputs = ["cat.jpg"] if command == "predict" else []
    assert "has no checkpoint yet" in refusal(command, tmp_path, *inputs)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_dry_run_is_yaml_that_leads_with_the_changes_and_describes_each_key(name, tmp_path):
    keys = ["lr=0.5", "checkpoint.keep=7"]
    keys += {"classify": ["model=cnn"], "segment": ["model=test_resnet"]}.get(name, [])
    text = dry_run(name, *keys)
    assert list(YAML().load(text))[:4] == ["recipe", "format_version", "lr", "checkpoint"]
    assert re.findall(r"(?m)^(\w+):[^#\n]*$", text) == ["recipe", "format_version"]
    (tmp_path / "again.yaml").write_text(text)
    assert make_plan(str(tmp_path / "again.yaml")) == make_plan(name, keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("classify model=cnn loss_scale=0.5", "loss_scale"),
        ("classify model=cnn device=gpu", "device"),
        ("classify model=cnn amp_level=O1 amp_black_list=[head] amp_white_list=[head]", "head"),
        ("classify model=cnn checkpoint.best=top1", "checkpoint.best=top1 is not among"),
        ("classify model=cnn pretrained=none.pt", "none.pt"),
        ("segment model=test_vit", "test_vit can't be built"),
        ("fewshot early_stopping.score=acuracy", "Did you mean 'accuracy'?"),
        ("translate-gru ema=true ema_decay=1", "ema_decay"),
    ],
)
def test_a_dry_run_without_data_refuses_what_the_run_would(keys, message):
    assert message in refusal("train", *keys.split(), "--dry-run")


@pytest.mark.parametrize("name", BUILT_IN)
def test_score_on_takes_the_same_words_everywhere(name):
    chosen = [
        make_plan(name, [f"score_on={word}"]).settings.score_on
        for word in ("val", "Validation", "test")
    ]
    assert chosen == ["val", "val", "test"]


def test_a_file_that_forgot_its_recipe_is_told_so(tmp_path):
    (tmp_path / "my.yaml").write_text("model: cnn\nepochs: 3\n")
    assert "`recipe: classify`" in refusal("train", tmp_path / "my.yaml", "--dry-run")
    (tmp_path / "my.yaml").write_text("model: cnn\nlr: 0.1\n")
    with pytest.warns(UserWarning, match="has no `recipe:` line"):
        assert make_plan(str(tmp_path / "my.yaml")).name == "mindcv"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train demo epochs=1000000000000", "'epochs'"),
        ("train demo timeout_seconds=1e300", "'timeout_seconds'"),
        ("train demo layer_decay=1e300", "'layer_decay'"),
        (f"train demo loss_scale.growth_interval={10**30}", "growth_interval: 1000"),
        ("train translate-gru width=16000000 --dry-run", "'width'"),
        ("train demo data=~nosuchuser/x", "no such user"),
        ("train demo --out ~nosuchuser/x", "no such user"),
        ("train demo pretrained=~nosuchuser/x", "no such user"),
        ("report ~nosuchuser", "no such user"),
        ('train demo data="a\\0b"', "NUL"),
    ],
)
def test_huge_numbers_and_impossible_paths_are_mistakes(arguments, cause):
    assert cause in refusal(*arguments.split())
