import copy
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import truestep as ts
from support.amp import DEVICES, Function

LOSS = nn.CrossEntropyLoss()


class Product(nn.Module):
    def forward(self, x):
        scores = (300 * x) @ (300 * x).T
        return (scores / 9e4).softmax(-1) @ x


class Exponential(nn.Module):
    def forward(self, x):
        weights = (20 * x).exp()
        return weights / weights.sum(-1, keepdim=True)


class HandwrittenNorm(nn.Module):
    """Its overflow leaves no inf behind: the reciprocal root of inf is zero."""

    def forward(self, x):
        x = 500 * x
        return x * (x * x).sum(-1, keepdim=True).rsqrt()


class Damped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.float() * ctx.factor).to(gradient.dtype), None


def scaling_gradients(factor):
    return Function(lambda m, x: Damped.apply(x, factor))


def around(planted):
    torch.manual_seed(0)
    layers = {"stem": nn.Linear(16, 16), "planted": planted, "drop": nn.Dropout(0.2)}
    return nn.Sequential(OrderedDict(**layers, act=nn.ReLU(), head=nn.Linear(16, 4)))


def make_batch():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(8, 16, generator=generator), torch.randint(4, (8,), generator=generator)


def diagnose(network, batch=None, level="O2", loss=LOSS, **options):
    batch = batch or make_batch()
    return ts.diagnose(network, loss, batch, amp_level=level, amp_dtype="float16", **options)


