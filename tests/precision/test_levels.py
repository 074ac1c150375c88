import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support.amp import DEVICES, HALF_LEVELS, Function, every_kind_of_layer, output_dtypes
from truestep.errors import InputError
from truestep.precision.levels import Precision

MINDSPORE = json.loads((Path(__file__).parents[1] / "reference/amp_mindspore.json").read_text())
OBSERVED = {row["setting"]: row["layer_output"] for row in MINDSPORE["observed"]}
LAYERS = {
    "Conv2d": "0",
    "BatchNorm2d": "1",
    "ReLU": "2",
    "MaxPool2d": "3",
    "Dense": "5",
    "LayerNorm": "6",
    "Softmax": "7",
}


def images(device="cpu"):
    return torch.randn(6, 3, 4, 4, generator=torch.Generator().manual_seed(0)).to(device)


class Kernels(TorchDispatchMode):
    """Records each kernel that runs, with its first operand's dtype."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.add((func.overloadpacket.__name__, getattr(args and args[0], "dtype", None)))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("casting", ["rules", "native"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("mindspore O0", {"level": "O0"}),
        ("mindspore O2", {"level": "O2"}),
        ("mindspore O3", {"level": "O3"}),
        ("mindspore O2 keep_batchnorm_fp32=False", {"level": "O2", "keep_batchnorm_fp32": False}),
        ("mindspore O3 keep_batchnorm_fp32=True", {"level": "O3", "keep_batchnorm_fp32": True}),
    ],
)
def test_layers_have_mindspores_dtypes(setting, options, device, casting):
    network = every_kind_of_layer().to(device)
    seen = output_dtypes(network, images(device), casting=casting, **options)
    names = {
        layer: str(seen[path]).removeprefix("torch.").title() for layer, path in LAYERS.items()
    }
    assert names == OBSERVED[setting]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "operation",
    [
        torch.exp,
        torch.sum,
        lambda x: x**2,
        lambda x: 2**x,
        lambda x: x.softmax(1),
        lambda x: F.log_softmax(x, 1),
        lambda x: x.norm(),
    ],
)
def test_sensitive_operations_are_fp32_only_at_o1(operation, dtype, device):
    network = Function(lambda m, x: operation(m.fc(x)), fc=nn.Linear(4, 4)).to(device)
    x = torch.ones(2, 4, device=device)
    assert output_dtypes(network, x, level="O1", dtype=dtype) == {"fc": dtype, "": torch.float32}
    assert output_dtypes(network, x, level="O2", dtype=dtype) == {"fc": dtype, "": dtype}


@pytest.mark.cuda
def test_o1_is_cuda_autocast():
    network, x = every_kind_of_layer().cuda(), images("cuda")
    with torch.autocast("cuda", torch.float16):
        expected = network(x)
    actual = Precision(network, "cuda", level="O1", dtype="float16").forward(network, x)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_round_as_half_kernels_do(dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 8), torch.randn(4, 32)
    precision = Precision(layer, "cpu", level="O2", dtype=dtype)
    output = precision.forward(layer, x)
    precision.backward(output, torch.ones_like(output))

    exact = F.linear(*(tensor.to(dtype).double() for tensor in (x, layer.weight, layer.bias)))
    assert torch.equal(output, exact.to(dtype).float())
    assert not torch.equal(output, layer(x))
    assert layer.weight.grad.dtype == torch.float32
    assert torch.equal(layer.weight.grad[0], x.to(dtype).double().sum(0).to(dtype).float())


def test_fp16_really_overflows_on_a_cpu():
    layer = nn.Linear(2, 1, bias=False)
    nn.init.constant_(layer.weight, 300.0)
    x = torch.full((1, 2), 300.0)
    assert Precision(layer, "cpu", level="O1", dtype="float16").forward(layer, x).isinf().all()
    assert Precision(layer, "cpu", level="O1", dtype="bfloat16").forward(layer, x).isfinite().all()


@pytest.mark.parametrize(
    ("units", "arithmetic"), [({}, torch.float32), ({"amx_fp16": 1}, torch.half)]
)
def test_products_use_half_kernels_only_with_half_units(monkeypatch, units, arithmetic):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    network = every_kind_of_layer()
    precision = Precision(network, "cpu", level="O2", dtype="float16")
    with Kernels() as kernels:
        precision.backward(precision.forward(network, images())[0, 0])
    products = ("convolution", "convolution_backward", "addmm", "mm")
    assert {call for call in kernels.calls if call[0] in products} == {
        (name, arithmetic) for name in products
    }
    assert "_local_scalar_dense" not in {name for name, _ in kernels.calls}


@pytest.mark.parametrize(
    ("units", "level", "dtype"),
    [({"avx2": True}, "O0", torch.float32), ({"amx_bf16": True}, "O1", torch.bfloat16)],
)
def test_auto_follows_the_cpus_units(monkeypatch, units, level, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    precision = Precision(nn.Linear(2, 2), "cpu", level="auto")
    assert (precision.level, precision.dtype) == (level, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("level", HALF_LEVELS)
@pytest.mark.parametrize("own_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_move_in_their_own_buffers(norm, own_dtype, level, device):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv1d(2, 3, 1), norm(3, track_running_stats=True)).to(device)
    plain, x = copy.deepcopy(network), torch.randn(8, 2, 5, device=device) + 3
    plain(x)
    network.to(own_dtype)
    Precision(network, device, level=level, dtype="float16").forward(network, x)
    for name in ("running_mean", "running_var"):
        actual = getattr(network[1], name)
        assert actual.dtype == own_dtype
        # Three roundings to 11 bits.
        torch.testing.assert_close(actual.float(), getattr(plain[1], name), rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("level", HALF_LEVELS)
def test_network_is_ordinary_between_passes(level):
    network, x = every_kind_of_layer().eval(), images()
    before, attributes = network(x), [set(vars(module)) for module in network.modules()]
    precision = Precision(network, "cpu", level=level, white_list=["6"], black_list=["0"])
    precision.backward(precision.forward(network, x).sum())
    with pytest.raises(RuntimeError):
        precision.forward(network, x[:, :2])

    assert [set(vars(module)) for module in network.modules()] == attributes
    assert not torch.is_autocast_enabled("cpu")
    for same in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert torch.equal(same(x), before)


@pytest.mark.parametrize("level", HALF_LEVELS)
def test_each_pass_uses_the_current_parameters(level):
    layer, x = nn.Linear(2, 1, bias=False), torch.ones(1, 2)
    precision = Precision(layer, "cpu", level=level)
    precision.forward(layer, x)
    layer.weight.data.fill_(2)
    assert precision.forward(layer, x).item() == 4
    layer.weight = nn.Parameter(torch.full((1, 2), 3.0))
    assert precision.forward(layer, x).item() == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "02"}, "amp_level must be .* but got '02'"),
        ({"level": 2}, "amp_level must be .* but got 2"),
        ({"dtype": "float32"}, "amp_dtype must be .* but got 'float32'"),
        ({"keep_batchnorm_fp32": "yes"}, "keep_batchnorm_fp32 must be .* got 'yes'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((InputError, TypeError), match=message):
        Precision(nn.Linear(2, 2), "cpu", **options)


@pytest.mark.cuda
@pytest.mark.parametrize("level", HALF_LEVELS)
def test_passes_replay_in_a_cuda_graph(level):
    network, x = every_kind_of_layer().cuda(), images("cuda")
    precision = Precision(network, "cuda", level=level, dtype="float16")

    def run():
        network.zero_grad()
        precision.backward(precision.forward(network, x)[:, 0].sum())

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    captured = network[5].weight.grad
    network[5].weight.data.mul_(2)
    graph.replay()
    run()
    torch.testing.assert_close(captured, network[5].weight.grad)
