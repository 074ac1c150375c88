"""LEO's closed-form, vectorised inner loops against autograd on one task at a time."""

import math

import pytest
import torch
from torch.distributions import Normal
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from truestep.recipes.fewshot.leo import LEO, Adapted, Penalties, outer_loss
from truestep.recipes.fewshot.tasks import TaskAccuracy, Tasks

PENALTIES = Penalties(kl=0.3, encoder=0.7, l2=0.01, orthogonality=0.2)
DROPOUT = 0.25


class Draws(TorchFunctionMode):
    """Records a forward pass's dropout masks and Gaussian noise, to replay them for each task."""

    def __init__(self):
        super().__init__()
        self.masks, self.noise = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is F.dropout:
            self.masks.append((result != 0).double() / (1 - DROPOUT))
        elif func is torch.randn_like:
            self.noise.append(result)
        return result


def one_task(leo, support, query, labels, mask, noise, second_order=True):
    """The outer loss as the paper writes it, with every pair spelt out."""
    ways, shots, width = support.shape
    support, query = (x / x.norm(dim=-1, keepdim=True) for x in (support, query))
    own_labels = torch.arange(ways).repeat_interleave(shots)

    def moments(both, offset):
        mean, raw = both.chunk(2, dim=-1)
        return mean, (raw.clamp(max=4).exp() - 1 + offset).clamp(min=1e-10)

    def decode(z):
        mean, deviation = moments(z @ leo.decoder.weight.T, math.sqrt(2 / (width + ways)))
        return mean + deviation * noise()

    def classify(x, w):
        return torch.einsum("id,nkd->ink", (x * mask()).reshape(-1, width), w).mean(-1)

    def descend(value, rate, w):
        loss = F.cross_entropy(classify(support, w), own_labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, value, create_graph=second_order, retain_graph=True)
        return value - rate * gradient

    codes = leo.encoder(support * mask()).flatten(0, 1)
    pairs = torch.stack([torch.stack([torch.cat([a, b]) for b in codes]) for a in codes])
    net = leo.relation
    related = net.third(net.second(net.first(pairs).relu()).relu()).mean(1)
    mean, deviation = moments(related.view(ways, shots, -1).mean(1, keepdim=True), 0)
    z = start = mean + deviation * noise() + torch.zeros(ways, shots, 1)
    kl = (Normal(mean, deviation).log_prob(start) - Normal(0.0, 1.0).log_prob(start)).mean()

    w = decode(z)
    for _ in range(leo.latent_steps):
        z = descend(z, leo.latent_lr, w)
        w = decode(z)
    for _ in range(leo.finetune_steps):
        w = descend(w, leo.finetune_lr, w)

    logits = classify(query, w)
    columns = leo.decoder.weight.T
    cosines = F.cosine_similarity(columns[:, None], columns[None], dim=-1)
    squares = sum(p.square().sum() for name, p in leo.named_parameters() if "_lr" not in name)
    loss = (
        F.cross_entropy(logits, labels)
        + PENALTIES.kl * kl
        + PENALTIES.encoder * F.mse_loss(start, z.detach())
        + PENALTIES.l2 * squares / 2
        + PENALTIES.orthogonality * F.mse_loss(cosines, torch.eye(len(cosines)).double())
    )
    return loss, logits


def make(shots, **steps):
    torch.manual_seed(shots)
    leo = LEO(10, PENALTIES, latents=6, finetune_lr=0.3, dropout=DROPOUT, **steps).double()
    support, query = torch.randn(3, 4, shots, 10).double(), torch.randn(3, 8, 10).double()
    return leo, support, query, torch.randint(4, (3, 8))


def gradients(loss, leo):
    found = torch.autograd.grad(loss, list(leo.parameters()), materialize_grads=True)
    return dict(zip(dict(leo.named_parameters()), found, strict=True))


def looped_loss(leo, support, query, labels, draws, **options):
    losses = []
    for task in range(len(support)):
        masks, noise = (iter([x[task] for x in own]) for own in (draws.masks, draws.noise))
        given = support[task], query[task], labels[task], masks.__next__, noise.__next__
        losses.append(one_task(leo, *given, **options)[0])
        assert next(masks, None) is None and next(noise, None) is None
    return torch.stack(losses).mean()


