"""Train two encoders with CLIP's loss, on steps of 128 pairs with the memory of 32.

python examples/contrastive.py
torchrun --standalone --nproc-per-node 2 examples/contrastive.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts


class TwoEncoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(size, 64), nn.ReLU(), nn.Dropout(0.05), nn.Linear(64, 16))
            for size in (20, 30)
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def encode(network, batch):
    return F.normalize(network.first(batch[0])), F.normalize(network.second(batch[1]))


def clip_loss(network, first, second):
    """Return CLIP's loss over the embeddings of a whole step, so each pair has 127 negatives."""
    logits = first @ second.T * network.log_scale.exp()
    matches = torch.arange(len(logits), device=logits.device)
    ts.log("matched", (logits.argmax(1) == matches).float().mean())
    return (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2


def main():
    torch.manual_seed(0)
    # Two noisy views of the same hidden causes.
    causes = torch.randn(1280, 8)
    views = [causes @ torch.randn(8, n) + 0.1 * torch.randn(1280, n) for n in (20, 30)]
    train = DataLoader(TensorDataset(*(view[:1024] for view in views)), 32, shuffle=True)
    test = DataLoader(TensorDataset(*(view[1024:] for view in views)), 32)

    network = TwoEncoders()
    trainer = ts.create_trainer(
        network,
        ts.WholeStep(encode, clip_loss),
        torch.optim.AdamW(network.parameters(), 0.01),
        gradient_accumulation_steps=4,
    )
    trainer.train(5, train, callbacks=[ts.ProgressBar()])
    first, second = trainer.predict_all(test, encode)
    found = (first @ second.T).argmax(1) == torch.arange(len(first))
    if trainer.rank == 0:
        print(f"recall at one {found.float().mean():.3f}")


if __name__ == "__main__":
    main()
