"""Losses that are sums of means and sums, none of which declares its count."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts

LENGTHS = torch.tensor([6, 6, 6, 2, 1, 5, 0, 0, 3, 1, 4])
SPLIT = [3, 3, 2, 3]
"""The first batch has no padding, and the third nothing else."""

PAD = 2


def batch(seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(len(LENGTHS), 6, 3, generator=generator)
    valid = torch.arange(6) < LENGTHS[:, None]
    y = torch.tensor([0, 1, 3, 4])[torch.randint(4, valid.shape, generator=generator)]
    depth = (torch.rand(*valid.shape, 5, generator=generator) + 1) * valid[..., None]
    whole = {"x": x, "y": y.where(valid, PAD), "valid": valid, "depth": depth}
    return {key: value.to(device) for key, value in whole.items()}


def pieces(whole, split=SPLIT):
    return [
        dict(zip(whole, own, strict=True))
        for own in zip(*(v.split(split) for v in whole.values()), strict=True)
    ]


def tags(output, b, **options):
    return F.cross_entropy(output.mT, b["y"], ignore_index=PAD, **options)


def masked(values, mask):
    return (values * mask).sum() / mask.sum()


def in_place(n, o, b):
    loss = tags(o, b)
    loss += 0.1 * o.square().mean()
    loss /= 2
    return loss


def ctc(n, o, b):
    lengths = b["y"].new_full((len(o),), 6), b["valid"].sum(1).clamp(max=2)
    return F.ctc_loss(o.log_softmax(2).transpose(0, 1), b["y"].clamp(min=1), *lengths)


def sample_by_sample(n, o, b):
    sums = [
        F.cross_entropy(a, y, ignore_index=PAD, reduction="sum")
        for a, y in zip(o, b["y"], strict=True)
    ]
    return sum(sums) / b["valid"].sum()


def if_any(n, o, b):
    """The optional part comes first, and is of the same kind as the other."""
    optional = o[b["valid"]].square().mean() if b["valid"].any() else 0
    return 0.1 * optional + o.abs().mean()


def accumulated(n, o, b):
    loss = o.new_zeros(1)
    loss += tags(o, b)
    loss += o.square().mean()
    return loss.squeeze()


def weighed_mask(n, o, b):
    mask = b["valid"].float()
    mask /= mask.mean()
    return (o.square().sum(2) * mask).mean()


def written_through_a_view(n, o, b):
    both = two_terms(o, b)
    both[0].mul_(3)
    return both.sum()


def filled_in(n, o, b):
    """A detector's loss is often put together in this way."""
    losses = torch.zeros(3, device=o.device)
    losses[0] += tags(o, b)
    losses[2] = o[b["valid"]].square().mean()
    losses[0] *= 0.5
    return losses.sum()


def two_terms(o, b):
    return torch.stack([tags(o, b), o.square().mean()])


def unpacked(n, o, b):
    first, second = two_terms(o, b) * 2
    return first + second / 3


def task_by_task(n, o, b):
    """Some batches have no target for some of these tasks."""
    loss = o.abs().mean()
    for tag in (0, 1, 3, 4):
        chosen = b["y"][:, :2] == tag
        if chosen.any():
            loss = loss + (o[:, :2][chosen] - tag).square().mean()
    return loss


def where_any(n, o, b):
    count = b["valid"].sum()
    mean = (o.square() * b["depth"]).sum() / count.clamp(min=1)
    return torch.where(count > 0, mean, 0.0) + o.abs().mean()


COUNTS_THAT_MAY_BE_ZERO = {
    "plus epsilon": lambda count: count + 1e-6,
    "Python's max": lambda count: max(count, 1),
    "max of an item": lambda count: max(count.item(), 1),
    "torch.max": lambda count: torch.max(count, count.new_ones(())),
}

