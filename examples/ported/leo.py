"""LEO's custom training step: two clips in a row, and an accuracy that is logged beside the loss.

python examples/ported/leo.py

MindSpore's script needs a `TrainOneStepCell` of its own for that. Here the clips are an option,
and `ts.log` reports the accuracy. The network is a cut-down LEO: the `fewshot` recipe has it whole.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts

WAYS, QUERIES, WIDTH, LATENT = 5, 4, 16, 8


def create_tasks(count):
    """Return 1-shot tasks: support vectors (one for each class), query vectors, query labels."""
    centres = torch.randn(count, WAYS, WIDTH)
    labels = torch.arange(WAYS).repeat(QUERIES)
    support, query = (x + 0.3 * torch.randn_like(x) for x in (centres, centres[:, labels]))
    return TensorDataset(support, query, labels.expand(count, -1))


class Leo(nn.Module):
    """Encodes each class as a code, adapts the codes by gradient descent, and decodes weights."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(WIDTH, LATENT, bias=False)
        self.decoder = nn.Linear(LATENT, WIDTH, bias=False)
        self.inner_lr = nn.Parameter(torch.full((LATENT,), 0.5))

    def classify(self, codes, vectors):
        return self.decoder(codes) @ vectors.mT  # (tasks, classes, vectors)

    @torch.enable_grad()  # The inner loop needs gradients in evaluation too.
    def forward(self, support, query):
        labels = torch.arange(WAYS, device=support.device).expand(len(support), -1)
        codes = first_codes = self.encoder(support)
        for _ in range(3):
            inner_loss = F.cross_entropy(self.classify(codes, support), labels, reduction="sum")
            (gradient,) = torch.autograd.grad(inner_loss, codes, create_graph=self.training)
            codes = codes - self.inner_lr * gradient
        return self.classify(codes, query), (first_codes - codes.detach()).square().mean()


def outer_loss(network, batch):
    """Return the terms of the loss. The trainer adds them up, and logs each under its name."""
    support, query, labels = batch
    logits, encoder_penalty = network(support, query)
    ts.log("accuracy", (logits.argmax(1) == labels).float().mean())
    return {"query": F.cross_entropy(logits, labels), "encoder": 1e-3 * encoder_penalty}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--total_steps", type=int, default=40)
    parser.add_argument("--save_path", type=Path, default=Path("runs/leo"))
    args = parser.parse_args()

    torch.manual_seed(0)
    network = Leo()
    trainer = ts.create_trainer(
        network,
        ts.Objective(outer_loss, count="samples"),  # Each term is a mean over the tasks.
        ts.optim.MindSporeAdam(network.parameters(), lr=0.01),
        # clip_by_value, and then clip_by_global_norm. Both act after the all-reduce.
        clip_grad=[ts.ClipValue(0.1), ts.ClipNorm(0.1)],
    )
    trainer.train(
        None,
        DataLoader(create_tasks(240), 12, shuffle=True),
        max_steps=args.total_steps,
        callbacks=[ts.LossMonitor(10), ts.JsonLinesLog(args.save_path / "metrics.jsonl")],
    )
    scores = trainer.eval(DataLoader(create_tasks(48), 12))
    if trainer.rank == 0:
        print(f"accuracy {scores['accuracy']:.3f}")


if __name__ == "__main__":
    main()
