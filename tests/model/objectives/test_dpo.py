"""`DPO` takes the steps of a handwritten loop, against the model as the run began."""

import copy
import functools
import math

import pytest
import torch
from torch.utils.data import DataLoader

import truestep as ts
from support import preferences, ranks
from support.amp import DEVICES, relative_error
from support.language_models import adapted, model, sgd, tokens
from support.preferences import (
    by_hand,
    by_trainer,
    full,
    logprobs,
    lora,
    pairs,
    shuffled,
    trainer_for,
)
from support.tiny import assert_identical, assert_near

pytestmark = pytest.mark.filterwarnings("error:.*(token_logprobs|guess)")


def with_own_checkpointing():
    network = model("opt", dropout=0.5, ffn_dim=8, word_embed_proj_dim=8, init_std=0.4)
    network.activation_checkpointing_enable()
    return network


MODELS = {
    "full": full,
    "new LoRA": lora,
    "trained LoRA": functools.partial(lora, trained=True),
    "new LoRA and a head": functools.partial(lora, modules_to_save=["lm_head"]),
    "DoRA": functools.partial(lora, use_dora=True),
    "prompt": functools.partial(adapted, "PromptTuningConfig", num_virtual_tokens=3),
    "own checkpointing": with_own_checkpointing,
}


def assert_same_run(actual, expected):
    assert_near(actual[0], expected[0], 2e-5)
    assert actual[1] == pytest.approx(expected[1], abs=2e-5)


def change(weights, network):
    return torch.cat([(weights[k].cpu() - v).flatten() for k, v in network.state_dict().items()])


@pytest.mark.parametrize("name", MODELS)
def test_steps_in_unequal_batches_are_those_of_a_loop_without_dropout(name):
    network = MODELS[name]()
    expected = by_hand(network)
    assert expected[1]["margin"] > 1e-3
    assert_same_run(by_trainer(network), expected)


def test_the_models_own_checkpointing_stays_on():
    trainer, calls = trainer_for(with_own_checkpointing()), []
    trainer.network.model.decoder.layers[0].fc1.register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    trainer.step(*pairs())
    assert len(calls) == 2 * 3  # For each answer: the reference, the network, and that again.


def test_the_steps_are_the_same_on_two_ranks_under_each_strategy_and_after_a_resume_on_one(
    tmp_path,
):
    expected = by_hand(full())
    for outcomes in ranks.run(2, preferences.under_each_strategy, tmp_path):
        assert_same_run(outcomes.pop("LoRA"), by_hand(lora()))
        in_half = change(outcomes.pop("half")[0], full())
        assert 1e-4 < relative_error(in_half, change(expected[0], full())) < 0.1
        for outcome in outcomes.values():
            assert_same_run(outcome, expected)
    resumed = by_trainer(shuffled(full()), 4, callbacks=[ts.Checkpoint(tmp_path)])
    assert_same_run(resumed, by_hand(full(), 4))


def test_a_given_reference_is_used_without_dropout_and_left_as_it_was():
    reference = shuffled(full())
    before = copy.deepcopy(reference.state_dict())
    assert_same_run(by_trainer(full(), reference=reference), by_hand(full(), reference=reference))
    assert_identical(reference.state_dict(), before)
    assert all(p.grad is None for p in reference.parameters()) and reference.training


@pytest.mark.parametrize("name", ["full", "new LoRA", "trained LoRA"])
def test_a_resume_and_a_branch_keep_the_reference_whatever_the_script_builds(name, tmp_path):
    network, first = MODELS[name](), tmp_path / "first"
    saving = functools.partial(ts.Checkpoint, trainable_only=name != "full")
    expected = by_trainer(network, ema=True)
    by_trainer(network, 2, callbacks=[saving(first)], ema=True)
    for checkpoint in (saving(tmp_path / "branch", start_from=first), saving(first)):
        weights, scores = by_trainer(shuffled(network), callbacks=[checkpoint], ema=True)
        assert_identical(weights, expected[0])
        assert scores == expected[1]


def test_only_weights_that_train_outside_a_new_adapter_are_copied():
    def copied(name):
        trainer = trainer_for(MODELS[name]())
        trainer.step(*pairs())
        return [key.split(".")[-3] for key in trainer.state_dict()["reference"]]

    assert copied("new LoRA") == []
    assert copied("trained LoRA") == ["lora_A", "lora_B"]
    assert copied("new LoRA and a head") == ["modules_to_save"]


