"""Which layers `plan="auto"` splits. A plan is checked by adding up the ranks' parts by hand."""

import copy
import random
import re
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import language_models
from truestep.parallel.split_layers import resolve_plan
from truestep.parallel.split_plan import SplitSearch

PAIR = {"up": "columns", "down": "rows"}


def find_plan(network, size):
    return SplitSearch(network).plan(size)


def layers(forward, **extra):
    """A module of `up`, `gate` and `down`, and whatever else is given, with that `forward`."""
    methods = {name: value for name, value in extra.items() if not isinstance(value, nn.Module)}
    module = type("Layers", (nn.Module,), {"forward": forward, **methods})()
    own = {"up": nn.Linear(4, 8), "gate": nn.Linear(4, 8), "down": nn.Linear(8, 4)}
    for name, layer in (own | extra).items():
        if name not in methods:
            module.add_module(name, layer)
    return module


def part_of(module, plan, rank, size):
    part = copy.deepcopy(module)
    for path, style in plan.items():
        layer = part.get_submodule(path)
        layer.weight.data = layer.weight.data.chunk(size, int(style == "rows"))[rank]
        if layer.bias is not None:
            bias = layer.bias.data
            layer.bias.data = bias / size if style == "rows" else bias.chunk(size)[rank]
    return part


def with_slice_kept(self, x):
    self.hidden = self.up(x).relu()
    return self.down(self.hidden)


def with_optional_mask(self, x, mask=None):
    hidden = self.up(x)
    return self.down(hidden.softmax(-1) if mask is None else hidden)


def with_checks(self, x, doubled=False):
    assert x.ndim == 2
    if x.shape[1] != 4:
        raise ValueError("4 features")
    return self.down(self.up(x) * 2 if doubled else self.up(x).relu())


def with_optional_output(self, x, return_hidden=False):
    hidden = self.up(x).relu()
    return hidden if return_hidden else self.down(hidden)


@pytest.mark.parametrize(
    ("forward", "plan"),
    [
        (lambda self, x: self.down(F.gelu(self.up(x))), PAIR),
        (lambda self, x: self.down(0.5 * torch.tanh(self.up(x)) ** 2), PAIR),
        (lambda self, x: self.down(F.silu(self.gate(x)) * self.up(x)), PAIR | {"gate": "columns"}),
        (with_checks, PAIR),
        (lambda self, x: self.down(self.up(x.view(len(x), -1)).relu()), PAIR),
        (
            lambda self, x: self.down(self.up(x).relu().mul_(self.gate(x))),
            PAIR | {"gate": "columns"},
        ),
    ],
)
def test_the_parts_of_a_pair_add_up_to_the_whole(forward, plan):
    module, x = layers(forward), torch.randn(3, 4)
    assert find_plan(module, 2) == plan
    assert find_plan(module, 3) == {}
    torch.testing.assert_close(sum(part_of(module, plan, r, 2)(x) for r in range(2)), module(x))


@pytest.mark.parametrize(
    "module",
    [
        layers(lambda self, x: self.down(self.up(x).softmax(-1))),
        layers(lambda self, x: self.down(self.up(x).flip(-1))),
        layers(lambda self, x: self.down(F.glu(self.up(x))), up=nn.Linear(4, 16)),
        layers(lambda self, x: self.down(self.norm(self.up(x))), norm=nn.LayerNorm(8)),
        layers(lambda self, x: self.down(self.act(self.up(x))), act=nn.PReLU()),
        layers(lambda self, x: self.down(self.up(x) * self.gate(x)), gate=nn.Linear(4, 1)),
        layers(lambda self, x, mask: self.down(self.up(x) * mask)),
        layers(lambda self, x: self.down(hidden := self.up(x)) + hidden.mean()),
        layers(lambda self, x: self.down(self.up(x)) + self.up(x).sum()),
        layers(lambda self, x: self.down(self.up(x)) / self.up.weight.norm()),
        layers(lambda self, x: self.down(self.up(x) if self.training else self.up(x).softmax(1))),
        layers(lambda self, x: self.down(self.up(x)) * sum(p.norm() for p in self.parameters())),
        layers(lambda self, x: self.down((hidden := self.up(x)) / hidden.shape[-1])),
        layers(lambda self, x: self.down(self.up(x).softmax(-1) if len(x) > 99 else self.up(x))),
        layers(lambda self, x: self.down(self.up(x).softmax(-1) if x.is_cuda else self.up(x))),
        layers(lambda self, x: self.down(self.up(x) if x.sum() > 0 else self.up(x).softmax(-1))),
        layers(lambda self, x: self.down(h := self.up(x)) + self.o(h), o=nn.Linear(8, 4)),
        layers(lambda self, x: types.SimpleNamespace(h=(h := self.up(x)), y=self.down(h))),
        layers(lambda self, x: self.down(self.up(x).flip(1) if x.size(1) == 77 else self.up(x))),
        layers(lambda self, x, op: self.down(self.up(x).flip(1) if op == "flip" else self.up(x))),
        layers(with_slice_kept),
        layers(with_optional_mask),
        layers(with_optional_output),
        nn.TransformerEncoderLayer(4, 2, 8),
    ],
)
def test_layers_stay_whole_where_a_slice_would_show(module):
    assert find_plan(module, 2) == {}


