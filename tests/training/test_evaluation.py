"""Reading a trained network: its scores, its outputs and its weights."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import classification
from torchmetrics.wrappers import ClasswiseWrapper

import truestep as ts
from support import phased_runs, ranks, real_jobs, tiny
from support.tiny import assert_identical, assert_near, batches, mlp, snapshot, trainer_for
from truestep.report import write_report


def trained(**options):
    trainer = trainer_for(mlp(batchnorm=True, dropout=0.5), ema=ts.EMA(0.5, 0), **options)
    trainer.train(1, batches(3))
    return trainer


@pytest.mark.parametrize("ema", [None, False])
def test_evaluating_shows_the_network_as_eval_sees_it_and_puts_all_back(ema):
    trainer, (x, _) = trained(amp_level="O2", amp_dtype="bfloat16"), tiny.samples(5)
    before, expected = snapshot(trainer), trainer.predict(x, ema=ema)
    own = trainer.predict(x, ema=False)
    with pytest.raises(ZeroDivisionError), trainer.evaluating(ema):
        assert_identical([trainer.network(x), trainer.predict(x, ema=False)], [expected, own])
        assert trainer.network[0](x).dtype == torch.bfloat16
        assert not trainer.network(x).requires_grad
        with pytest.raises(ts.InputError, match=r"inside trainer\.evaluating"):
            trainer.step(*batches(1))
        raise ZeroDivisionError
    assert_identical(snapshot(trainer), before)
    assert trainer.network[3].training and trainer.network[0](x).dtype == torch.float32


def test_predict_all_gives_every_sample_in_the_datas_order():
    trainer, (x, y) = trained(), tiny.samples(11)
    loader, expected = (
        DataLoader(tiny.dataset(11), 4, shuffle=True, drop_last=True),
        trainer.predict(x),
    )
    assert_near(trainer.predict_all(loader), expected)
    assert_near(trainer.predict_all(list(x.split(3))), expected)

    def several(network, batch):
        return {"scores": network(batch[0]), "both": (batch[1], [f"class {n}" for n in batch[1]])}

    joined = trainer.predict_all(loader, several)
    assert_near([joined["scores"], joined["both"][0]], [expected, y])
    assert joined["both"][1] == [f"class {n}" for n in y]
    with pytest.raises(ts.InputError, match=r"shapes \(4, 4\) and \(3, 3\) can't be concatenated"):
        trainer.predict_all(loader, lambda _, batch: torch.eye(len(batch[0])))


def test_a_hugging_face_model_is_predicted_generated_from_and_saved(tmp_path):
    network, task = real_jobs.llama(), real_jobs.job("LoRA")
    network.lm_head.weight = network.model.embed_tokens.weight
    network.config.tie_word_embeddings = True
    trainer = ts.create_trainer(network, None, real_jobs.sgd(network), ema=ts.EMA(0.5, 0))
    loader, (batch,) = DataLoader(task.samples, 3), task.batches([range(8)])
    trainer.train(1, loader)
    weights = trainer.full_state_dict(ema=True)
    assert weights["lm_head.weight"] is weights["model.embed_tokens.weight"]
    network.save_pretrained(tmp_path, state_dict=weights)
    saved = type(network).from_pretrained(tmp_path)

    output = trainer.predict_all(loader)
    assert_near(output.logits, saved(**batch).logits)
    assert output.loss is None
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    with trainer.evaluating():
        generated = network.generate(batch["input_ids"], **options)
    assert_identical(generated, saved.generate(batch["input_ids"], **options))


def test_ranks_read_the_network_as_one_process_does():
    (expected,) = phased_runs.whole_outputs(["auto"])
    first, second = ranks.run(
        2, phased_runs.whole_outputs, ["auto", ts.Sharded(block_parameters=40)]
    )
    assert_near(first, [expected] * 2)
    assert_near(second, [expected | {"weights": [{}, {}]}] * 2)
    assert {type(t) for t in first[1]["weights"][0].values()} == {torch.Tensor}


class Sampler(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn(len(x), 1)


def test_outside_train_predictions_draw_from_the_users_generators():
    trainer, x = trainer_for(Sampler(2, 1)), torch.ones(3, 2)
    for predict in (trainer.predict, lambda x: trainer.predict_all([x])):
        torch.manual_seed(5)
        first, second = predict(x), predict(x)
        torch.manual_seed(5)
        assert_identical(predict(x), first)
        assert not first.equal(second)
    torch.manual_seed(5)
    plain = trainer.network(x)
    torch.manual_seed(5)
    assert_identical(trainer.predict(x), plain.detach())


def test_eval_step_gives_the_metrics_their_output_and_target():
    def words(network, batch):
        return [str(n) for n in network(batch[0]).argmax(1).tolist()], list(
            map(str, batch[1].tolist())
        )

    def same(output, target):
        return [a == b for a, b in zip(output, target, strict=True)]

    expected = trained(metrics={"acc"}).eval(batches(3))
    assert trained(metrics={"acc": same}, eval_step=words).eval(batches(3)) == expected
    with pytest.raises(ts.InputError, match=r"eval_step must return \(output, target\), got shape"):
        trained(metrics={"acc"}, eval_step=lambda n, batch: n(batch[0])).eval(batches(1))


def test_scores_have_no_loss_where_it_works_only_in_training():
    task = real_jobs.job("Faster R-CNN")
    network = copy.deepcopy(task.network)
    options = {"loss": ts.Objective(task.by_hand), "metrics": {"found": lambda o, t: [1] * len(o)}}
    trainer = trainer_for(network, eval_step=lambda n, b: (n(b[0]), b[1]), **options)
    with pytest.warns(UserWarning, match="leave out a loss, since in eval mode it raised"):
        assert trainer.eval(task.batches([range(3), range(3, 5)])) == {"found": 1}
    with pytest.raises(ts.InputError, match="nothing to score"):
        ts.create_trainer(network, None, real_jobs.sgd(network)).eval(task.batches([range(2)]))


def test_metrics_are_not_given_a_guess_among_several_outputs():
    twice = ts.Objective(lambda n, batch: F.mse_loss(n(batch[0]), n(-batch[0])))
    with pytest.raises(ts.InputError, match=r"called the network 2 times.*eval_step"):
        trainer_for(mlp(), loss=twice, metrics={"acc"}).eval(batches(1))


def test_a_shift_that_cannot_be_measured_is_said_to_be_a_guess():
    class Smoothed(nn.Linear):
        def forward(self, x, y):
            logits = super().forward(x)
            return F.cross_entropy(logits.mT, y, label_smoothing=0.2), logits

    network = Smoothed(3, 4)
    trainer = ts.create_trainer(network, None, real_jobs.sgd(network), {"acc"})
    with pytest.warns(UserWarning, match="its own position. That is a guess.*eval_step"):
        trainer.eval([(torch.randn(2, 5, 3), torch.randint(4, (2, 5)))])


def test_a_score_that_a_callback_adds_can_choose_the_best_and_stop_the_run(tmp_path):
    def add(trainer, scores):
        scores["bleu"] = torch.tensor([1.0, 5, 4, 3, 9][trainer.epoch])

    saving = ts.Checkpoint(tmp_path, best="bleu")
    callbacks = [tiny.Calls("on_eval_end", add), ts.EarlyStopping("bleu", 2), saving]
    history = trainer_for(mlp()).train(5, batches(1), eval_data=batches(1), callbacks=callbacks)
    assert [summary["eval"]["bleu"] for summary in history] == [1, 5, 4, 3]
    assert saving.best_path.name == "step-00000002"


def test_lists_matrices_and_curves_crash_no_logger(tmp_path, capsys):
    metrics = {
        "f1": classification.MulticlassF1Score(4, average=None),
        "confusion": classification.MulticlassConfusionMatrix(4),
        "curve": classification.MulticlassPrecisionRecallCurve(4),
    }
    trainer, data = trainer_for(mlp(), metrics=metrics), batches(3)
    logs = [
        ts.ProgressBar(),
        ts.JsonLinesLog(tmp_path / "metrics.jsonl"),
        ts.TensorBoardLog(tmp_path),
    ]
    (summary,) = trainer.train(1, data, eval_data=data, callbacks=[*logs, ts.Checkpoint(tmp_path)])
    x, y = tiny.samples(24)
    confusion = torch.bincount(4 * y + trainer.predict(x).argmax(1), minlength=16).view(4, 4)
    assert summary["eval"]["confusion"] == confusion.tolist()
    assert len(summary["eval"]["curve"]) == 3
    assert f"f1 [{summary['eval']['f1'][0]:.4f}, " in capsys.readouterr().out
    logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-2])
    assert logged["eval"]["confusion"] == confusion.tolist()
    assert write_report([tmp_path]).exists()
    with pytest.raises(ts.InputError, match="'f1' must be one number, but is a list"):
        trainer.train(2, data, eval_data=data, callbacks=[ts.EarlyStopping("f1")])


def test_two_metrics_with_the_same_keys_both_appear():
    def classwise(k):
        return ClasswiseWrapper(classification.MulticlassAccuracy(4, k, None), list("abcd"), "_")

    alone = [trainer_for(mlp(), metrics={"m": classwise(k)}).eval(batches(4)) for k in (1, 2)]
    both = trainer_for(mlp(), metrics={"1": classwise(1), "2": classwise(2)}).eval(batches(4))
    assert [[both[f"{k}/_{c}"] for c in "abcd"] for k in (1, 2)] == [
        [scores[f"_{c}"] for c in "abcd"] for scores in alone
    ]


def test_accuracy_refuses_several_labels_and_takes_soft_ones():
    (x, y), loss = tiny.samples(8), nn.BCEWithLogitsLoss()
    trainer, one_hot = trainer_for(mlp(), loss=loss, metrics={"acc"}), F.one_hot(y, 4).float()
    expected = (trainer.predict(x).argmax(1) == y).double().mean()
    assert [trainer.eval([(x, t)])["acc"] for t in (one_hot, 0.8 * one_hot + 0.05)] == [
        expected
    ] * 2
    with pytest.raises(ts.InputError, match="several labels or none"):
        trainer.eval([(x, (x[:, :4] > 0).float())])


def test_a_set_without_labels_leaves_the_next_set_its_loss():
    def eval_step(network, batch):
        return network(batch["input"]), batch.get("labels", batch.get("reference"))

    trainer, (x, y) = trainer_for(mlp(), metrics={"acc"}, eval_step=eval_step), tiny.samples(8)
    scores = trainer.eval({"a": [{"input": x, "reference": y}], "b": [{"input": x, "labels": y}]})
    assert "loss" not in scores["a"]
    assert scores["b"]["loss"] == pytest.approx(F.cross_entropy(mlp()(x), y).item())


def test_predict_all_chains_the_names_that_a_loader_collated():
    names = [f"{number}.png" for number in range(6)]
    data = DataLoader(list(zip(tiny.samples(6)[0], names, strict=True)), 2)
    found = trainer_for(mlp()).predict_all(data, lambda network, b: (network(b[0]), b[1]))
    assert list(found[1]) == names
