"""The networks that are timed. They need only torch, so that a bare GPU machine can run them."""

from torch import Tensor, nn


def mlp() -> nn.Module:
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(nn.Flatten(), *layers)


def cnn() -> nn.Module:
    return nn.Sequential(
        *(*_convolution(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(*_convolution(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 10),
    )


def strided_cnn() -> nn.Module:
    """Four convolutions, for 28 x 28 images."""
    shapes = (1, 16, 3, 2), (16, 32, 3, 2), (32, 32, 3, 1), (32, 64, 3, 2)
    layers = [layer for shape in shapes for layer in (*_convolution(*shape), nn.ReLU(True))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def deep(blocks: int = 30, width: int = 64) -> nn.Module:
    """Many small tensors, which is where work done for each tensor shows."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in [784] + [width] * (blocks - 1):
        layers += [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


class Transformer(nn.Module):
    """An encoder that reads a 28 x 28 image as 28 tokens, one for each row."""

    def __init__(self, width: int = 128, layers: int = 4) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        self.embed = nn.Linear(28, width)
        self.places = nn.Embedding(28, width)
        self.encoder = nn.TransformerEncoder(
            layer, layers, nn.LayerNorm(width), enable_nested_tensor=False
        )
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images.squeeze(1)) + self.places.weight
        return self.head(self.encoder(tokens).mean(1))


class GPT2(nn.Module):
    """GPT-2 124M without dropout, its vocabulary padded to a multiple of 64."""

    WORDS = 50_304

    def __init__(self, layers: int = 12, width: int = 768, context: int = 1024) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(self.WORDS, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_CausalBlock(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.blocks(self.words(tokens) + self.places.weight)
        return nn.functional.linear(self.norm(hidden), self.words.weight)


class SmallLanguageModel(nn.Module):
    """Two of GPT-2's blocks and a head of its own."""

    def __init__(self, words: int, context: int, width: int = 128) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(_CausalBlock(width), _CausalBlock(width), nn.LayerNorm(width))
        self.head = nn.Linear(width, words)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.words(tokens) + self.places.weight))


class _CausalBlock(nn.Module):
    HEAD_WIDTH = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.project(hidden).unflatten(2, (3, -1, self.HEAD_WIDTH)).unbind(2)
        heads = [part.transpose(1, 2) for part in parts]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


def resnet18() -> nn.Module:
    return resnet((2, 2, 2, 2), bottleneck=False, classes=10)


def resnet50() -> nn.Module:
    return resnet((3, 4, 6, 3), bottleneck=True, classes=1000)


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        super().__init__()
        if outputs == width:
            shapes = [(inputs, width, 3, stride), (width, outputs, 3, 1)]
        else:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        layers = [layer for shape in shapes for layer in (*_convolution(*shape), nn.ReLU(True))]
        self.branch = nn.Sequential(*layers[:-1])
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, 1, stride) if reshapes else ())

    def forward(self, features: Tensor) -> Tensor:
        return (self.branch(features) + self.shortcut(features)).relu_()


def resnet(depths: tuple[int, ...], *, bottleneck: bool, classes: int) -> nn.Module:
    layers = [*_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        for block in range(depth):
            layers.append(_Residual(channels, width, outputs, 2 if stage and not block else 1))
            channels = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]
    return nn.Sequential(*layers, *head)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]
