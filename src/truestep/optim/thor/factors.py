"""THOR's curvature of one weight: two block-diagonal Kronecker factors and their inverses.

A weight is seen as (groups, outputs, inputs). Its *left* factor acts on the outputs and its
*right* factor on the inputs. A factor is stored as (groups, blocks, size, size), in fp32.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from truestep.optim.backup import NeverWritten

Shape = tuple[int, ...]
Shapes = tuple[Shape, Shape]
"""The shapes of a left and a right factor."""


def factor_shape(groups: int, width: int, block_size: int) -> Shape:
    """Return a factor's shape: the fewest equal blocks, up to `block_size`, that cover `width`."""
    blocks = math.ceil(width / block_size)
    size = math.ceil(width / blocks)
    return groups, blocks, size, size


def add_outer_products(factor: Tensor, columns: Tensor) -> None:
    """Add to `factor`, in place, the diagonal blocks of x xᵀ for each column x of `columns`.

    `columns` has the shape (groups * width, count).
    """
    groups, blocks, size, _ = factor.shape
    if missing := blocks * size - columns.shape[0] // groups:
        columns = F.pad(columns.unflatten(0, (groups, -1)), (0, 0, 0, missing))
    columns = columns.reshape(groups * blocks, size, -1)
    factor.view(-1, size, size).baddbmm_(columns, columns.mT)


def with_shape(factor: Tensor, shape: Shape) -> Tensor:
    """Return the same factor cut into the blocks of `shape`.

    Entries outside the new blocks are dropped, and those that were outside the old blocks are zero.
    """
    if factor.shape == shape:
        return factor
    (_, blocks, size, _), (_, new_blocks, new_size, _) = factor.shape, shape
    index = torch.arange(new_blocks * new_size, device=factor.device).view(new_blocks, new_size, 1)
    block, row = index // size, index % size
    is_kept = (block == block.mT) & (block < blocks)
    return factor[:, block.clamp_max(blocks - 1), row, row.mT].where(is_kept, 0).contiguous()


def invert(factor: Tensor, damping: Tensor | float) -> Tensor:
    """Return (factor + damping * I)⁻¹. A block that rounding left indefinite is damped more."""
    # Blocks are scaled to entries of at most 1. The loop then ends before `shift` can overflow.
    unit = factor.diagonal(0, -2, -1).amax(-1, keepdim=True) + damping
    shift = damping / unit
    while True:
        damped = factor / unit[..., None]
        damped.diagonal(0, -2, -1).add_(shift)
        root, failed = torch.linalg.cholesky_ex(damped, upper=True)
        if not failed.any():
            # LAPACK's result is column-major, and symmetric. Its transpose is contiguous, as a
            # checkpoint restores it. Exact resume needs that, since rounding depends on strides.
            return (torch.cholesky_inverse(root, upper=True).mT / unit[..., None]).contiguous()
        shift = torch.where(failed[..., None] != 0, (10 * shift).clamp_min(1e-6), shift)


class Damped(NamedTuple):
    """The matrix `factor / unit + damping * I`."""

    factor: Tensor
    unit: float
    damping: float


def invert_all(matrices: Sequence[Damped]) -> list[Tensor]:
    """Return the matrices' inverses. All blocks of one size are inverted in one call."""
    batches: dict[tuple[torch.device, int], dict[int, Damped]] = {}
    for index, each in enumerate(matrices):
        batches.setdefault((each.factor.device, each.factor.shape[-1]), {})[index] = each
    inverses = {}
    for (_, size), batch in batches.items():
        blocks = torch.cat([each.factor.view(-1, size, size) for each in batch.values()])
        counts = [math.prod(each.factor.shape[:2]) for each in batch.values()]
        scalars = torch.tensor([each[1:] for each in batch.values()], dtype=blocks.dtype)
        scalars = scalars.repeat_interleave(torch.tensor(counts), 0).to(blocks.device)
        parts = invert(blocks.div_(scalars[:, :1, None]), scalars[:, 1:]).split(counts)
        for (index, each), part in zip(batch.items(), parts, strict=True):
            inverses[index] = part.view(each.factor.shape).clone()
    return [inverses[index] for index in range(len(matrices))]