def applied_steps(network, level="O2", **options):
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    options = {"amp_level": level, "amp_dtype": "float16", "loss_scale": 64, **options}
    trainer = ts.create_trainer(network, LOSS, optimizer, **options)
    return sum(not trainer.step(make_batch()).skipped for _ in range(3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("planted", "level", "operation"),
    [
        (Product(), "O1", "matmul"),
        (Product(), "O2", "matmul"),
        (HandwrittenNorm(), "O1", "mul"),
        (HandwrittenNorm(), "O2", "mul"),
    ],
)
def test_planted_overflow(planted, level, operation, device):
    network = around(planted).to(device)
    report = diagnose(network, level=level)
    assert (report.cause, report.module, report.operation) == ("precision", "planted", operation)
    assert report.black_list == ["planted"]
    assert "'planted'" in report.advice and "amp_black_list=['planted']" in report.advice
    assert report.modules["planted"].forward_overflow
    assert not report.modules["stem"].forward_overflow
    assert applied_steps(network, level) == (3 if isinstance(planted, HandwrittenNorm) else 0)
    assert applied_steps(network, level, amp_black_list=report.black_list) == 3
    assert diagnose(network, level=level, amp_black_list=report.black_list).cause is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("casting", ["auto", "native", "rules"])
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_the_doctor_casts_as_training_does(level, casting, device):
    """CUDA's autocast computes `exp` in fp32. The CPU's autocast and the rules do not."""
    network = around(Exponential()).to(device)
    overflows = device == "cpu" or casting == "rules"
    assert applied_steps(network, level, amp_casting=casting) == (0 if overflows else 3)
    report = diagnose(network, level=level, amp_casting=casting)
    assert report.black_list == ["planted"] * overflows
    assert report.operation == ("exp" if overflows else None)
    assert applied_steps(network, level, amp_casting=casting, amp_black_list=report.black_list) == 3


def test_advice_to_list_an_operation_gives_up_native_casting():
    torch.manual_seed(0)
    network = Function(lambda m, x: (20 * m.fc(x)).exp().add(1).log(), fc=nn.Linear(16, 4))
    advice = diagnose(network, amp_casting="native").advice
    assert "amp_black_list=['exp'] and amp_casting='rules'" in advice
    assert applied_steps(network, amp_black_list=["exp"], amp_casting="rules") == 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_network_that_fails_under_autocast_is_cast_by_rules(device):
    def mixed(m, x):
        return torch.zeros(8, 16, device=x.device).index_add(0, m.rows, m.fc(x))

    network = around(Function(mixed, fc=nn.Linear(16, 16), rows=nn.Buffer(torch.arange(8))))
    assert diagnose(network.to(device), amp_casting="native").healthy


@pytest.mark.cuda
def test_a_stuck_run_is_diagnosed_as_it_was_cast():
    network = around(Exponential())
    options = {"amp_level": "O2", "amp_dtype": "float16", "drop_overflow_update": False}
    optimizer = torch.optim.SGD(network.parameters())
    trainer = ts.create_trainer(
        network, LOSS, optimizer, amp_casting="rules", loss_scale_type="fixed", **options
    )
    with pytest.raises(ts.NonFiniteError, match="`exp` in 'planted'"):
        trainer.train(1, [make_batch()])


def test_overflow_that_ends_finite_but_wrong():
    def normalise(m, x):
        x = 200 * x.tanh()
        return x / x.square().sum(-1, keepdim=True).sqrt()

    report = diagnose(around(Function(normalise)))
    assert (report.module, report.operation, report.black_list) == ("planted", "sum", ["planted"])


def test_result_that_is_too_large_for_the_next_layer():
    network = nn.Sequential(*around(Function(lambda m, x: (12 * x).exp()))[:2], nn.Linear(16, 4))
    network[2].weight.data.mul_(1e-7)
    report = diagnose(network)
    assert (report.module, report.black_list) == ("1", ["1", "2"])


def test_operation_in_the_networks_own_forward():
    torch.manual_seed(0)
    network = Function(lambda m, x: (20 * m.fc(x)).exp().add(1).log(), fc=nn.Linear(16, 4))
    report = diagnose(network)
    assert (report.module, report.black_list) == ("", ["exp"])
    assert "`exp` in Function.forward" in report.advice


def test_repeated_layer_is_listed_by_its_class():
    blocks = [nn.Sequential(nn.Linear(16, 16), HandwrittenNorm()) for _ in range(6)]
    report = diagnose(around(nn.Sequential(*blocks)))
    assert (report.module, report.black_list) == ("planted.0.1", ["HandwrittenNorm"])


def test_harmless_overflow_of_a_mask_is_not_blamed():
    mask = Function(
        lambda m, x: (x + -1e9 * torch.eye(8, 16, dtype=x.dtype).float()).to(x.dtype).softmax(1)
    )
    assert diagnose(around(mask)).cause is None
    report = diagnose(
        around(nn.Sequential(mask, Exponential(), Function(lambda m, x: (12 + x).exp().log())))
    )
    assert (report.module, report.black_list) == ("planted.2", ["planted.2"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_fault_inside_a_checkpoint(reentrant):
    saving = Function(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=Product())
    assert diagnose(around(saving)).black_list == ["planted.inner"]


def test_rounding_that_cancels_the_result():
    report = diagnose(around(Function(lambda m, x: (x + 8000) - 8000)))
    assert (report.module, report.operation, report.black_list) == ("planted", "sub", ["planted"])


def test_gradients_that_vanish_at_every_scale():
    network = around(scaling_gradients(1e-14))
    report = diagnose(network)
    assert (report.cause, report.module) == ("precision", "planted")
    assert report.black_list == ["planted", "stem"]
    assert report.modules["planted"].underflow == 1
    assert report.modules["head"].underflow == 0


def test_many_layers_upstream_are_listed_by_their_parent():
    layers = nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 16), scaling_gradients(1e-14)
    report = diagnose(around(nn.Sequential(*layers)))
    assert (report.module, report.black_list) == ("planted.3", ["planted", "stem"])


def test_gradients_that_a_loss_scale_saves():
    network = around(scaling_gradients(1e-8))
    report = diagnose(network, loss_scale=1)
    assert (report.cause, report.module, report.black_list) == ("loss_scale", "planted", [])
    assert report.loss_scales[0] > 1
    assert diagnose(network, loss_scale=report.loss_scales[0]).cause is None
    assert "'planted'" in diagnose(network).advice


def test_gradient_that_overflows_at_every_scale():
    report = diagnose(around(scaling_gradients(1e9)))
    assert (report.module, report.black_list) == ("planted", ["planted", "stem"])
    assert report.modules["planted"].backward_overflow


def test_greatest_safe_scale_is_where_the_trainer_begins_to_skip():
    network = around(nn.Identity())
    network.drop.p = 0
    high = diagnose(network).loss_scales[1]
    assert applied_steps(network, loss_scale_type="fixed", loss_scale=high) == 3
    assert applied_steps(network, loss_scale_type="fixed", loss_scale=2 * high) == 0
    report = diagnose(network, loss_scale=2 * high)
    assert (report.cause, report.black_list) == ("loss_scale", [])
    assert "loss_scale_type='dynamic'" in report.advice


def test_white_listed_culprit():
    report = diagnose(around(Exponential()), level="O1", amp_white_list=["planted"])
    assert report.black_list == ["planted"]
    assert "'planted' is out of amp_white_list" in report.advice


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_bad_data_is_no_precision_fault(level):
    x, y = make_batch()
    x[5, 2] = torch.nan
    report = diagnose(around(nn.Identity()), (x, y), level)
    assert (report.cause, report.black_list) == ("data", [])
    assert "batch[0] holds NaN at index [5, 2]" in report.advice


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda m, x: x.log(), "`log` in 'planted' (Function) gives NaN"),
        (lambda m, x: (x * 0).sqrt(), "gradient of `sqrt` in 'planted' (Function)"),
        (lambda m, x: (x.masked_fill(x < -1, -torch.inf).softmax(1) - 1).log(), "`log` in"),
    ],
)
def test_network_that_fails_in_fp32(fn, text):
    report = diagnose(around(Function(fn)), level="O0")
    assert (report.cause, report.module, report.black_list) == ("network", "planted", [])
    assert text in report.advice


