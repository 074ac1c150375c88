import argparse
import copy
import pickle
import sys
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

import truestep as ts
from support.foreign_files import REFERENCE, ckpt_entry, mindcv_weights, reference, write_ckpt
from truestep.interop.mindspore_ckpt import read_ckpt

MINDSPORE = reference("checkpoints_mindspore.json")
PADDLE = reference("checkpoints_paddle.json")
MINDCV = reference("mindcv_models.json")
FILES = REFERENCE / "files"


def small_net(classes=5, seed=0):
    torch.manual_seed(seed)
    layers = OrderedDict(
        conv=nn.Conv2d(3, 4, 3, padding=1, bias=False),
        bn=nn.BatchNorm2d(4),
        relu=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(144, 5),
        fc2=nn.Linear(5, classes),
    )
    return nn.Sequential(layers).eval()


def assert_same_weights(network, expected):
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "case", "key"),
    [
        pytest.param(source, case, key, id=f"{case['file']}-{key}")
        for source in (MINDSPORE, PADDLE)
        for case in source["checkpoints"]
        for key in ("logits", "ema_logits")
        if key in case
    ],
)
def test_reference_files_give_their_logits(source, case, key):
    network = small_net()
    ts.load_weights(network, REFERENCE / case["file"], ema=key == "ema_logits")
    logits = network(torch.tensor(source["input"]))
    torch.testing.assert_close(logits, torch.tensor(case[key]), rtol=0, atol=source["tolerance"])


def test_every_element_type():
    (case,) = (case for case in MINDSPORE["checkpoints"] if "dtypes" in case["file"])
    values = read_ckpt(REFERENCE / case["file"])
    assert values.keys() == case["tensors"].keys()
    assert values.pop("note") == case["tensors"]["note"]["value"]
    for name, tensor in values.items():
        recorded = case["tensors"][name]
        dtype = getattr(torch, recorded["dtype"].lower())
        torch.testing.assert_close(tensor, torch.tensor(recorded["value"], dtype=dtype))


def test_rarer_element_types_and_old_scalars(tmp_path):
    arrays = {
        "UInt16": np.array([1, 65535], np.uint16),
        "UInt64": np.array([1, 2**63], np.uint64),
        "Complex64": np.array([1 + 2j, 3j], np.complex64),
    }
    entries = [ckpt_entry(kind, kind, [2], array.tobytes()) for kind, array in arrays.items()]
    entries.append(ckpt_entry("scalar", "Float32", [0], np.float32(2.5).tobytes()))
    (tmp_path / "a.ckpt").write_bytes(b"".join(entries))
    values = read_ckpt(tmp_path / "a.ckpt")
    assert {name: value.tolist() for name, value in values.items()} == {
        **{kind: array.tolist() for kind, array in arrays.items()},
        "scalar": 2.5,
    }


def test_report_accounts_for_every_entry():
    path = FILES / "train_mindcv_ema.ckpt"
    report = ts.load_weights(small_net(), path)
    assert report.renamed["bn.moving_variance"] == "bn.running_var"
    assert "optimizer" in report.left_out["moments.fc1.weight"]
    assert "EMA" in report.left_out["ema.fc1.weight"]
    assert len(report.matched) + len(report.left_out) == len(read_ckpt(path))
    assert "bn.gamma -> bn.weight" in str(report)
    paddle = ts.load_weights(small_net(), FILES / "weights.pdparams")
    assert paddle.reshaped == {"fc1.weight": "transposed", "fc2.weight": "transposed"}


@pytest.mark.parametrize("name", MINDCV["models"])
def test_mindcv_networks_give_their_logits(name, tmp_path):
    case, seed = MINDCV["models"][name], MINDCV["seed"]
    path = write_ckpt(tmp_path / "mindcv.ckpt", mindcv_weights(case["parameters"], seed))
    size = case["input_size"]
    image = torch.tensor(np.random.RandomState(seed - 1).uniform(-1, 1, (1, 3, size, size))).float()
    expected = torch.tensor(case["first_logits"])
    for library in case["torch"]:
        build = timm.create_model if library == "timm" else torchvision.models.get_model
        with torch.device("meta"):
            network = build(name)
        network = network.to_empty(device="cpu").eval()
        report = ts.load_weights(network, path)
        with torch.no_grad():
            error = (network(image)[0, :16] - expected).abs().max() / expected.abs().max()
        assert error < case["tolerance"]
        assert (report.stem_pool is None) == (name == "vgg16")
    path.unlink()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "network."])
@pytest.mark.parametrize("suffix", [".pt", ".ckpt", ".safetensors"])
def test_wrapper_prefixes_are_removed(prefix, suffix, tmp_path):
    saved, network, path = small_net(seed=1), small_net(), tmp_path / f"weights{suffix}"
    save = safetensors.torch.save_file if suffix == ".safetensors" else torch.save
    save({prefix + name: value for name, value in saved.state_dict().items()}, path)
    ts.load_weights(network, path)
    assert_same_weights(network, saved)


