import json
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.amp import HALF_LEVELS, Function, every_kind_of_layer, output_dtypes
from truestep.errors import InputError
from truestep.precision import operations
from truestep.precision.levels import Precision

REFERENCE = Path(__file__).parents[1] / "reference"
HALF, FP32 = torch.float16, torch.float32
IMAGES = torch.randn(6, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def body_and_head():
    head = nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), act=nn.GELU(), out=nn.Linear(4, 2)))
    return nn.Sequential(OrderedDict(body=nn.Linear(4, 4), head=head))


def fp32_paths(network, x, **options):
    return {path for path, dtype in output_dtypes(network, x, **options).items() if dtype == FP32}


def notices(network, x, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        precision = Precision(network, "cpu", **options)
        precision.forward(network, x)
        precision.report_unused()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("level", HALF_LEVELS)
@pytest.mark.parametrize("entry", ["head", "head.*", {"head"}, ["head.fc", nn.GELU, "*.out"]])
def test_black_list_by_path_and_glob(entry, level):
    paths = fp32_paths(body_and_head(), torch.ones(2, 4), level=level, black_list=entry)
    assert paths == {"", "head", "head.fc", "head.act", "head.out"}


@pytest.mark.parametrize("level", HALF_LEVELS)
@pytest.mark.parametrize(
    "entry", [nn.Linear, "Linear", "nn.Dense", "linear", "F.linear", "matmul_v2"]
)
def test_black_listed_layer_is_exact(entry, level):
    network, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    precision = Precision(network, "cpu", level=level, black_list=[entry])
    assert torch.equal(precision.forward(network, x), network(x))


def test_full_path_beats_a_glob_and_a_black_parent():
    for black in ("head.*", "head"):
        options = {"level": "O2", "black_list": [black], "white_list": ["head.fc"]}
        seen = output_dtypes(body_and_head(), torch.ones(2, 4), **options)
        assert (seen["head.fc"], seen["head.out"]) == (HALF, FP32)


@pytest.mark.parametrize("entry", [nn.LayerNorm, "6", "layer_norm"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_white_list_lowers_a_norm(level, entry):
    network = every_kind_of_layer()
    assert output_dtypes(network, IMAGES, level=level)["6"] == FP32
    assert output_dtypes(network, IMAGES, level=level, white_list=[entry])["6"] == HALF


@pytest.mark.parametrize("level", HALF_LEVELS)
@pytest.mark.parametrize(
    "pool",
    [nn.AdaptiveAvgPool2d(1), nn.MaxPool2d(2), Function(lambda m, x: F.avg_pool2d(x, 2))],
)
def test_paddles_pool2d(pool, level):
    network = nn.Sequential(nn.Conv2d(3, 2, 1), pool)
    assert output_dtypes(network, IMAGES, level=level)["1"] == HALF
    seen = output_dtypes(network, IMAGES, level=level, black_list={"pool2d"})
    assert (seen["0"], seen["1"]) == (HALF, FP32)
    assert notices(network, IMAGES, level=level, black_list={"pool2d"}) == []


@pytest.mark.parametrize(
    ("entry", "operator"),
    [("pow", lambda x: 2**x), ("elementwise_div", lambda x: 1 / x), ("matmul", lambda x: x @ x)],
)
def test_operators_are_listed_by_their_function(entry, operator):
    network = Function(lambda m, x: operator(m.fc(x)), fc=nn.Linear(2, 2))
    assert fp32_paths(network, torch.ones(2, 2), level="O3") == set()
    assert fp32_paths(network, torch.ones(2, 2), level="O3", black_list=[entry]) == {""}


def test_paddles_default_lists_are_understood():
    lists = json.loads((REFERENCE / "amp_paddle.json").read_text())["auto_cast"]["bfloat16"]["O1"]
    unknown = {name for name in lists["white"] + lists["black"] if not operations.look_up(name)}
    assert unknown == {  # PyTorch has no such operations
        "c_softmax_with_cross_entropy",
        "c_softmax_with_multi_label_cross_entropy",
        "fused_rotary_position_embedding",
        "hsigmoid_loss",
        "margin_cross_entropy",
    }


@pytest.mark.filterwarnings("ignore:.*in amp_cast_list matches no module")
def test_cast_list_at_o1_gives_mindcvs_dtypes():
    lists = json.loads((REFERENCE / "amp_mindspore.json").read_text())["lists"]
    text = "[" + ", ".join(f"nn.{name}" for name in lists["mindcv_O1_half"]) + "]"
    network = every_kind_of_layer().eval()
    assert set(output_dtypes(network, IMAGES, level="O1", cast_list=text).values()) == {FP32}

    precision = Precision(network, "cpu", level="O1", dtype="float16", cast_list="[nn.Conv2d]")
    convolved = precision.forward(network[0], IMAGES)
    assert torch.equal(convolved, convolved.half().float())
    assert torch.equal(precision.forward(network, IMAGES), network[1:](convolved))


def test_cast_list_at_o2_replaces_the_norms():
    options = {"level": "O2", "cast_list": "[nn.Dense, nn.BatchNorm2d]"}
    assert fp32_paths(every_kind_of_layer(), IMAGES, **options) == {"1", "5"}


def test_cast_list_is_not_evaluated(tmp_path):
    with pytest.raises(InputError, match="amp_cast_list takes module classes"):
        text = f"[__import__('os').mkdir({str(tmp_path / 'ran')!r})]"
        Precision(body_and_head(), "cpu", level="O1", cast_list=text)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match=r"Did you mean 'nn\.Dense'"):
        Precision(body_and_head(), "cpu", level="O1", cast_list="[nn.Dens]")


@pytest.mark.parametrize(
    ("white", "black"),
    [("pool2d", "pool2d"), ("head", "head"), (nn.Linear, "Dense"), ("sum", "reduce_sum")],
)
def test_entry_in_both_lists(white, black):
    with pytest.raises(InputError, match="in both amp_white_list and amp_black_list"):
        Precision(body_and_head(), "cpu", level="O1", white_list=[white], black_list=[black])


@pytest.mark.parametrize(
    ("entry", "message"),
    [(3, "but got 3"), (nn.ReLU(), "A ReLU in .* matches no module"), ("exp_", "works in place")],
)
def test_bad_entries(entry, message):
    with pytest.raises(InputError, match=message):
        Precision(body_and_head(), "cpu", level="O1", black_list=[entry])


def test_entries_that_match_nothing_are_reported():
    entries = ["haed", "pool2d", nn.Conv2d, "gelu", "body"]
    found = notices(body_and_head(), torch.ones(2, 4), level="O2", black_list=entries)
    assert sorted(notice.split("'")[1] for notice in found) == ["Conv2d", "haed", "pool2d"]
    assert any("Did you mean 'head'" in notice for notice in found)


def test_lists_without_effect_are_reported():
    network, x = body_and_head(), torch.ones(2, 4)
    assert notices(network, x, level="O0", black_list=["head"]) == [
        "amp_black_list has no effect at amp_level='O0'."
    ]
    assert notices(network, x, level="O3", cast_list="[nn.Dense]") == [
        "amp_cast_list has no effect at amp_level='O3'."
    ]
