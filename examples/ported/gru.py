"""The MindSpore model zoo's GRU translator: a dynamic scale, a clip per tensor, and its loss log.

python examples/ported/gru.py

The comments name the MindSpore calls that each line replaces. The network is a small stand-in
that learns to reverse sentences; the `translate-gru` recipe has the real one.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts

PAD, START, END, VOCABULARY, LENGTH = 1, 2, 3, 12, 5


def create_dataset(count):
    """Return padded sources, the decoder's inputs, and the targets: each source reversed."""
    rows = []
    for length in torch.randint(2, LENGTH, (count,)).tolist():
        words = torch.randint(END + 1, VOCABULARY, (length,)).tolist()
        sentences = [*words, END], [START, *words[::-1]], [*words[::-1], END]
        rows.append([sentence + [PAD] * (LENGTH - len(sentence)) for sentence in sentences])
    return TensorDataset(*torch.tensor(rows).unbind(1))


class Seq2Seq(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.encoder = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(2 * width, VOCABULARY)

    def forward(self, source, previous):
        encoded, last = self.encoder(self.embedding(source))
        decoded, _ = self.decoder(self.embedding(previous), torch.cat(tuple(last), 1)[None])
        context = F.scaled_dot_product_attention(decoded, encoded, encoded)
        return self.head(torch.cat([decoded, context], 2)).mT  # (sentences, vocabulary, length)


class LossCallBack(ts.Callback):
    """Appends a line for each step to loss_<rank>.log.

    Reading the result makes the host wait for the device. `ts.LossMonitor(rank_logs=FOLDER)` writes
    a log for each rank without waiting, and without repeating steps after a resume.
    """

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.start = folder, time.monotonic()

    def on_step_end(self, trainer, result):
        milliseconds = 1000 * (time.monotonic() - self.start)
        with (self.folder / f"loss_{trainer.rank}.log").open("a") as file:
            file.write(
                f"time: {milliseconds:.0f}, epoch: {result.epoch}, step: {result.step}, "
                f"loss: {result.local_loss:.6f}, overflow: {result.skipped}, "
                f"loss_scale: {result.loss_scale:.0f}\n"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--num_epochs", type=int, default=6)
    parser.add_argument("--clip_norm", type=float, default=1.0)
    parser.add_argument("--init_loss_scale_value", type=float, default=1024)
    parser.add_argument("--amp_level", default="O2")
    parser.add_argument("--outputs_dir", type=Path, default=Path("runs/gru"))
    args = parser.parse_args()

    torch.manual_seed(1)
    network, loader = Seq2Seq(), DataLoader(create_dataset(256), 16, shuffle=True)
    trainer = ts.create_trainer(  # GRUTrainOneStepWithLossScaleCell
        network,
        ts.CrossEntropy(ignore_index=PAD),  # GRUWithLossCell, but padding counts for nothing
        ts.optim.MindSporeAdam(network.parameters()),
        {"perplexity"},
        amp_level=args.amp_level,
        amp_dtype="float16",
        loss_scale=ts.DynamicLossScale(  # DynamicLossScaleManager
            args.init_loss_scale_value, growth_factor=2, growth_interval=2000
        ),
        # ClipGradients, which limits each tensor's norm. Here that follows the all-reduce.
        clip_grad=[ts.ClipTensorNorm(args.clip_norm)],
    )
    total_steps = trainer.count_steps(args.num_epochs, loader)
    trainer.set_lr_schedule(ts.schedules.gru(0.03, total_steps, warmup_steps=4))  # dynamic_lr

    callbacks = [ts.TimeMonitor(), LossCallBack(args.outputs_dir)]
    trainer.train(args.num_epochs, loader, callbacks=callbacks)
    scores = trainer.eval(DataLoader(create_dataset(64), 64))
    if trainer.rank == 0:
        print(f"perplexity {scores['perplexity']:.3f}")


if __name__ == "__main__":
    main()