def test_the_run_begins_with_its_first_step_also_after_another_objective(tmp_path):
    tuned = full()
    tuning = ts.create_trainer(tuned, None, sgd(tuned), device="cpu")
    tuning.train(1, [pairs()[0]["chosen"]], callbacks=[ts.Checkpoint(tmp_path)])
    trainer = trainer_for(full())
    assert trainer.eval(pairs()) == pytest.approx({"loss": math.log(2), "margin": 0, "accuracy": 0})
    trainer.restore(tmp_path)
    results = [trainer.step(*pairs()) for _ in range(3)]
    assert_near(trainer.network.state_dict(), by_hand(tuned)[0])
    logged = {"loss": results[-1].loss, **results[-1].terms}
    assert logged == pytest.approx(by_hand(tuned, 2)[1], abs=1e-5)
    assert all(module.training for module in trainer.network.modules())


def test_a_weight_that_is_unfrozen_later_keeps_its_first_value_in_the_reference():
    network = model()
    optimizer, first = sgd(network), copy.deepcopy(network)
    network.lm_head.requires_grad_(False)
    trainer = ts.create_trainer(network, ts.DPO(preferences.BETA), optimizer, device="cpu")
    trainer.step(*pairs())
    network.lm_head.requires_grad_(True)
    trainer.step(*pairs())
    assert not torch.equal(network.lm_head.weight, first.lm_head.weight)
    assert trainer.eval(pairs()) == pytest.approx(by_hand(network, 0, first)[1], abs=1e-5)


def test_the_average_is_evaluated_against_the_same_reference():
    trainer, averaged = trainer_for(full(), ema=True), full()
    trainer.train(3, pairs())
    averaged.load_state_dict(trainer.ema_state_dict())
    assert trainer.eval(pairs()) == pytest.approx(by_hand(averaged, 0, full())[1], abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("level", "dtype", "casting"),
    [("O1", torch.float16, "native"), ("O2", torch.bfloat16, "rules")],
)
def test_in_half_precision_the_reference_is_rounded_alike(level, dtype, casting, device):
    options = {"amp_level": level, "amp_dtype": dtype, "amp_casting": casting, "loss_scale": 64}
    trainer = trainer_for(full(), device=device, activation_checkpointing=True, **options)
    assert trainer.step(*pairs()).terms["margin"] == 0
    trainer.step(*pairs())
    actual, exact = trainer.network.state_dict(), by_hand(full(), 2)[0]
    error = relative_error(change(actual, full()), change(exact, full()))
    assert torch.finfo(dtype).eps / 10 < error < 12 * torch.finfo(dtype).eps


def test_a_batch_that_is_cut_for_memory_keeps_its_pairs_together():
    def limit(module, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = trainer_for(full())
    trainer.network.model.norm.register_forward_pre_hook(limit)
    samples = [
        {side: {key: rows[0] for key, rows in batch.items()} for side, batch in pair.items()}
        for pair in pairs([1] * 6)
    ]
    trainer.train(3, DataLoader(samples, 6))
    assert_near(trainer.network.state_dict(), by_hand(full())[0])


def test_the_model_is_compiled_once_for_each_kind_of_pass(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    backend = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    network = model(num_hidden_layers=0)  # Layers would only make the compiler slower.
    trainer, counts = trainer_for(network, compile=True), []
    for _ in range(3):
        trainer.step(*pairs())
        counts.append(backend.frame_count)
    assert backend.op_count > 20 and counts[0] == counts[2]
    assert_near(trainer.network.state_dict(), by_hand(network)[0])


def test_the_planner_counts_the_copy_and_does_not_disturb_training():
    network = model()
    with_copy, without = (
        ts.plan_parallelism(network, loss, pairs()[0], ranks=1, memory_bytes=1e9)
        for loss in (ts.DPO(), ts.DPO(reference=model()))
    )
    weights = sum(p.nbytes for p in network.parameters())
    assert with_copy.state_bytes - without.state_bytes == pytest.approx(weights, abs=1)
    assert_near(ts.token_logprobs(network, tokens()), logprobs(network, tokens()))


def test_mistakes_are_named():
    network, [batch] = model(), pairs()
    with pytest.raises(ts.InputError, match="beta must be a finite number, above 0"):
        ts.DPO(beta=0)
    with pytest.raises(ts.InputError, match="shares weights with the network"):
        ts.create_trainer(network, ts.DPO(reference=network), sgd(network), device="cpu")
    for metric in ("acc", "perplexity"):
        with pytest.raises(ts.InputError, match="DPO has no"):
            trainer_for(network, metrics={metric})
    with pytest.raises(ts.InputError, match=r"DPO needs batches of.*got the keys"):
        trainer_for(network).step(batch["chosen"])
    with pytest.raises(ts.InputError, match="6 chosen and 3 rejected"):
        trainer_for(network).step(batch | {"rejected": pairs((3, 3))[0]["rejected"]})
