"""Run folders that releases wrote, beside what each release itself did with them.

`support/released_runs.py` made the folders in `runs/`, and recorded each release's validation items
and further steps in the JSON file beside the folder. `finished` and `stopped` were trained on
`write_splits`, with the keys that their tests repeat.
"""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.datasets import Cityscapes

from support.command import refusal, summary, truestep
from support.picture_folders import write_splits
from support.released_runs import (
    COMMANDS,
    CONFIGS_ONLY,
    LAST_STEP,
    MINDCV_FILE,
    STOP_STEP,
    logged_steps,
    validation_items,
    write_data,
)
from truestep.recipes.config.yaml_file import read_yaml
from truestep.recipes.runner.plan import make_plan
from truestep.recipes.runner.run_folder import RunFolder
from truestep.recipes.runner.trained import TrainedRun

RUNS = Path(__file__).parent / "runs"
RECORDED = sorted(f"{path.parent.name}/{path.stem}" for path in RUNS.glob("*/*.json"))
TOLD = "rules have changed since this run began"


def unpacked(case, tmp_path):
    """Return a copy of the run `COMMIT/NAME`, and its data."""
    run = shutil.copytree(RUNS / case, tmp_path / "run")
    data = write_data(Path(case).name, tmp_path / "data")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("DATA", str(data)))
    return run, data


def recorded(case):
    return json.loads((RUNS / f"{case}.json").read_text())


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def scores(*arguments):
    return json.loads(truestep("eval", *arguments, "--json").out)


def validated_on(run, data, moved=None):
    recipe = TrainedRun(run, data=moved).recipe
    recipe.read_data()
    return validation_items(recipe, data)


def first_command(case, data, run):
    return "train", *COMMANDS[Path(case).name].split(), "--data", data, "--out", run


@pytest.mark.parametrize("case", RECORDED)
def test_a_run_scores_and_goes_on_as_under_its_release(case, tmp_path):
    (run, data), expected = unpacked(case, tmp_path), recorded(case)
    before = contents(run)
    assert validated_on(run, data) == expected["validation"]
    assert scores(run) == pytest.approx(summary(run)["eval"], rel=1e-4)
    moved = data.rename(tmp_path / "moved")
    assert validated_on(run, moved, moved) == expected["validation"]
    shutil.copytree(moved, data)
    assert validated_on(run, moved, moved) == expected["validation"]
    assert contents(run) == before

    said = truestep(*first_command(case, data, run), "--max-steps", LAST_STEP).err
    assert "Changed" not in said
    assert said.count(TOLD) == case.startswith("37e05b0")
    steps = logged_steps(run)
    assert [s["lr"] for s in steps] == pytest.approx([s["lr"] for s in expected["steps"]])
    if case != "37e05b0/classify":  # It is told that its random crops differ.
        losses = [step["loss"] for step in expected["steps"]]
        # Products round differently on another processor, and THOR's inversion magnifies that.
        assert [step["loss"] for step in steps] == pytest.approx(losses, rel=1e-3)

    config = read_yaml(run / "config.yaml").values
    assert config["format_version"] == 2 and "edition" not in config
    assert validated_on(run, data) == expected["validation"]
    again = truestep(*first_command(case, data, run), "--dry-run").text
    assert TOLD not in again and "would change" not in again


def test_only_training_writes_to_a_run_and_it_tells_of_the_rules_once(tmp_path):
    case = "37e05b0/classify"
    run, data = unpacked(case, tmp_path)
    before, command = contents(run), first_command(case, data, run)
    assert "random numbers" in truestep("predict", run, data / "red/0.png").err
    truestep("export", run, tmp_path / "weights.safetensors")
    truestep("report", run, "--out", tmp_path / "report.html")
    assert "without an extension" in truestep(*command, "--dry-run").err
    assert contents(run) == before
    for steps, times in ((STOP_STEP + 1, 1), (STOP_STEP + 2, 0)):
        assert truestep(*command, "--max-steps", steps).err.count(TOLD) == times
    listed = json.loads((run / "files/holdout.json").read_text())
    assert listed == sorted(recorded(case)["validation"])


