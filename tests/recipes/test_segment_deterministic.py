"""`segment` under `deterministic=True`, where CUDA refuses some of PyTorch's usual kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import truestep as ts
from support.readers import started
from support.shapes import write_scenes
from truestep.devices import HOST
from truestep.recipes.segment.pspnet import BINS, GridPooling

KEYS = ("model=test_resnet", "head_width=8", "image_size=48", "pretrained=false", "batch_size=2")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    data = write_scenes(folder / "data")
    return started("segment", data, folder / "files", *KEYS)


def trainer_of(recipe, device, **options):
    torch.manual_seed(0)
    network = recipe.build_network(pretrained=False)
    optimizer = recipe.build_optimizer(network)
    return ts.create_trainer(network, recipe.build_loss(), optimizer, device=device, **options)


@pytest.mark.cuda
def test_cuda_would_refuse_the_usual_kernels():
    maps = torch.ones(1, 1, 4, 4, device="cuda", requires_grad=True)
    with HOST.deterministic(), pytest.raises(RuntimeError, match="does not have a deterministic"):
        nn.AdaptiveAvgPool2d(3)(maps).sum().backward()


@pytest.mark.cuda
def test_two_runs_on_a_gpu_have_the_same_bits(recipe):
    batch = next(iter(recipe.train_data()))
    trainers = [trainer_of(recipe, "cuda", deterministic=True) for _ in range(2)]
    for trainer in trainers:
        trainer.train(1, [batch] * 3)
    torch.testing.assert_close(*(trainer.full_state_dict() for trainer in trainers), rtol=0, atol=0)


def with_gradient(function, tensor):
    output = function(tensor := tensor.clone().requires_grad_())
    weights = torch.arange(1.0, output.numel() + 1).view(output.shape)
    return output, torch.autograd.grad((output * weights).sum(), tensor)


@pytest.mark.parametrize("size", [(12, 12), (7, 11), (2, 5), (1, 1)])
@pytest.mark.parametrize("bins", BINS)
def test_the_pooling_is_pytorchs(bins, size):
    maps = torch.randn(2, 3, *size, dtype=torch.float64)
    with HOST.deterministic():
        ours = with_gradient(GridPooling(bins), maps)
    torch.testing.assert_close(ours, with_gradient(nn.AdaptiveAvgPool2d(bins), maps))


@pytest.mark.parametrize("soft", [False, True])
def test_the_loss_of_pixels_is_pytorchs(soft):
    logits, weight = torch.randn(2, 3, 4, 5, dtype=torch.float64), torch.tensor([1.0, 2, 4])
    target = torch.randint(3, (2, 4, 5))
    target[0, 0] = -100
    target = torch.randn_like(logits).softmax(1) if soft else target
    with HOST.deterministic():
        ours = with_gradient(lambda x: ts.CrossEntropy(0.1, weight=weight)(x, target), logits)
    options = {"weight": weight.double(), "label_smoothing": 0.1}
    expected = with_gradient(lambda x: F.cross_entropy(x, target, **options), logits)
    torch.testing.assert_close(ours, expected)
