"""Translating MindCV's keys to truestep's settings, with a verdict on what became of each key."""

import json
import os
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from truestep.recipes.config.paths import expand
from truestep.recipes.mindcv import models
from truestep.recipes.mindcv.keys import MindCVKeys

HONOURED, TRANSLATED, NO_EFFECT = "honoured", "translated", "without effect"
PUBLISHED_DEVICES = 8

_SAME = """
    seed shuffle num_samples batch_size aug_repeats aug_splits interpolation scale ratio crop_pct
    hflip vflip auto_augment mixup cutmix model num_classes pretrained ema ema_decay clip_grad
    gradient_accumulation_steps momentum eps weight_decay layer_decay lr min_lr warmup_epochs
    warmup_factor decay_epochs decay_rate lr_epoch_stair num_cycles cycle_decay loss
    label_smoothing aux_factor reduction amp_level amp_cast_list loss_scale_type loss_scale
""".split()  # noqa: SIM905
RENAMED = {
    "epoch_size": "epochs",
    "image_resize": "image_size",
    "in_channels": "channels",
    "drop_remainder": "drop_last",
    "re_prob": "erase",
    "re_scale": "erase_scale",
    "re_ratio": "erase_ratio",
    "re_value": "erase_value",
    "cutmix_prob": "mix_prob",
    "opt": "optimizer",
    "use_nesterov": "nesterov",
    "scheduler": "schedule",
    "multi_step_decay_milestones": "milestones",
}
_NEVER_USED = {
    "mode": "PyTorch has no graph mode; compile=true is the nearest",
    "device_target": "device= chooses, and Ascend is not supported",
    "dataset_sink_mode": "batches are always fetched ahead; sink=true is the nearest",
    "dataset_download": "no data is downloaded",
    "eval_shuffle": "scores don't depend on the order",
    "val_amp_level": "validation runs at amp_level, as in MindCV's train.py",
    "log_interval": "metrics.jsonl has every step",
    "ckpt_save_dir": "checkpoints go into the run folder, --out",
    "resume_opt": "a run resumes by itself; MindSpore's optimizer state is not read",
    "re_max_attempts": "erasing always tries 10 times",
}
_SCHEDULE_KEYS = {
    "min_lr": ("cosine_decay", "one_cycle", "cyclic"),
    "decay_epochs": ("cosine_decay", "step_decay"),
    "decay_rate": ("exponential_decay", "polynomial_decay", "step_decay", "multi_step_decay"),
    "multi_step_decay_milestones": ("multi_step_decay",),
    "num_cycles": ("cosine_decay", "cyclic"),
    "cycle_decay": ("cosine_decay",),
}
_ERASING = ("re_scale", "re_ratio", "re_value")
_IMAGENET_ONLY = (
    *("interpolation", "scale", "ratio", "crop_pct", "hflip", "vflip", "color_jitter"),
    *("auto_augment", "aug_splits", "mean", "std", "re_prob", *_ERASING),
    *("train_split", "val_split"),
)
_CIFAR: dict[str, Any] = {
    "pad": 4,
    "crop_size": 32,
    "hflip": 0.5,
    "mean": [0.4914, 0.4822, 0.4465],
    "std": [0.2023, 0.1994, 0.2010],
}
_MNIST: dict[str, Any] = {"pad": 0, "hflip": 0, "mean": [0.1307], "std": [0.3081]}
_OPTIMIZERS = {
    "sgd": "torch.optim.SGD",
    "adam": "ts.optim.MindSporeAdam",
    "adamw": "torch.optim.AdamW",
    "lion": "timm's Lion",
    "rmsprop": "timm's RMSpropTF, which is TensorFlow's form too",
    "adagrad": "torch.optim.Adagrad, with sums that start at 0.1",
    "lamb": "timm's Lamb",
    "nadam": "torch.optim.NAdam",
    "adan": "timm's Adan",
}


