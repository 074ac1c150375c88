import inspect
import re
from typing import get_args

import pytest

import truestep as ts
from truestep.recipes.config import settings as sections
from truestep.recipes.runner.plan import default_folder, make_plan


@pytest.fixture
def from_yaml(tmp_path):
    def read(text, *overrides):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(text if isinstance(text, bytes) else f"recipe: classify\n{text}".encode())
        return make_plan(str(path), overrides).settings

    return read


def test_a_rate_in_exponent_form_is_a_float(from_yaml):
    assert from_yaml("lr: 1e-4").lr == 0.0001
    assert from_yaml("", "lr=1e-4").lr == 0.0001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: true", "recipe.yaml:2: bad value true for 'lr'"),
        ("lr: '0.1'", "recipe.yaml:2: bad value \"0.1\" for 'lr'"),
        ("lr: .nan", "recipe.yaml:2: bad value NaN for 'lr'"),
        ("\nweight_decy: 0.1", ":3: unknown key 'weight_decy'. Did you mean 'weight_decay'?"),
        ("lr: 1\nlr: 2", "recipe.yaml:3: the key 'lr' is given twice, first at "),
        ("checkpoint:\n  keep: 1\n  keep: 2", ":4: the key 'keep' is given twice"),
        ("checkpoint:\n  keep: 0", "recipe.yaml:3: bad value 0 for 'checkpoint.keep'"),
        ("keep: 2", "Did you mean 'checkpoint.keep'?"),
        ("ema: yes", "'ema': it should be true or false"),
        ("amp_level: O4", "should be 'O0', 'O1', 'O2', 'O3' or 'auto'"),
        ("loss_scale: {initial: big}", ":2: bad value \"big\" for 'loss_scale.initial'"),
        ("model: resnet19", "recipe.yaml:2: unknown model 'resnet19'. Did you mean"),
        ("model: resnet18.nope", "It has: resnet18."),
        ("preset: vgg61", ":2: unknown preset 'vgg61'. Did you mean 'vgg16'"),
        ("mean: [0.5]", "one value for each of channels=3"),
        ("checkpoint:\n\tkeep: 1", "Indent with spaces"),
        ("lr: !!python/object/apply:os.getcwd []", ":2: the tag 'python/object/apply"),
        ("format_version: 3", "this run has format 3"),
        ("recipe: demo".encode("utf-16"), "is not UTF-8"),
        (b"", "holds nothing"),
        (b"lr: 0.1", "names no recipe"),
        (b"recipe: clasify", ":1: unknown recipe 'clasify'. Did you mean 'classify'?"),
    ],
)
def test_a_mistake_is_named_with_its_line(from_yaml, text, message):
    with pytest.raises(ts.InputError, match=re.escape(message)):
        from_yaml(text)


def test_all_bad_keys_are_named_at_once(from_yaml):
    with pytest.raises(ts.InputError) as raised:
        from_yaml("epochs: 0", "lr=fast")
    assert "recipe.yaml:2: bad value 0 for 'epochs'" in str(raised.value)
    assert "command line: bad value \"fast\" for 'lr'" in str(raised.value)


def test_a_file_from_windows_equals_a_clean_one(from_yaml):
    clean = "recipe: classify\ndata: /café\namp_level: O2\ncheckpoint:\n  keep: 2\n"
    saved = "recipe: Classify \n\ndata:\u00a0/café\namp_level : o2\ncheckpoint.keep: 2"
    assert from_yaml(saved.replace("\n", "\r\n").encode("utf-8-sig")) == from_yaml(clean.encode())


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 100_001, "100,000 bytes"),
        ("a: " + "[" * 40_000, "limit of 16"),
        ("a: &a [*a]", "limit of 16"),
        ("a" + ".a" * 400 + ": 1", "limit of 16"),
        (LAUGHS, "10,000 values"),
    ],
    ids=["size", "nesting", "recursion", "dots", "aliases"],
)
def test_a_file_past_a_limit_is_refused(from_yaml, text, limit):
    with pytest.raises(ts.InputError, match=limit):
        from_yaml(text)


