"""`token_logprobs` gives the values and gradients of all the logits, without holding them."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support.language_models import WORDS, adapted, by_hand, by_trainer, model, parts, tokens
from support.preferences import logprobs, lora
from support.tiny import assert_identical, assert_near
from truestep.model.objectives import chunked_loss

pytestmark = pytest.mark.filterwarnings("error:.*(token_logprobs|guess)")

MODELS = {
    "tied": functools.partial(model, tie_word_embeddings=True),
    "bias": functools.partial(model, "phi"),
    "capped": functools.partial(model, "gemma2", head_dim=4, final_logit_softcapping=1.5),
    "scaled": functools.partial(model, "granite", logits_scaling=3.0),
    "LoRA": functools.partial(lora, trained=True),
    "LoRA on the head": functools.partial(lora, trained=True, target_modules=["lm_head"]),
    "prompt": functools.partial(adapted, "PromptTuningConfig", num_virtual_tokens=3),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_LEAST_SCORES", 1)


def with_gradients(function, network):
    torch.manual_seed(0)
    values = function(network, tokens())
    weighted = (values * torch.linspace(-1, 1, values.numel()).view_as(values)).sum()
    trained = [p for p in network.parameters() if p.requires_grad]
    return values, torch.autograd.grad(weighted, trained)


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_the_whole_logits_and_never_makes_them(name, monkeypatch):
    def counted_linear(x, weight, bias=None):
        positions.append(x.shape[:-1].numel() if len(weight) == WORDS else 0)
        return linear(x, weight, bias)

    network, positions, linear = MODELS[name]().eval(), [], F.linear
    expected = with_gradients(logprobs, network)
    monkeypatch.setattr(F, "linear", counted_linear)
    for _ in range(2):
        actual = with_gradients(ts.token_logprobs, network)
        assert_near(actual, expected, 2e-5)
    assert max(positions) == 8
    is_scored = (tokens()["labels"] != -100) & (torch.arange(9) > 0)
    assert torch.equal(actual[0] != 0, is_scored)


def test_a_mean_of_it_is_counted_by_tokens_in_an_objective():
    def compute(network, batch):
        return -ts.token_logprobs(network, batch).sum() / (batch["labels"][:, 1:] != -100).sum()

    weights, _ = by_trainer(model(), parts(tokens()), ts.Objective(compute))
    assert_near(weights, by_hand(model(), tokens())[0], 2e-6)


def with_hook():
    network = model()
    network.lm_head.register_forward_hook(lambda module, args, logits: logits.flip(1))
    return network


def with_clamp():
    def clamp(module, args, output):
        output.logits = output.logits.clamp(-1, 1)

    network = model(attention_dropout=0.5)
    network.register_forward_hook(clamp)
    return network


@pytest.mark.parametrize(("build", "reason"), [(with_hook, "a hook"), (with_clamp, "more to its")])
def test_where_chunks_would_differ_it_says_why_and_uses_all_the_logits(build, reason):
    network = build()
    with pytest.warns(UserWarning, match=f"all the logits.*{reason}"):
        actual = with_gradients(ts.token_logprobs, network)
    assert_near(actual, with_gradients(logprobs, network))


def test_a_network_of_plain_pytorch_works_too():
    network, batch = nn.Embedding(WORDS, WORDS), tokens()
    with pytest.warns(UserWarning, match="no Hugging Face model"):
        values = ts.token_logprobs(
            network, {"input": batch["input_ids"], "labels": batch["labels"]}
        )
    first, second = batch["input_ids"][0, :2]
    assert_near(values[0, :3], F.pad(network(first).log_softmax(0)[second, None], (1, 1)))


def test_it_leaves_no_trace_in_the_network_and_does_not_keep_it_alive():
    network = model()
    before, attributes = copy.deepcopy(network), [set(vars(m)) for m in network.modules()]
    ts.token_logprobs(network, tokens())
    assert [set(vars(m)) for m in network.modules()] == attributes
    assert_identical(network(**tokens()).logits, before(**tokens()).logits)
    weight = weakref.ref(network.lm_head.weight)
    del network
    gc.collect()
    gc.collect()
    assert weight() is None


def test_labels_must_be_given_in_the_shape_of_the_input():
    batch = tokens()
    with pytest.raises(ts.InputError, match=r"'labels', got the keys \['input_ids'\]"):
        ts.token_logprobs(model(), {"input_ids": batch["input_ids"]})
    with pytest.raises(ts.InputError, match=r"in the shape of 'input_ids'.*shape \(6, 8\)"):
        ts.token_logprobs(model(), batch | {"labels": batch["labels"][:, 1:]})
