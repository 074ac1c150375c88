import pytest
import safetensors.torch
import timm
import torch
from torch.overrides import TorchFunctionMode

import truestep as ts
from support.command import refusal, truestep
from support.foreign_files import REFERENCE, write_ckpt
from truestep.recipes.mindcv.models import build_model, drop_arguments, find_counterpart

PUBLISHED = """
BiT_resnet101 BiT_resnet50 BiT_resnet50x3 cmt_small coat_lite_mini coat_lite_tiny coat_mini
coat_tiny convit_base convit_base_plus convit_small convit_small_plus convit_tiny convit_tiny_plus
convnext_base convnext_small convnext_tiny convnextv2_tiny crossvit_15 crossvit_18 crossvit_9
densenet121 densenet161 densenet169 densenet201 dpn107 dpn131 dpn92 dpn98 edgenext_base
edgenext_small edgenext_x_small edgenext_xx_small efficientnet_b0 efficientnet_b1 ghostnet_050
ghostnet_100 ghostnet_130 googlenet halonet_50t hrnet_w32 hrnet_w48 inception_v3 inception_v4
mixnet_l mixnet_m mixnet_s mnasnet_050 mnasnet_075 mnasnet_100 mnasnet_130 mnasnet_140
mobilenet_v1_025 mobilenet_v1_050 mobilenet_v1_075 mobilenet_v1_100 mobilenet_v2_075
mobilenet_v2_100 mobilenet_v2_140 mobilenet_v3_large_100 mobilenet_v3_small_100 mobilevit_small
mobilevit_x_small mobilevit_xx_small nasnet_a_4x1056 pit_b pit_s pit_ti pit_xs poolformer_s12
pvt_large pvt_medium pvt_small pvt_tiny pvt_v2_b0 pvt_v2_b1 pvt_v2_b2 pvt_v2_b3 pvt_v2_b4
regnet_x_200mf regnet_x_400mf regnet_x_600mf regnet_x_800mf regnet_y_16gf regnet_y_200mf
regnet_y_400mf regnet_y_600mf regnet_y_800mf repmlp_t224 repvgg_a0 repvgg_a1 repvgg_a2 repvgg_b0
repvgg_b1 repvgg_b1g2 repvgg_b1g4 repvgg_b2 repvgg_b2g4 repvgg_b3 res2net101 res2net101_v1b
res2net50 res2net50_v1b resnest101 resnest50 resnet101 resnet152 resnet18 resnet34 resnet50
resnetv2_101 resnetv2_50 resnext101_32x4d resnext101_64x4d resnext152_64x4d resnext50_32x4d
rexnet_09 rexnet_10 rexnet_13 rexnet_15 rexnet_20 seresnet18 seresnet34 seresnet50 seresnext26_32x4d
seresnext50_32x4d shufflenet_v1_g3_05 shufflenet_v1_g3_10 shufflenet_v2_x0_5 shufflenet_v2_x1_0
shufflenet_v2_x1_5 shufflenet_v2_x2_0 skresnet18 skresnet34 skresnext50_32x4d squeezenet1_0
squeezenet1_1 swin_tiny swinv2_tiny_window8 vgg11 vgg13 vgg16 vgg19 visformer_small
visformer_small_v2 visformer_tiny visformer_tiny_v2 vit_b_32_224 vit_l_16_224 vit_l_32_224 volo_d1
volo_d2 volo_d3 volo_d4 xception xcit_tiny_12_p16_224
""".split()  # noqa: SIM905
WITHOUT_COUNTERPART = {
    *("cmt_small", "nasnet_a_4x1056", "pvt_tiny", "pvt_small", "pvt_medium", "pvt_large"),
    *("repmlp_t224", "repvgg_b1g2", "shufflenet_v1_g3_05", "shufflenet_v1_g3_10"),
    *("visformer_tiny_v2", "visformer_small_v2", "googlenet", "skresnext50_32x4d"),
}
# Millions of parameters, from MindCV's tables of results, for names that need more than renaming.
SIZES = {"convit_tiny_plus": 9.97, "mobilenet_v1_025": 0.47, "resnext152_64x4d": 115.27}


class SkipInitialisation(TorchFunctionMode):
    """On the meta device, filling weights does nothing and takes most of the time."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name.endswith("_") and not name.endswith("__"):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                return tensor
        return function(*args, **kwargs)


def test_every_published_name_builds_or_is_refused():
    assert len(set(PUBLISHED)) == 156 and len(WITHOUT_COUNTERPART) == 14
    for name in PUBLISHED:
        if name in WITHOUT_COUNTERPART:
            with pytest.raises(ts.InputError, match=f"'{name}' has no counterpart") as refused:
                find_counterpart(name)
            for nearest in str(refused.value).removesuffix(".").split("model=")[1:]:
                find_counterpart(nearest.removesuffix(" or "))
            continue
        with torch.device("meta"), SkipInitialisation():
            network = build_model(name, 1000, arguments=drop_arguments(name, {}))
        parameters = list(network.parameters())
        assert any(parameter.shape == (1000,) for parameter in parameters), name
        if name in SIZES:
            size = sum(parameter.numel() for parameter in parameters) / 1e6
            assert size == pytest.approx(SIZES[name], rel=0.01)


def test_mindcvs_own_drop_rates_hold_unless_set():
    assert drop_arguments("vgg16", {"drop_rate": None}) == {"drop_rate": 0.5}
    assert drop_arguments("vgg16", {"drop_rate": 0, "drop_path_rate": 0}) == {"drop_rate": 0}
    assert drop_arguments("squeezenet1_0", {"drop_rate": 0.1}) == {"dropout": 0.1}


def in_mindcv_names(state):
    leaves = {"running_mean": "moving_mean", "running_var": "moving_variance"}
    for name, tensor in state.items():
        layer, _, leaf = name.rpartition(".")
        if f"{layer}.running_mean" in state:
            leaf = (leaves | {"weight": "gamma", "bias": "beta"}).get(leaf)
        layer = layer.replace("downsample", "down_sample").replace("fc", "classifier")
        if leaf:
            yield f"{layer}.{leaf}", tensor.numpy()


def test_convert_finds_the_heads_width_and_remembers_the_pool(tmp_path):
    state = timm.create_model("resnet18", num_classes=7).state_dict()
    source = write_ckpt(tmp_path / "in.ckpt", in_mindcv_names(state))
    target = tmp_path / "new" / "out.safetensors"
    said = truestep("convert", source, target, "--model", "resnet18").text
    assert "7 classes" in said and "ceil_mode=True" in said
    torch.testing.assert_close(safetensors.torch.load_file(target), dict(state), rtol=0, atol=0)

    network = timm.create_model("resnet18", num_classes=7)
    assert ts.load_weights(network, target).stem_pool == "maxpool"
    assert (network.maxpool.padding, network.maxpool.ceil_mode) == (0, True)


def test_convert_refuses_and_writes_nothing(tmp_path):
    source, target = REFERENCE / "files/weights.ckpt", tmp_path / "out.safetensors"
    assert "does not fit" in refusal("convert", source, target, "--model", "cnn")
    assert "'resnet50'" in refusal("convert", source, target, "--model", "resnet5O")
    assert ".safetensors" in refusal("convert", source, tmp_path / "a.pt", "--model", "cnn")
    assert not any(tmp_path.iterdir())