def test_overrides_win_over_the_file_which_wins_over_the_preset(from_yaml):
    text = "preset: dpn92\nlr: 0.2\nepochs: 7\ncheckpoint: {<<: {keep: 9, keep_best: 4}, keep: 5}"
    settings = from_yaml(text, "epochs=2", "checkpoint.every_steps=3", "pretrained=a #1: b.pt")
    assert (settings.model, settings.lr, settings.epochs) == ("dpn92", 0.2, 2)
    saving = settings.checkpoint
    assert (saving.keep, saving.keep_best, saving.every_steps) == (5, 4, 3)
    assert str(settings.pretrained) == "a #1: b.pt"


def test_a_key_without_effect_is_reported(from_yaml):
    with pytest.warns(UserWarning, match=":2: momentum has no effect without optimizer=sgd"):
        from_yaml("momentum: 0.5")


def test_the_written_config_gives_the_same_settings(tmp_path):
    plan = make_plan("classify", ["preset=resnext50", "clip_grad=[{value: 1e-7}]"], tmp_path)
    (tmp_path / "config.yaml").write_text(plan.to_yaml())
    assert make_plan(str(tmp_path / "config.yaml")) == plan


def test_the_default_folder_follows_data_and_overrides_but_not_epochs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = default_folder("demo", ["lr=1e-3", "seed=1"], tmp_path / "a")
    assert re.fullmatch(r"runs/demo-[0-9a-f]{8}", folder.as_posix())
    assert default_folder("demo", ["seed=1", "epochs=3", "lr=0.001", "data=a"], None) == folder
    assert default_folder("demo", ["lr=1e-3", "seed=1"], tmp_path / "b") != folder
    assert default_folder("demo", ["lr=1e-3", "seed=2"], tmp_path / "a") != folder


@pytest.mark.parametrize(
    ("section", "target"),
    [
        (sections.TrainerSettings, "create_trainer"),
        (sections.LossScalePolicy, "DynamicLossScale"),
        (sections.DataParallelSettings, "DataParallel"),
        (sections.LocalSGDSettings, "LocalSGD"),
        (sections.ShardedSettings, "Sharded"),
        (sections.CheckpointSettings, "Checkpoint"),
        (sections.EarlyStoppingSettings, "EarlyStopping"),
    ],
)
def test_sections_mirror_the_python_interface(section, target):
    from_recipe = {"metrics", "lr_schedule", "lr_schedule_interval", "loss_weight"}
    from_recipe |= {"data_is_sharded", "eval_step", "resume", "before_commit", "init_weights"}
    from_recipe |= {"state", "seed"}  # A recipe calls `torch.manual_seed` with its own seed.
    from_recipe |= {"storage_options"}  # Its credentials must not reach config.yaml.
    from_recipe |= {"start_from"}  # `truestep resume --out` makes a branch.
    for name, parameter in inspect.signature(getattr(ts, target)).parameters.items():
        if parameter.default is parameter.empty or name in from_recipe:
            continue
        # None leaves the option to the function's own default.
        assert section.model_fields[name].default in (parameter.default, None), name


def test_the_trainers_keys_are_its_options_and_their_parts():
    options = set(inspect.signature(ts.create_trainer).parameters)
    options -= {"network", "loss", "optimizer", "metrics"}
    needs_python = {"lr_schedule", "lr_schedule_interval", "loss_weight", "data_is_sharded"}
    needs_python |= {"eval_step", "init_weights", "state"}
    parts = {"ema_ramp_updates", "ema_start_updates", *get_args(sections.StrategyName)} - {"auto"}
    assert sections.TrainerSettings.model_fields.keys() == options - needs_python | parts


def test_plain_values_become_the_trainers_objects():
    overrides = ["clip_grad=[{value: 0.1}, {norm: 2}]", "loss_scale.initial=8", "ema=true"]
    overrides += ["ema_ramp_updates=0", "strategy=local_sgd", "local_sgd.period=3"]
    options = make_plan("classify", overrides).settings.trainer_options()
    assert options["clip_grad"] == [ts.ClipValue(0.1), ts.ClipNorm(2)]
    assert options["loss_scale"] == ts.DynamicLossScale(8)
    assert options["ema"] == ts.EMA(0.9999, ramp_updates=0)
    assert options["strategy"].period == 3
    assert make_plan("demo", ["keep_eval=[a]"]).settings.trainer_options()["keep_eval"] == ["a"]
    sharded = make_plan("classify", ["strategy=sharded", "sharded.block_parameters=7"]).settings
    assert sharded.trainer_options()["strategy"] == ts.Sharded(block_parameters=7)