def test_explain_takes_the_step_that_the_release_took(tmp_path):
    run, _ = unpacked("37e05b0/thor", tmp_path)
    before = contents(run)
    found = json.loads(truestep("explain", run, "--step", STOP_STEP, "--json").out)
    expected = recorded("37e05b0/thor")["steps"][STOP_STEP - 1]["loss"]
    assert found["loss"] == pytest.approx(expected, rel=1e-3)
    assert contents(run) == before


def test_moved_data_keeps_its_validation_items_and_pixels(tmp_path):
    case = "37e05b0/deep"
    run, data = unpacked(case, tmp_path)
    data = data.rename(tmp_path / "moved")
    said = truestep(*first_command(case, data, run), "--max-steps", STOP_STEP + 1).err
    assert said.count("Changed") == said.count("Changed data") == 1
    assert validated_on(run, data) == recorded(case)["validation"]
    picture = data / "train/dark/0.png"
    seen = TrainedRun(run).recipe.reader.open(picture)
    assert np.array_equal(np.asarray(seen)[..., 0], np.asarray(Image.open(picture)) >> 8)


def test_float_pictures_keep_their_whole_part_and_a_mixture_is_told(tmp_path):
    run, data = unpacked("37e05b0/classify", tmp_path)
    floats = Image.fromarray(np.array([[-4, 0.9, 3, 4, 7.6, 300]], dtype=np.float32))
    floats.save(data / "red/0.tif")
    seen = TrainedRun(run).recipe.reader.open(data / "red/0.tif")
    assert seen.tobytes() == floats.convert("RGB").tobytes()
    data = data.rename(tmp_path / "mixed")
    Image.new("I;16", (4, 4)).save(data / "red/0.png")
    assert "one common range" in truestep("eval", run, "--data", data).err


def test_a_picture_without_an_extension_moves_no_validation_item(tmp_path):
    run, data = unpacked("37e05b0/classify", tmp_path)
    shutil.copy(data / "blue/0.png", data / "blue/0")
    assert validated_on(run, data) == recorded("37e05b0/classify")["validation"]


def test_a_test_folder_still_validates_beside_a_dev_folder(tmp_path):
    run, data = unpacked("37e05b0/deep", tmp_path)
    shutil.copytree(data / "dev", data / "Test")
    assert {name.split("/")[0] for name in validated_on(run, data)} == {"Test"}


def test_val_split_is_set_inside_an_archives_folder_but_not_for_a_class_called_train(tmp_path):
    run, data = unpacked("37e05b0/deep", tmp_path)
    data.rename(tmp_path / "inner")
    data.mkdir()
    (tmp_path / "inner").rename(data / "inner")
    assert TrainedRun(run).recipe.settings.val_split is False
    for folder in list((data / "inner/train").iterdir()):
        shutil.rmtree(folder)
    assert TrainedRun(run).recipe.settings.val_split is None


def test_the_masks_of_cityscapes_are_not_taken_for_class_numbers(tmp_path):
    run, _ = unpacked("37e05b0/segment", tmp_path)
    names = [label.name for label in Cityscapes.classes if not label.ignore_in_eval]
    (run / "files/classes.txt").write_text("".join(f"{name}\n" for name in names))
    data = tmp_path / "cityscapes"
    for split in ("train", "val"):
        for folder, ending in (("leftImg8bit", ""), ("gtFine", "_labelIds")):
            (data / folder / split).mkdir(parents=True)
            for stem in "ab":
                road_and_sidewalk = Image.fromarray(np.array([[7, 8]], dtype=np.uint8))
                road_and_sidewalk.save(data / folder / split / f"{stem}_{folder}{ending}.png")
    recipe = RunFolder(run).create_recipe(make_plan(str(run / "config.yaml"), data=data))
    with pytest.warns(UserWarning, match="No training mask"):
        recipe.read_data()
    assert recipe.dataset.splits["val"][0].labels().tolist() == [[0, 1]]


