"""The `fewshot` recipe, through the command line."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.command import refusal, summary, truestep
from support.shapes import clusters, glyphs, write_embeddings, write_glyphs
from truestep.checkpoint import read_weights
from truestep.recipes.fewshot.embedder import Distortion

TASKS = ["ways=3", "queries=3", "latents=16", "batch_size=6", "val_tasks=6", "test_tasks=60"]
VECTORS = [*TASKS, "epochs=1", "tasks_per_epoch=900", "lr=0.01"]
IMAGES = [*TASKS, "epochs=1", "tasks_per_epoch=60", "image_size=16"]
EMBEDDER = ["embedder.epochs=3", "embedder.batch_size=16"]


def train(data, out, *arguments):
    return truestep("train", "fewshot", *arguments, "--data", data, "--out", out)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    for seed, (split, classes) in enumerate({"train": 200, "val": 8, "test": 20}.items()):
        write_embeddings(folder, split, clusters(classes, seed=seed))
    return folder


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    np.savez(folder / "glyphs.npz", train=glyphs(24), val=glyphs(4, seed=1), test=glyphs(8, seed=2))
    return folder


@pytest.fixture(scope="module")
def vector_run(vectors, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "vectors"
    train(vectors, run, *VECTORS)
    return run


@pytest.fixture(scope="module")
def image_run(images, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "images"
    train(images, run, *IMAGES, *EMBEDDER)
    return run


def test_the_outer_loop_learns(vectors, vector_run, tmp_path):
    train(vectors, tmp_path / "run", *VECTORS, "--max-steps", 1)
    before, after = summary(tmp_path / "run")["eval"], summary(vector_run)["eval"]
    assert before["unadapted_accuracy"] < 0.5
    assert after["unadapted_accuracy"] > 0.85 and after["accuracy"] > 0.9
    assert after["centroid_accuracy"] == before["centroid_accuracy"] > 0.9
    assert after["unadapted_accuracy_ci95"] < before["unadapted_accuracy_ci95"] < 0.1

    weights = read_weights(vector_run)
    assert (weights["latent_lr"] != 1).all() and (weights["finetune_lr"] != 0.001).all()


def test_the_inner_steps_classify_before_the_outer_loop_has_learned(vectors, tmp_path):
    train(vectors, tmp_path, *VECTORS, "--max-steps", 1)
    scores = summary(tmp_path)["eval"]
    assert scores["accuracy"] > scores["unadapted_accuracy"] + 0.3


def test_eval_repeats_the_score_and_can_change_the_task(vector_run):
    scores = summary(vector_run)["eval"]
    assert f"{scores['accuracy']:.4f}" in truestep("eval", vector_run).out
    assert "6-way 2-shot" in truestep("eval", vector_run, "ways=6", "shots=2").text


def test_resume_is_exact(vectors, tmp_path):
    keys = [*TASKS, "epochs=2", "tasks_per_epoch=24"]
    train(vectors, tmp_path / "whole", *keys)
    train(vectors, tmp_path / "cut", *keys, "--max-steps", 3)
    train(vectors, tmp_path / "cut", *keys)
    assert_same(read_weights(tmp_path / "cut"), read_weights(tmp_path / "whole"))


@pytest.mark.parametrize("level", ["O1", "O3"])
def test_it_learns_in_fp16(vectors, tmp_path, level):
    keys = [*TASKS, "epochs=1", "tasks_per_epoch=360", "lr=0.02", "latent_steps=1"]
    train(vectors, tmp_path, *keys, "finetune_steps=1", f"amp_level={level}", "amp_dtype=float16")
    assert summary(tmp_path)["eval"]["unadapted_accuracy"] > 0.6


@pytest.mark.parametrize("preset", ["leo", "miniimagenet-1shot", "miniimagenet-5shot"])
def test_presets_train(vectors, tmp_path, preset):
    keys = [f"preset={preset}", "queries=1", "val_tasks=2", "test_tasks=2", "tasks_per_epoch=12"]
    train(vectors, tmp_path, *keys, "epochs=2")
    assert [epoch["skipped"] for epoch in summary(tmp_path)["history"]] == [0, 0]


def test_predict_on_vectors(vector_run, tmp_path):
    new = clusters(3, seed=9)
    (tmp_path / "examples").mkdir()
    for name, own in zip("abc", new, strict=True):
        np.save(tmp_path / "examples" / f"{name}.npy", own[0])
    np.save(tmp_path / "asked.npy", new[[2, 0, 1], 1])
    out = truestep("predict", vector_run, tmp_path / "examples", tmp_path / "asked.npy").out
    assert [line.split()[1] for line in out.splitlines()] == ["c", "a", "b"]

    np.save(tmp_path / "narrow.npy", np.ones(5))
    message = refusal("predict", vector_run, tmp_path / "examples", tmp_path / "narrow.npy")
    assert "narrow.npy holds vectors of 5 numbers" in message
    assert "examples of each new class first" in refusal("predict", vector_run, "asked.npy")


def test_it_learns_from_images_and_predicts_new_classes(image_run, tmp_path):
    assert summary(image_run)["eval"]["accuracy"] > 0.8
    new = glyphs(3, seed=5)
    write_glyphs(tmp_path / "examples", new[:, :3])
    write_glyphs(tmp_path / "asked", new[:, 3:4])
    out = truestep("predict", image_run, tmp_path / "examples", tmp_path / "asked").out
    assert [line.split("\t")[1] for line in out.splitlines()] == [f"class 0{i}" for i in range(3)]


def test_an_embedder_that_was_cut_short_is_finished_on_resume(images, image_run, tmp_path):
    train(images, tmp_path, *IMAGES, *EMBEDDER, "--max-steps", 2)
    assert not (tmp_path / "files/embedder.safetensors").exists()
    assert f"{summary(tmp_path)['eval']['accuracy']:.4f}" in truestep("eval", tmp_path).out
    borrowing = ("train", "fewshot", *IMAGES, f"pretrained={tmp_path}", "--data", images)
    assert "is unfinished" in refusal(*borrowing, "--out", tmp_path / "other")
    train(images, tmp_path, *IMAGES, *EMBEDDER)
    assert_same(*(load_file(run / "files/embedder.safetensors") for run in (tmp_path, image_run)))


def test_an_earlier_runs_embedder_is_loaded(images, image_run, tmp_path):
    outcome = train(images, tmp_path, *IMAGES, f"pretrained={image_run}")
    assert "Training the embedder" not in outcome.text
    assert summary(tmp_path)["eval"] == summary(image_run)["eval"]


def test_other_data_is_scored_whole(image_run, tmp_path):
    write_glyphs(tmp_path, glyphs(3, seed=5))
    assert f"tasks from {tmp_path}." in truestep("eval", image_run, "--data", tmp_path).text


def test_a_timm_model_can_be_the_embedder(images, tmp_path):
    train(images, tmp_path, *IMAGES, "model=test_resnet", "rotations=false", "--max-steps", 1)
    assert read_weights(tmp_path)["finetune_lr"].shape == (96,)


def test_data_of_another_kind_is_refused(vector_run, images):
    assert "trained on vectors of 12, but" in refusal("eval", vector_run, "--data", images)


def test_a_turned_image_gets_the_label_of_its_turn():
    class Draws:
        def uniform(self, count):
            return torch.tensor([0.1, 0.3, 0.6, 0.9])[:, None].expand(-1, count)

    pixels = torch.from_numpy(glyphs(1, examples=3)).expand(4, -1, -1, -1)
    turned, labels = Distortion(turns=4, strength=0)((pixels, torch.full((4,), 2)), Draws())
    assert labels.tolist() == [8, 9, 10, 11]
    expected = torch.stack([pixels[0].rot90(turn, (1, 2)) for turn in range(4)]) / 255
    torch.testing.assert_close(turned, expected)
