"""Latent embedding optimisation (Rusu et al., ICLR 2019), for a batch of tasks at once.

In shapes, T counts the tasks, N a task's classes, K a class's support vectors and D the features.

The inner loops' gradients are written in closed form. One ordinary backward pass through them
then gives the exact second-order outer gradient, and `forward` never calls autograd itself, so
it runs under `no_grad`, `torch.compile` and sharding as any other network does.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SMALLEST_DEVIATION = 1e-10
LARGEST_EXPONENT = 4.0


@dataclass(frozen=True)
class Penalties:
    """The weights of the outer loss's extra terms: the paper's beta, gamma and two lambdas."""

    kl: float
    encoder: float
    l2: float
    orthogonality: float


class Adapted(NamedTuple):
    """LEO's output: three sets of (T, queries, N) logits, and the scalar regularisation penalty."""

    adapted_logits: Tensor
    unadapted_logits: Tensor  # from the first decoding, before any inner step
    centroid_logits: Tensor  # the nearest-centroid baseline, which has no parameters
    penalty: Tensor


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_uniform_(layer.weight)
    return layer


class RelationNet(nn.Module):
    """LEO's relation network: a three-layer MLP on every ordered pair of support codes.

    Its output is averaged over the second code of the pair, and then within each class.
    """

    def __init__(self, latents: int) -> None:
        super().__init__()
        self.first = _linear(2 * latents, 2 * latents)
        self.second = _linear(2 * latents, 2 * latents)
        self.third = _linear(2 * latents, 2 * latents)

    def forward(self, codes: Tensor) -> Tensor:
        """Map (T, N, K, latents) codes to each class's Gaussian parameters (T, N, 1, 2 latents)."""
        # W[a; b] = W[a; 0] + W[0; b], and the last layer commutes with the mean, so only the
        # second layer has to see all (NK)^2 pairs.
        anchors = self.first(F.pad(codes, (0, codes.shape[-1])))
        partners = self.first(F.pad(codes, (codes.shape[-1], 0))).flatten(1, 2)
        pairs = F.relu(anchors[:, :, :, None] + partners[:, None, None])
        return self.third(F.relu(self.second(pairs)).mean((2, 3)))[:, :, None]


