"""Pairs of answers, and steps of DPO on them by hand and by the trainer."""

import copy
import os
import warnings

import torch
import torch.nn.functional as F

import truestep as ts
from support.jobs import whole
from support.language_models import adapted, model, parts, sgd, tokens

BETA = 0.3


def pairs(sizes=(6,)):
    """Six pairs in batches of these sizes. The two answers of a pair differ in length."""
    chosen, rejected = tokens(), tokens((7, 4, 3, 6, 7, 5), 7)
    chosen["labels"][2:4, :4] = -100  # A prompt.
    both = zip(parts(chosen, sizes), parts(rejected, sizes), strict=True)
    return [{"chosen": first, "rejected": second} for first, second in both]


def lora(*, trained=False, **settings):
    settings = {"target_modules": ["v_proj"], "lora_dropout": 0.5} | settings
    return adapted("LoraConfig", init_lora_weights=not trained, **settings)


def logprobs(network, batch):
    labels = batch["labels"]
    logits = network(**{k: v for k, v in batch.items() if k != "labels"}).logits
    scores = logits[:, -labels.shape[1] : -1].mT
    return F.pad(-F.cross_entropy(scores, labels[:, 1:], reduction="none"), (1, 0))


def margins(network, reference, batch):
    chosen, rejected = (
        logprobs(network, side).sum(1) - logprobs(reference, side).sum(1).detach()
        for side in (batch["chosen"], batch["rejected"])
    )
    return BETA * (chosen - rejected)


def by_hand(network, steps=3, reference=None):
    """The weights after some steps on all pairs, and the scores that they then have."""
    network, reference = copy.deepcopy(network).eval(), copy.deepcopy(reference or network).eval()
    optimizer, [batch] = sgd(network), pairs()
    for _ in range(steps):
        optimizer.zero_grad()
        (-F.logsigmoid(margins(network, reference, batch)).mean()).backward()
        optimizer.step()
    last = margins(network, reference, batch).detach()
    scores = {"loss": -F.logsigmoid(last), "margin": last, "accuracy": (last > 0).float()}
    return network.state_dict(), {name: values.mean().item() for name, values in scores.items()}


def trainer_for(network, reference=None, **options):
    network = copy.deepcopy(network)
    options = {"device": "cpu"} | options
    return ts.create_trainer(network, ts.DPO(BETA, reference), sgd(network), **options)


def by_trainer(network, steps=3, reference=None, callbacks=(), **options):
    """The same as `by_hand`, from unequal batches."""
    batches, ranks = pairs((3, 2, 1)), int(os.environ.get("WORLD_SIZE", "1"))
    ranks //= getattr(options.get("strategy"), "size", 1)
    trainer = trainer_for(network, reference, gradient_accumulation_steps=-(-3 // ranks), **options)
    trainer.train(steps, batches, callbacks=callbacks)
    scores = trainer.eval(batches)
    scores = {name: scores[name] for name in ("loss", "margin", "accuracy")}
    return whole(trainer.network.state_dict()), scores


def shuffled(network):
    """The network with other values in the weights that train, as another start may give it."""
    network = copy.deepcopy(network)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    return network


def full():
    return model(tie_word_embeddings=True, attention_dropout=0.5, num_hidden_layers=2)


def under_each_strategy(folder):
    warnings.filterwarnings("error", ".*token_logprobs")
    sharded = ts.Sharded(block_parameters=1)
    saving = {"strategy": sharded, "activation_checkpointing": True}
    by_trainer(full(), 2, callbacks=[ts.Checkpoint(folder)], **saving)
    # With an eval_step the weights stay gathered, and the ranks have unequally many batches.
    scored = {"metrics": {"one": lambda *_: 1.0}, "eval_step": lambda *_: (torch.ones(1),) * 2}
    return {
        "data parallel": by_trainer(full(), strategy="data_parallel"),
        "sharded": by_trainer(full(), strategy=sharded, **scored),
        "resumed": by_trainer(shuffled(full()), callbacks=[ts.Checkpoint(folder)], **saving),
        "split": by_trainer(full(), strategy=ts.TensorParallel(2)),
        "LoRA": by_trainer(lora(), strategy=sharded),
        "half": by_trainer(full(), strategy=sharded, amp_level="O2", amp_dtype="bf16"),
    }
