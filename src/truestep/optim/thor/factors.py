"""THOR's curvature of one weight: two block-diagonal Kronecker factors and their inverses.

A weight is seen as (groups, outputs, inputs). Its *left* factor acts on the outputs and its
*right* factor on the inputs. A factor is stored as (groups, blocks, size, size), in fp32.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from truestep._support.floats import to_widest_float
from truestep.optim.backup import NeverWritten

RELATIVE_DAMPING = 1.0, 0.15
"""The damping of the left and the right factor, as multiples of their mean eigenvalues."""


def factor_shape(groups: int, width: int, block_size: int) -> tuple[int, int, int, int]:
    """Return a factor's shape: the fewest equal blocks, up to `block_size`, that cover `width`."""
    blocks = math.ceil(width / block_size)
    size = math.ceil(width / blocks)
    return groups, blocks, size, size


def add_outer_products(factor: Tensor, columns: Tensor) -> None:
    """Add to `factor`, in place, the diagonal blocks of x xᵀ for each column x of `columns`.

    `columns` has the shape (groups * width, count).
    """
    columns = _in_blocks(columns.unflatten(0, (len(factor), -1)), factor).flatten(0, 1)
    factor.flatten(0, 1).baddbmm_(columns, columns.mT)


def invert(factor: Tensor, damping: float) -> Tensor:
    """Return (factor + damping * I)⁻¹. A block that rounding left indefinite is damped more."""
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    # Blocks are scaled to entries of at most 1. The loop then ends before `shift` can overflow.
    unit = factor.abs().amax((-2, -1), keepdim=True) + damping
    factor, shift = factor / unit, damping / unit
    while True:
        root, failed = torch.linalg.cholesky_ex(factor + shift * identity)
        if not failed.any():
            # LAPACK returns a column-major result, but a checkpoint restores it contiguous. A
            # product's rounding depends on strides, so exact resume needs it contiguous here.
            return (torch.cholesky_inverse(root) / unit).contiguous()
        shift = torch.where(failed[..., None, None] != 0, (10 * shift).clamp_min(1e-6), shift)


def relative_inverses(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return both factors' inverses, up to a scale, each damped relative to its mean eigenvalue.

    Inputs with a nonzero mean, or with much in common, put most of the right factor's trace into
    one eigenvalue of each block. That eigenvalue, estimated by the block's Frobenius norm, is left
    out of the mean, so that the damping doesn't swamp the smaller ones.
    """
    tiny = torch.finfo(left.dtype).tiny
    left, right = (
        f / to_widest_float(f.diagonal(0, -2, -1)).mean().clamp_min(tiny) for f in (left, right)
    )
    largest = float(torch.linalg.matrix_norm(right).mean()) / right.shape[-1]
    of_left, of_right = RELATIVE_DAMPING
    return invert(left, of_left), invert(right, of_right * max(1 - largest, 0.02))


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
    def zeros(
        cls, left: tuple[int, ...], right: tuple[int, ...], device: torch.device
    ) -> "FactorSums":
        shapes = [(), (), left, right]
        sizes = [math.prod(shape) for shape in shapes]
        flat = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        return cls(flat, *map(Tensor.view, flat.split(sizes), shapes))

    def factors(self, items: float) -> tuple[Tensor, Tensor]:
        """Return the left and right factors: the mean outer products, each multiplied by √P.

        P is the number of positions per item of the loss, and the Fisher matrix is about P times
        the Kronecker product of the two means. Sharing P evenly between the factors gives THOR's
        damping of a convolution, √(λ / P), and its division of the direction by P.
        """
        divisor = math.sqrt(float(self.positions) * items)
        return self.left / divisor, self.right / divisor


@dataclass(frozen=True)
class Curvature(NeverWritten):
    """One weight's averaged Kronecker factors of the Fisher matrix, and their latest inverses.

    Checkpoints store these fields by name.

    Attributes:
        inverted_trace: `damped_trace` of the factors at the time of their inversion.
        frozen: Whether the trace changed so little that the layer is no longer measured.
    """

    left: Tensor
    right: Tensor
    left_inverse: Tensor
    right_inverse: Tensor
    inverted_trace: float
    frozen: bool = False

    @classmethod
    def of(cls, left: Tensor, right: Tensor, damping: float | None, size: int) -> "Curvature":
        """Return a `Curvature` with these factors and newly computed inverses.

        `size` is the number of elements in the weight. A `damping` of None selects
        `relative_inverses`.
        """
        if damping is None:
            inverses = relative_inverses(left, right)
        else:
            inverses = invert(left, math.sqrt(damping)), invert(right, math.sqrt(damping))
        return cls(left, right, *inverses, damped_trace(left, right, damping, size))

    def precondition(self, gradient: Tensor) -> Tensor:
        """Return left⁻¹ @ gradient @ right⁻¹, in fp32 and in the gradient's shape."""
        groups = len(self.left)
        matrix = gradient.float().reshape(groups, len(gradient) // groups, -1)
        matrix = _multiply_rows(_multiply(self.left_inverse, matrix), self.right_inverse)
        return matrix.reshape(gradient.shape)

    def to(self, device: torch.device) -> "Curvature":
        if self.left.device == device:
            return self
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]


def damped_trace(left: Tensor, right: Tensor, damping: float | None, size: int) -> float:
    """Return tr(left ⊗ right + damping * I) over all groups, for a weight of `size` elements."""
    of_left, of_right = (f.diagonal(0, -2, -1).sum((1, 2)).tolist() for f in (left, right))
    return sum(a * b for a, b in zip(of_left, of_right, strict=True)) + (damping or 0) * size


def _in_blocks(matrix: Tensor, factor: Tensor) -> Tensor:
    """Reshape (groups, width, n) to the factor's (groups, blocks, size, n), padding with zeros."""
    _, blocks, size, _ = factor.shape
    if missing := blocks * size - matrix.shape[1]:
        matrix = F.pad(matrix, (0, 0, 0, missing))
    return matrix.unflatten(1, (blocks, size))


def _multiply(factor: Tensor, matrix: Tensor) -> Tensor:
    """Return factor @ matrix, for a block-diagonal factor and a matrix (groups, width, n)."""
    if factor.shape[-1] == 1:
        return factor.flatten(2) * matrix
    return (factor @ _in_blocks(matrix, factor)).flatten(1, 2)[:, : matrix.shape[1]]


def _multiply_rows(matrix: Tensor, factor: Tensor) -> Tensor:
    """Return matrix @ factor, for a matrix (groups, n, width) and a block-diagonal factor.

    Each block reads a strided view, so the matrix is never copied into its transpose.
    """
    _, blocks, size, _ = factor.shape
    width = matrix.shape[2]
    if missing := blocks * size - width:
        matrix = F.pad(matrix, (0, missing))
    product = matrix.unflatten(2, (blocks, size)).transpose(1, 2) @ factor
    return product.transpose(1, 2).flatten(2)[..., :width]