def after_convolutions(self, images):
    _, _, height, width = images.shape
    rows = F.max_pool2d(self.body(images), 2).view(-1, height * width * 7)
    return self.down(self.up(rows).relu())


def after_recurrence(self, batch):
    steps, (state, _) = self.body(batch["tokens"])
    return self.down(self.up(steps[:, -1] + state[0]).tanh())


def after_a_backbone(self, ids, mask=None):
    return self.down(self.up(self.body(ids, attention_mask=mask).last_hidden_state[:, 0]).relu())


def after_unpacking(self, batch):
    clip, _, _, _ = batch
    _, _, _, _, _ = clip.shape
    assert clip.shape[1:] == (3, 16, 32, 32)
    return self.down(self.up(clip.mean((2, 3, 4))).relu())


@pytest.mark.parametrize(
    "forward", [after_convolutions, after_recurrence, after_a_backbone, after_unpacking]
)
def test_a_pair_is_found_whatever_input_the_code_before_it_needs(forward):
    assert find_plan(layers(forward, body=nn.LSTM(5, 4)), 2) == PAIR


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: self.down(self.up(x)), "up has 8 features to split, which 3 doesn't"),
        (
            lambda self, x: self.down(self.up(x).softmax(-1)),
            "up has an output that goes into `softmax`",
        ),
        (
            lambda self, x: self.down(self.up(x)) / self.up.weight.norm(),
            "up has a parameter that is read",
        ),
        (lambda self, x: self.down(self.up(x) + self.up(x)), "up is called more than once"),
        (with_slice_kept, "up has an output that is returned or kept"),
        (lambda self, x: self.down(self.up(x)) * {}["gain"], "the network raised KeyError('gain')"),
    ],
)
def test_the_error_names_why_nothing_is_split(forward, cause):
    with pytest.raises(ts.InputError, match=re.escape(cause)):
        resolve_plan(layers(forward), "auto", 3)


def test_tied_and_watched_layers_stay_whole():
    def pairs():
        return nn.Sequential(*(m for _ in range(2) for m in (nn.Linear(4, 4), nn.Linear(4, 4))))

    second = {"2": "columns", "3": "rows"}
    assert find_plan(pairs(), 2) == {"0": "columns", "1": "rows"} | second
    tied, watched = pairs(), pairs()
    tied.append(nn.Embedding(4, 4))[4].weight = tied[0].weight
    assert find_plan(tied, 2) == second
    watched[0].register_forward_hook(lambda *_: None)
    assert find_plan(watched, 2) == {"1": "columns", "2": "rows"}


def calls_the_body(self, x):
    return torch.stack([self.body(row) for row in x])


def goes_through_the_body(self, x):
    return [x := layer(x) for layer in self.body[: len(x)]]


def test_a_parent_may_call_a_module_but_not_its_layers():
    def body():
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 4))

    found = find_plan(layers(calls_the_body, body=body()), 2)
    assert found == {"body.0": "columns", "body.3": "rows"}
    assert find_plan(layers(goes_through_the_body, body=body()), 2) == {}


def test_the_search_leaves_the_network_and_the_generator_as_they_were():
    def forward(self, x):
        self.calls += 1
        self.seen.append(torch.rand(1) + random.random())
        self.meter.total += 1
        self.meter.count += self.meter.generator.randint(1, 9)
        return self.down(self.up(x))

    module = layers(forward).eval()
    module.register_buffer("calls", torch.zeros(()))
    module.seen, weight, state = [], module.up.weight, torch.get_rng_state()
    module.meter = types.SimpleNamespace(total=torch.zeros(()), count=0, generator=random.Random(1))
    python_state = random.getstate()
    assert find_plan(module, 2) == PAIR
    assert (module.meter.total, module.meter.count, random.getstate()) == (0, 0, python_state)
    assert module.meter.generator.getstate() == random.Random(1).getstate()
    assert (module.calls, module.seen, module.training) == (0, [], False)
    assert module.up.weight is weight and torch.equal(state, torch.get_rng_state())


def split_names(network, size):
    return {path.rpartition(".")[2]: style for path, style in find_plan(network, size).items()}


MLP = {"gate_proj": "columns", "up_proj": "columns", "down_proj": "rows"}
ATTENTION = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "columns") | {"o_proj": "rows"}


def test_attention_is_split_by_the_models_own_plan_into_whole_heads():
    with torch.device("meta"):
        wrapped = nn.ModuleDict({"inner": language_models.model()})
        shared_heads = language_models.model(num_key_value_heads=1)
        with_query_norm = language_models.model()
        with_query_norm.model.layers[0].self_attn.q_norm = nn.RMSNorm(4)
    assert split_names(wrapped, 2) == MLP | ATTENTION
    assert split_names(wrapped, 4) == split_names(shared_heads, 2) == MLP
    assert split_names(with_query_norm, 2) == MLP
