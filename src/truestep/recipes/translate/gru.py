"""A GRU encoder and decoder with additive attention (Bahdanau et al., 2015)."""

import torch
from torch import Tensor, nn

from truestep.recipes.translate.dropout import Dropout
from truestep.recipes.translate.search import State
from truestep.recipes.translate.tokens import PAD


class Encoder(nn.Module):
    """A bidirectional GRU whose outputs do not depend on the padding.

    Packed sequences would need the lengths on the host. Instead, the backward GRU reads each
    sentence with only its real tokens reversed, so that the padding comes last in both directions.
    """

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.rightward = nn.GRU(input_width, width, batch_first=True)
        self.leftward = nn.GRU(input_width, width, batch_first=True)

    def forward(self, words: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Encode (B, S, E) embeddings to (B, S, 2 width) outputs and (B, 2 width) final states."""
        rows = torch.arange(len(words), device=words.device)
        positions = torch.arange(words.size(1), device=words.device)
        mirror = rows[:, None], (lengths[:, None] - 1 - positions) % words.size(1)
        rightward, leftward = self.rightward(words)[0], self.leftward(words[mirror])[0][mirror]
        final = torch.cat([rightward[rows, lengths - 1], leftward[:, 0]], dim=-1)
        return torch.cat([rightward, leftward], dim=-1), final


class Attention(nn.Module):
    """Additive attention: encoder outputs h, weighted by softmax(v . tanh(U [query; h] + b))."""

    def __init__(self, query_width: int, output_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, width, bias=False)
        self.key = nn.Linear(output_width, width)
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, query: Tensor, keys: Tensor, outputs: Tensor, padding: Tensor) -> Tensor:
        """Return the (B, output_width) weighted mean of `outputs`, ignoring the `padding` mask.

        `keys` is `self.key(outputs)`, which the caller computes once for all decoding steps.
        """
        scores = self.score(torch.tanh(self.query(query)[:, None] + keys)).squeeze(-1)
        weights = scores.masked_fill(padding, -torch.inf).softmax(-1)
        return (weights[:, None] @ outputs).squeeze(1)


class AttentionGRU(nn.Module):
    """A GRU model from padded (B, S) source and (B, T) previous target ids to (B, T, V) logits.

    In training, the decoder reads a sentence's true previous tokens with probability
    `teacher_forcing`, and otherwise its predicted tokens. With `tie_output`, the features are
    projected to the embedding's width and layer-normalised, and the output layer shares the target
    embedding's weight. A tanh in place of the layer norm would keep the first logits so small that
    learning starts far more slowly.
    """

    def __init__(
        self,
        source_size: int,
        target_size: int,
        *,
        embedding_width: int,
        encoder_width: int,
        width: int,
        dropout: float,
        teacher_forcing: float,
        tie_output: bool,
    ) -> None:
        super().__init__()
        self.teacher_forcing = teacher_forcing
        self.source_embedding = nn.Embedding(source_size, embedding_width)
        self.target_embedding = nn.Embedding(target_size, embedding_width)
        self.embedding_scale = embedding_width**0.5
        for embedding in (self.source_embedding, self.target_embedding):
            nn.init.normal_(embedding.weight, std=0.5 / self.embedding_scale)
        self.dropout = Dropout(dropout)
        self.encoder = Encoder(embedding_width, encoder_width)
        self.bridge = nn.Linear(2 * encoder_width, width)
        self.attention = Attention(embedding_width + width, 2 * encoder_width, width)
        self.decoder = nn.GRUCell(embedding_width + 2 * encoder_width, width)
        features = embedding_width + width + 2 * encoder_width
        self.readout: nn.Module = nn.Identity()
        self.output = nn.Linear(embedding_width if tie_output else features, target_size)
        if tie_output:
            self.readout = nn.Sequential(
                nn.Linear(features, embedding_width), nn.LayerNorm(embedding_width)
            )
            self.output.weight = self.target_embedding.weight

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        state = self.start(source)
        steps = []
        if self.training and self.teacher_forcing < 1:
            forced = torch.rand(len(source), device=source.device) < self.teacher_forcing
            guess = previous[:, 0]
            for truth in previous.unbind(1):
                logits, state = self.advance(torch.where(forced, truth, guess), state)
                guess = logits.argmax(-1)
                steps.append(logits)
            return torch.stack(steps, dim=1)
        # With true tokens no step needs the previous logits, so one matmul computes all logits.
        for word in self._embed(self.target_embedding, previous).unbind(1):
            features, state = self._decoder_step(word, state)
            steps.append(features)
        return self._logits(torch.stack(steps, dim=1))

    def start(self, source: Tensor) -> State:
        """Encode `source`, and return (decoder state, attention keys, encoder outputs, padding)."""
        padding = source == PAD
        words = self._embed(self.source_embedding, source)
        outputs, final = self.encoder(words, (~padding).sum(1))
        return torch.tanh(self.bridge(final)), self.attention.key(outputs), outputs, padding

    def advance(self, previous: Tensor, state: State) -> tuple[Tensor, State]:
        features, state = self._decoder_step(self._embed(self.target_embedding, previous), state)
        return self._logits(features), state

    def _embed(self, embedding: nn.Embedding, tokens: Tensor) -> Tensor:
        return self.dropout(embedding(tokens) * self.embedding_scale)

    def _decoder_step(self, word: Tensor, state: State) -> tuple[Tensor, State]:
        """Decode one embedded token.

        Return the features for the output layer, and the new state.
        """
        hidden, *memory = state
        context = self.attention(torch.cat([word, hidden], dim=-1), *memory)
        hidden = self.decoder(torch.cat([word, context], dim=-1), hidden)
        return torch.cat([word, hidden, context], dim=-1), (hidden, *memory)

    def _logits(self, features: Tensor) -> Tensor:
        return self.output(self.dropout(self.readout(features)))
