"""Named terms, logged figures and images, on their way to every log."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import truestep as ts
from support import phased_runs, ranks, tiny
from support.logged_runs import read_rows
from support.tiny import assert_identical, assert_near, batches, mlp, snapshot, trainer_for


def compute(network, batch):
    logits = network(batch[0])
    ts.log("confidence", logits.softmax(1).amax(1))
    return {"classes": F.cross_entropy(logits, batch[1]), "size": logits.square().mean()}


def by_hand(network, x, y):
    terms = {name: value.item() for name, value in compute(network, (x, y)).items()}
    return terms | {"confidence": network(x).softmax(1).amax(1).mean().item()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_terms_are_those_of_the_whole_step_and_reach_every_log(tmp_path, capsys):
    x, y = tiny.samples(20)
    data, expected = list(zip(x.split(7), y.split(7), strict=True)), by_hand(mlp(), x, y)
    trainer = trainer_for(
        mlp(), loss=ts.Objective(compute), metrics={"acc"}, gradient_accumulation_steps=3
    )
    steps, logs = (
        tiny.Steps(),
        [ts.JsonLinesLog(tmp_path / "log"), ts.TensorBoardLog(tmp_path / "tb")],
    )
    callbacks = [steps, *logs, ts.LossMonitor(), ts.Checkpoint(tmp_path, best="confidence")]
    (summary,) = trainer.train(1, data, eval_data=data, callbacks=callbacks)

    _, step, _, epoch = read_rows(tmp_path / "log")
    board = EventAccumulator(str(tmp_path / "tb")).Reload()
    on_board = {name: board.Scalars(f"terms/{name}")[0].value for name in expected}
    for terms in (
        steps.rows[0]["terms"],
        summary["terms"],
        step["terms"],
        epoch["train"]["terms"],
        on_board,
    ):
        assert terms == pytest.approx(expected)
    assert summary["loss"] == pytest.approx(expected["classes"] + expected["size"])
    assert f"size {summary['terms']['size']:.6g}" in capsys.readouterr().out

    after = by_hand(trainer.network, x, y)
    accuracy = (trainer.network(x).argmax(1) == y).double().mean().item()
    after |= {"loss": after["classes"] + after["size"], "acc": accuracy}
    assert summary["eval"] == pytest.approx(after)


def test_a_dict_with_a_loss_has_that_alone_as_its_loss():
    def with_parts(network, batch):
        terms = compute(network, batch)
        return {"loss": terms["classes"], "size": terms["size"]}

    plain, own = trainer_for(mlp()), trainer_for(mlp(), loss=ts.Objective(with_parts))
    (batch,) = batches(1)
    assert own.step(batch).terms["size"] == pytest.approx(by_hand(mlp(), *batch)["size"])
    plain.step(batch)
    assert_identical(snapshot(own), snapshot(plain))


class Logs(nn.Linear):
    def forward(self, x):
        ts.log("level", x.mean())
        ts.log("level", x.mean() + 2)
        return super().forward(x)


def test_a_network_may_log_and_its_figure_can_choose_the_best(tmp_path):
    trainer, (batch,) = trainer_for(Logs(tiny.FEATURES, tiny.CLASSES)), batches(1)
    saving = ts.Checkpoint(tmp_path, best="level")
    (summary,) = trainer.train(1, [batch], eval_data=[batch], callbacks=[saving])
    assert (
        summary["terms"]["level"] == summary["eval"]["level"] == pytest.approx(batch[0].mean() + 1)
    )
    assert saving.best_path is not None


@pytest.mark.parametrize("strategy", ["data_parallel", ts.LocalSGD(2)])
def test_ranks_may_log_different_figures(strategy):
    for first, later in ranks.run(2, phased_runs.figures_that_differ_by_rank, strategy):
        assert first == {"rank 0": 2, "rank 1": 6, "size": (2 * 2 + 6 * 6) / 8}
        assert later[-1] == {"large": 1}


@pytest.mark.parametrize("size", [1, 2])
def test_figures_are_reduced_over_batches_ranks_steps_and_an_evaluation(size):
    function = phased_runs.figures_of_each_reduction
    by_rank = ranks.run(size, function, "data_parallel") if size > 1 else [function("auto")]
    for first, second, epoch, scores in (each for losses in by_rank for each in losses):
        assert first == {"mean": -43 / 8, "sum": -43, "max": -1}
        assert second == {"mean": -2, "sum": -2, "max": -2}
        assert epoch == pytest.approx({"mean": -5, "sum": -45, "max": -1})
        assert {name: scores[name] for name in epoch} == pytest.approx(epoch)


def test_a_figure_needs_one_known_reduction():
    def twice(network, batch):
        ts.log("size", 1), ts.log("size", 1, reduce="sum")
        return network(batch[0]).mean()

    with pytest.raises(ts.InputError, match="'mean', 'sum' or 'max', got 'min'"):
        ts.log("size", 1, reduce="min")
    with pytest.raises(ts.InputError, match="reduce='mean' and with reduce='sum'"):
        trainer_for(mlp(), loss=ts.Objective(twice)).step(tiny.samples(4))


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_an_objective_is_compiled_whole_and_once(level, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend=backend, fullgraph=True))
    torch.compiler.reset()
    runs = []
    for compiled in (False, True):
        trainer = trainer_for(
            mlp(), loss=ts.Objective(compute), amp_level=level, loss_scale=8, compile=compiled
        )
        runs.append([[trainer.step(*batches(2)).terms for _ in range(3)], snapshot(trainer)])
    assert_near(*runs)
    assert len(graphs) == 1


def test_compute_runs_the_network_at_the_level_and_gets_fp32_back():
    def loss(network, batch):
        dtypes.extend([network[0](batch[0]).dtype, network(batch[0]).dtype, batch[0].dtype])
        return F.cross_entropy(network(batch[0]), batch[1])

    dtypes, options = [], {"amp_level": "O2", "amp_dtype": "bfloat16"}
    own, plain = (
        trainer_for(mlp(), loss=ts.Objective(loss), **options),
        trainer_for(mlp(), **options),
    )
    assert_identical(*(trainer.step(*batches(1)).outputs for trainer in (own, plain)))
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    assert_identical(snapshot(own), snapshot(plain))
    assert "forward" not in vars(own.network)


def test_a_callback_logs_from_any_hook_in_any_order(tmp_path):
    class Extra(ts.Callback):
        def on_step_end(self, trainer, result):
            trainer.log("twice", torch.tensor(2.0 * result.step))

        def on_eval_end(self, trainer, scores):
            trainer.log("fid", 7)

        def on_epoch_end(self, trainer, summary):
            trainer.log("late", 9)

    logs = [ts.JsonLinesLog(tmp_path / "log"), ts.TensorBoardLog(tmp_path)]
    trainer = trainer_for(mlp())
    (summary,) = trainer.train(1, batches(2), eval_data=batches(1), callbacks=[*logs, Extra()])
    assert (summary["terms"], summary["eval"]["fid"]) == ({"twice": 3, "late": 9}, 7)
    rows = read_rows(tmp_path / "log")
    assert [row["terms"] for row in rows if row["event"] == "step"] == [{"twice": 2}, {"twice": 4}]
    assert [(row["name"], row["value"]) for row in rows if "value" in row] == [
        ("fid", 7),
        ("late", 9),
    ]
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("terms/fid")[0].value == 7
    with pytest.raises(ts.InputError, match="only inside train"):
        trainer.log("fid", 1)


RED = np.zeros((5, 7, 3), np.uint8) + np.uint8([255, 0, 0])


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (RED, RED),
        (Image.fromarray(RED), RED),
        (torch.from_numpy(RED).permute(2, 0, 1) / 255, RED),
        (torch.from_numpy(RED).permute(2, 0, 1) / 127.5 - 1, RED),
        (torch.full((5, 7), 0.2), np.full((5, 7), 51)),
        (torch.ones(2, 1, 1, 1), [[0] * 6, [0, 255, 0] * 2, [0] * 6]),
    ],
    ids=["array", "Pillow", "0 to 1", "-1 to 1", "grey", "grid"],
)
def test_an_image_reaches_the_logs(image, expected, tmp_path):
    send = tiny.Calls("on_step_end", lambda trainer, _: trainer.log_image("../a/b", image))
    logs = [ts.JsonLinesLog(tmp_path / "log"), ts.TensorBoardLog(tmp_path / "tb")]
    trainer_for(mlp()).train(1, batches(2), callbacks=[*logs, send])
    rows = read_rows(tmp_path / "log")
    assert [row["step"] for row in rows] == sorted(row["step"] for row in rows)
    paths = [tmp_path / row["path"] for row in rows if row.get("name") == "../a/b"]
    assert paths == sorted((tmp_path / "images").iterdir()) and len(paths) == 2
    assert np.array_equal(Image.open(paths[0]), expected)
    shown = EventAccumulator(str(tmp_path / "tb")).Reload().Images("../a/b")
    assert shown[0].encoded_image_string == paths[0].read_bytes()
