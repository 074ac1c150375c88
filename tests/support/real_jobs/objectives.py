"""Jobs whose loss has a teacher, couples samples, has several terms or a late count."""

import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support.real_jobs.base import RealJob, token_samples


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(3, 2)
        self.teacher = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
        self.teacher.eval().requires_grad_(False).is_teacher = True

    def forward(self, x):
        return F.mse_loss(self.student(x), self.teacher(x))


def distillation():
    return RealJob(Distilled(), list(torch.randn(8, 3)), lambda network, x: network(x))


class TwoTowers(nn.Module):
    def __init__(self, between=nn.Tanh):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(3, 6), between(), nn.Linear(6, 4))
        self.right = nn.Linear(5, 4)
        self.sharpness = nn.Parameter(torch.tensor(1.0))


def encode_pair(network, batch):
    return network.left(batch[0]), network.right(batch[1])


def info_nce(network, left, right):
    logits = F.normalize(left) @ F.normalize(right).T * network.sharpness.exp()
    return F.cross_entropy(logits, torch.arange(len(logits)))


def contrastive_loss(network, batch):
    return info_nce(network, *encode_pair(network, batch))


def contrastive():
    samples = [(torch.randn(3), torch.randn(5)) for _ in range(8)]
    return RealJob(TwoTowers(), samples, contrastive_loss, ts.WholeStep(encode_pair, info_nce))


def two_terms(network, batch):
    x, tags, y = batch
    output = network(x)
    return {"tags": F.cross_entropy(output.mT, tags), "y": F.mse_loss(output.mean((1, 2)), y)}


def terms_with_their_own_counts(count):
    tags = [sample["labels"].clamp(max=3) for sample in token_samples()]
    samples = [(torch.randn(9, 3), own, torch.randn(())) for own in tags]
    objective = ts.Objective(two_terms, count=count)
    return RealJob(nn.Linear(3, 4), samples, lambda *a: sum(two_terms(*a).values()), objective)


def masked(network, x):
    chosen = x[..., 0] > 0.5
    errors = (network(x) - x).square().sum(2)
    return ts.Loss((errors * chosen).sum() / chosen.sum(), chosen.sum())


def late_count():
    samples = list(torch.randn(8, 6, 3))
    samples[7][:, 0] = 0  # Alone in its batch, it has a count of 0 and a mean of NaN.
    return RealJob(nn.Linear(3, 3), samples, lambda *a: masked(*a).value, ts.Objective(masked))


def tags_in(batch):
    return (batch[1] != -100).sum()
