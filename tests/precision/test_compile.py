import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from support.amp import Function, gradient, gradient_under, relative_error
from truestep.precision.levels import Precision


def network():
    torch.manual_seed(0)
    own_layer = Function(lambda m, x: (x * m.gain).exp(), gain=nn.Parameter(torch.ones(8) / 4))
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), own_layer, nn.LayerNorm(8)
    return nn.Sequential(*layers, nn.Linear(8, 8), nn.Softmax(1))


@pytest.mark.parametrize(
    "options",
    [
        {"level": "O1"},
        {"level": "O2", "black_list": ["5", "gelu"], "white_list": ["4"]},
        {"level": "O3"},
        {"level": "O2", "black_list": ["5"], "casting": "native"},
    ],
)
def test_compiled_network_has_the_eager_gradients(options):
    torch._dynamo.reset()
    eager, traced, x = network(), network(), torch.randn(6, 8)
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(traced, backend=backend, fullgraph=True)
    precision = Precision(traced, "cpu", dtype="float16", **options)
    for _ in range(3):
        actual = gradient_under(precision, traced, x, fn=compiled)
        assert_same(actual, gradient(eager, x, **options))
    torch.testing.assert_close(traced[1].running_var, eager[1].running_var)
    assert backend.frame_count == 1


def test_checkpoint_in_a_compiled_network_keeps_the_level():
    torch._dynamo.reset()
    saving = Function(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=network())
    x, compiled = torch.randn(6, 8), torch.compile(saving, backend="aot_eager")
    assert_same(gradient(saving, x, fn=compiled, level="O2"), gradient(saving, x, level="O2"))


def assert_same(actual, expected):
    """One cast more or fewer would give an error of about 1e-4."""
    assert relative_error(actual, expected) < 1e-6
