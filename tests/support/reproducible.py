"""Small jobs under `reproducible=True`, each of which returns all that must be the same."""

import hashlib
import random

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import truestep as ts
from truestep.parallel import tree_sum


def digest(*tables):
    state = hashlib.sha256()
    for table in tables:
        for name, tensor in sorted(table.items()):
            state.update(
                name.encode() + tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
            )
    return state.hexdigest()[:12]


class Pictures(Dataset):
    """Small pictures that are augmented by all three libraries' generators. One has a NaN."""

    def __init__(self, count, bad=None):
        generator = torch.Generator().manual_seed(count)
        self.images = torch.randn(count, 3, 6, 6, generator=generator)
        self.labels = torch.randint(4, (count,), generator=generator)
        if bad is not None:
            self.images[bad] = torch.nan

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] + 0.1 * torch.randn(3, 6, 6) + np.random.normal(0, 0.1)
        return image.flip(-1) if random.random() < 0.5 else image, self.labels[index]


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(8, 8, 1)),
        *(nn.Flatten(), nn.Linear(128, 4)),
    )


def confidence(output, target):
    return output.softmax(1).max(1).values * torch.rand(())  # A bootstrap draws, too.


class Summed(torchmetrics.SumMetric):
    """A sum of floats, which torchmetrics would add up over the ranks by itself."""

    def update(self, output, target):
        super().update(output.float())


class Gathered:
    """A count of samples that adds itself up over the ranks."""

    sync_on_compute = True

    def reset(self):
        self.count = torch.zeros(())

    def update(self, output, target):
        self.count += len(target)

    def compute(self):
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(self.count)
        return self.count


def fp16_cnn():
    network = cnn()
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9)
    loss = nn.CrossEntropyLoss(weight=torch.tensor([0.3, 1.1, 2.7, 0.9]))
    options = {"amp_level": "O1", "amp_dtype": "float16", "ema": True, "clip_grad": True}
    metrics = {"confidence": confidence, "sum": Summed(), "count": Gathered()}
    data = DataLoader(Pictures(66, bad=7), 4, shuffle=True)  # The last step has two batches.
    return (network, loss, optimizer, metrics), options | {"clip_value": 0.5}, data, pictures()


def pictures():
    return DataLoader(Pictures(23), 4)


def half_weights():
    """A network in bf16 with fp32 masters, on a stream, with counts that are Python floats."""
    network = cnn().bfloat16()
    options = {"amp_level": "O2", "amp_dtype": "bfloat16", "activation_checkpointing": ["0", "3"]}
    options |= {"loss_weight": lambda batch: 1 / float(batch[0].sum()) ** 2}
    data, held_out = DataLoader(Stream(Pictures(43)), 4), DataLoader(Stream(Pictures(23)), 4)
    optimizer = torch.optim.AdamW(network.parameters(), 0.01)
    return (network, nn.CrossEntropyLoss(), optimizer, ["acc"]), options, data, held_out


def texts(count):
    generator = torch.Generator().manual_seed(count)
    rows = []
    for index in range(count):
        ids = torch.randint(1, 40, (12,), generator=generator)
        learnt = torch.arange(12) < (0 if index < 4 else 2 + index * 7 % 11)
        rows.append({"input_ids": ids, "labels": ids.where(learnt, -100)})
    return rows