LOSSES = {
    "if any": if_any,
    "an accumulator of shape (1,)": accumulated,
    "a mask over its mean": weighed_mask,
    "written through a view": written_through_a_view,
    "keywords": lambda n, o, b: torch.add(tags(o, b), torch.mean(input=o.square()), alpha=0.5),
    "pad id 2": lambda n, o, b: tags(o, b),
    "class weights": lambda n, o, b: tags(o, b, weight=torch.arange(5, device=o.device) % 3 + 0.5),
    "label smoothing": lambda n, o, b: tags(o, b, label_smoothing=0.2),
    "depth > 0": lambda n, o, b: (o - b["depth"])[b["depth"] > 0].abs().mean(),
    "masked autoencoding": lambda n, o, b: masked(
        (o[..., :3] - b["x"]).square().mean(2), b["valid"].float()
    ),
    "clamped count": lambda n, o, b: (
        (o.square() * b["depth"]).sum() / b["valid"].sum().clamp(min=1)
    ),
    "mean over a mask's mean": lambda n, o, b: (
        (o.square().sum(2) * b["valid"]).mean() / b["valid"].float().mean()
    ),
    "plain divisor": lambda n, o, b: o.square().sum() / len(o),
    "constant divisor": lambda n, o, b: o.square().sum() / 100,
    "divided before the sum": lambda n, o, b: (o.square() / len(o)).sum(),
    "mean times its size": lambda n, o, b: o.square().mean() * len(o),
    "mean over the batch first": lambda n, o, b: o.square().mean(0).mean(),
    "one minus a mean": lambda n, o, b: 1 - masked(o.tanh().sum(2), b["valid"]),
    "mean plus sum": lambda n, o, b: o.abs().mean() + 0.01 * o.square().sum(),
    "tokens plus sum": lambda n, o, b: tags(o, b) - 0.01 * o.square().sum(),
    "tokens plus a penalty on weights": lambda n, o, b: tags(o, b) + 0.1 * n.weight.square().sum(),
    "tokens plus a sum that was divided": lambda n, o, b: tags(o, b) + (o.square() / len(o)).sum(),
    "two heads in proportion": lambda n, o, b: tags(o, b) + 0.4 * tags(o.flip(2), b),
    "two heads out of proportion": lambda n, o, b: (
        tags(o, b) + F.cross_entropy(o[:, 0], b["y"][:, 0])
    ),
    "named terms": lambda n, o, b: {
        "tags": tags(o, b),
        "size": o.square().mean(),
        "sum": o.abs().sum() / 50,
    },
    "stacked heads": lambda n, o, b: torch.stack([tags(o, b), o.square().mean()]).mean(),
    "learnt weight": lambda n, o, b: n.bias[0].exp() * tags(o, b) - n.bias[0],
    "in place": in_place,
    "CTC": ctc,
    "batchmean": lambda n, o, b: F.kl_div(
        o.log_softmax(2), b["depth"].softmax(2), reduction="batchmean"
    ),
    "sample by sample": sample_by_sample,
    "sample by sample, beside tokens": lambda n, o, b: (
        torch.stack([row.square().mean() for row in o]).mean() + tags(o, b)
    ),
    "task by task": task_by_task,
    "a vector of weights": lambda n, o, b: (o.new_tensor([2.0, 0.5]) * two_terms(o, b)).sum(),
    "a dot product": lambda n, o, b: two_terms(o, b) @ o.new_tensor([2.0, 0.5]),
    "learnt weights": lambda n, o, b: (two_terms(o, b) * n.bias[:2].exp() - n.bias[:2]).mean(),
    "filled in": filled_in,
    "unpacked": unpacked,
    "where": where_any,
    "mean over chosen rows first": lambda n, o, b: o[b["valid"]].square().mean(0).sum(),
    "divided by a length first": lambda n, o, b: ((e := o[b["valid"]].square()) / len(e)).sum(),
}


def network(device="cpu"):
    torch.manual_seed(0)
    return nn.Linear(3, 5).to(device)


def computing(loss):
    return lambda network, batch: loss(network, network(batch["x"]), batch)


def total(loss):
    return sum(loss.values()) if isinstance(loss, dict) else loss


def by_hand(name, steps=2):
    """The weights after steps on whole batches, and the loss of each and of a further batch."""
    model, compute, losses = network(), computing(LOSSES[name]), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for seed in range(steps):
        optimizer.zero_grad()
        losses.append(total(compute(model, batch(seed))))
        losses[-1].backward()
        optimizer.step()
    losses.append(total(compute(model, batch(steps))))
    return model.state_dict(), [loss.item() for loss in losses]


def by_trainer(name, steps=2, device="cpu", **options):
    """The same from unequal batches, of which each rank has its share."""
    model = network(device)
    objective, optimizer = (
        ts.Objective(computing(LOSSES[name])),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    trainer = ts.create_trainer(model, objective, optimizer, device=device, **options)
    own = slice(trainer.rank, None, trainer.world_size)
    results = [trainer.step(*pieces(batch(seed))[own]) for seed in range(steps)]
    losses = [result.loss for result in results] + [trainer.eval(pieces(batch(steps)))["loss"]]
    return copy.deepcopy(trainer.full_state_dict()), losses


def on_ranks(strategies):
    return {(name, s): by_trainer(name, strategy=s) for name in LOSSES for s in strategies}


def with_one_batch_each(name):
    """The weights after three steps of one batch on each of two ranks, and the forward passes."""
    model, passes = network(), []
    model.register_forward_hook(lambda *_: passes.append(None))
    objective, optimizer = (
        ts.Objective(computing(LOSSES[name])),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    trainer = ts.create_trainer(model, objective, optimizer, device="cpu")
    for seed in range(3):
        trainer.step(pieces(batch(seed), [4, 7])[trainer.rank])
    return model.state_dict(), len(passes)
