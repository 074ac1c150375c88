import pytest
import torch
from torch import nn

from truestep.errors import InputError
from truestep.optim.groups import parameter_groups


class ScaleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.ones(2))
        self.body = nn.Sequential(nn.GRUCell(2, 2), nn.ReLU(), nn.BatchNorm1d(2), ScaleNorm())
        self.head = nn.Linear(2, 2)

    def no_weight_decay(self):
        return {"token", "absent"}


def by_name(network, key, *args, **options):
    groups = torch.optim.SGD(parameter_groups(network, *args, **options)).param_groups
    values = {p: group[key] for group in groups for p in group["params"]}
    return {name: values[p] for name, p in network.named_parameters() if p in values}


@pytest.mark.parametrize(
    ("no_decay", "exempt"),
    [
        ("biases", {"body.0.bias_ih", "body.0.bias_hh", "body.2.bias", "head.bias"}),
        ("norms", {"body.2.weight", "body.2.bias", "body.3.gain"}),
        ("declared", {"token"}),
        (["head", "*_hh"], {"head.weight", "head.bias", "body.0.weight_hh", "body.0.bias_hh"}),
        ([], set()),
    ],
)
def test_exemptions(no_decay, exempt):
    network = Network()
    expected = {name: 0.0 if name in exempt else 0.1 for name, _ in network.named_parameters()}
    assert by_name(network, "weight_decay", 0.1, no_decay=no_decay) == expected


def test_by_default_only_trainable_matrices_decay():
    network = Network()
    network.head.requires_grad_(False)
    decays = by_name(network, "weight_decay", 0.1)
    assert {name for name in decays if decays[name]} == {"body.0.weight_ih", "body.0.weight_hh"}


def test_layer_decay_and_factors_multiply():
    rates = by_name(Network(), "lr", 0.1, lr=8.0, layer_decay=0.5, lr_factors={"head.bias": 10})
    names = ["token", "body.0.weight_ih", "body.2.bias", "body.3.gain", "head.weight", "head.bias"]
    assert [rates[name] for name in names] == [1, 1, 2, 4, 8, 80]


def test_the_base_rate_comes_first():
    groups = parameter_groups(Network(), 0.1, lr=1.0, lr_factors={"token": 0.1, "head": 10})
    assert groups[0]["lr"] == 1.0


def test_a_timm_model_gets_timms_layer_decay():
    from timm.models import VisionTransformer
    from timm.optim import param_groups_layer_decay

    network = VisionTransformer(8, 4, embed_dim=8, depth=3, num_heads=1, num_classes=2)
    theirs = param_groups_layer_decay(network, layer_decay=0.5)
    scales = {p: group["lr_scale"] for group in theirs for p in group["params"]}
    expected = {name: scales[p] for name, p in network.named_parameters()}
    assert by_name(network, "lr", 0.1, lr=1.0, layer_decay=0.5) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"no_decay": ["bias"]}, "'bias', which matches no parameter. Did you mean 'biases'"),
        ({"lr": 0.1, "lr_factors": {"haed": 2}}, "Did you mean 'head'"),
        ({"layer_decay": 0.5}, "pass lr="),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        parameter_groups(Network(), 0.1, **options)
