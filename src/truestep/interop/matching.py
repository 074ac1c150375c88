"""Pairing a file's tensors with a network's, by name and never by order or shape."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.quantised import SavedParts, is_four_bit_record
from truestep.checkpoint.format import SavedShards
from truestep.errors import InputError
from truestep.interop import mindcv_layouts
from truestep.interop.formats import EMA_PREFIX, WeightFile
from truestep.interop.report import WeightReport
from truestep.model.loading import is_extra_state, is_placeholder, may_be_buffer

_WRAPPERS = re.compile(
    r"^(?:(?:module|_orig_mod|network|model|_backbone|base_model\.model)\.)+"
    r"|(?<=\.)(?:_orig_mod|base_layer)\."
)
_TRAINING_STATE = re.compile(
    r"(moments?\d?|accum|stat|adam_[mv]|lamb_[mv]|mean_square|mean_grad|vhat|exp_avg\w*|prev_grad"
    r"|accumulated_grad|zeros|swap|optimizer)\..+"
    r"|global_step|(learning_rate|weight_decay)(_group_\d+)?|momentum|beta\d_power|mu_schedule"
    r"|epoch_num|step_num|scale_sense|loss_scale|updates|n_averaged|cur_accum_step"
    r"|current_iterator_step|last_overflow_iterator_step"
)
_PYTORCH_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "w": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "_mean": "running_mean",
    "_variance": "running_var",
    "_weight": "weight",
}


class WeightMatching:
    """The pairing of a file's tensors with a network's. It fills in `report`, and loads nothing.

    Attributes:
        tensors: The values to load, under the network's keys and in the network's shapes.
        family: The naming rules of the MindCV model family that the file belongs to. Other files
            get empty rules.
    """

    def __init__(self, network: nn.Module, file: WeightFile, report: WeightReport, ema: bool):
        self._network, self._file, self._report = network, file, report
        state = network.state_dict(keep_vars=True)
        self._targets: dict[str, Any] = {
            name: value
            for name, value in state.items()
            if isinstance(value, Tensor) or is_extra_state(name)
        }
        # A buffer that is not set yet has no key.
        self._unset = {
            f"{path}.{name}".removeprefix(".")
            for path, module in network.named_modules(remove_duplicate=False)
            for name, buffer in private.buffer_table(module).items()
            if buffer is None and private.is_saved_buffer(module, name)
        }
        self._unset |= {n for n in file.reshaped if n not in state and may_be_buffer(network, n)}
        self._targets |= dict.fromkeys(self._unset)
        self._unwrapped = defaultdict(list)
        for name in self._targets:
            self._unwrapped[_unwrap(name)].append(name)

        weights = self._select_weights(ema)
        names = {_unwrap(name) for name in weights}
        from_mindspore = file.format == "MindSpore" or any(".moving_mean" in n for n in names)
        self._is_foreign = from_mindspore or file.format == "Paddle"
        self.family = mindcv_layouts.recognise_family(names if from_mindspore else ())

        self.tensors: dict[str, Any] = {}
        for target, sources in self._pair(weights).items():
            self._convert(target, {source: file.entries[source] for source in sources})
        self._handle_unmatched_targets()
        report.matched = list(self.tensors)

    def _select_weights(self, ema: bool) -> dict[str, str]:
        """Choose the file's entries to load, and list the others in the report's `left_out`.

        With `ema`, the averaged weights replace the raw ones. Returns a dict from each chosen
        entry's name without any "ema." prefix to its name in the file.
        """
        raw, average, left_out = {}, {}, self._report.left_out
        for name, value in self._file.entries.items():
            if not (
                isinstance(value, Tensor | SavedShards | SavedParts)
                or (is_extra_state(name) and self.find(name))
            ):
                left_out[name] = "not a weight"
            elif self.find(name):
                raw[name] = name
            elif name.startswith(EMA_PREFIX):
                average[name.removeprefix(EMA_PREFIX)] = name
            elif _TRAINING_STATE.fullmatch(_unwrap(name)):
                left_out[name] = "optimizer or training state"
            else:
                raw[name] = name
        if not ema:
            left_out |= dict.fromkeys(average.values(), "the EMA (ema=True loads it)")
            return raw
        if not average:
            raise InputError(f"{self._report.path}: ema=True, but the file holds no EMA weights.")
        # An average may lack buffers and frozen weights; those come from the raw weights.
        averaged = {_unwrap(name) for name in average}
        left_out |= {name: "replaced by its EMA" for name in raw if _unwrap(name) in averaged}
        return {name: name for name in raw if name not in left_out} | average

    def find(self, name: str) -> str | None:
        """Return the network's key for `name`, or None if there is none or several.

        Without an exact match, the names are compared without wrappers' prefixes such as "module.".
        """
        if name in self._targets:
            return name
        found = self._unwrapped.get(_unwrap(name), ())
        return found[0] if len(found) == 1 else None

    def _candidate_names(self, name: str) -> Iterator[str]:
        yield name
        layer, dot, leaf = name.rpartition(".")
        leaf = _PYTORCH_NAMES.get(leaf, leaf)
        yield layer + dot + leaf
        for renamed in self.family.layer_names(_unwrap(layer)):
            yield f"{renamed}.{leaf}"

    def _pair(self, weights: dict[str, str]) -> dict[str, list[str]]:
        """Return a dict from each matched `state_dict` key to the names of its tensors in the file.

        Names that match no key are listed in the report, as unexpected or as optimizer state.
        """
        pairs = defaultdict(list)
        for name, source in weights.items():
            if target := next(filter(None, map(self.find, self._candidate_names(name))), None):
                pairs[target].append(source)
            elif _TRAINING_STATE.fullmatch(name):
                self._report.left_out[source] = "optimizer or training state"
            else:
                self._report.unexpected.append(source)
        return pairs

    def _convert(self, target: str, sources: dict[str, Tensor]) -> None:
        """Convert the file's tensors `sources` to one value for the key `target`, in `tensors`.

        Two halves of a MindCV convolution are joined, Paddle's dense weights are transposed, and
        MindSpore's or Paddle's dense weights are reshaped for a `Conv2d`. A shape that still
        differs is listed in the report's `mismatched`. Another kind of dtype raises `InputError`.
        """
        ours, changes = self._targets[target], []
        tensor = next(iter(sources.values()))
        if len(sources) == 1 and self._takes_any_shape(target, *sources):
            self._accept(target, tensor, sources)
            return
        if len(sources) > 1:
            tensor = self._join(target, sources)
            changes.append("two halves joined")
        if (
            self._is_foreign
            and isinstance(tensor, Tensor)
            and tensor.ndim == 2
            and target.rpartition(".")[2] == "weight"
        ):
            layer = self.layer_of(target)
            if self._file.format == "Paddle" and isinstance(layer, nn.Linear | nn.Conv2d):
                tensor = tensor.T
                changes.append("transposed")
            if isinstance(layer, nn.Conv2d) and tensor.shape == ours.flatten(1).shape:
                changes.append(f"{list(tensor.shape)} to {list(ours.shape)}")
                tensor = tensor.reshape(ours.shape)
        if not nn.parameter.is_lazy(ours) and tensor.shape != ours.shape:
            self._report.mismatched[target] = (tuple(tensor.shape), tuple(ours.shape))
            return
        kind = "not a dense tensor" if getattr(tensor, "is_meta", False) else _kind(tensor)
        if kind != _kind(ours):
            raise InputError(
                f"{self._report.path}: {target} is {kind} in the file ({tensor.dtype}) "
                f"and {_kind(ours)} in the network ({ours.dtype})."
            )
        self._accept(target, tensor, sources)
        if changes:
            self._report.reshaped[target] = ", ".join(changes)

    def _takes_any_shape(self, target: str, source: str) -> bool:
        """Return whether the network's entry `target` can load a value of any shape."""
        if is_extra_state(target) or is_four_bit_record(target) or target in self._unset:
            return True
        is_listed = source in self._file.reshaped and may_be_buffer(self._network, target)
        return is_listed or is_placeholder(self._network, target)

    def _accept(self, target: str, value: Any, sources: dict[str, Tensor]) -> None:
        self.tensors[target] = value
        self._report.renamed |= {source: target for source in sources if source != target}

    def _join(self, target: str, sources: dict[str, Tensor]) -> Tensor:
        """Concatenate the residual (`_r`) and dense (`_d`) convolutions of MindCV's DPN.

        timm has one convolution for both. Any other tensors with the same target are an error.
        """
        halves = {name.removesuffix(".weight")[-2:]: tensor for name, tensor in sources.items()}
        if len(sources) == 2 and halves.keys() == {"_r", "_d"}:
            residual, dense = halves["_r"], halves["_d"]
            if residual.ndim == 4 and residual.shape[1:] == dense.shape[1:]:
                return torch.cat([residual, dense])
        raise InputError(
            f"{self._report.path}: {' and '.join(map(repr, sources))} would all load into {target}."
        )

    def _handle_unmatched_targets(self) -> None:
        """List the network's tensors that the file lacks in the report's `missing`.

        A bias that MindCV's version of a layer doesn't have is given zeros instead.
        """
        loaded = {id(self._targets[name]) for name in self.tensors}  # covers tied weights
        for name, ours in self._targets.items():
            if name in self.tensors or name in self._unset or name in self._report.mismatched:
                continue
            # Extra state that is not a tensor is optional, since safetensors can't hold it.
            if id(ours) in loaded or not isinstance(ours, Tensor):
                continue
            if self.family.absent_biases and re.fullmatch(self.family.absent_biases, _unwrap(name)):
                self.tensors[name] = torch.zeros(ours.shape, dtype=ours.dtype, device="cpu")
                self._report.reshaped[name] = "set to zero: MindCV's layer has no bias"
            elif not name.endswith("num_batches_tracked"):  # which only PyTorch keeps
                self._report.missing.append(name)

    def layer_of(self, target: str) -> nn.Module | None:
        """Return the module that holds the `state_dict` key `target`, or None."""
        try:
            return self._network.get_submodule(target.rpartition(".")[0])
        except AttributeError:  # a state_dict hook added a key that names no module
            return None


def _unwrap(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _kind(tensor: Tensor | SavedShards) -> str:
    if getattr(tensor, "layout", torch.strided) != torch.strided:
        return "not a dense tensor"
    if tensor.dtype.is_complex:
        return "complex"
    return "floating-point" if tensor.dtype.is_floating_point else "integer"
