"""A recipe on 5,000 points of four classes, of which three were spoilt."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts

MISLABELLED, HUGE, NOT_A_NUMBER = 1234, 2345, 3456


class Points(TensorDataset):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(4, (5000,), generator=generator)
        points = torch.randn(5000, 8, generator=generator) + 5 * torch.eye(8)[labels]
        labels[MISLABELLED] = (labels[MISLABELLED] + 1) % 4
        points[HUGE] *= 1000
        points[NOT_A_NUMBER, 3] = torch.nan
        super().__init__(points, labels)

    def sample_name(self, index):
        return f"points/{index}.npy"


class PlantedSettings(ts.Settings):
    batchnorm: bool = False
    "Whether the samples of a batch affect each other."
    dropout: float = 0.1
    "Several ranks draw other masks than one."


class Planted(ts.Recipe):
    """Three bad samples in 5,000."""

    settings_class = PlantedSettings

    def build_network(self, *, pretrained):
        norm = nn.BatchNorm1d(16) if self.settings.batchnorm else nn.Identity()
        dropout = nn.Dropout(self.settings.dropout)
        return nn.Sequential(nn.Linear(8, 16), norm, nn.ReLU(), dropout, nn.Linear(16, 4))

    def build_loss(self):
        return nn.CrossEntropyLoss()

    def build_optimizer(self, network):
        return torch.optim.Adam(network.parameters(), self.settings.lr)

    def train_data(self):
        return DataLoader(Points(), self.settings.batch_size, shuffle=True)
