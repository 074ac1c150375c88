"""Tiny Hugging Face language models, and one step on them by hand and by the trainer."""

import copy
import os

import torch

import truestep as ts
from support.jobs import whole

WORDS = 23
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.4,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}


def model(kind="llama", **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def adapted(kind, **settings):
    import peft

    return peft.get_peft_model(model(), getattr(peft, kind)(task_type="CAUSAL_LM", **settings))


def tokens(lengths=(2, 3, 9, 9, 5, 8), length=9):
    ids = torch.randint(
        1, WORDS, (len(lengths), length), generator=torch.Generator().manual_seed(1)
    )
    is_real = torch.arange(length) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": is_real.long(), "labels": ids.where(is_real, -100)}


def parts(batch, sizes=(3, 2, 1)):
    return [
        dict(zip(batch, rows, strict=True))
        for rows in zip(*(t.split(sizes) for t in batch.values()), strict=True)
    ]


def sgd(network):
    return torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr=0.1)


def by_hand(network, batch):
    """The weights after one step on the model's own loss, and that loss."""
    network = copy.deepcopy(network).train()
    loss = network(**batch).loss
    loss.backward()
    sgd(network).step()
    return network.state_dict(), loss.item()


def by_trainer(network, batches, loss=None, **options):
    network, ranks = copy.deepcopy(network), int(os.environ.get("WORLD_SIZE", "1"))
    options = {"device": "cpu", "gradient_accumulation_steps": -(-len(batches) // ranks)} | options
    trainer = ts.create_trainer(network, loss or ts.CausalLM(), sgd(network), **options)
    (summary,) = trainer.train(1, batches)
    return whole(network.state_dict()), summary["loss"]


def under_each_strategy():
    import warnings

    warnings.filterwarnings("error", ".*CausalLM")
    network, batches = model(tie_word_embeddings=True), parts(tokens())
    return [by_trainer(network, batches, strategy=s) for s in ("data_parallel", "sharded")]