def test_a_network_may_itself_have_a_wrappers_name(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        inner = nn.ModuleDict({"fc": nn.Linear(2, 2)})
        return nn.ModuleDict({"network": inner, "fc": nn.Linear(2, 2), "ema": nn.Linear(2, 2)})

    torch.save(build(1).state_dict(), tmp_path / "a.pt")
    ts.load_weights(network := build(0), tmp_path / "a.pt")
    assert_same_weights(network, build(1))


def test_a_wrapped_network_takes_bare_weights(tmp_path):
    torch.save(small_net(seed=1).state_dict(), tmp_path / "a.pt")
    ts.load_weights(nn.ModuleDict({"module": (network := small_net())}), tmp_path / "a.pt")
    assert_same_weights(network, small_net(seed=1))


@pytest.mark.parametrize("ema", [False, True])
def test_a_training_scripts_checkpoint(ema, tmp_path):
    raw, average, network = small_net(seed=1), small_net(seed=2), small_net()
    content = {
        "model": raw.state_dict(),
        "model_ema": torch.optim.swa_utils.AveragedModel(average).state_dict(),
        "optimizer": torch.optim.Adam(raw.parameters()).state_dict(),
        "best_score": torch.tensor(0.5),
    }
    torch.save(content, tmp_path / "last.pth")
    report = ts.load_weights(network, tmp_path / "last.pth", ema=ema)
    assert_same_weights(network, average if ema else raw)
    assert {"optimizer", "best_score"} <= report.left_out.keys()


def test_tied_weights_saved_once(tmp_path):
    def build():
        network = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7, bias=False))
        network[1].weight = network[0].weight
        return network

    safetensors.torch.save_model(saved := build(), tmp_path / "tied.safetensors")
    ts.load_weights(network := build(), tmp_path / "tied.safetensors")
    assert_same_weights(network, saved)


def test_only_paddles_linear_weights_are_transposed(tmp_path):
    square = np.arange(9, dtype=np.float32).reshape(3, 3)
    content = {"model": {"0.weight": ("embedding_0.w_0", square), "1.weight": ("w_1", square)}}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(content))
    network = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3, bias=False))
    ts.load_weights(network, tmp_path / "a.pdparams")
    assert network[0].weight.tolist() == square.tolist()
    assert network[1].weight.tolist() == square.T.tolist()


@pytest.mark.parametrize("options", [{"new_head": True}, {"strict": False}])
def test_a_head_of_another_size(options):
    network = small_net(classes=3)
    with pytest.raises(ts.InputError, match=r"fc2.weight is \[5, 5\] in the file and \[3, 5\]"):
        ts.load_weights(network, FILES / "weights.ckpt")
    assert_same_weights(network, small_net(classes=3))

    report = ts.load_weights(network, FILES / "weights.ckpt", **options)
    assert report.mismatched == {"fc2.weight": ((5, 5), (3, 5)), "fc2.bias": ((5,), (3,))}
    assert_same_weights(network.fc2, small_net(classes=3).fc2)
    assert torch.equal(network.fc1.weight, read_ckpt(FILES / "weights.ckpt")["fc1.weight"])


def test_equal_shapes_under_other_names_are_not_paired():
    network = nn.Sequential(*small_net())
    before = copy.deepcopy(network)
    with pytest.raises(ts.InputError, match="No tensor fits"):
        ts.load_weights(network, FILES / "weights.ckpt", strict=False)
    assert_same_weights(network, before)


def test_a_partial_fit_is_refused_or_warned_of():
    network = small_net().append(nn.Linear(5, 2))
    with pytest.raises(ts.InputError, match=r"missing from the file: 6\.weight, 6\.bias"):
        ts.load_weights(network, FILES / "weights.ckpt", new_head=True)
    with pytest.warns(UserWarning, match="fits only in part"):
        report = ts.load_weights(network, FILES / "weights.ckpt", strict=False)
    assert report.missing == ["6.weight", "6.bias"]


def test_mistakes_are_named(tmp_path):
    state = small_net().state_dict()
    torch.save({"model": state, "args": argparse.Namespace()}, tmp_path / "object.pt")
    torch.save(list(state.values()), tmp_path / "list.pt")
    torch.save(state | {"fc2.bias": torch.ones(5, dtype=torch.int8)}, tmp_path / "int.pt")
    torch.save(state | {"module.fc2.bias": torch.ones(5)}, tmp_path / "twice.pt")
    torch.save(state | {"\x1b[2J": torch.ones(5)}, tmp_path / "escape.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "int.pt").read_bytes()[:-99])
    (tmp_path / "cut.safetensors").write_bytes(safetensors.torch.save(state)[:-1])
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    faults = {
        "absent.pt": "no such file",
        "": "holds no truestep checkpoint",
        "object.pt": "refers to argparse.Namespace",
        "list.pt": "holds a list",
        "int.pt": "fc2.bias is integer",
        "twice.pt": "would all load into fc2.bias",
        "escape.pt": r"not in the network: \\x1b\[2J",
        "cut.pt": "cut or damaged|can't be read",
        "cut.safetensors": "cut or damaged",
        "page.pth": "not a weight file",
    }
    for name, fault in faults.items():
        with pytest.raises(ts.InputError, match=f"(?s){name}.*({fault})"):
            ts.load_weights(small_net(), tmp_path / name)
    with pytest.raises(ts.InputError, match="holds no EMA"):
        ts.load_weights(small_net(), FILES / "weights.ckpt", ema=True)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf.message", None)
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(ts.InputError, match=r"truestep\[mindspore\]"):
        ts.load_weights(small_net(), FILES / "weights.ckpt")
    with pytest.raises(ts.InputError, match=r"truestep\[mindspore\]"):
        ts.interop.MindRecordDataset(FILES / "gru.mindrecord")
