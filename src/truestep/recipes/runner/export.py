"""Exporting a trained network as weights, an ONNX model, a PyTorch program or a folder."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from truestep.errors import InputError
from truestep.interop import SAME_STEM_POOL
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.deployment import Deployed, SavesFolder
from truestep.recipes.common.files import write_whole, write_whole_folder
from truestep.recipes.common.pretrained import STEM_POOL
from truestep.recipes.common.text import read_lines

logger = logging.getLogger("truestep")

WEIGHTS, PROGRAMS = (".safetensors", ".pt", ".pth"), (".onnx", ".pt2")
_OTHER_FORMATS = (
    *(".bin", ".ckpt", ".engine", ".ggml", ".gz", ".h5", ".keras", ".mindir", ".mlmodel"),
    *(".mlpackage", ".npz", ".pb", ".pkl", ".safetensor", ".tar", ".tflite", ".zip"),
)
"""The suffixes that ask for a file of another format, and so don't name a folder."""
TOLERANCE = 1e-3
"""How far an exported output may lie from the run's, as a share of the largest output."""

Runnable = Callable[[Tensor], Tensor]


def check_target(path: Path) -> None:
    """Raise if this file's format can't be written or lacks a package, before a run is loaded."""
    if path.suffix.lower() == ".gguf":
        raise InputError(
            f"truestep writes no GGUF. Export a folder, as in `truestep export RUN {path.stem}`, "
            "and convert that with llama.cpp's script: "
            f"`python convert_hf_to_gguf.py {path.stem} --outfile {path.name}`."
        )
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"truestep writes no {path.suffix} file. The name must end in .onnx, .pt2, "
            ".safetensors, .pt or .pth. For a language model, give a folder's name."
        )
    if path.suffix.lower() == ".onnx" and not (
        find_spec("onnxscript") and find_spec("onnxruntime")
    ):
        raise InputError(
            'ONNX needs onnxscript and onnxruntime: pip install "path/to/truestep[onnx]"'
        )


def export(
    recipe: Recipe[Any], network: nn.Module, path: Path, size: tuple[int, int] | None = None
) -> None:
    """Write `network` to `path`, in the format that the name's suffix selects.

    A name with no known suffix gives a folder. `size` is the input's (height, width), for .onnx and
    .pt2.
    """
    check_target(path)
    suffix = path.suffix.lower()
    if suffix not in PROGRAMS and size:
        raise InputError(f"--size is for .onnx and .pt2. {path.name} holds only weights.")
    if suffix not in (*PROGRAMS, *WEIGHTS):
        _export_folder(recipe, network, path)
        return
    deployed = recipe.deploy(network.eval(), size) if suffix in PROGRAMS else None
    path.parent.mkdir(parents=True, exist_ok=True)

    def write(partial: Path) -> None:
        partial.touch()  # raises OSError for a folder that can't be written; savers don't
        if deployed is None:
            _write_weights(recipe, network, partial)
        else:
            _write_program(deployed.eval(), recipe.metadata() | deployed.metadata(), partial)

    write_whole(path, write)


def _export_folder(recipe: Recipe[Any], network: nn.Module, path: Path) -> None:
    if not isinstance(recipe, SavesFolder):
        raise InputError(f"{path}: the name must end in .onnx, .pt2, .safetensors, .pt or .pth.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists, and is no empty folder. Remove it, or give another name.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole_folder(path, lambda partial: recipe.save_folder(network.eval(), partial))


def _as_texts(metadata: dict[str, Any]) -> dict[str, str]:
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()}


def _write_weights(recipe: Recipe[Any], network: nn.Module, path: Path) -> None:
    # Copies, because safetensors takes neither tied nor channels-last tensors.
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in network.state_dict().items()
    }
    metadata = recipe.metadata()
    if recipe.files.has(STEM_POOL):
        pool = read_lines(recipe.files.path(STEM_POOL))[0]
        logger.warning("Wherever these weights are used, the stem's pool must be %s.", pool)
        metadata |= SAME_STEM_POOL
    if path.suffix.lower() == ".safetensors":
        save_file(weights, path, _as_texts(metadata) or None)
    else:
        torch.save(weights, path)


def _write_program(deployed: Deployed, metadata: dict[str, Any], path: Path) -> None:
    """Write an .onnx or .pt2 file, and check its outputs at batch sizes that were not traced."""
    generator = torch.Generator().manual_seed(0)
    example, *checks = (torch.rand(n, *deployed.shape, generator=generator) for n in (2, 1, 3))
    write = _write_onnx if path.suffix.lower() == ".onnx" else _write_pt2
    try:
        with _without_warnings():
            exported = write(deployed, example, metadata, path)
            outputs = [exported(pixels) for pixels in checks]
    except OSError:
        raise
    except Exception as error:  # The exporters and the runtime raise many types of exception.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"this network can't be exported to {path.suffix}: {cause[:400]}\n"
            "Its weights can, to .safetensors."
        ) from error
    with torch.no_grad():
        for pixels, output in zip(checks, outputs, strict=True):
            _check_same(output, deployed(pixels))
    logger.info("The export gives the run's outputs, on batches of 1 and 3 random pictures.")


def _check_same(output: Tensor, expected: Tensor) -> None:
    if output.shape != expected.shape:
        fault = f"have the shape {list(output.shape)}, and the run's {list(expected.shape)}"
    elif not (distance := (output - expected).abs().max()) <= TOLERANCE * expected.abs().max():
        fault = f"differ from the run's by up to {distance:.3g}"
    else:
        return
    raise InputError(
        f"the export's outputs {fault}, so nothing was written. Does the network draw random "
        "numbers in eval mode, or keep state between calls?"
    )


def _trace(deployed: Deployed, example: Tensor) -> torch.export.ExportedProgram:
    """Trace the network for any batch size, without the stack traces, which hold local paths."""
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(deployed, (example,), dynamic_shapes=shapes)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def _write_pt2(
    deployed: Deployed, example: Tensor, metadata: dict[str, Any], path: Path
) -> Runnable:
    files = {"metadata.json": json.dumps(metadata)}
    with path.open("wb") as file:
        torch.export.save(_trace(deployed, example), file, extra_files=files)
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _write_onnx(
    deployed: Deployed, example: Tensor, metadata: dict[str, Any], path: Path
) -> Runnable:
    import onnxruntime

    program = torch.onnx.export(
        _trace(deployed, example),
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_shapes=[{0: "batch"}],
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props.update(_as_texts(metadata))
    for node in program.model.graph:
        node.metadata_props.clear()  # the exporter's notes for debugging
    path.write_bytes(program.model_proto.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