def test_a_segmenter_is_exported_at_the_size_of_its_data(tmp_path):
    trained = TrainedRun(unpacked("37e05b0/segment", tmp_path)[0])
    assert trained.recipe.deploy(trained.network, None).shape == (3, 16, 20)


@pytest.mark.parametrize(
    ("name", "notice"), [("segment", "labelmap.txt"), ("translate", "all of other data")]
)
def test_a_recipe_is_told_of_its_rules(name, notice, tmp_path, caplog):
    TrainedRun(unpacked(f"37e05b0/{name}", tmp_path)[0])
    assert notice in caplog.text


@pytest.mark.parametrize("name", CONFIGS_ONLY)
def test_a_first_command_still_means_the_same_settings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mindcv.yaml").write_text(MINDCV_FILE)
    folder = RunFolder(RUNS / "37e05b0" / name)
    recipe, *keys = CONFIGS_ONLY[name].split()
    plan = make_plan(recipe, keys, write_data("deep", tmp_path / "data"), run_config=folder.config)
    assert folder.changes_in(plan).keys() <= {"data", "workers"}  # Workers follow the machine.
    assert plan.settings.amp_casting == ("auto" if plan.settings.amp_level == "O0" else "rules")


def test_a_given_key_wins_over_the_runs_default():
    config = RUNS / "37e05b0/thor/config.yaml"
    settings = make_plan("thor", ["thor.damping=0.5"], run_config=config).settings
    assert (settings.lr, settings.thor.damping, settings.thor.kl_clip) == (0.003, 0.5, 0.001)


