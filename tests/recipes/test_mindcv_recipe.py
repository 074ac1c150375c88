import io
import json
import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from support.command import refusal, summary, truestep
from support.foreign_files import write_image_records
from truestep.recipes.common.files import RunFiles
from truestep.recipes.mindcv.augmentation import EpochSampler, policy
from truestep.recipes.mindcv.keys import MindCVKeys
from truestep.recipes.runner.plan import make_plan

SMALL = """
model: 'cnn'
dataset: 'imagenet'
data_dir: '/path/to/imagenet'
distribute: True
num_parallel_workers: 0
image_resize: 16
batch_size: 4
epoch_size: 2
loss: 'CE'
opt: 'Momentum'
lr: 1e-2
warmup_epochs: 0
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    return tmp_path / "small.yaml"


@pytest.fixture
def recipe(file, tmp_path):
    def build(*overrides):
        plan = make_plan(str(file), overrides)
        built = plan.recipe_class(plan.settings, RunFiles(tmp_path))
        built.classes = ["dark", "light"]
        return built

    return build


def picture(label, seed):
    pixels = np.random.default_rng(seed).integers(0, 100, (20, 24, 3), dtype=np.uint8)
    return Image.fromarray(pixels + np.uint8(150 * label))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for split, count in ("train", 8), ("val", 2):
        for label, name in enumerate(["dark", "light"]):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                picture(label, number).save(root / split / name / f"{number}.png")
    return root


def verdicts(*arguments):
    text = truestep("train", *arguments, "--dry-run").out
    return dict(re.findall(r"(?m)^#   (\w+): .*? (honoured|translated|without effect)\b", text))


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_dry_run_judges_all_86_keys(tmp_path):
    everything = MindCVKeys(model="cnn", data_dir="/path/to/imagenet").model_dump(mode="json")
    (tmp_path / "all.yaml").write_text(json.dumps(everything))
    found = verdicts(tmp_path / "all.yaml")
    assert len(found) == 86
    assert (found["lr"], found["opt"], found["mode"]) == (
        "honoured",
        "translated",
        "without effect",
    )


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("opt=AdamW eps=1e-6", "eps"),
        ("auto_augment=autoaug color_jitter=0.3", "color_jitter"),
        ("mixup=0.2 cutmix_prob=0", "mixup"),
        ("scheduler=step_decay min_lr=1e-5", "min_lr"),
        ("weight_decay_filter=auto layer_decay=0.5", "layer_decay"),
        ("dataset=cifar10 hflip=0", "hflip"),
        ("epochs=3", "epoch_size"),
    ],
)
def test_keys_that_others_make_idle(overrides, key, file):
    assert verdicts(file, *overrides.split())[key] == "without effect"


def test_mindcvs_defaults_and_traps(recipe):
    plain = recipe("amp_level=O2").settings
    assert (plain.color_jitter, plain.no_decay, plain.seed) == ([0.4] * 3, [], 42)
    assert (plain.amp_dtype, plain.loss_scale_type, plain.loss_scale) == ("float16", "fixed", 1)
    assert plain.drop_overflow_update and plain.drop_last and plain.data is None
    assert plain.mean == pytest.approx([0.485, 0.456, 0.406])
    assert recipe("loss_scale_type=auto").settings.loss_scale is None
    assert recipe("loss_scale_type=auto", "loss_scale=512").settings.loss_scale == 512
    assert recipe("mixup=0.2", "cutmix_prob=0").train_collate() is None
    assert recipe("auto_augment=autoaug").settings.color_jitter is None
    # A crop larger than the resized picture is padded.
    framed = recipe("crop_pct=1.15").eval_transform()(picture(1, 0))
    assert framed.shape == (3, 16, 16) and framed[:, 0].max() < 0 < framed[:, 8, 8].min()


@pytest.mark.parametrize(
    ("choice", "exempt"),
    [
        ("disable", set()),
        ("auto", {"1.weight", "1.bias"}),
        ("norm_and_bias", {"0.bias", "1.weight", "1.bias"}),
    ],
)
def test_weight_decay_filters(choice, exempt, recipe):
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    groups = recipe(f"weight_decay_filter={choice}").build_optimizer(network).param_groups
    undecayed = {p for group in groups if not group["weight_decay"] for p in group["params"]}
    assert {name for name, p in network.named_parameters() if p in undecayed} == exempt


def tensorflow_rmsprop(w, g, state, lr):
    g = g + 0.1 * w
    state["square"] = 0.9 * state.get("square", 1) + 0.1 * g * g
    state["moment"] = 0.9 * state.get("moment", 0) + lr * g / math.sqrt(state["square"] + 1e-3)
    return w - state["moment"]


def lion(w, g, state, lr):
    direction = np.sign(0.9 * state.get("moment", 0) + 0.1 * g)
    state["moment"] = 0.99 * state.get("moment", 0) + 0.01 * g
    return w * (1 - lr * 0.1) - lr * direction


def adagrad(w, g, state, lr):
    g = g + 0.1 * w
    state["sum"] = state.get("sum", 0.1) + g * g
    return w - lr * g / math.sqrt(state["sum"])


@pytest.mark.parametrize(
    ("name", "rule"), [("rmsprop", tensorflow_rmsprop), ("lion", lion), ("adagrad", adagrad)]
)
def test_optimizers_follow_their_formulas(name, rule, recipe):
    network = nn.Linear(1, 1, bias=False).double()
    optimizer = recipe(f"opt={name}", "eps=1e-3", "weight_decay=0.1").build_optimizer(network)
    expected, state = network.weight.item(), {}
    for gradient, lr in [(0.5, 0.1), (-0.01, 0.02), (-2.0, 0.3), (0.1, 0.05)]:
        network.weight.grad = torch.full_like(network.weight, gradient)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        expected = rule(expected, gradient, state, lr)
        assert network.weight.item() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("name", ["one_cycle", "cyclic"])
def test_cycles_equal_pytorchs(name, recipe):
    schedule = recipe(f"scheduler={name}", "min_lr=1e-4", "num_cycles=2").build_schedule(20, 40)
    optimizer, theirs = torch.optim.SGD([torch.zeros(1)], 0.01), torch.optim.lr_scheduler
    if name == "one_cycle":
        expected = theirs.OneCycleLR(optimizer, 0.01, 40, final_div_factor=4)
    else:
        expected = theirs.CyclicLR(optimizer, 1e-4, 0.01, 10)
    for update in range(40):
        assert schedule(update) == pytest.approx(expected.get_last_lr()[0])
        optimizer.step()
        expected.step()


def test_losses(recipe):
    torch.manual_seed(0)
    logits, aux, target = torch.randn(4, 3), torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    summed = recipe("reduction=sum", "aux_factor=0.1", "label_smoothing=0.2").build_loss()
    each = [F.cross_entropy(x, target, reduction="sum", label_smoothing=0.2) for x in (logits, aux)]
    torch.testing.assert_close(summed((logits, aux), target), each[0] + 0.1 * each[1])
    binary = recipe("loss=BCE", "label_smoothing=0.3").build_loss()
    soft = torch.full((4, 3), 0.1).scatter(1, target[:, None], 0.8)
    torch.testing.assert_close(
        binary(logits, target), F.binary_cross_entropy(logits.sigmoid(), soft)
    )


@pytest.mark.parametrize(
    "text", ["autoaug-mstd0.5", "autoaugr", "3a", "augmix-m3-w2", "trivialaugwide", "randaug-w0"]
)
def test_policies_change_pictures(text, recipe):
    augment, clean = policy(recipe(f"auto_augment={text}").settings), picture(0, 0)
    assert any(augment(clean).tobytes() != clean.tobytes() for _ in range(20))


def test_randaugment_takes_mindcvs_options(recipe):
    rand = policy(recipe("auto_augment=randaug-m7-n3-inc1").settings)
    assert (rand.num_layers, len(rand.ops)) == (3, 14)
    assert {(op.magnitude, op.magnitude_std) for op in rand.ops} == {(7, 0.5)}
    assert "SolarizeIncreasing" in {op.name for op in rand.ops}


def test_repeated_augmentation_keeps_the_epochs_length():
    order = list(EpochSampler(10, 10, repeats=3, shuffle=True))
    assert sorted(Counter(order).values()) == [1, 3, 3, 3] and len(set(order[:3])) == 1


def test_the_global_batch_is_reached_by_accumulation(file, recipe, monkeypatch):
    said = truestep("train", file, "global_batch_size=32", "--dry-run").out
    assert "A step has 32 samples" in said and "global_batch_size of 32" in said
    assert "not a multiple" in refusal("train", file, "global_batch_size=30", "--dry-run")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert recipe("global_batch_size=32").trainer_options()["gradient_accumulation_steps"] == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epoch_sise: 3", "small.yaml:14: unknown key 'epoch_sise'. Did you mean 'epoch_size'?"),
        ("interpolation: bicubik", "small.yaml:14: bad value"),
        ("auto_augment: rand-m9", "small.yaml:14: auto_augment=rand-m9 is no policy"),
        ("auto_augment: randaug-x3", "is no policy"),
        ("ckpt_save_policy: top_k", "val_while_train=true"),
        ("aug_splits: 3", "needs a policy"),
        ("drop_path_rate: 0.1", "drop_path_rate"),
    ],
)
def test_mistakes_are_named(line, message, file):
    file.write_text(f"{SMALL}{line}\n")
    assert message in refusal("train", file, "--dry-run")


def test_a_model_without_a_counterpart_is_refused(file):
    assert "model=pvt_v2_b1" in refusal("train", file, "model=pvt_tiny", "--dry-run")


def test_a_run_learns_resumes_and_predicts(file, folders, tmp_path):
    run = tmp_path / "run"
    command = ["train", file, "--data", folders, "--out", run, "global_batch_size=8"]
    command += ["val_while_train=true", "val_interval=2", "ckpt_save_policy=top_k", "lr=2e-3"]
    assert "We assume the usual 8" in truestep(*command).text
    truestep(*command, "epoch_size=4")
    assert (summary(run)["step"], summary(run)["eval"]["top_1_accuracy"]) == (8, 1)
    assert ["eval" in epoch for epoch in summary(run)["history"]] == [False, True, False, True]
    assert "\tlight\t" in truestep("predict", run, folders / "val/light/0.png").out


def test_validation_stays_at_the_ends_of_epochs_after_a_change_of_size(file, folders, tmp_path):
    command = ["train", file, "--data", folders, "--out", tmp_path / "run", "epoch_size=2"]
    command += ["val_while_train=true", "val_interval=2"]
    truestep(*command, "global_batch_size=8", "--max-steps=1")
    truestep(*command, "global_batch_size=4", "batch_size=4")
    scored = [row["step"] for row in logged(tmp_path / "run") if row["event"] == "eval"]
    assert scored == [summary(tmp_path / "run")["step"]] == [7]


@pytest.mark.parametrize(
    "overrides",
    [
        "opt=lamb aug_repeats=3 mixup=1 cutmix=1 re_prob=0.5 re_value=random amp_level=O2 ema=true",
        "opt=adan aug_splits=3 auto_augment=augmix loss=jsd clip_grad=true num_samples=8",
        "opt=nadam dataset=cifar10 loss=bce layer_decay=0.5 shuffle=false",
        "opt=adam dataset=mnist in_channels=1 reduction=sum ckpt_save_policy=null",
    ],
)
def test_options_train(overrides, file, folders, tmp_path):
    run = tmp_path / "run"
    truestep(
        "train", file, *overrides.split(), f"data_dir={folders}", "--out", run, "--max-steps=2"
    )
    steps = [line for line in logged(run) if "grad_norm" in line]
    assert [step["skipped"] for step in steps] == [False, False]
    assert math.isfinite(summary(run)["eval"]["loss"])


def test_classify_learns_from_image_records(tmp_path):
    def rows(count):
        for number in range(count):
            picture(number % 2, number).save(encoded := io.BytesIO(), "JPEG")
            yield number % 2, encoded.getvalue()

    (data := tmp_path / "records").mkdir()
    write_image_records(data / "train.mindrecord", rows(16))
    write_image_records(data / "val.mindrecord", rows(4))
    settings = ["model=cnn", "image_size=16", "batch_size=4", "epochs=3"]
    truestep("train", "classify", *settings, "--data", data, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["eval"]["top_1_accuracy"] == 1


def test_published_files_are_accepted(shared):
    for path in sorted((shared / "mindcv-recipes").glob("*.yaml")):
        if path.name.startswith("pvt_tiny"):
            assert "'pvt_tiny' has no counterpart" in refusal("train", path, "--dry-run")
        else:
            listed = {
                line.split(":")[0].strip() for line in make_plan(str(path)).settings._verdicts
            }
            assert listed >= set(re.findall(r"(?m)^(\w+):", path.read_text()))
