"""How THOR sums a layer's Kronecker factors from its input and the gradient at its output.

A *position* is one use of the weight: a row of a dense layer's input, a patch of a convolution's
input, or a token of an embedding's. Only positions that receive a gradient are counted. Padding and
ignored targets, whose amount depends on how a step was cut into batches, therefore change nothing.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from truestep._support import private
from truestep.optim.thor.factors import FactorSums, Shape, Shapes, add_outer_products, factor_shape

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d

# Patches take the input's memory times the kernel's size, so a batch is unfolded in pieces.
_PATCH_ELEMENTS = 2**22

BLOCK_SIZE, NARROW_BLOCK_SIZE = 128, 32
"""The two block sizes of `block_size="auto"`."""


class Layer:
    """A weight that THOR preconditions, and the modules that apply it.

    This class handles `nn.Linear` and the projections of `nn.MultiheadAttention`. Its subclasses
    handle the other kinds.

    Attributes:
        owner, attribute: The first module that holds the weight, and the weight's name in it.
        part, parts: The layer is this one of so many equal ranges of the weight's rows. A packed
            input projection has three: the query's, the key's and the value's.
        modules: The modules whose `forward` is one application of the weight.
    """

    def __init__(
        self, owner: nn.Module, attribute: str = "weight", part: int = 0, parts: int = 1
    ) -> None:
        self.owner, self.attribute, self.part, self.parts = owner, attribute, part, parts
        self.modules: list[nn.Module] = []

    @property
    def weight(self) -> Tensor:
        """The whole parameter, looked up each time because sharding replaces the parameters."""
        return getattr(self.owner, self.attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the layer's part of the weight."""
        rows, *others = self.weight.shape
        return rows // self.parts, *others

    def factor_shapes(self, block_size: int) -> Shapes:
        """Return the shapes (groups, blocks, size, size) of the left and the right factor."""
        outputs, *inputs = self.shape
        groups = getattr(self.owner, "groups", 1)
        return (
            factor_shape(groups, outputs // groups, block_size),
            factor_shape(groups, math.prod(inputs), block_size),
        )

    def narrowed_shapes(self) -> Shapes:
        """Return the factors' shapes, with narrow blocks for a factor that needs several anyway."""
        left, right = self.factor_shapes(BLOCK_SIZE)
        outputs, *inputs = self.shape
        return _narrowed(left, outputs // left[0]), _narrowed(right, math.prod(inputs))

    def has_usual_shapes(self, x: Tensor, output: Tensor) -> bool:
        """Return whether a call's input and output have the shapes that the weight implies.

        A subclass of the module may reshape them in its `forward`, and THOR then ignores the call.
        """
        outputs, inputs = self.shape
        return x.shape[-1:] == (inputs,) and output.shape == (*x.shape[:-1], outputs)

    def add(self, sums: FactorSums, module: nn.Module, x: Tensor, gradient: Tensor) -> None:
        """Add one call's outer products to `sums`.

        `x` is the input, and `gradient` is the fp32 gradient of the summed loss at the output.
        """
        gradient = gradient.reshape(-1, gradient.shape[-1]).T
        has_gradient = _count_positions(sums, gradient)
        add_outer_products(sums.left, gradient)
        add_outer_products(sums.right, x.reshape(-1, x.shape[-1]).T.float() * has_gradient)


class EmbeddingLayer(Layer):
    """The `Layer` of an `nn.Embedding`, whose weight has a row for each token.

    Inputs are one-hot, so their factor is diagonal and holds the count of each token. It is the
    left factor, in blocks of size 1.
    """

    def factor_shapes(self, block_size: int) -> Shapes:
        vocabulary, width = self.weight.shape
        return factor_shape(1, vocabulary, 1), factor_shape(1, width, block_size)

    def has_usual_shapes(self, x: Tensor, output: Tensor) -> bool:
        return not x.is_floating_point() and output.shape == (*x.shape, self.weight.shape[1])

    def add(self, sums: FactorSums, module: nn.Module, x: Tensor, gradient: Tensor) -> None:
        gradient = gradient.reshape(-1, gradient.shape[-1]).T
        sums.left.view(-1).index_add_(0, x.flatten(), _count_positions(sums, gradient))
        add_outer_products(sums.right, gradient)


class ConvolutionLayer(Layer):
    """The `Layer` of a 1-D, 2-D or 3-D convolution, with a pair of factors for each group."""

    def has_usual_shapes(self, x: Tensor, output: Tensor) -> bool:
        outputs, inputs, *kernel = self.weight.shape
        channels = -len(kernel) - 1
        return (
            x.ndim == output.ndim > len(kernel)
            and x.shape[:channels] == output.shape[:channels]
            and x.shape[channels] == inputs * getattr(self.owner, "groups", 1)
            and output.shape[channels] == outputs
        )

    def add(self, sums: FactorSums, module: nn.Module, x: Tensor, gradient: Tensor) -> None:
        assert isinstance(module, Convolution)
        if x.ndim == len(module.kernel_size) + 1:
            x, gradient = x[None], gradient[None]
        per_sample = x.shape[1] * math.prod(module.kernel_size) * math.prod(gradient.shape[2:])
        samples = max(_PATCH_ELEMENTS // per_sample, 1)
        for piece, its_gradient in zip(x.split(samples), gradient.split(samples), strict=True):
            # Copies are fast along a long last dimension, which for small images is the batch.
            batch_dim = -1 if len(piece) > gradient.shape[-1] else 1
            columns = its_gradient.movedim(0, batch_dim)
            has_gradient = _count_positions(sums, flat := columns.flatten(1))
            add_outer_products(sums.left, flat)
            patches = _patches(module, piece.float(), gradient.shape[2:], batch_dim)
            masked = patches.new_empty(patches.shape)
            torch.mul(patches, has_gradient.view(columns.shape[1:]), out=masked)
            add_outer_products(sums.right, masked.view(-1, len(has_gradient)))


def find_layers(network: nn.Module, parameters: Iterable[Tensor]) -> dict[str, Layer]:
    """Return a `Layer`, by its weight's name, for each supported weight among `parameters`.

    Modules of one kind that share a weight pool their sums. An embedding that is tied to a dense
    layer is left out, and the weight's factors come from the dense layer.
    """
    wanted = set(parameters)
    names: dict[Tensor, str] = {p: name for name, p in network.named_parameters()}
    layers: dict[str, Layer] = {}
    kinds: dict[Tensor, tuple[type, int]] = {}
    for layer in _candidates(network):
        # A computed weight (`weight_norm`) is no parameter of the module, and is left out.
        weight = private.parameter_table(layer.owner).get(layer.attribute)
        kind = type(layer), layer.parts
        if weight is not None and weight in wanted and kinds.setdefault(weight, kind) == kind:
            name = names[weight] + (f"[{'qkv'[layer.part]}]" if layer.parts > 1 else "")
            first = layers.setdefault(name, layer)
            if not isinstance(layer.owner, nn.MultiheadAttention):
                first.modules.append(layer.owner)
    return layers


def _candidates(network: nn.Module) -> Iterator[Layer]:
    """Yield a `Layer` for each place in the network that may hold a supported weight."""
    modules = list(network.modules())
    yield from (Layer(each) for each in modules if isinstance(each, nn.Linear))
    for attention in (each for each in modules if isinstance(each, nn.MultiheadAttention)):
        for part, letter in enumerate("qkv"):
            yield Layer(attention, "in_proj_weight", part, parts=3)
            yield Layer(attention, f"{letter}_proj_weight")
    yield from (ConvolutionLayer(each) for each in modules if isinstance(each, Convolution))
    yield from (EmbeddingLayer(each) for each in modules if isinstance(each, nn.Embedding))


def _narrowed(shape: Shape, width: int) -> Shape:
    """Return a factor's shape with narrow blocks, unless it is a single block or a diagonal.

    A size that divides `width` is preferred, since it saves padding the gradient at each step.
    """
    groups, blocks, size, _ = shape
    if 1 in (blocks, size):
        return shape
    sizes = range(NARROW_BLOCK_SIZE, NARROW_BLOCK_SIZE * 3 // 4 - 1, -1)
    return factor_shape(groups, width, next((s for s in sizes if width % s == 0), sizes[0]))


def _count_positions(sums: FactorSums, columns: Tensor) -> Tensor:
    """Add the number of nonzero columns to `sums.positions`, and return their 0-or-1 mask."""
    has_gradient = columns.amax(0).logical_or_(columns.amin(0))
    sums.positions.add_(has_gradient.sum())
    return has_gradient


def _patches(module: Convolution, x: Tensor, output_size: torch.Size, batch_dim: int) -> Tensor:
    """Return a convolution's input patches, as a view (channels, *kernel, batch, *output_size).

    With a `batch_dim` of -1 instead of 1, the batch comes last.
    """
    dims = range(len(output_size))
    spans = [module.dilation[d] * (module.kernel_size[d] - 1) + 1 for d in dims]
    padding: list[int] = []
    for d in reversed(dims):
        # Padding is derived from the output's size, which also covers padding="same" and any
        # that a subclass adds in its forward.
        needed = max((output_size[d] - 1) * module.stride[d] + spans[d] - x.shape[2 + d], 0)
        given = 0 if isinstance(module.padding, str) else module.padding[d]
        before = max(given, needed // 2)
        padding += [before, max(needed - before, 0)]
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    x = F.pad(x, padding, mode).movedim(0, batch_dim).contiguous().movedim(batch_dim, 0)
    for d in dims:
        x = x.unfold(2 + d, spans[d], module.stride[d]).narrow(2 + d, 0, output_size[d])
        x = x[..., :: module.dilation[d]]
    x = x.permute(1, *(2 + len(dims) + d for d in dims), 0, *(2 + d for d in dims))
    return x.movedim(1 + len(dims), -1) if batch_dim == -1 else x