def test_a_report_shows_the_values_that_a_run_used(tmp_path):
    runs = RUNS / "37e05b0/classify", RUNS / "c91c449/classify"
    truestep("report", *runs, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "run_defaults.warmup_overlaps" in page and ">edition<" not in page


def test_the_last_edition_is_accepted_and_an_earlier_one_gets_the_upgrade_step(tmp_path):
    (file := tmp_path / "my.yaml").write_text("recipe: thor\nedition: 4\n")
    assert make_plan(str(file)) == make_plan("thor", ["edition=4"]) == make_plan("thor")
    file.write_text("recipe: thor\nedition: 3\n")
    said = refusal("train", file, "--dry-run")
    assert "my.yaml:2: edition=3 is not supported. Remove the key." in said and "lr=0.003" in said
    assert "command line: edition=1" in refusal("train", "classify", "edition=1", "--dry-run")


def test_a_finished_run_opens_and_goes_on(tmp_path):
    data = write_splits(tmp_path / "data")
    run = shutil.copytree(RUNS / "37e05b0/finished", tmp_path / "run")
    assert scores(run, "--data", data) == pytest.approx(summary(run)["eval"], rel=1e-4)
    assert truestep("predict", run, data / "val/green/0.png").out.split("\t")[1] == "green"
    truestep("train", run / "config.yaml", "epochs=5", "--data", data, "--out", run)
    assert [epoch["epoch"] for epoch in summary(run)["history"]] == [1, 2, 3, 4, 5]
    assert "Confusion matrix" in (run / "report.html").read_text()


def test_a_run_that_was_stopped_inside_an_epoch_ends_as_an_unbroken_run(tmp_path):
    data = write_splits(tmp_path / "data")
    run = shutil.copytree(RUNS / "c91c449/stopped", tmp_path / "run")
    assert scores(run, "--data", data) == pytest.approx(summary(run)["eval"], rel=1e-4)
    keys = "model=cnn image_size=4 batch_size=8 lr=0.05 optimizer=sgd momentum=0 epochs=4"
    for out in (run, tmp_path / "unbroken"):
        truestep("train", "classify", *keys.split(), "--data", data, "--out", out)
    assert summary(run)["eval"] == pytest.approx(summary(tmp_path / "unbroken")["eval"], rel=1e-3)


def test_its_first_command_goes_on_with_a_finished_run_on_its_own_curve(tmp_path):
    data = write_splits(tmp_path / "data")
    run = shutil.copytree(RUNS / "37e05b0/finished", tmp_path / "run")
    assert "<td>finished</td>" in Path(truestep("report", run).out.strip()).read_text()
    keys = "model=cnn image_size=4 batch_size=8 lr=0.05 optimizer=sgd momentum=0 epochs=5"
    truestep("train", "classify", *keys.split(), "--data", data, "--out", run)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    rates = [row["lr"] for row in rows if row["event"] == "step"][12:]
    assert rates == pytest.approx([0.025 * (1 + math.cos(math.pi * t / 15)) for t in (12, 13, 14)])


def table_of(pictures, label=lambda path: path.parent.name):
    return "file,label\n" + "".join(f"{p.parent.name}/{p.name},{label(p)}\n" for p in pictures)


def items(run):
    recipe = TrainedRun(run).recipe
    recipe.read_data()
    splits = recipe.splits
    return splits.classes, splits.train.paths, splits.train.labels, splits.val.paths


@pytest.mark.parametrize("case", ["37e05b0/classify", "c91c449/classify"])
def test_class_folders_still_win_over_the_tables_beside_them(case, tmp_path):
    run, data = unpacked(case, tmp_path)
    expected, pictures = items(run), sorted(data.glob("*/*"))
    data = data.rename(tmp_path / "with tables")
    (data / "test.csv").write_text(table_of(pictures[::2]))
    (data / "labels.csv").write_text(table_of(pictures, lambda path: path.stem))
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(str(tmp_path / "data"), str(data)))
    assert str(items(run)) == str(expected).replace(str(tmp_path / "data"), str(data))


@pytest.mark.parametrize(
    ("case", "key"), [("classify", "'ignore_files=[]'"), ("segment", "splits_from=.")]
)
def test_only_its_own_data_exempts_a_run_from_a_list_after_a_move(case, key, tmp_path):
    run, data = unpacked(f"c91c449/{case}", tmp_path)
    pictures = sorted(data.glob("images/*" if case == "segment" else "*/*"))
    (data / "val.txt").write_text("".join(f"{p.relative_to(data)}\n" for p in pictures[::5]))
    other = shutil.copytree(data, tmp_path / "other")
    for path in (other / picture.relative_to(data) for picture in pictures):
        ImageOps.invert(Image.open(path)).save(path)
    moved = data.rename(tmp_path / "moved")
    assert key in refusal("resume", run, "--data", other)
    truestep("resume", run, "--data", other, key.strip("'"), "--dry-run")
    truestep("resume", run, "--data", moved, "--max-steps", STOP_STEP + 1)
    assert validated_on(run, moved) == recorded(f"c91c449/{case}")["validation"]


def test_a_run_on_tables_keeps_its_overlap_and_ignores_lists_and_folders_names(tmp_path):
    run, data = unpacked("c91c449/classify", tmp_path)
    shutil.rmtree(data)
    pictures = sorted(write_splits(data, 2, 1).glob("*/*/*"))
    labels = {}
    for number, path in enumerate(pictures):
        labels[path.rename(path.parents[1] / f"p{number}.png")] = path.parent.name
    (data / "labels.csv").write_text(table_of(labels, labels.get))
    (data / "val.csv").write_text(table_of(list(labels)[:3], labels.get))
    (data / "train.txt").write_text("p4.png\np5.png\n")
    _, train, _, val = items(run)
    assert (train, val) == (list(map(str, labels)), list(map(str, labels))[:3])
