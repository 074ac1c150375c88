"""`truestep convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truestep.cli.terminal import say
from truestep.errors import InputError
from truestep.recipes.config.paths import expand


def convert(
    source: Annotated[
        Path, Argument(metavar="IN", help="A .ckpt, .pdparams, PyTorch or safetensors file.")
    ],
    target: Annotated[Path, Argument(metavar="OUT.safetensors", help="The file to write.")],
    model: Annotated[
        str, Option(metavar="NAME", help="The network, by MindCV's, timm's or torchvision's name.")
    ],
    image_size: Annotated[
        int | None,
        Option(min=4, metavar="N", help="The input's side, if the weights depend on it."),
    ] = None,
    ema: Annotated[bool, Option("--ema", help="Take the averaged weights.")] = False,
) -> None:
    """Convert another framework's weights to safetensors, named as in a PyTorch model."""
    source, target = expand(source), expand(target)
    if target.suffix != ".safetensors":
        raise InputError(f"{target}: the name must end in .safetensors.")
    if target.resolve() == source.resolve():
        raise InputError(f"{target} is the input too. Choose another name.")

    from safetensors.torch import save

    from truestep.interop.weights import SAME_STEM_POOL, load_weights, other_head_width
    from truestep.recipes.common.files import write_whole
    from truestep.recipes.common.pretrained import without_advice_on_strict
    from truestep.recipes.mindcv.models import build_model

    network = build_model(model, 1000, image_size=image_size)
    if classes := other_head_width(network, source):
        network = build_model(model, classes, image_size=image_size)
    try:
        report = load_weights(network, source, ema=ema)
    except InputError as error:
        raise without_advice_on_strict(error) from None
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    content = save(weights, SAME_STEM_POOL if report.stem_pool else None)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, lambda path: path.write_bytes(content))
    say(f"Wrote {target}, for {model} with {classes or 1000} classes.")