class Translation:
    """The translation of one MindCV configuration to truestep's settings.

    It also records a verdict on each MindCV key: honoured, translated or without effect.

    Attributes:
        values: The translated settings, as plain values for `MindCVSettings`.
    """

    def __init__(self, keys: MindCVKeys) -> None:
        self._keys, self._plain = keys, keys.model_dump(mode="json")
        self.values: dict[str, Any] = {key: self._plain[key] for key in _SAME}
        self._verdicts = dict.fromkeys(self._plain, (HONOURED, ""))
        self._notable_defaults: list[str] = []
        for key, setting in RENAMED.items():
            self.values[setting] = self._plain[key]
            self._verdicts[key] = (HONOURED, f"as {setting}")
        for key, why in _NEVER_USED.items():
            self._no_effect([key], why)
        self._data()
        self._augmentation()
        self._model()
        self._optimizer()
        self._schedule()
        self._precision()
        self._checkpoints()

    def replace(self, key: str, setting: str) -> None:
        """Record that MindCV's `key` has no effect, because the user set truestep's `setting`."""
        self._no_effect([key], f"{setting} is set")

    def verdicts(self) -> Iterator[str]:
        """Yield a line for each key in the file, saying if it is honoured, translated or ignored.

        Keys that the file omits are included if their MindCV default may surprise the user.
        """
        given = self._keys.model_fields_set
        for key, (verdict, note) in self._verdicts.items():
            if key in given or key in self._notable_defaults:
                value = json.dumps(self._plain[key], ensure_ascii=False)
                setting = f"{key}: {value}{'' if key in given else ' (default)'}"
                yield f"  {setting:44} {verdict}{': ' if note else ''}{note}"

    def _translated(self, key: str, note: str, **values: Any) -> None:
        """Mark `key` as translated, with `note` for the user, and add the settings `values`."""
        self._verdicts[key] = (TRANSLATED, note)
        self.values |= values

    def _no_effect(self, keys: Iterable[str], why: str) -> None:
        self._verdicts |= dict.fromkeys(keys, (NO_EFFECT, why))

    def _data(self) -> None:
        keys = self._keys
        if "data_dir" in keys.model_fields_set and expand(keys.data_dir).exists():
            self._translated("data_dir", "as --data", data=keys.data_dir)
        else:
            self._no_effect(["data_dir"], "it does not exist; give --data")
        for key, usual in {"train_split": "train", "val_split": "val"}.items():
            self.values[key] = None if self._plain[key] == usual else self._plain[key]
        workers = min(keys.num_parallel_workers, os.cpu_count() or 1)
        self._translated("num_parallel_workers", f"{workers} loader processes", workers=workers)
        self._translated("distribute", "--nproc or torchrun sets the number of ranks")
        self._translated("num_samples", "so many samples an epoch over all ranks, not on each")
        self.values["eval_every_epochs"] = keys.val_interval if keys.val_while_train else None
        if not keys.val_while_train:
            self._verdicts["val_while_train"] = (HONOURED, "only the finished run is scored")
            self._no_effect(["val_interval"], "val_while_train is false")

    def _augmentation(self) -> None:
        keys = self._keys
        for key in ("mean", "std"):
            self._translated(key, "divided by 255", **{key: [x / 255 for x in self._plain[key]]})
        if keys.auto_augment:
            self._translated("auto_augment", "the same policy, with timm's operations")
            self._no_effect(["color_jitter"], "auto_augment replaces it")
        elif jitter := keys.color_jitter:
            self.values["color_jitter"] = jitter if isinstance(jitter, list) else [jitter] * 3
            self._notable_defaults.append("color_jitter")
        if not keys.re_prob:
            self._no_effect(_ERASING, "re_prob is 0")
        if not keys.cutmix_prob:
            self._no_effect(["mixup", "cutmix"], "cutmix_prob is 0, which turns off both")
            self.values |= {"mixup": 0, "cutmix": 0}
        elif not (keys.mixup or keys.cutmix):
            self._no_effect(["cutmix_prob"], "mixup and cutmix are 0")
        if fixed := {"cifar10": _CIFAR, "cifar100": _CIFAR, "mnist": _MNIST}.get(keys.dataset):
            self._translated("dataset", "MindCV's fixed augmentation for it", crop="pad")
            self._no_effect(_IMAGENET_ONLY, f"dataset is {keys.dataset}")
            off = ("crop_pct", "color_jitter", "auto_augment", "train_split", "val_split")
            self.values |= dict.fromkeys(off) | {"vflip": 0, "erase": 0, "aug_splits": 0}
            self.values |= {"interpolation": "bilinear", **fixed}
        for key in ("mean", "std"):
            defaults = fixed or key not in keys.model_fields_set
            if defaults and len(self.values[key]) != keys.in_channels:
                self.values[key] = [fmean(self.values[key])] * keys.in_channels

    def _model(self) -> None:
        keys = self._keys
        rates = {"drop_rate": keys.drop_rate, "drop_path_rate": keys.drop_path_rate}
        found = models.find_counterpart(keys.model)
        self._translated("model", str(found), model_args=models.drop_arguments(keys.model, rates))
        if keys.ckpt_path:
            note = "as pretrained=PATH: weights only, and the schedule starts anew"
            self._translated("ckpt_path", note, pretrained=keys.ckpt_path)
            self._no_effect(["pretrained"], "ckpt_path is set")
        elif keys.pretrained is True:
            self._translated("pretrained", f"{found.library}'s published weights, not MindCV's")

    def _optimizer(self) -> None:
        keys = self._keys
        name = "sgd" if keys.opt in ("momentum", "nesterov") else keys.opt
        self._translated("opt", _OPTIMIZERS[name], optimizer=name)
        users = {"eps": ("rmsprop",), "momentum": ("sgd", "rmsprop"), "use_nesterov": ("sgd",)}
        unused = [key for key, names in users.items() if name not in names]
        self._no_effect(unused, f"MindCV does not pass it to {keys.opt}")

        exempt = {
            "disable": [],
            "auto": ["norms"],
            "norm_and_bias": ["biases", "norms", "declared"],
        }
        no_decay = exempt[keys.weight_decay_filter]
        if keys.weight_decay_filter == "auto":
            self._no_effect(["layer_decay"], "MindCV ignores it under weight_decay_filter=auto")
            self.values["layer_decay"] = None
        elif keys.layer_decay:
            no_decay = exempt["norm_and_bias"]
        note = f"no_decay={no_decay}" if no_decay else "biases and norms are decayed too"
        self._translated("weight_decay_filter", note, no_decay=no_decay)
        self._notable_defaults.append("weight_decay_filter")

        if keys.clip_grad:
            self.values["clip_value"] = keys.clip_value
        else:
            self._no_effect(["clip_value"], "clip_grad is false")
        if not keys.ema:
            self._no_effect(["ema_decay"], "ema is false")
        if keys.gradient_accumulation_steps > 1:
            note = "clipping, the EMA and the schedule act once a step, not once a batch"
            self._translated("gradient_accumulation_steps", note)
        if keys.loss != "ce":
            self._no_effect(["aux_factor"], f"MindCV's {keys.loss} scores only the main head")

    def _schedule(self) -> None:
        keys = self._keys
        scheduler = keys.scheduler.removeprefix("warmup_")
        unused = [key for key, users in _SCHEDULE_KEYS.items() if scheduler not in users]
        self._no_effect(unused, f"{scheduler} does not use it")
        if not keys.warmup_epochs:
            self._no_effect(["warmup_factor"], "warmup_epochs is 0")
            return
        self._notable_defaults.append("warmup_epochs")
        if keys.lr_epoch_stair and not keys.warmup_factor:
            note = "with warmup_factor 0, the whole first epoch has the rate 0"
            self._verdicts["lr_epoch_stair"] = (HONOURED, note)

    def _precision(self) -> None:
        keys = self._keys
        if keys.amp_level != "O0":
            self._verdicts["amp_level"] = (HONOURED, "in float16, unless amp_dtype is set")
            self.values["amp_dtype"] = "float16"
        if keys.amp_level in ("O0", "O3"):
            self._no_effect(["amp_cast_list"], f"amp_level is {keys.amp_level}")
            self.values["amp_cast_list"] = None
        if keys.loss_scale_type == "auto" and "loss_scale" not in keys.model_fields_set:
            note = "dynamic from 65536 under float16, and otherwise no scale"
            self._translated("loss_scale_type", note, loss_scale=None)
        elif keys.amp_level != "O0" or keys.loss_scale_type == "dynamic":
            self._notable_defaults.append("loss_scale")
        if not keys.drop_overflow_update:
            self._translated("drop_overflow_update", "overflowed updates are skipped, not applied")
            self._notable_defaults.append("drop_overflow_update")

    def _checkpoints(self) -> None:
        keys = self._keys
        most = keys.keep_checkpoint_max
        policies: dict[str | None, dict[str, Any]] = {
            "latest_k": {"keep": most},
            "top_k": {"best": "top_1_accuracy", "keep_best": most},
            None: {"keep": 1_000_000},
        }
        policy = policies[keys.ckpt_save_policy]
        self.values["checkpoint"] = {"every_epochs": keys.ckpt_save_interval, **policy}
        if keys.ckpt_save_policy == "top_k":
            self._translated("ckpt_save_policy", "the best by top-1, and the newest to resume from")
        elif keys.ckpt_save_policy is None:
            self._no_effect(["keep_checkpoint_max"], "without a policy all checkpoints are kept")