@pytest.mark.parametrize("shots", [1, 3])
@pytest.mark.parametrize("latent_steps, finetune_steps", [(5, 5), (2, 0), (0, 2), (0, 0)])
def test_loss_and_gradients_match_a_loop_over_tasks(shots, latent_steps, finetune_steps):
    leo, support, query, labels = make(
        shots, latent_steps=latent_steps, finetune_steps=finetune_steps
    )
    with Draws() as draws:
        loss = outer_loss(leo(support, query), labels)
    expected = looped_loss(leo, support, query, labels, draws)
    # The reference's log density divides by deviations as small as 1e-10, which costs it digits.
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(gradients(loss, leo), gradients(expected, leo), rtol=1e-5, atol=1e-7)


def test_gradients_are_not_the_first_order_ones():
    leo, support, query, labels = make(2)
    with Draws() as draws:
        ours = gradients(outer_loss(leo(support, query), labels), leo)["decoder.weight"]
    first_order = looped_loss(leo, support, query, labels, draws, second_order=False)
    assert (ours - gradients(first_order, leo)["decoder.weight"]).norm() > 0.1 * ours.norm()


def test_evaluation_adapts_with_means_and_without_autograd():
    leo, support, query, labels = make(2)
    with torch.inference_mode():
        output = leo.eval()(support, query)
    _, adapted = one_task(leo, support[1], query[1], labels[1], lambda: 1, lambda: 0)
    leo.latent_steps = leo.finetune_steps = 0
    _, unadapted = one_task(leo, support[1], query[1], labels[1], lambda: 1, lambda: 0)
    torch.testing.assert_close(output.adapted_logits[1], adapted)
    torch.testing.assert_close(output.unadapted_logits[1], unadapted)


@pytest.mark.parametrize("loop", ["latent_steps", "finetune_steps"])
def test_each_inner_step_lowers_the_loss_on_the_support_set(loop):
    leo, support, _, _ = make(3, latent_steps=0, finetune_steps=0)
    labels, losses = torch.arange(4).repeat_interleave(3).expand(3, -1), []
    for steps in range(6):
        setattr(leo.eval(), loop, steps)
        logits = leo(support, support.flatten(1, 2)).adapted_logits
        losses.append(F.cross_entropy(logits.mT, labels, reduction="none").mean(1))
    assert (torch.stack(losses).diff(dim=0) < -1e-3).all()


def test_the_baseline_picks_the_nearest_centroid():
    leo, support, query, _ = make(3)
    distances = torch.cdist(F.normalize(query, dim=-1), F.normalize(support, dim=-1).mean(2))
    assert torch.equal(leo(support, query).centroid_logits.argsort(), (-distances).argsort())


def test_a_task_has_distinct_classes_and_no_example_twice():
    torch.manual_seed(0)
    classes = [torch.tensor([[c, e] for e in range(5 + c)]) for c in range(6)]
    tasks = Tasks(classes, 30, ways=4, shots=2, queries=3)
    seen = set()
    for index in range(len(tasks)):
        support, query, labels = tasks[index]
        examples = set(map(tuple, torch.cat([support.flatten(0, 1), query]).tolist()))
        assert len(examples) == 20 and len({c for c, _ in examples}) == 4
        assert torch.equal(support[labels, 1, 0], query[:, 0])
        seen |= examples
    assert len(seen) == sum(map(len, classes))


def test_the_interval_is_over_tasks():
    target = torch.zeros(4, 2, dtype=torch.long)
    guesses = F.one_hot(torch.tensor([[0, 0], [0, 1], [0, 0], [0, 1]])).float()
    metric = TaskAccuracy()
    for part in (slice(0, 1), slice(1, 4)):
        right = F.one_hot(target[part], 2).float()
        metric.update(Adapted(guesses[part], 1 - right, right, torch.zeros(())), target[part])
    scores = metric.compute()
    assert [scores[name] for name in TaskAccuracy.NAMES] == [0.75, 0, 1]
    assert scores["accuracy_ci95"] == pytest.approx(1.96 * math.sqrt(0.25 / 3) / 2)
