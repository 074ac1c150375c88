"""Adding LoRA to a model, and adding an adapter's update to the model's weights."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from truestep.errors import InputError, did_you_mean
from truestep.recipes.language_model.architecture import are_equal
from truestep.recipes.language_model.models import quietly
from truestep.recipes.language_model.settings import LoRASettings


def with_lora(network: nn.Module, lora: LoRASettings) -> Any:
    """Freeze `network` and wrap it with LoRA adapters. Call `initialise` on the result."""
    import peft

    names = [name for name, _ in network.named_modules()]
    for target in lora.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            ends = {name.rpartition(".")[2] for name in names}
            raise InputError(
                f"lora.targets has {target!r}, which is no layer of this model."
                f"{did_you_mean(target, ends)}"
            )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
    )
    try:
        return _adapted(network, config)
    except ValueError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"LoRA can't adapt this model: {cause} Set lora.targets.") from None


def initialise(network: nn.Module, seed: int) -> None:
    """Give the adapters their first values on the CPU, which add nothing to the model's outputs.

    The values follow from `seed`, and are the same whether or not the network is on `meta`.
    """
    torch.manual_seed(seed)
    for layer in _lora_layers(network).values():
        for name in layer.adapter_layer_names:
            getattr(layer, name).to_empty(device="cpu")
        layer.reset_lora_parameters("default", init_lora_weights=True)


def has_adapter(network: nn.Module) -> bool:
    import peft

    return isinstance(network, peft.PeftModel)


def weights_of(network: Any) -> dict[str, Tensor]:
    """Return the adapter's tensors by name. They share their memory with the network's."""
    import peft

    return peft.get_peft_model_state_dict(network, save_embedding_layers=False)


def can_go_on(trained: Any, new: Any, lora: LoRASettings) -> bool:
    """Return whether the adapter of `trained` computes the same if it is loaded into `new`.

    `new` has the adapter that `lora` describes, and may be on `meta`.
    """

    def design(network: nn.Module) -> tuple[Any, ...]:
        layers = _lora_layers(network).items()
        shapes = {name: weight.shape for name, weight in weights_of(network).items()}
        return shapes, {name: (layer.scaling, list(layer.lora_variant)) for name, layer in layers}

    if not has_adapter(trained) or (_is_in_four_bits(trained) and not lora.bits):
        return False
    start = getattr(trained.active_peft_config, "init_lora_weights", None)
    keeps_base = start in (True, False, "gaussian")  # Others, such as PiSSA, change its weights.
    return keeps_base and design(trained) == design(new)


def merged(network: Any, repair: str) -> Any:
    """Return the base model with the adapter's update added to its weights. `network` is consumed.

    The result is in fp32, since half precision or 4 bits would round much of the update away.
    `repair` ends the message of the error that is raised if the outputs would change.
    """
    if _is_in_four_bits(network):
        config, values = network.active_peft_config, weights_of(network)
        with quietly():
            base = network.unload().dequantize(torch.float32)
        network = _adapted(base, config)
        for name, weight in weights_of(network).items():
            weight.copy_(values[name])
    network = network.float().eval()
    tokens = torch.arange(6)[None]
    with torch.no_grad():
        expected = network(input_ids=tokens).logits
        network = network.merge_and_unload()
        if not are_equal(network(input_ids=tokens).logits, expected):
            raise InputError(
                "adding LoRA's update to the weights changes the model's outputs, as it does where "
                f"an adapted layer shares its weight. {repair}"
            )
    return network


def _adapted(network: Any, config: Any) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets that itself.
        return peft.get_peft_model(network, config)


def _lora_layers(network: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: m for name, m in network.named_modules() if isinstance(m, LoraLayer)}


def _is_in_four_bits(network: nn.Module) -> bool:
    return getattr(network, "is_loaded_in_4bit", False)
