"""THOR on `nn.MultiheadAttention`, against the same attention written with `nn.Linear` layers."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import truestep as ts

WIDTH, HEADS = 6, 2


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def projections(attention):
    """The weights of the query, key, value and output."""
    if isinstance(attention, WithLinears):
        return [layer.weight for layer in attention.layers]
    separate = attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight
    packed = attention.in_proj_weight
    return [*(separate if packed is None else packed.chunk(3)), attention.out_proj.weight]


class WithLinears(nn.Module):
    """A copy of an attention without biases."""

    def __init__(self, attention):
        super().__init__()
        self.batch_first, self.layers = attention.batch_first, nn.ModuleList()
        for weight in projections(attention):
            self.layers.append(nn.Linear(weight.shape[1], WIDTH, bias=False))
            self.layers[-1].weight.detach().copy_(weight.detach())

    def forward(self, *inputs, key_padding_mask=None, **_):
        parts = [layer(x) for layer, x in zip(self.layers, inputs, strict=False)]
        q, k, v = (
            part.movedim(int(not self.batch_first), 0).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for part in parts
        )
        scores = q @ k.mT / (WIDTH / HEADS) ** 0.5
        if key_padding_mask is not None:
            scores = scores.masked_fill(key_padding_mask[:, None, None].bool(), -torch.inf)
        attended = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return self.layers[3](attended.movedim(0, int(not self.batch_first))), None


def assert_same_projections(actual, expected):
    # Inversion magnifies fp32's rounding.
    torch.testing.assert_close(projections(actual), projections(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kl_clip", ["auto", None])
@pytest.mark.parametrize(
    ("sources", "options"),
    [
        ("qqq", {"batch_first": True}),
        ("qqq", {}),
        ("qkk", {"batch_first": True}),
        ("qkv", {}),
        ("qkv", {"kdim": 4, "vdim": 9, "batch_first": True}),
    ],
    ids=["self", "self, batch second", "cross", "three inputs", "kdim and vdim"],
)
def test_a_plain_loop_equals_that_with_linear_layers(sources, options, kl_clip):
    attention = nn.MultiheadAttention(WIDTH, HEADS, bias=False, **options)
    twin, shapes = WithLinears(attention), [(5, WIDTH), (7, attention.kdim), (7, attention.vdim)]
    for network in attention, twin:
        torch.manual_seed(1)
        optimizer = ts.THOR(network, 0.02, refresh_steps=2, kl_clip=kl_clip, damping=0.1)
        for _ in range(4):
            drawn = dict(zip("qkv", (torch.randn(8, *shape) for shape in shapes), strict=True))
            mask = torch.arange(drawn[sources[1]].shape[1]) >= torch.randint(2, 6, (8, 1))
            drawn = {k: x if network.batch_first else x.transpose(0, 1) for k, x in drawn.items()}
            optimizer.zero_grad()
            output, _ = network(*map(drawn.get, sources), key_padding_mask=mask)
            F.mse_loss(output, drawn["q"]).backward()
            optimizer.step()
    assert_same_projections(attention, twin)


def test_a_value_is_preconditioned_while_its_query_and_key_have_no_gradient():
    attention, x = nn.MultiheadAttention(WIDTH, HEADS, bias=False), torch.randn(3, 16, WIDTH)
    twin = WithLinears(attention)
    for network in attention, twin:
        optimizer = ts.THOR(network, 0.02)
        for each in x[:1], x:  # The softmax over a single key is constant.
            optimizer.zero_grad()
            F.mse_loss(network(each, each, each)[0], each).backward()
            optimizer.step()
        assert len(optimizer.state_dict()["curvatures"]) == 2
    assert_same_projections(attention, twin)


def encoder(**options):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 8, batch_first=True, **options)


BATCHES = torch.randn(5, 2, 8, 4, WIDTH, generator=torch.Generator().manual_seed(0))


def trainer_for(network, device="cpu", **options):
    optimizer = ts.THOR(network, 0.02, refresh_steps=2)
    return ts.create_trainer(network, nn.MSELoss(), optimizer, device=device, seed=0, **options)


def train(trainer, batches=BATCHES):
    for x, y in batches:
        trainer.step((x, y))
    return trainer


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@pytest.mark.parametrize("wrapper", [nn.Sequential, Recomputed])
def test_an_encoder_layer_under_the_trainer_equals_that_with_linear_layers(wrapper):
    layer, twin = encoder(dropout=0.0, bias=False), encoder(dropout=0.0, bias=False)
    twin.self_attn = WithLinears(twin.self_attn)
    train(trainer_for(wrapper(layer), loss_scale=64))
    train(trainer_for(twin))
    assert_same_projections(layer.self_attn, twin.self_attn)


def test_a_recorded_call_gives_pytorchs_results_and_gradients():
    attention = nn.MultiheadAttention(WIDTH, HEADS, 0.3, add_bias_kv=True, add_zero_attn=True)
    nn.init.normal_(attention.in_proj_bias)
    nn.init.normal_(attention.out_proj.bias)

    def results(x):
        torch.manual_seed(0)
        output, weights = attention(x, x, x, average_attn_weights=False)
        return (
            output,
            weights,
            torch.autograd.grad(output.square().sum(), [*attention.parameters()]),
        )

    inputs = BATCHES[0, 0], BATCHES[0, 0, 0]
    expected, optimizer = list(map(results, inputs)), ts.THOR(attention, 0.1)
    torch.testing.assert_close(list(map(results, inputs)), expected, rtol=1e-4, atol=1e-4)
    optimizer.step()
    assert len(optimizer.state_dict()["curvatures"]) == 4


@pytest.mark.parametrize("casting", ["rules", "native"])
def test_mixed_precision_gives_nearly_the_factors_of_fp32(casting):
    def factors(**options):
        trainer = train(trainer_for(encoder(dropout=0.0), **options), BATCHES[:1])
        curvatures = trainer.optimizers[0].state_dict()["curvatures"]
        return {name: each["left"] for name, each in curvatures.items() if "attn" in name}

    half, full = factors(amp_level="O1", amp_dtype="bfloat16", amp_casting=casting), factors()
    assert len(full) == 4
    for name, factor in full.items():
        assert 0 < (half[name] - factor).norm() < 0.05 * factor.norm(), name


@pytest.mark.cuda
def test_a_gpu_gives_the_weights_of_a_cpu():
    gpu, cpu = (train(trainer_for(encoder(dropout=0.0, bias=False), d)) for d in ("cuda", "cpu"))
    weights = gpu.network.state_dict(), cpu.network.state_dict()
    torch.testing.assert_close(*weights, rtol=1e-2, atol=1e-3, check_device=False)


def test_resume_is_exact():
    whole, resumed = train(trainer_for(encoder()), BATCHES[:3]), trainer_for(encoder())
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    weights = (train(each, BATCHES[3:]).network.state_dict() for each in (whole, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_state_without_its_factors_goes_on_as_before_until_the_next_refresh():
    with mock.patch("truestep.optim.thor.recorder.find_attentions", return_value={}):
        earlier = train(trainer_for(encoder()), BATCHES[:3])
    resumed = trainer_for(encoder())
    resumed.load_state_dict(copy.deepcopy(earlier.state_dict()))
    weights = (train(each, BATCHES[3:4]).network.state_dict() for each in (earlier, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert len(train(resumed, BATCHES[4:]).optimizers[0].state_dict()["curvatures"]) == 6


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_inside_the_attention_leaves_no_mode_behind(error):
    trainer = trainer_for(encoder(), amp_level="O1", amp_casting="rules")
    failing = mock.patch(
        "truestep.optim.thor.attention.ProjectionsApart._project", side_effect=error
    )
    with failing, pytest.raises(error):
        train(trainer)
    assert not torch.overrides.has_torch_function((BATCHES,))