def test_other_faults_in_fp32():
    network, (x, y) = around(nn.BatchNorm1d(16)), make_batch()
    assert "in the loss" in diagnose(network, loss=lambda out, y: out.mean() / 0).advice
    assert "'planted.running_var'" in diagnose(network, (x * 1e20, y), "O0").advice
    network.head.bias.data[0] = torch.inf
    assert "'head.bias'" in diagnose(network).advice


@pytest.mark.parametrize("device", DEVICES)
def test_both_passes_draw_the_same_numbers(device):
    noise = Function(lambda m, x: F.dropout(x + torch.randn_like(x) * random.random()))
    report = diagnose(around(noise).to(device))
    assert report.cause is None
    assert 1e-5 < report.modules["head"].forward_error < 2e-3
    assert 1e-5 < report.modules["stem"].backward_error < 2e-3


def test_graph_network_with_a_sparse_buffer():
    links = nn.Buffer(torch.eye(8).to_sparse())
    assert diagnose(around(Function(lambda m, x: m.links @ x, links=links))).healthy


def test_everything_is_left_as_it_was():
    def count(m, x):
        m.calls += 1
        return m.norm(Exponential()(x)) * np.random.rand()

    network, batch = around(Function(count, norm=nn.BatchNorm1d(16), calls=0)), make_batch()
    network.head.weight.grad = gradient = torch.ones(4, 16)

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()
        weights = {key: value.tolist() for key, value in network.state_dict().items()}
        return generators, weights, network.planted.calls

    before = state()
    assert diagnose(network, batch).cause == "precision"
    assert state() == before
    assert network.head.weight.grad is gradient and gradient.eq(1).all()
    assert network.stem.weight.grad is None
    assert not any(module._forward_hooks for module in network.modules())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_healthy_resnet18(dtype):
    from torchvision.models import resnet18

    torch.manual_seed(0)
    batch = torch.randn(4, 3, 48, 48), torch.randint(10, (4,))
    report = ts.diagnose(resnet18(num_classes=10), LOSS, batch, amp_level="O2", amp_dtype=dtype)
    assert (report.cause, report.black_list, report.loss_scales[0]) == (None, [], 1)
    assert "layer4.1.conv2" in str(report)
