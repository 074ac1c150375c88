"""The two vision recipes on two ranks."""

import json

import numpy as np
import pytest

from support import ranks
from support.command import summary, truestep
from support.commands_in_turn import run_all
from support.shapes import glyphs, write_scenes

FEWSHOT = "fewshot ways=3 queries=3 latents=8 val_tasks=5 test_tasks=31 epochs=1 image_size=16"
FEWSHOT += " tasks_per_epoch=30 batch_size=4 embedder.epochs=1 embedder.batch_size=8"
SEGMENT = "segment model=test_resnet pretrained=false head_width=8 shorter_side=32 image_size=32"
SEGMENT += " epochs=1 dropout=0 optimizer=sgd"


def test_two_ranks_train_and_score_as_one_does(tmp_path):
    np.savez(tmp_path / "glyphs.npz", train=glyphs(8), val=glyphs(4, seed=1))
    scenes = write_scenes(tmp_path / "scenes")
    fewshot = ["train", *FEWSHOT.split(), "--data", tmp_path / "glyphs.npz"]
    segment = ["train", *SEGMENT.split(), "--data", scenes]
    ranks.run(
        2,
        run_all,
        [*fewshot, "strategy=sharded", "--out", tmp_path / "fewshot"],
        [
            *segment,
            "batch_size=2",
            "checkpoint.save_on=rank",
            "data_parallel.sync_batchnorm=true",
            "--out",
            tmp_path / "segment",
        ],
    )

    # LEO's noise follows the rank, so one process can only repeat the scoring.
    two = summary(tmp_path / "fewshot")
    assert (two["world_size"], two["step"]) == (2, 4)
    alone = json.loads(truestep("eval", tmp_path / "fewshot", "--json").out)
    assert alone == pytest.approx(two["eval"], rel=1e-4)

    truestep(*segment, "batch_size=4", "--out", tmp_path / "alone")
    assert summary(tmp_path / "segment")["world_size"] == 2
    assert len(list(tmp_path.glob("segment/checkpoints/rank-0000[01]/step-*"))) == 2
    again = json.loads(truestep("eval", tmp_path / "segment", "--json").out)
    assert again == pytest.approx(summary(tmp_path / "segment")["eval"], rel=1e-4)
    losses = [summary(tmp_path / run)["eval"]["loss"] for run in ("segment", "alone")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
