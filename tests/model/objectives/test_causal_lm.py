"""`CausalLM` gives the step of the model's own loss, without ever holding all the logits."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import language_models, ranks
from support.amp import DEVICES, relative_error
from support.language_models import WORDS, adapted, by_hand, by_trainer, model, parts, sgd, tokens
from support.tiny import assert_identical, assert_near
from support.tracing import HOST_READS, Trace
from truestep.devices.base import Device
from truestep.model.objectives import chunked_loss
from truestep.model.objectives.causal_head import ChunkedHead

pytestmark = pytest.mark.filterwarnings("error:.*(CausalLM|guess)")

MODELS = {
    "plain": model,
    "tied": functools.partial(model, tie_word_embeddings=True),
    "bias": functools.partial(model, "phi"),
    "capped": functools.partial(model, "gemma2", head_dim=4, final_logit_softcapping=1.5),
    "scaled": functools.partial(model, "granite", logits_scaling=3.0),
    "LoRA": functools.partial(adapted, "LoraConfig", target_modules=["v_proj"]),
    "prompt": functools.partial(adapted, "PromptTuningConfig", num_virtual_tokens=3),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_LEAST_SCORES", 1)


def assert_same_step(actual, expected):
    assert_near(actual[0], expected[0], 2e-6)
    assert actual[1] == pytest.approx(expected[1], rel=1e-6)


def change(weights, network):
    return torch.cat([(weights[k].cpu() - v).flatten() for k, v in network.state_dict().items()])


@pytest.mark.parametrize("name", MODELS)
def test_a_step_in_unequal_batches_is_that_of_the_models_own_loss(name):
    network = MODELS[name]()
    expected = by_hand(network, tokens())
    assert change(expected[0], network).abs().max() > 1e-4
    assert_same_step(by_trainer(network, parts(tokens())), expected)


def test_the_trainers_own_wrappers_keep_the_chunks_in_later_steps():
    network = model()
    trainer = ts.create_trainer(network, ts.CausalLM(), sgd(network), device="cpu")
    assert all(trainer.step(*parts(tokens())).outputs.get("logits") is None for _ in range(3))


def test_so_it_is_on_two_ranks():
    expected = by_hand(MODELS["tied"](), tokens())
    for outcomes in ranks.run(2, language_models.under_each_strategy):
        for outcome in outcomes:
            assert_same_step(outcome, expected)


def test_shifted_labels_and_a_routers_loss_are_the_models_own():
    batch = tokens()
    batch["shift_labels"] = batch["labels"].flip(1)
    assert_same_step(by_trainer(model(), parts(batch)), by_hand(model(), batch))
    routed = model(
        "mixtral", num_local_experts=3, output_router_logits=True, router_aux_loss_coef=1.0
    )
    assert_same_step(by_trainer(routed, [tokens()]), by_hand(routed, tokens()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("casting", ["rules", "native"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision_it_is_as_close_as_the_own_loss(dtype, casting, device):
    network = MODELS["capped"]()
    options = {"amp_level": "O1", "amp_dtype": dtype, "amp_casting": casting, "loss_scale": 1024}
    exact = change(by_hand(network, tokens())[0], network)
    weights, _ = by_trainer(network, [tokens()], device=device, **options)
    error = relative_error(change(weights, network), exact)
    assert torch.finfo(dtype).eps / 10 < error < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_without_half_units_multiplies_in_fp32_and_rounds_alike(dtype, monkeypatch):
    def recorded_linear(x, *others):
        multiplied.append(x.dtype)
        return linear(x, *others)

    multiplied, results, linear = [], [], F.linear
    monkeypatch.setattr(F, "linear", recorded_linear)
    rows, weight = (torch.randn(size, 8, requires_grad=True) for size in (5, 7))
    labels = torch.arange(5)
    for has_units in (True, False):
        monkeypatch.setattr(Device, "has_half_units", lambda *_, answer=has_units: answer)
        loss = chunked_loss.cross_entropies(
            rows, weight, None, labels, labels >= 0, chunked_loss.ScaleAndCap(), dtype, summed=True
        )
        results.append([loss, *torch.autograd.grad(loss, (rows, weight))])
        assert multiplied[-1] == (dtype if has_units else torch.float32)
    assert_near(*results, 8 * torch.finfo(dtype).eps)
    assert all(torch.equal(each, each.to(dtype).float()) for each in results[1][1:])


def test_in_fp16_the_loss_scale_saves_tiny_gradients():
    rows, weight = torch.tensor([[18.0]]), torch.tensor([[1.0], [0.0]], requires_grad=True)
    right = torch.tensor([0])
    chunked_loss.cross_entropies(
        rows,
        weight,
        None,
        right,
        right == 0,
        chunked_loss.ScaleAndCap(),
        torch.float16,
        summed=True,
    ).backward(torch.tensor(2.0**15))
    assert weight.grad[1].item() == pytest.approx(2**15 * 18 * math.exp(-18), rel=2e-3)


def test_a_batch_without_targets_adds_nothing_even_if_the_host_does_not_know_its_count():
    network, batch = model(), tokens()
    head = ChunkedHead(network)
    with head.applied():
        loss = network(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss
    loss.backward(torch.zeros(()))
    assert loss == 0 and not any(p.grad.any() for p in network.parameters())


def test_no_pass_makes_all_the_logits_unless_a_metric_needs_them(monkeypatch):
    def counted_linear(x, weight, bias=None):
        positions.append(x.shape[:-1].numel() if len(weight) == WORDS else 0)
        return linear(x, weight, bias)

    positions, linear = [], F.linear
    monkeypatch.setattr(F, "linear", counted_linear)
    network, batch = model(), tokens()
    trainer = ts.create_trainer(network, ts.CausalLM(), sgd(network), {"perplexity"}, device="cpu")
    result, scores = trainer.step(batch, batch), trainer.eval([batch])
    assert max(positions) == 8 < batch["labels"].numel()
    assert "logits" not in result.outputs and result.outputs.logits is None
    output = network(**batch)
    assert scores["perplexity"] == pytest.approx(output.loss.exp().item(), rel=1e-5)

    trainer = ts.create_trainer(network, ts.CausalLM(), sgd(network), {"acc"}, device="cpu")
    labels = batch["labels"][:, 1:]
    hits = (output.logits[:, :-1].argmax(2) == labels)[labels != -100]
    assert trainer.eval([batch])["acc"] == pytest.approx(hits.float().mean().item())
    assert_near(trainer.predict(input_ids=batch["input_ids"]).logits[2], output.logits[2])


def test_it_leaves_no_trace_in_the_network_and_reads_nothing_on_the_host():
    network = model(attention_dropout=0.5).eval()
    attributes, generator = [set(vars(m)) for m in network.modules()], torch.get_rng_state()
    trainer = ts.create_trainer(network, ts.CausalLM(), sgd(network), device="cpu")
    assert_identical(torch.get_rng_state(), generator)
    batch = {key: tokens()[key] for key in ("input_ids", "labels")}
    with Trace() as own:
        network.train()(**batch)
    with Trace() as trace:
        trainer.step(batch)
    reads = [sum(func.overloadpacket in HOST_READS for func, *_ in t.calls) for t in (own, trace)]
    assert reads[0] == reads[1]
    assert [set(vars(m)) for m in network.modules()] == attributes


def test_it_compiles_to_one_graph(monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    backend = CompileCounterWithBackend("aot_eager")
    compiler = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compiler)
    halves = parts(tokens(), (3, 3))
    assert_same_step(by_trainer(model(), halves, compile=True), by_hand(model(), tokens()))
    assert backend.frame_count == 1


class Regularised(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model()

    def forward(self, **batch):
        output = self.inner(**batch)
        output.loss = output.loss + self.training * output.logits.logsumexp(2).square().mean()
        return output


def with_smoothing():
    def smoothed(logits, labels, **others):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)

    network = model()
    network.loss_function = smoothed
    return network


def with_hook():
    network = model()
    network.lm_head.register_forward_hook(lambda module, args, logits: logits.flip(1))
    return network


def with_clamp():
    network = model()

    class Clamped(type(network)):
        def forward(self, labels, **inputs):
            output = super().forward(**inputs)
            loss = self.loss_function(output.logits.clamp(-1, 1), labels, WORDS)
            return type(output)(loss=loss, logits=output.logits)

    network.__class__ = Clamped
    return network


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Regularised, "uses the logits for more"),
        (with_smoothing, "loss_function is smoothed"),
        (with_hook, "a hook on its output layer"),
        (with_clamp, "more to its logits than to scale and cap"),
        (lambda: adapted("LoraConfig", target_modules=["lm_head"]), "not a plain torch.nn.Linear"),
    ],
)
def test_where_chunks_would_differ_it_says_why_and_uses_the_own_loss(build, reason):
    network = build()
    with pytest.warns(UserWarning, match=f"model's own loss.*{reason}"):
        outcome = by_trainer(network, [tokens()])
    assert_same_step(outcome, by_hand(network, tokens()))


def test_memory_that_runs_out_in_the_trial_is_no_reason_to_hold_all_the_logits():
    def run_out(module, args):
        raise torch.OutOfMemoryError

    (network := model()).model.norm.register_forward_pre_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError):
        ts.create_trainer(network, ts.CausalLM(), sgd(network))
