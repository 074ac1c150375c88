"""The listing of `--data`, and the account of what was read."""

import json
import logging
import shlex
import shutil
from pathlib import Path

import pytest

import truestep as ts
from support.command import refusal, summary, truestep
from support.picture_folders import TINY, write_classes, write_splits
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.config.yaml_file import read_overrides

CONFIG = "recipe: demo\nformat_version: 2\n"


def write(root, files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(files[name] if isinstance(files, dict) else "")


def listed(inventory):
    return [inventory.name_of(path) for path in inventory.below(inventory.root)]


def run_files(folder):
    files = RunFiles(folder / "files")
    files.run_folder = folder
    return files


def test_runs_hidden_files_and_loops_are_never_listed(tmp_path):
    write(tmp_path, ["b/1.png", "a/2.png", "a/.DS_Store", "a.txt", "runs/report.html"])
    write(tmp_path, {"runs/old/config.yaml": CONFIG, "runs/old/predictions/1.png": ""})
    write(tmp_path, {"b/config.yaml": "lr: 1\n", "out/new/files/x.txt": "", "other/.lock": ""})
    (tmp_path / "a/up").symlink_to(tmp_path)
    inventory = Inventory(tmp_path, (), run_files(tmp_path / "out/new"))
    assert listed(inventory) == ["a/2.png", "a.txt", "b/1.png", "b/config.yaml"]
    assert list(map(inventory.name_of, inventory.runs)) == ["other", "out/new", "runs/old"]
    assert inventory.folders(tmp_path) == [tmp_path / "a", tmp_path / "b"]


def test_a_run_in_the_data_folder_itself_hides_only_what_it_writes(tmp_path):
    write(tmp_path, {"config.yaml": CONFIG, "metrics.jsonl": "", "files/a": "", "chats.jsonl": ""})
    assert listed(Inventory(tmp_path)) == ["chats.jsonl"]


def test_the_account_groups_files_and_escapes_names(tmp_path, caplog):
    train = [f"train/{label}/{n}.png" for label in "ab" for n in range(600)]
    write(tmp_path, [*train, "test/1.png", "labels.csv", "bad\n\x1b[2J.md", "old/1.png"])
    inventory = Inventory(tmp_path, ["old/", "typo"])
    inventory.read("train", inventory.below(tmp_path / "train"))
    inventory.read("labels", [tmp_path / "labels.csv"])
    inventory.pass_over(inventory.below(tmp_path / "test"), "no labels")
    with caplog.at_level(logging.INFO, "truestep"):
        inventory.account()
    assert caplog.messages == [
        "Read as train: 1,200 .png files in train/.",
        "Read as labels: labels.csv.",
        "Passed over (no labels): test/1.png.",
        "ignore_files has 'typo', which matches nothing in the data.",
        "Passed over (ignore_files): old.",
        r"Passed over: 'bad\n\x1b[2J.md'.",
    ]


def account(root, ignore=()):
    inventory = Inventory(root, ignore)
    inventory.read("train", inventory.below(root / "images"))
    inventory.account("Set labels=FILE.")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.txt", "b\n"),
        ("lists/test [1].txt", "images/b.png 3\n"),
        ("validation.csv", "label,file\r\ncat,images\\b.png\r\n"),
        ("index.csv", "part;id\ntrain;a\nTest;b\n"),
        ("valid/c.png", ""),
    ],
)
def test_a_file_that_gives_other_splits_stops_a_new_run(tmp_path, name, text):
    write(tmp_path, {"images/a.png": "", "images/b.png": "", name: text})
    with pytest.raises(InputError, match="Set labels=FILE") as stopped:
        account(tmp_path)
    advice = shlex.split(str(stopped.value).rpartition(", add ")[2])
    account(tmp_path, read_overrides(advice).values["ignore_files"])


def test_files_that_agree_or_are_about_something_else_stop_nothing(tmp_path):
    write(tmp_path, {"images/a.png": "", "train.txt": "a\n", "trainval.txt": "a\n"})
    write(tmp_path, {"test_notes.txt": "No pictures yet.\n", "sizes.csv": "a.png,12\n"})
    account(tmp_path)


def test_a_name_on_the_hub_is_no_path_unless_its_folder_exists(tmp_path, monkeypatch):
    class FromHub(ts.Settings):
        reads_hub = True

    def resolved(text, kind=FromHub):
        settings = kind(data=Path(text)).with_absolute_paths()
        return settings.hub_name or settings.data

    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert resolved("owner/pets-1.0:small@refs/pr/1") == "owner/pets-1.0:small@refs/pr/1"
    assert resolved("hf://datasets/here/pets") == "here/pets"
    for path in ("here/typo", "typo", "a/b/c"):
        assert resolved(path) == tmp_path / path
    assert resolved("owner/pets", ts.Settings) == tmp_path / "owner/pets"


def test_a_table_that_disagrees_stops_eval_unless_the_data_is_the_runs(tmp_path):
    data, other, run = tmp_path / "data", tmp_path / "other", tmp_path / "run"
    write_classes(data, 8)
    write_classes(other, 2, seed=1)
    truestep("train", "classify", *TINY, "epochs=1", "--data", data, "--out", run)
    for folder in (data, other):
        rows = (f"{p.parent.name}/{p.name},red,{p.parent.name}\n" for p in folder.glob("*/*.png"))
        (folder / "a.csv").write_text("".join(["file,label,colour\n", *rows]))
    assert "set labels=a.csv" in refusal("eval", run, "--data", other)
    by_table = truestep("eval", run, "--data", other, "label_column=colour", "--json")
    assert (
        by_table.out == truestep("eval", run, "--data", other, "ignore_files=a.csv", "--json").out
    )
    assert "can't change label_column" in refusal("eval", run, "label_column=colour")
    moved = truestep("eval", run, "--data", data.rename(tmp_path / "moved"), "--json")
    assert json.loads(moved.out) == summary(run)["eval"] and "a.csv does not give" in moved.err


def test_a_conflict_stops_a_resume_unless_the_data_is_the_runs_by_content(tmp_path):
    data, run = write_splits(tmp_path / "data"), tmp_path / "run"
    truestep("train", "classify", *TINY, "--data", data, "--out", run, "--max-steps", 1)
    moved = data.rename(tmp_path / "moved")
    other = shutil.copytree(moved / "val", tmp_path / "other/val").parent
    write_classes(other / "train", 8, seed=2)  # The names are those of the run's pictures.
    for folder in (moved, other):
        write_classes(folder / "train_extra", 1)
    assert "train_split=train_extra" in refusal("resume", run, "--data", other, "--dry-run")
    said = truestep("resume", run, "--data", moved, "--max-steps", 2).err
    assert "train_extra is named as a train split" in said
    shutil.rmtree(moved)
    assert "train_split=train_extra" in refusal("resume", run, "--data", other)
    assert "train_split=train_extra" in refusal("resume", run, "--data", other.rename(moved))
    truestep("resume", run, "--data", moved.rename(other), "train_split=train", "--max-steps", 3)
