"""`load_weights`, which loads any supported weight file into a network and reports on it."""

import contextlib
import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from truestep._support import shards
from truestep.checkpoint.frozen import require_same_base
from truestep.checkpoint.resume import reading
from truestep.checkpoint.storage.opening import Location, open_storage
from truestep.checkpoint.weights import holds_checkpoint, read_state, weights_in
from truestep.errors import CheckpointError, InputError
from truestep.interop.formats import WeightFile, read_pretrained_folder, read_weight_file
from truestep.interop.matching import WeightMatching
from truestep.interop.mindcv_layouts import use_same_stem_pool
from truestep.interop.report import WeightReport
from truestep.model.loading import load_values

logger = logging.getLogger("truestep")

SAME_STEM_POOL = {"stem_pool": "same"}
"""The safetensors metadata that marks weights trained with MindSpore's padding in the stem's pool.

`load_weights` calls `use_same_stem_pool` on the network when a file has this metadata.
"""

_HEAD_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def load_weights(
    network: nn.Module,
    path: str | os.PathLike[str],
    *,
    ema: bool = False,
    strict: bool = True,
    new_head: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> WeightReport:
    """Load weights into `network`, and report what was matched, renamed, reshaped and left out.

    Tensors are paired by name, never by order or shape. These prefixes of wrappers are ignored:
    `module.`, `_orig_mod.`, `network.`, `model.`, `_backbone.`, and PEFT's `base_model.model.` and
    `base_layer.`. Optimizer state in the file is left out, and no code in the file is run.

    MindSpore's and Paddle's names, such as `gamma` and `_mean`, become PyTorch's, and Paddle's
    `Linear` weights are transposed. MindCV's ResNet, ResNeXt, DPN and VGG load into timm's and
    torchvision's networks. For the first three, the stem's max-pool is also given MindSpore's
    padding: see `truestep.interop.use_same_stem_pool`.

    Args:
        network: The module to load into. It must not be on the `meta` device.
        path: A local path or an fsspec URL. It may name a truestep run, its checkpoints folder or
            one step's folder; a safetensors or PyTorch file; a local folder that Hugging Face's
            `save_pretrained` wrote; a MindSpore `.ckpt`; or a Paddle `.pdparams`. A
            `trainable_only` checkpoint leaves the network's frozen weights as they are, and they
            must be the weights that it was trained with.
        ema: Load the exponential moving average of the weights, which the file must then hold.
        strict: Refuse a file with missing, extra or differently shaped weights. False loads the
            weights that fit and warns about the rest. It also only warns if the network's frozen
            weights are not those that a `trainable_only` checkpoint was trained with.
        new_head: Accept a file whose output layers have another number of outputs. Those layers
            keep their present weights.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.

    Returns:
        A `WeightReport`, which prints as a summary.

    Raises:
        InputError: If the file is missing or damaged, or does not fit the network. The network is
            then unchanged.
    """
    if any(parameter.is_meta for parameter in network.parameters()):
        raise InputError(
            "The network is on the meta device: call its to_empty() before loading, or give "
            "create_trainer the path as init_weights."
        )
    weights = MatchedWeights(network, path, ema, storage_options)
    matching, report = weights.matching, weights.report
    if weights.file.frozen and report.missing:
        frozen = {matching.find(name) for name in weights.file.frozen}
        report.frozen = [name for name in report.missing if name in frozen]
        report.missing = [name for name in report.missing if name not in frozen]

    only_head = _differs_only_in_head(matching, report)
    if not report.matched or (report.problems() and strict and not (new_head and only_head)):
        raise InputError(_refusal(report, only_head))
    weights.check_base(strict=strict)

    load_values(network, {key: shards.whole(value) for key, value in weights.values.items()})
    weights.adapt_network()

    logger.info("%s", report)
    if report.problems() and not only_head:
        warnings.warn(
            "\n".join([f"{report.path} fits only in part:", *report.problems()]), stacklevel=2
        )
    return report


def other_head_width(network: nn.Module, path: Path) -> int | None:
    """Return the number of outputs of the file's head, if it differs from `network`'s head.

    Returns None if the heads are alike, or if the file and the network differ in anything else.
    """
    weights = MatchedWeights(network, path, ema=False)
    matching, report = weights.matching, weights.report
    widths = [in_file[0] for in_file, _ in report.mismatched.values() if in_file]
    return widths[-1] if widths and _differs_only_in_head(matching, report) else None


class MatchedWeights:
    """A file's weights, read and paired with a network's tensors, but not yet loaded.

    Attributes:
        file: The file's entries, under the names that they have there.
        matching: The pairing of those entries with the network's tensors.
        report: What was matched, and what was not.
        values: The weights to load, by the network's `state_dict` keys. A large tensor of a
            truestep checkpoint is read lazily, only as far as it is indexed.
    """

    def __init__(
        self,
        network: nn.Module,
        path: Location,
        ema: bool,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        folder = open_storage(path, options)
        place = folder.location
        if isinstance(place, str):
            file = _download(place, options)
        elif not place.exists():
            raise InputError(f"{place}: no such file or folder.")
        else:
            file = read_pretrained_folder(place) if place.is_dir() else read_weight_file(place)
        if file is None:
            if not holds_checkpoint(folder):
                raise InputError(
                    f"{place} holds no truestep checkpoint. Give a run, or a weight file."
                )
            state = read_state(folder)
            weights, frozen = weights_in(state, folder, ema), state.get("frozen", {})
            reshaped = state["reshaped_buffers"] or []
            file, ema = WeightFile("truestep", weights, frozen=frozen, reshaped=reshaped), False
        self._network, self.file, self.report = network, file, WeightReport(place, file.format)
        self.matching = WeightMatching(network, file, self.report, ema)
        self.values = self.matching.tensors

    def check_base(self, *, strict: bool = True) -> None:
        """Check that the network has the frozen weights that the checkpoint was trained with.

        A `trainable_only` checkpoint holds only their hashes. A mismatch raises `InputError` with
        `strict`, and gives a warning without.
        """
        found = {self.matching.find(name): digest for name, digest in self.file.frozen.items()}
        digests = {key: digest for key, digest in found.items() if key and key not in self.values}
        try:
            require_same_base(self._network.state_dict(), digests)
        except CheckpointError as error:
            if strict:
                raise InputError(f"{self.report.path}: {error}") from None
            warnings.warn(f"{self.report.path}: {error}", stacklevel=3)

    def adapt_network(self) -> None:
        """Give the network's stem MindSpore's max-pool padding, if these weights need it."""
        is_marked = SAME_STEM_POOL.items() <= self.file.metadata.items()
        if self.matching.family.same_stem_pool or is_marked:
            self.report.stem_pool = use_same_stem_pool(self._network)


def _download(url: str, options: Mapping[str, Any] | None) -> WeightFile | None:
    """Download and read the weight file at `url`. Return None if no file is there."""
    parent, _, name = url.rpartition("/")
    if parent.endswith("/"):  # The URL names a whole bucket, as in s3://name.
        return None
    with (
        reading(url),
        contextlib.suppress(FileNotFoundError),
        open_storage(parent, options).reading(name) as copy,
    ):
        try:
            return read_weight_file(copy)
        except InputError as error:
            raise InputError(str(error).replace(str(copy), url)) from None
    return None


def _differs_only_in_head(matching: WeightMatching, report: WeightReport) -> bool:
    """Return whether file and network differ only in some dense or conv layers' output counts.

    Such layers must be output layers: if one fed another layer, the inputs of that next layer would
    differ too.
    """
    return not (report.missing or report.unexpected) and all(
        in_file[1:] == in_network[1:] and isinstance(matching.layer_of(name), _HEAD_LAYERS)
        for name, (in_file, in_network) in report.mismatched.items()
    )


def _refusal(report: WeightReport, only_head: bool) -> str:
    """Return the error message for a file that does not fit the network, with a suggested fix."""
    if not report.matched:
        repair = "No tensor fits. Is it a file of another network?"
    elif only_head:
        repair = "Only the head differs: pass new_head=True (or strict=False) to load the rest."
    else:
        repair = "Check that it is this network's file, or pass strict=False to load what fits."
    return "\n".join([f"{report.path} does not fit the network:", *report.problems(), repair])