class FactorSums(NamedTuple):
    """The running sums of one step's passes for one weight, from which its factors are made.

    Attributes:
        flat: The storage that the other fields are views of, so that one all-reduce sums them all.
        positions: How many uses of the weight received a gradient.
        examples: The sum of the first dimensions of the layer's outputs.
        left, right: The sums of outer products.
    """

    flat: Tensor
    positions: Tensor
    examples: Tensor
    left: Tensor
    right: Tensor

    @classmethod
    def zeros(cls, left: Shape, right: Shape, device: torch.device) -> "FactorSums":
        middle = 2 + math.prod(left)
        flat = torch.zeros(middle + math.prod(right), dtype=torch.float32, device=device)
        return cls(flat, flat[0], flat[1], flat[2:middle].view(left), flat[middle:].view(right))

    @property
    def counts(self) -> Tensor:
        """`positions` and `examples`, as one vector."""
        return self.flat[:2]


@dataclass(frozen=True)
class Curvature(NeverWritten):
    """One weight's averaged Kronecker factors of the Fisher matrix, and their latest inverses.

    Checkpoints store these fields by name.

    Attributes:
        inverted_trace: tr(left ⊗ right + λI) at the time of the inversion.
        frozen: Whether the trace changed so little that the layer is no longer measured.
    """

    left: Tensor
    right: Tensor
    left_inverse: Tensor
    right_inverse: Tensor
    inverted_trace: float
    frozen: bool = False

    @property
    def shapes(self) -> Shapes:
        return self.left.shape, self.right.shape

    def precondition(self, gradient: Tensor) -> Tensor:
        """Return left⁻¹ @ gradient @ right⁻¹, in fp32 and in the gradient's shape."""
        left, right, shape = self.left_inverse, self.right_inverse, gradient.shape
        groups, rows, columns = left.shape[0], shape[0], math.prod(shape[1:])
        if gradient.dtype != torch.float32:
            gradient = gradient.float()
        if left.shape[-1] == 1:
            matrix = left.flatten(2) * gradient.reshape(groups, -1, columns)
            return _times_blocks(matrix, right).reshape(shape)
        product = _blocks_times(right, gradient.contiguous(), rows // groups, columns)
        return _blocks_times(left, product, columns, rows // groups).view(shape)

    def to(self, device: torch.device) -> "Curvature":
        if self.left.device == device:
            return self
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]


def _blocks_times(factor: Tensor, matrix: Tensor, n: int, width: int) -> Tensor:
    """Return factor @ matrixᵀ, for a block-diagonal factor and a matrix (groups, n, width).

    The matrix and the result are contiguous, and only the order of their elements matters. Two
    calls multiply from both sides, usually without a copy.
    """
    groups, blocks, size, _ = factor.shape
    factor, missing = factor.view(-1, size, size), blocks * size - width
    if groups == 1 and not missing:
        return torch.bmm(factor, matrix.as_strided((blocks, size, n), (size, 1, width)))
    matrix = matrix.view(groups, n, width)
    matrix = F.pad(matrix, (0, missing)) if missing else matrix
    product = torch.bmm(factor, matrix.mT.reshape(-1, size, n))
    return product.view(groups, -1, n)[:, :width].contiguous()


def _times_blocks(matrix: Tensor, factor: Tensor) -> Tensor:
    """Return matrix @ factor, for a matrix (groups, n, width) and a block-diagonal factor."""
    _, blocks, size, _ = factor.shape
    width = matrix.shape[2]
    if missing := blocks * size - width:
        matrix = F.pad(matrix, (0, missing))
    product = matrix.unflatten(2, (blocks, size)).transpose(1, 2) @ factor
    return product.transpose(1, 2).flatten(2)[..., :width]
