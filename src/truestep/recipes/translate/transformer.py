"""The Transformer (Vaswani et al., 2017), with Paddle's pre- and post-process commands."""

from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.recipes.translate.dropout import Dropout
from truestep.recipes.translate.search import State
from truestep.recipes.translate.tokens import PAD, START


class Commands(nn.Module):
    """Paddle's pre- or post-processing of a sublayer, given as letters that run left to right.

    `n` is layer norm, `d` is dropout, and `a` adds the residual.
    """

    def __init__(self, letters: str, width: int, dropout: float) -> None:
        super().__init__()
        self.letters = letters
        self.norm = nn.LayerNorm(width) if "n" in letters else nn.Identity()
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        for letter in self.letters:
            if letter == "n":
                x = self.norm(x)
            elif letter == "d":
                x = self.dropout(x)
            elif residual is not None:
                x = x + residual
        return x


class Attention(nn.Module):
    """Multi-head attention. The caller projects the keys and values, so that it can cache them."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )

    def project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of (B, S, W) inputs, each (B, heads, S, W / heads)."""
        return self._split(self.key(x)), self._split(self.value(x))

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        queries = self._split(self.query(x))
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, dropout)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class Layer(nn.Module):
    """A Transformer layer: self-attention, source attention (in a decoder), then feed-forward.

    Each of these sublayers f computes post(f(pre(x)), residual=x).
    """

    def __init__(
        self,
        width: int,
        heads: int,
        feed_forward_width: int,
        commands: tuple[str, str],
        dropouts: tuple[float, float, float],
        *,
        decoder: bool,
    ) -> None:
        super().__init__()
        dropout, attention_dropout, relu_dropout = dropouts
        self.pre, self.post = (
            nn.ModuleList(Commands(letters, width, dropout) for _ in range(3 if decoder else 2))
            for letters in commands
        )
        self.self_attention = Attention(width, heads, attention_dropout)
        if decoder:
            self.source_attention = Attention(width, heads, attention_dropout)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, feed_forward_width),
            nn.ReLU(),
            Dropout(relu_dropout),
            nn.Linear(feed_forward_width, width),
        )

    def forward(
        self, x: Tensor, visible: Tensor, source: State = (), past: State = ()
    ) -> tuple[Tensor, State]:
        """Return the layer's output, and the self-attention keys and values of all positions.

        `visible` is the self-attention mask, and `source` holds the encoder's keys, values and
        mask. `past` is the keys and values that the previous call returned.
        """
        inputs = self.pre[0](x)
        cache = self.self_attention.project(inputs)
        if past:
            cache = torch.cat([past[0], cache[0]], dim=2), torch.cat([past[1], cache[1]], dim=2)
        x = self.post[0](self.self_attention(inputs, *cache, visible), x)
        if source:
            x = self.post[1](self.source_attention(self.pre[1](x), *source), x)
        return self.post[-1](self.feed_forward(self.pre[-1](x)), x), cache


class Transformer(nn.Module):
    """A model from padded (B, S) source and (B, T) previous target ids to (B, T, V) logits.

    `weight_sharing="output"` ties the output layer to the target embedding. `"all"` also ties the
    source embedding, which needs one vocabulary for both languages.
    """

    def __init__(
        self,
        source_size: int,
        target_size: int,
        *,
        layers: int,
        width: int,
        heads: int,
        feed_forward_width: int,
        preprocess: str,
        postprocess: str,
        dropout: float,
        attention_dropout: float,
        relu_dropout: float,
        weight_sharing: Literal["none", "output", "all"],
    ) -> None:
        super().__init__()
        self.width = width
        self.source_embedding = nn.Embedding(source_size, width)
        self.target_embedding = nn.Embedding(target_size, width)
        self.dropout = Dropout(dropout)
        commands, dropouts = (preprocess, postprocess), (dropout, attention_dropout, relu_dropout)
        self.encoder, self.decoder = (
            nn.ModuleList(
                Layer(width, heads, feed_forward_width, commands, dropouts, decoder=decoder)
                for _ in range(layers)
            )
            for decoder in (False, True)
        )
        self.after_encoder = Commands(preprocess, width, dropout)
        self.after_decoder = Commands(preprocess, width, dropout)
        self.output = nn.Linear(width, target_size, bias=False)
        for table in (self.source_embedding, self.target_embedding, self.output):
            nn.init.normal_(table.weight, std=width**-0.5)
        if weight_sharing != "none":
            self.output.weight = self.target_embedding.weight
        if weight_sharing == "all":
            self.source_embedding.weight = self.target_embedding.weight

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        return self._decode(previous, self.start(source))[0]

    def start(self, source: Tensor) -> State:
        """Encode `source`. Return its mask, then its keys and values for each decoder layer."""
        visible = (source != PAD)[:, None, None]
        x = self._embed(self.source_embedding, source, first=0)
        for layer in self.encoder:
            x, _ = layer(x, visible)
        x = self.after_encoder(x)
        attentions = (cast(Layer, layer).source_attention for layer in self.decoder)
        return visible, *(part for each in attentions for part in each.project(x))

    def advance(self, previous: Tensor, state: State) -> tuple[Tensor, State]:
        logits, state = self._decode(previous[:, None], state)
        return logits[:, 0], state

    def _decode(self, previous: Tensor, state: State) -> tuple[Tensor, State]:
        """Decode the (B, T) new tokens `previous`, and return (B, T, V) logits and the new state.

        The state is what `start` returned, followed by each layer's cached target keys and values.
        """
        fixed = 1 + 2 * len(self.decoder)
        source_visible, source, past = state[0], state[1:fixed], state[fixed:]
        done, new = past[0].size(2) if past else 0, previous.size(1)
        visible = previous.new_ones(new, done + new, dtype=torch.bool).tril(done)
        x = self._embed(self.target_embedding, previous, first=done)
        state = state[:fixed]
        for index, layer in enumerate(self.decoder):
            pair = slice(2 * index, 2 * index + 2)
            x, cache = layer(x, visible, (*source[pair], source_visible), past[pair])
            state += cache
        return self.output(self.after_decoder(x)), state

    def _embed(self, embedding: nn.Embedding, tokens: Tensor, first: int) -> Tensor:
        words = embedding(tokens) * self.width**0.5 * (tokens != START)[..., None]
        positions = torch.arange(first, first + tokens.size(1), device=tokens.device)
        return self.dropout(words + position_codes(positions, self.width).to(words.dtype))


def position_codes(positions: Tensor, width: int) -> Tensor:
    """Return (T, width) sinusoidal encodings of the (T,) `positions`: sines, then cosines.

    The wavelengths run from 2 pi to 10,000 x 2 pi.
    """
    rates = torch.logspace(0, -4, width // 2, device=positions.device)
    angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