def llama():
    """Unequal token counts, of which the first batch has none."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=40, num_hidden_layers=1, attention_dropout=0.2, **sizes)
    network = LlamaForCausalLM(config)
    arguments = network, ts.CausalLM(), torch.optim.AdamW(network.parameters(), 0.01)
    return (*arguments, ["perplexity"]), {}, DataLoader(texts(47), 4), DataLoader(texts(18), 4)


def gan():
    network = nn.ModuleDict(
        {
            "g": nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)),
            "d": nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 8)), nn.Tanh(), nn.Linear(8, 1)),
        }
    )

    def fake(network, real):
        return network["g"](torch.randn(len(real), 3, device=real.device))

    def discriminator(network, batch):
        fooled = F.softplus(network["d"](fake(network, batch[0]).detach())).mean()
        return {"real": F.softplus(-network["d"](batch[0])).mean(), "fake": fooled}

    def generator(network, batch):
        return F.softplus(-network["d"](fake(network, batch[0]))).mean()

    phases = {
        name: ts.Phase(ts.Objective(compute), torch.optim.Adam(network[name].parameters(), 0.01))
        for name, compute in (("d", discriminator), ("g", generator))
    }
    data = DataLoader(TensorDataset(torch.randn(48, 2)), 4, shuffle=True)
    return (network, phases, None), {}, data, DataLoader(TensorDataset(torch.randn(18, 2)), 4)


class Moody(nn.Module):
    """State in generators, attributes and buffers, and a layer that only some batches reach.

    Its first pass makes some of that state, and an evaluation changes some and draws numbers.
    """

    late_noise = None

    def __init__(self):
        super().__init__()
        self.body, self.rare, self.never = nn.Linear(3, 2), nn.Linear(3, 2), nn.Linear(3, 2)
        self.noise, self.calls, self.centre = torch.Generator().manual_seed(3), 0, torch.zeros(3)
        self.register_buffer("queue", torch.zeros(70_000))
        self.register_buffer("longest", torch.zeros(0), persistent=False)
        self.register_buffer("peak", torch.zeros(()))
        # Adding 0.0 for a rank that has no such gradient would change the sign of this -0.0.
        self.rare.bias.register_hook(lambda grad: torch.cat([-0.0 * grad[:1].abs(), grad[1:]]))

    def forward(self, x):
        if self.late_noise is None:
            self.late_noise = torch.Generator(x.device).manual_seed(4)
        if "table" not in dict(self.named_buffers()):
            self.register_buffer("table", x.new_ones(3), persistent=False)
        self.peak.lerp_(x.max(), 0.1)  # As a quantiser's observer does, also in eval mode.
        noise = torch.rand(3, generator=self.late_noise, device=x.device) + torch.rand(())
        x = x * self.table + self.peak + 0.1 * noise
        if self.training:
            self.calls += 1
            self.centre = 0.9 * self.centre.to(x.device) + 0.1 * x.mean(0)
            self.queue[self.calls] = x.sum()
            self.longest.resize_(self.calls).fill_(float(x.max()))
            x = x + 0.1 * torch.randn(x.shape, generator=self.noise).to(x.device)
        x = x - self.centre.to(x.device) + 0.01 * (self.calls + self.queue[:9].sum())
        x = x + 0.01 * self.longest.sum()
        return self.body(x) + (self.rare(x) if x[0, 0] > 1 else 0)


def own_state():
    """Terms whose counts are read and are out of proportion, and figures that are logged."""

    def compute(network, batch):
        x, y = batch
        errors = (network(x) - y).square().sum(1)
        ts.log("worst", errors.max(), reduce="max")
        ts.log("total", errors.sum(), reduce="sum")
        ts.log("mean", errors.mean())
        mask = (y[:, 0] > 0).float()
        return {"all": errors.mean(), "some": (errors * mask).sum() / mask.sum().clamp(min=1)}

    network = Moody()
    data = TensorDataset(torch.randn(50, 3), torch.randn(50, 2))
    data.tensors[1][13] = torch.inf
    arguments = network, ts.Objective(compute), torch.optim.AdamW(network.parameters(), 0.01)
    held_out = DataLoader(TensorDataset(torch.randn(18, 3), torch.randn(18, 2)), 4)
    return arguments, {}, DataLoader(data, 4, shuffle=True), held_out


def contrastive():
    network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 4))
    network.temperature = nn.Parameter(torch.tensor(0.5))

    def encode(network, batch):
        return tuple(network(batch[0] + 0.1 * torch.randn_like(batch[0])) for _ in range(2))

    def loss(network, first, second):
        scores = first @ second.T * (network.temperature + 0.1 * torch.rand(()))
        ts.log("diagonal", scores.diagonal().sum(), reduce="sum")
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    arguments = network, ts.WholeStep(encode, loss), torch.optim.Adam(network.parameters(), 0.01)
    data = DataLoader(TensorDataset(torch.randn(48, 3)), 4, shuffle=True)
    return arguments, {}, data, DataLoader(TensorDataset(torch.randn(30, 3)), 4)


class Picky(nn.Module):
    """Fails in channels-last, but only on a batch with a marked picture."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 8, 3), nn.Linear(128, 4)

    def forward(self, x):
        features = self.convolution(x)
        return self.head(features.view(len(x), -1) if x.max() > 9 else features.flatten(1))


