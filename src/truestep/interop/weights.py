"""`load_weights`: any supported weight file into a network, with a report."""

import contextlib
import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from truestep._support import shards
from truestep.checkpoint.resume import reading
from truestep.checkpoint.storage.opening import Location, open_storage
from truestep.checkpoint.weights import holds_checkpoint, read_state, weights_in
from truestep.errors import InputError
from truestep.interop.formats import WeightFile, read_pretrained_folder, read_weight_file
from truestep.interop.matching import WeightMatching
from truestep.interop.mindcv_layouts import use_same_stem_pool
from truestep.interop.report import WeightReport
from truestep.model.loading import load_values

logger = logging.getLogger("truestep")

# Marks a safetensors file whose weights were trained with MindSpore's padding in the stem's pool.
SAME_STEM_POOL = {"stem_pool": "same"}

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

    Tensors are paired by name, without wrapper prefixes such as `module.`. Optimizer entries are
    left out, and nothing in the file is run. After an `InputError` the network is as it was.
    MindCV's ResNet and DPN weights also set the padding of the stem's max-pool to MindSpore's.

    Args:
        path: a truestep run, checkpoints or step folder; a safetensors or PyTorch file; a local
            folder of Hugging Face's safetensors; a MindSpore `.ckpt`; or a Paddle `.pdparams`. It
            may be an fsspec URL.
        ema: load the average of the weights, which the file must then hold.
        strict: refuse a file with missing, extra or differently shaped weights. If False, load
            what fits and warn of the rest.
        new_head: accept output layers of another size, which keep their present weights.
        storage_options: for the URL's file system: its endpoint, or credentials.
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

    load_values(network, {key: shards.whole(value) for key, value in weights.values.items()})
    weights.adapt_network()

    logger.info("%s", report)
    if report.problems() and not only_head:
        warnings.warn(
            "\n".join([f"{report.path} fits only in part:", *report.problems()]), stacklevel=2
        )
    return report


def other_head_width(network: nn.Module, path: Path) -> int | None:
    """How many outputs the file's head has, if that is all in which it differs from `network`."""
    weights = MatchedWeights(network, path, ema=False)
    matching, report = weights.matching, weights.report
    widths = [theirs[0] for theirs, _ in report.mismatched.values() if theirs]
    return widths[-1] if widths and _differs_only_in_head(matching, report) else None


class MatchedWeights:
    """A file's weights, paired with a network's. Making one leaves the network as it is.

    Attributes:
        values: Under the network's keys. A large one is read only as far as it is indexed.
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
            weights, frozen = weights_in(state, folder, ema), list(state.get("frozen", ()))
            reshaped = state["reshaped_buffers"] or []
            file, ema = WeightFile("truestep", weights, frozen=frozen, reshaped=reshaped), False
        self._network, self.file, self.report = network, file, WeightReport(place, file.format)
        self.matching = WeightMatching(network, file, self.report, ema)
        self.values = self.matching.tensors

    def adapt_network(self) -> None:
        """Make the changes, other than to its tensors, that these weights need."""
        is_marked = SAME_STEM_POOL.items() <= self.file.metadata.items()
        if self.matching.family.same_stem_pool or is_marked:
            self.report.stem_pool = use_same_stem_pool(self._network)


def _download(url: str, options: Mapping[str, Any] | None) -> WeightFile | None:
    """None, if there is no file at that URL."""
    parent, _, name = url.rpartition("/")
    if parent.endswith("/"):  # A bucket.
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
    """Whether all that differs is the number of outputs of dense or convolutional layers.

    Those are then output layers: if one fed another layer, that one's inputs would differ too.
    """
    return not (report.missing or report.unexpected) and all(
        theirs[1:] == ours[1:] and isinstance(matching.layer_of(name), _HEAD_LAYERS)
        for name, (theirs, ours) in report.mismatched.items()
    )


def _refusal(report: WeightReport, only_head: bool) -> str:
    if not report.matched:
        repair = "No tensor fits. Is it a file of another network?"
    elif only_head:
        repair = "Only the head differs: pass new_head=True (or strict=False) to load the rest."
    else:
        repair = "Check that it is this network's file, or pass strict=False to load what fits."
    return "\n".join([f"{report.path} does not fit the network:", *report.problems(), repair])
