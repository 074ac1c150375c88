"""The scripts in `examples/ported`, each against a handwritten loop on the same batches.

Each runs as it is, to see that it learns, and in float64 for the comparison. In fp32, rounding now
and then moves a ReLU's input across zero, and the two runs then drift apart. The tolerance allows
for the trainer's fp32 scalars, such as the rate, and for the 1e-6 that PyTorch's clip adds.
"""

import copy
import json
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

from support import ported, ranks

CLOSE = {"rtol": 1e-6, "atol": 1e-6}
NO_AMP = ("--amp_level", "O0")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("script", "scale"), [("mindcv_factory.py", 1024), ("resnext.py", 1024), ("thor.py", 128)]
)
def test_the_classifiers_learn_in_fp16(script, scale):
    trainer, record = ported.run(script)
    assert trainer.settings["amp_dtype"] == "float16" and record.results[0]["loss_scale"] == scale
    assert record.score > 0.9


def momentum_without_decay_on_vectors(network, weight_decay):
    """In these networks, the vectors are exactly the biases and the parameters of norms."""
    parameters = list(network.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim == 1]},
    ]
    return torch.optim.SGD(groups, lr=0, momentum=0.9)


def update(optimizer, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()


def zoo_cross_entropy(logits, labels):
    """0.9 on the label, and 0.1 spread over the seven other classes."""
    targets = torch.where(F.one_hot(labels, 8).bool(), 0.9, 0.1 / 7)
    return -(targets * logits.log_softmax(1)).sum(1).mean()


def mindspore_adam(network):
    """Return a function that makes one update at a rate, and the moments that it keeps."""
    moments = {p: (torch.zeros_like(p), torch.zeros_like(p)) for p in network.parameters()}

    @torch.no_grad()
    def step(number, lr):
        for p, (mean, square) in moments.items():
            mean.lerp_(p.grad, 0.1)
            square.lerp_(p.grad.square(), 0.001)
            p -= lr * math.sqrt(1 - 0.999**number) / (1 - 0.9**number) * mean / (square**0.5 + 1e-8)
        network.zero_grad()

    return step


def losses(record):
    return [result["loss"] for result in record.results]


def test_mindcv_factory(float64):
    trainer, record = ported.run("mindcv_factory.py", "--epoch_size", 2, *NO_AMP)
    network, average = record.first, copy.deepcopy(record.first.state_dict())
    optimizer = momentum_without_decay_on_vectors(network, 1e-4)
    rates = [0.1 * i / 4 for i in range(4)]
    rates += [1e-6 + (0.1 - 1e-6) * (1 + math.cos(math.pi * i / 4)) / 2 for i in range(4)]
    norms = []
    for number, (lr, (first, second)) in enumerate(zip(rates, record.batches, strict=True), 1):
        for images, labels in (first, second):
            (F.cross_entropy(network(images), labels, label_smoothing=0.1) / 2).backward()
        norms.append(clip_grad_norm_(network.parameters(), 1.0))
        update(optimizer, lr)
        decay = 0.9999 * (1 - math.exp(-number / 2000))
        for name, parameter in network.named_parameters():
            average[name].lerp_(parameter.detach(), 1 - decay)

    assert max(norms) > 1.5
    assert_close(trainer.network.state_dict(), network.state_dict(), **CLOSE)
    ema = trainer.ema_state_dict()
    for name, _ in network.named_parameters():
        assert_close(ema[name], average[name], **CLOSE)


def test_resnext(float64):
    trainer, record = ported.run("resnext.py", "--max_epoch", 2, *NO_AMP)
    network = record.first
    optimizer = momentum_without_decay_on_vectors(network, 1e-4)
    rates = [0.05 * (i + 1) / 4 for i in range(4)] + [0.05 * (1 + math.cos(math.pi / 2)) / 2] * 4
    expected_losses, unscaled = [], []
    for lr, ((images, labels),) in zip(rates, record.batches, strict=True):
        logits = network(images)
        logits.retain_grad()
        loss = zoo_cross_entropy(logits, labels)
        loss.backward()
        update(optimizer, lr)
        expected_losses.append(loss.item())
        unscaled.append(logits.grad.abs().sum())

    assert losses(record) == pytest.approx(expected_losses, rel=1e-5)
    assert_close(record.output_gradients, [1024 * each for each in unscaled], **CLOSE)
    assert_close(trainer.network.state_dict(), network.state_dict(), **CLOSE)
    assert trainer.settings["loss_scale"] == 1024, "a dynamic scale is a policy, not a number"


def test_thor(float64):
    trainer, record = ported.run("thor.py", "--epoch_size", 1, "--frequency", 3, *NO_AMP)
    network = record.first
    optimizer = torch.optim.SGD(network.parameters(), lr=0, momentum=0.9, weight_decay=5e-4)
    conv, dense = network[0], network[-1]
    for number, ((images, labels),) in enumerate(record.batches):
        maps = conv(images)
        features = network[1:-1](maps)
        logits = dense(features)
        maps.retain_grad(), logits.retain_grad()
        zoo_cross_entropy(logits, labels).backward()
        epoch = (number + 1) / 8
        if number % 3 == 0:
            # For each layer: its inputs and its output's gradients, with a row for each use.
            rows = {
                conv: (F.unfold(images, 3).mT.flatten(0, 1), maps.grad.movedim(1, 3).flatten(0, 2)),
                dense: (features.detach(), logits.grad),
            }
            inverses = {}
            for layer, (inputs, gradients) in rows.items():
                uses = len(inputs) / 32
                damping = math.sqrt(0.03 * 0.87 ** (epoch / 10) / uses)
                left, right = (
                    (x.T @ x / len(x) + damping * torch.eye(x.shape[1])).inverse()
                    for x in (32 * gradients, inputs)
                )
                inverses[layer] = left / uses, right
        for layer, (left, right) in inverses.items():
            gradient = layer.weight.grad
            gradient.copy_((left @ gradient.flatten(1) @ right).view_as(gradient))
        update(optimizer, 0.045 * (1 - epoch / 70) ** 6)

    # THOR keeps its factors in fp32, and their inverses magnify that rounding.
    assert_close(trainer.network.state_dict(), network.state_dict(), rtol=1e-4, atol=2e-5)


def test_leo(float64, tmp_path):
    trainer, record = ported.run("leo.py")
    network, expected, excesses = record.first, [], []
    step = mindspore_adam(network)
    for number, ((support, query, labels),) in enumerate(record.batches, 1):
        logits, penalty = network(support, query)
        terms = {"query": F.cross_entropy(logits, labels), "encoder": 1e-3 * penalty}
        sum(terms.values()).backward()
        largest = max(p.grad.abs().max() for p in network.parameters())
        clip_grad_value_(network.parameters(), 0.1)
        norm = clip_grad_norm_(network.parameters(), 0.1)
        excesses.append(min(largest, norm) / 0.1)
        step(number, 0.01)
        terms["accuracy"] = (logits.argmax(1) == labels).sum() / labels.numel()
        expected.append(pytest.approx({k: v.item() for k, v in terms.items()}, rel=1e-5))

    assert max(excesses) > 1.2, "some step must need both clips"
    rows = map(json.loads, (tmp_path / "runs/leo/metrics.jsonl").read_text().splitlines())
    assert [row["terms"] for row in rows if row["event"] == "step"] == expected
    assert_close(trainer.network.state_dict(), network.state_dict(), **CLOSE)
    assert len(expected) == 40 and record.score > 0.9


def read_loss_log(folder):
    lines = (folder / "loss_0.log").read_text().splitlines()
    return [dict(re.findall(r"(\w+): ([^,]+)", line)) for line in lines]


def test_gru(float64, tmp_path):
    _, record = ported.run("gru.py", "--num_epochs", 1, "--clip_norm", 0.1, *NO_AMP)
    network, expected, norms = record.first, [], []
    step = mindspore_adam(network)
    rates = [1 / 3 + 2 / 3 * i / 4 for i in range(4)]
    rates += [
        (16 - i) / 12 * (1 + math.cos(0.94 * math.pi * i / 12)) / 2 + 1e-5 for i in range(4, 16)
    ]
    for number, (rate, (batch,)) in enumerate(zip(rates, record.batches, strict=True), 1):
        loss = F.cross_entropy(network(*batch[:2]), batch[2], ignore_index=1)
        loss.backward()
        norms += [clip_grad_norm_(p, 0.1) for p in network.parameters()]
        step(number, 0.03 * rate)
        expected.append(loss.item())

    assert min(norms) < 0.1 < max(norms)
    log = read_loss_log(tmp_path / "runs/gru")
    assert [float(line["loss"]) for line in log] == pytest.approx(expected, rel=2e-5)
    assert [(line["epoch"], line["step"]) for line in log] == [("1", str(n)) for n in range(1, 17)]


def test_the_gru_logs_its_overflows(tmp_path):
    """The first scale is too large for fp16. A step overflowed if it left the weights unchanged."""
    _, record = ported.run("gru.py", "--init_loss_scale_value", 2**24, "--outputs_dir", "half")
    before, scale = record.first.head.weight, 2**24
    for line, weights in zip(read_loss_log(tmp_path / "half"), record.weights, strict=True):
        overflowed = weights["head.weight"].equal(before)
        assert (line["overflow"], line["loss_scale"]) == (str(overflowed), str(scale))
        before, scale = weights["head.weight"], scale // 2 if overflowed else scale
    assert scale < 2**24 and record.score < 2


def test_paddle_fleet():
    runs = [(torch.float64, []), (torch.float32, ["--no-fuse", "--nccl_comm_num", 3, "--fp16"])]
    first, second = ranks.run(2, ported.run_on_rank, "paddle_fleet.py", *runs)
    records = first[0][0], second[0][0]
    networks = [record.first for record in records]
    optimizers = [torch.optim.SGD(n.parameters(), 0, 0.9, weight_decay=1e-4) for n in networks]
    for index in range(32):
        for network, optimizer, record in zip(networks, optimizers, records, strict=True):
            ((images, labels),) = record.batches[index]
            F.cross_entropy(network(images), labels).backward()
            update(optimizer, 0.2 if index < 24 else 0.02)
        if index + 1 in (1, *range(2, 33, 3)):
            for a, b in zip(*(network.state_dict().values() for network in networks), strict=True):
                b.copy_(a.copy_((a + b) / 2))
        for network, record in zip(networks, records, strict=True):
            assert_close(record.weights[index], network.state_dict(), **CLOSE)

    # Twelve averages. Fused, each has one all-reduce for the 600 weights.
    (fused_run, fused), (unfused_run, unfused) = first
    assert sum(elements == 600 for _, elements in fused) == 12
    assert len({group for group, elements in fused if elements in (600, 32)}) == 2
    # Unfused, the convolution's 432 weights and the dense layer's 128 travel separately.
    assert not any(elements == 600 for _, elements in unfused)
    assert len({group for group, elements in unfused if elements in (432, 128)}) == 3
    assert fused_run.score > 0.9 and unfused_run.score > 0.9
