import json
from pathlib import Path

import pytest
import torch
from torch import nn

from truestep.errors import InputError
from truestep.losses import CrossEntropy

REFERENCE = json.loads((Path(__file__).parent / "reference" / "losses.json").read_text())


@pytest.mark.parametrize("case", REFERENCE["cases"])
def test_matches_mindspore(case):
    logits = torch.tensor(REFERENCE["logits"], requires_grad=True)
    loss = CrossEntropy(
        case["smoothing"],
        smooth_over={"uniform": "all", "zoo": "others"}[case["type"]],
        weight=REFERENCE["class_weight"] if case["weighted"] else None,
        aux_factor=case["aux_factor"],
    )
    output = (logits, torch.tensor(REFERENCE["aux_logits"]))
    value = loss(output, torch.tensor(REFERENCE[case["target"]]))
    value.backward()
    assert value.item() == pytest.approx(case["loss"], abs=case["tolerance"])
    expected = torch.tensor(case["grad_logits"])
    torch.testing.assert_close(logits.grad, expected, atol=case["tolerance"], rtol=0)


@pytest.fixture(params=["labels", "soft labels"])
def pixels(request):
    torch.manual_seed(0)
    logits = torch.randn(4, 3, 5, 6)
    if request.param == "soft labels":
        return logits, torch.randn(4, 3, 5, 6).softmax(1)
    labels = torch.randint(3, (4, 5, 6), dtype=torch.uint8)
    labels[0] = labels[1, :3] = 255
    return logits, labels


@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 2.0, 1.0])])
def test_single_images_weighted_by_loss_weight_give_pytorchs_loss_of_the_batch(pixels, weight):
    logits, target = pixels
    ours = CrossEntropy(0.1, weight=weight, ignore_index=255)
    parts = list(zip(logits.split(1), target.split(1), strict=True))
    total = sum(ours(x, y) * ours.loss_weight(y) for x, y in parts)
    total /= sum(ours.loss_weight(y) for _, y in parts)

    soft = target.is_floating_point()
    theirs = nn.CrossEntropyLoss(weight, ignore_index=-100 if soft else 255, label_smoothing=0.1)
    expected = theirs(logits, target if soft else target.long())
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(ours(logits, target), expected)


def test_half_logits_do_not_overflow_the_sum():
    logits = torch.zeros(1, 4, 256, 256, dtype=torch.float16)
    value = CrossEntropy()(logits, torch.zeros(1, 256, 256, dtype=torch.long))
    assert value.item() == pytest.approx(torch.tensor(4.0).log().item(), rel=1e-4)


def test_reads_no_values():
    logits = torch.empty(4, 3, device="meta")
    target = torch.empty(4, dtype=torch.long, device="meta")
    loss = CrossEntropy(weight=[1, 2, 3], aux_factor=0.4)
    assert loss((logits, logits, None), target).is_meta


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 10}, "label_smoothing .* 10"),
        ({"smooth_over": "zoo"}, "'all', 'others', got 'zoo'"),
        ({"weight": [1, -1]}, "0 or more"),
        ({"weight": [1, 1, 1]}, "3 entries, but the logits have 2 classes"),
        ({"label_smoothing": 0.6, "smooth_over": "others"}, "at most 0.5"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        CrossEntropy(**options)(torch.zeros(1, 2), torch.tensor([0]))
