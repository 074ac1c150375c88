"""Whatever trains in a plain fp32 loop trains at every level."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from support.amp import DEVICES, HALF_LEVELS, Function, gradient, output_dtypes, relative_error
from truestep.precision.levels import Precision

pytestmark = pytest.mark.parametrize("level", HALF_LEVELS)


def sequences(device="cpu"):
    return torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0)).to(device)


def after_linear(fn, **members):
    return Function(lambda m, x: fn(m, m.fc(x), x), fc=nn.Linear(8, 8), **members)


def tied():
    table, out = nn.Embedding(10, 8), nn.Linear(8, 10)
    out.weight = table.weight
    return Function(lambda m, x: m.out(m.table(x.argmax(2))), table=table, out=out)


def packed(m, h, x):
    output, _ = m.rnn(rnn.pack_padded_sequence(h, [5, 3, 2], batch_first=True))
    return rnn.pad_packed_sequence(output)[0]


def cells(m, h, x):
    state = None
    for item in h.unbind(1):
        state = m.lstm(item, state)
    return m.gru(state[0], x[:, 0])


def without_gradient_first(m, h, x):
    with torch.no_grad():
        teacher = m.shared(x)
    return m.shared(h) * teacher


def in_place(m, h, x):
    total = torch.zeros_like(x)
    total[torch.tensor([0, 2])] = h[:2]
    total.index_add_(1, torch.tensor([1], device=x.device), h[:, :1])
    total += h
    m.act(total)
    F.leaky_relu(total, inplace=True)
    return total


def inner_gradient_step(m, h, x):
    (slope,) = torch.autograd.grad(m.decoder(h).tanh().square().sum(), h, create_graph=True)
    return m.decoder(h - 0.1 * slope)


def masked_attention(m, h, x):
    future = torch.ones(5, 5, device=x.device).triu(1).bool()
    return (h @ h.mT).masked_fill(future, -1e9).softmax(-1) @ x


def causal_transformer(m, h, x):
    mask = nn.Transformer.generate_square_subsequent_mask(5, device=x.device)
    return m.net(h, x, tgt_mask=mask, src_key_padding_mask=x[..., 0] > 1)


NETWORKS = {
    "tied": tied,
    "frozen": lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)),
    "gru": lambda: after_linear(lambda m, h, x: m.rnn(h)[0], rnn=nn.GRU(8, 4, 2)),
    "lstm": lambda: after_linear(packed, rnn=nn.LSTM(8, 4, bidirectional=True)),
    "cells": lambda: after_linear(cells, lstm=nn.LSTMCell(8, 8), gru=nn.GRUCell(8, 8)),
    "attention": lambda: after_linear(
        lambda m, h, x: m.net(h, x, x)[0], net=nn.MultiheadAttention(8, 2, add_bias_kv=True)
    ),
    "sdpa": lambda: after_linear(lambda m, h, x: F.scaled_dot_product_attention(h, x, x)),
    "masked": lambda: after_linear(masked_attention),
    "transformer": lambda: after_linear(
        causal_transformer, net=nn.Transformer(8, 2, 1, 1, 16, 0.0, "gelu", batch_first=True)
    ),
    "no_grad": lambda: after_linear(without_gradient_first, shared=nn.Linear(8, 8)),
    "in_place": lambda: after_linear(in_place, act=nn.SiLU(inplace=True)),
    "double_backward": lambda: after_linear(inner_gradient_step, decoder=nn.Linear(8, 8)),
    "fft_and_linalg": lambda: after_linear(
        lambda m, h, x: torch.fft.rfft(h).abs() + torch.linalg.svdvals(h)[..., None]
    ),
    "mixed_operands": lambda: after_linear(
        lambda m, h, x: torch.cdist(h, x).sum() + h.lerp(x, 0.5) + h[0, 0].dot(x[0, 0])
    ),
    "resampling": lambda: after_linear(
        lambda m, h, x: F.interpolate(
            F.pad(h, (1, 1), "reflect")[None], (4, 4), mode="bicubic", antialias=True
        )
    ),
    "spectral_norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(8, 8))),
    "norms": lambda: nn.Sequential(nn.Linear(8, 8), nn.GroupNorm(1, 5), nn.RMSNorm(8), nn.PReLU()),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_differ_from_fp32_by_rounding(name, dtype, device, level):
    torch.manual_seed(0)
    network, x = NETWORKS[name]().to(device), sequences(device)
    expected = gradient(copy.deepcopy(network), x, level="O0")
    error = relative_error(gradient(network, x, level=level, dtype=dtype), expected)
    eps = torch.finfo(dtype).eps
    assert eps / 100 < error < 4 * eps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", NETWORKS)
def test_so_they_do_when_cast_natively(name, dtype, device, level, caplog):
    torch.manual_seed(0)
    network, x = NETWORKS[name]().to(device), sequences(device)
    expected = gradient(copy.deepcopy(network), x, level="O0")
    actual = gradient(network, x, level=level, dtype=dtype, casting="native")
    eps = torch.finfo(dtype).eps
    assert eps / 100 < relative_error(actual, expected) < 4 * eps
    if device == "cpu":
        raises = name in ("in_place", "mixed_operands") or (name, dtype) == (
            "masked",
            torch.float16,
        )
        assert ("Casting by rules" in caplog.text) == raises


@pytest.mark.parametrize("name", NETWORKS)
def test_native_half_kernels_on_a_cpu(monkeypatch, name, level):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_fp16": True})
    torch.manual_seed(0)
    network = NETWORKS[name]()
    expected = gradient(copy.deepcopy(network), sequences(), level="O0")
    assert relative_error(gradient(network, sequences(), level=level), expected) < 4 * 2**-10


def test_transformer_in_evaluation_takes_no_fp32_shortcut(level):
    network = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        output = Precision(network, "cpu", level=level, dtype="fp16").forward(network, sequences())
        assert 1e-5 < relative_error(output, network(sequences())) < 4e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "lists",
    [
        {},
        {"black_list": ["block"]},
        {"white_list": ["block"]},
        {"black_list": ["block.inner", "gelu"]},
        {"casting": "native"},
        {"casting": "native", "black_list": ["block.inner"]},
        {"casting": "native", "white_list": ["block"]},
    ],
)
def test_checkpointing_recomputes_the_same_bits(lists, reentrant, device, level):
    def build(run):
        def part(m, h):
            return F.gelu(m.norm(run(m.inner, h)) @ m.inner.weight).softmax(-1)

        torch.manual_seed(0)
        block = Function(
            lambda m, h: run(lambda h: part(m, h), h), inner=nn.Linear(8, 8), norm=nn.LayerNorm(8)
        )
        block.inner.weight.requires_grad_(False)  # shared uses would add up in another order
        return after_linear(lambda m, h, x: m.block(h), block=block).to(device)

    plain = build(lambda fn, h: fn(h))
    saving = build(lambda fn, h: checkpoint(fn, h, use_reentrant=reentrant))
    x = sequences(device)
    assert torch.equal(*(gradient(net, x, level=level, **lists) for net in (plain, saving)))


def test_backward_hooks_compute_in_fp32(level):
    layer, seen = nn.Linear(8, 8), []
    layer.weight.register_hook(lambda grad: seen.append((grad @ grad).dtype))
    gradient(layer, sequences(), level=level)
    assert seen == [torch.float32]


def test_region_without_autocast_is_fp32(level):
    def exact(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.fc(x)

    network = Function(exact, fc=nn.Linear(8, 8))
    output = Precision(network, "cpu", level=level).forward(network, sequences())
    assert torch.equal(output, network(sequences()))


def test_explicit_float_is_kept(level):
    norm = Function(lambda m, h: h.float().pow(2).mean(-1).rsqrt())
    seen = output_dtypes(nn.Sequential(nn.Linear(8, 8), norm), sequences(), level=level)
    assert seen["1"] == torch.float32


class SquaredLoss(nn.Module):
    def forward(self, output, target):
        return (output - target).pow(2).mean()


@pytest.mark.parametrize("loss", [F.mse_loss, nn.MSELoss(), SquaredLoss()])
@pytest.mark.parametrize("casting", ["rules", "native"])
def test_loss_inside_the_network_is_fp32(casting, loss, level):
    network = Function(lambda m, x, y: (m.loss(m.fc(x), y), m.fc(x)), fc=nn.Linear(8, 8), loss=loss)
    target = sequences() + 1000.1
    precision = Precision(network, "cpu", level=level, casting=casting)
    value, output = precision.forward(network, sequences(), target)
    torch.testing.assert_close(value, F.mse_loss(output, target), rtol=1e-6, atol=0)


Pair = collections.namedtuple("Pair", "logits ids")


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor


def test_outputs_keep_their_structure(level):
    def outputs(m, h, x):
        return {"pair": Pair(h, h.argmax()), "more": [Record(h), None, "text"]}

    network = after_linear(outputs)
    result = Precision(network, "cpu", level=level).forward(network, sequences())
    assert result["pair"].logits.dtype == result["more"][0].logits.dtype == torch.float32
    assert result["pair"].ids.dtype == torch.int64
    assert result["more"][1:] == [None, "text"]


@pytest.mark.parametrize("own", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("black_list", [[], ["2"]])
@pytest.mark.parametrize("casting", ["rules", "native"])
def test_parameters_that_are_already_half(casting, own, black_list, level):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).to(own)
    expected = gradient(copy.deepcopy(network).float(), sequences(), level="O0")
    actual = gradient(network, sequences(), level=level, black_list=black_list, casting=casting)
    assert actual.dtype == own
    assert relative_error(actual, expected) < 4 * torch.finfo(own).eps


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("casting", ["rules", "native"])
def test_gpt2(casting, checkpointing, level, caplog):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    network, ids = transformers.GPT2LMHeadModel(config), torch.randint(50, (3, 7))
    if checkpointing:
        network.gradient_checkpointing_enable()
    mask = (torch.arange(7) < torch.tensor([[7], [5], [2]])).long()

    def loss(ids):
        return network(ids, attention_mask=mask, labels=ids).loss

    expected = gradient(network, ids, level="O0", fn=loss)
    actual = gradient(network, ids, level=level, fn=loss, casting=casting)
    assert 1e-5 < relative_error(actual, expected) < 4e-3
    assert "Casting by rules" not in caplog.text
    output = Precision(network, "cpu", level=level).forward(network, input_ids=ids)
    assert output.logits.dtype == output["logits"].dtype == torch.float32