class Gaussian(nn.Module):
    """A sampler that splits its input into (m, u) and draws from a Gaussian with the mean m.

    The standard deviation is max(exp(u) - 1 + offset, 1e-10). Unlike the original, u is capped. A
    latent step grows with exp(u), so a large u keeps growing until it overflows. The trainer would
    then skip the update, and the weights that caused the overflow would never shrink.
    """

    def forward(self, moments: Tensor, offset: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """Return a sample, its derivative with respect to u, and its log density up to a constant.

        `moments` is the mean m and u, joined along the last dimension. The standard deviation is
        exp(u) - 1 + `offset`. In eval mode the sample is the mean.
        """
        # In fp16 the floor would be zero, and its logarithm infinite.
        mean, raw = moments.to(torch.promote_types(moments.dtype, torch.float32)).chunk(2, dim=-1)
        noise = torch.randn_like(mean) if self.training else torch.zeros_like(mean)
        growth = raw.clamp_max(LARGEST_EXPONENT).exp()
        deviation = (growth + (offset - 1)).clamp_min(SMALLEST_DEVIATION)
        slope = noise * growth * ((deviation > SMALLEST_DEVIATION) & (raw < LARGEST_EXPONENT))
        return mean + noise * deviation, slope, -deviation.log() - noise.square() / 2


class LEO(nn.Module):
    """The LEO network, which adapts a latent code to each task and decodes it to a classifier."""

    def __init__(
        self,
        features: int,
        penalties: Penalties,
        *,
        latents: int = 64,
        latent_steps: int = 5,
        finetune_steps: int = 5,
        latent_lr: float = 1.0,
        finetune_lr: float = 0.001,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.penalties = penalties
        self.latent_steps = latent_steps
        self.finetune_steps = finetune_steps
        self.dropout = nn.Dropout(dropout)
        self.encoder = _linear(features, latents)
        self.relation = RelationNet(latents)
        self.gaussian = Gaussian()
        self.decoder = _linear(latents, 2 * features)
        self.latent_lr = nn.Parameter(torch.full((latents,), latent_lr))
        self.finetune_lr = nn.Parameter(torch.full((features,), finetune_lr))

    def forward(self, support: Tensor, query: Tensor) -> Adapted:
        """Adapt to `support` (T, N, K, D), then classify `query` (T, queries, D)."""
        support, query = F.normalize(support, dim=-1), F.normalize(query, dim=-1)
        moments = self.relation(self.encoder(self.dropout(support)))
        start, _, log_density = self.gaussian(moments.expand(-1, -1, support.shape[2], -1))

        code = start
        weights, slope = self._decode(code)
        unadapted_logits = _logits(query, weights)
        for _ in range(self.latent_steps):
            gradient = self._support_gradient(support, weights).expand_as(slope)
            by_moments = torch.cat([gradient, gradient * slope], dim=-1)
            code = code - self.latent_lr * (by_moments @ self.decoder.weight)
            weights, slope = self._decode(code)
        for _ in range(self.finetune_steps):
            weights = weights - self.finetune_lr * self._support_gradient(support, weights)

        penalty = (
            self.penalties.kl * (log_density + start.square() / 2).mean()
            + self.penalties.encoder * (start - code.detach()).square().mean()
            + self._weight_penalty()
        )
        logits = _logits(self.dropout(query), weights)
        return Adapted(logits, unadapted_logits, _centroid_logits(support, query), penalty)

    def _decode(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """Decode latent codes to a sample of classifier weights, of shape (T, N, K, D).

        Also returns the weights' derivative with respect to u, the half of the decoder's output
        that sets the standard deviation. See `Gaussian`.
        """
        glorot_deviation = math.sqrt(2 / (self.encoder.in_features + code.shape[1]))
        weights, slope, _ = self.gaussian(self.decoder(code), glorot_deviation)
        return weights, slope

    def _support_gradient(self, support: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient of the summed support cross-entropy by the classifier weights.

        The shape is (T, N, 1, D), since a class's K weight vectors all have the same gradient.
        """
        _, ways, shots, _ = support.shape
        inputs = self.dropout(support).flatten(1, 2)
        probabilities = _logits(inputs, weights).softmax(dim=-1)
        truth = torch.eye(ways, dtype=probabilities.dtype, device=probabilities.device)
        errors = probabilities - truth.repeat_interleave(shots, dim=0)
        return (errors.mT @ inputs)[:, :, None] / shots

    def _weight_penalty(self) -> Tensor:
        """Return the weighted L2 penalty on the linear layers plus the orthogonality penalty."""
        layers = [module for module in self.modules() if isinstance(module, nn.Linear)]
        l2 = torch.stack([layer.weight.square().sum() for layer in layers]).sum() / 2
        directions = F.normalize(self.decoder.weight, dim=0)
        cosines = directions.mT @ directions
        identity = torch.eye(len(cosines), dtype=cosines.dtype, device=cosines.device)
        overlap = (cosines - identity).square().mean()
        return self.penalties.l2 * l2 + self.penalties.orthogonality * overlap


def _logits(inputs: Tensor, weights: Tensor) -> Tensor:
    return inputs @ weights.mean(dim=2).mT


def _centroid_logits(support: Tensor, query: Tensor) -> Tensor:
    """Return nearest-centroid logits: minus half the squared distance to each class's mean.

    A term that is constant for each query is left out.
    """
    return _logits(query, support) - support.mean(dim=2).square().sum(dim=-1)[:, None] / 2


def outer_loss(output: Adapted, target: Tensor) -> Tensor:
    """Return the mean query cross-entropy plus the penalties. `target` is (T, queries)."""
    return F.cross_entropy(output.adapted_logits.flatten(0, 1), target.flatten()) + output.penalty
