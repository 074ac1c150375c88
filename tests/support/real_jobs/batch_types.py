"""Jobs whose batches are not tensors with a row for each sample."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import default_collate

import truestep as ts
from support.real_jobs.base import LENGTHS, RealJob


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    graph_of_node: torch.Tensor
    y: torch.Tensor


def join_graphs(samples):
    nodes, y = zip(*samples, strict=True)
    owners = torch.arange(len(nodes)).repeat_interleave(torch.tensor(list(map(len, nodes))))
    return Graphs(torch.cat(nodes), owners, torch.stack(y))


def graph_loss(network, batch):
    pooled = torch.zeros(len(batch.y), 1).index_add(0, batch.graph_of_node, network(batch.nodes))
    return F.mse_loss(pooled, batch.y)


def graphs():
    samples = [(torch.randn(nodes, 3), torch.randn(1)) for nodes in LENGTHS]
    return RealJob(nn.Linear(3, 1), samples, graph_loss, ts.Objective(graph_loss), join_graphs)


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class OwnLoss(nn.Linear):
    def forward(self, batch):
        return F.mse_loss(super().forward(batch.x), batch.y)


def as_pair(samples):
    return Pair(*default_collate(samples))


def dataclass_batches():
    samples = [(torch.randn(3), torch.randn(1)) for _ in range(8)]
    return RealJob(OwnLoss(3, 1), samples, lambda network, batch: network(batch), None, as_pair)


class MeanOverTime(nn.Linear):
    def forward(self, packed):
        padded, lengths = pad_packed_sequence(packed)
        return super().forward(padded.sum(0) / lengths[:, None])


def packed(samples):
    sequences, y = zip(*samples, strict=True)
    return pack_sequence(sequences, enforce_sorted=False), torch.stack(y)


def packed_sequences():
    def by_hand(network, batch):
        return F.l1_loss(network(batch[0]), batch[1])

    samples = [(torch.randn(length, 3), torch.randn(1)) for length in LENGTHS]
    return RealJob(MeanOverTime(3, 1), samples, by_hand, F.l1_loss, packed)