def fallback():
    network, source = Picky(), Pictures(60)
    source.images[58, 0, 0, 0] = 10
    data = DataLoader(TensorDataset(source.images, source.labels), 4)
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9)
    return (network, nn.CrossEntropyLoss(), optimizer), {"channels_last": True}, data, pictures()


JOBS = [fp16_cnn, half_weights, llama, gan, own_state, contrastive, fallback]


class Rows(ts.Callback):
    def __init__(self):
        self.rows = []

    def on_step_end(self, trainer, result):
        trainer.log("drawn", torch.rand(()))
        trainer.log("items", result.items)
        self.rows.append({k: repr(v) for k, v in result.as_dict().items() if k != "data_seconds"})


def build(job, **more):
    torch.manual_seed(0)
    arguments, options, data, held_out = job()
    fixed = {"reproducible": True, "samples_per_step": 20, "fingerprint_every": 2, "device": "cpu"}
    return ts.create_trainer(*arguments, **(fixed | options | more)), data, held_out


def outcome(job, folder=None, max_steps=None, **more):
    """The hash of the weights and the EMA, the steps' rows, and each epoch's scores."""
    trainer, data, held_out = build(job, **more)
    callbacks = [rows := Rows(), *([ts.Checkpoint(folder / job.__name__)] if folder else [])]
    history = trainer.train(2, data, eval_data=held_out, callbacks=callbacks, max_steps=max_steps)
    average = trainer.ema_state_dict() if trainer.settings["ema"] else {}
    scores = repr([sorted(epoch["eval"].items()) for epoch in history])
    return digest(trainer.network.state_dict(), average), rows.rows, scores


def whole_and_in_part(threads, folder, max_steps):
    """Each job's unbroken run, and the next part of a run that other numbers of ranks began."""
    torch.set_num_threads(threads)
    tree_sum._BUCKET_BYTES = 4096  # The larger of these networks then have several.
    return {job.__name__: (outcome(job), outcome(job, folder, max_steps)) for job in JOBS}


def flip_a_bit(tensor, bit=0):
    tensor.detach().view(-1).view(torch.int32)[5] ^= 1 << bit


class Flip(ts.Callback):
    def on_step_end(self, trainer, result):
        if result.step == 3 and trainer.rank == 1:
            flip_a_bit(trainer.network["g"][0].weight, 8)


def with_a_flipped_bit(folder):
    """The errors of runs in which fingerprints and a save come first after a bit has flipped."""
    errors = []
    for every, saves in ((4, None), (100, 1)):
        trainer, data, _ = build(gan, fingerprint_every=every)
        saving = ts.Checkpoint(folder / str(every), every_steps=saves, every_epochs=None)
        try:
            trainer.train(2, data, callbacks=[Flip(), saving])
        except ts.RankMismatchError as error:
            errors.append(str(error))
    if trainer.rank == 0:  # A script may save on one rank, and must not wait for the others.
        trainer.state_dict()
    return errors


def on_device(device, job=fp16_cnn):
    return outcome(job, device=device)
