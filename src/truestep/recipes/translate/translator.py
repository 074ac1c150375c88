"""The network wrapper, loss and metric with which the trainer runs either translation model."""

import math
import statistics
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from sacrebleu.metrics import BLEU
from torch import Tensor, nn

import truestep as ts
from truestep.recipes.translate.gru import AttentionGRU
from truestep.recipes.translate.search import beam_search, greedy_search
from truestep.recipes.translate.tokens import MARKS, PAD, UNKNOWN
from truestep.recipes.translate.transformer import Transformer
from truestep.recipes.translate.vocabulary import Vocabulary


class Translator(nn.Module):
    """A wrapper that gives a translation model one `forward` for both training and search.

    The output dict has "logits" if the `previous` target ids are given, and the searched
    translation's "ids" if `beam_size` is given. The search runs inside `forward` so that the
    trainer's precision, EMA and sharding apply to it.
    """

    # Shard as one unit: ranks call the decoder different numbers of times, so all-gathers inside
    # the decoder would not match up.
    _no_split_modules = ("Translator",)

    def __init__(self, model: AttentionGRU | Transformer, length_penalty: float) -> None:
        super().__init__()
        self.model = model
        self.length_penalty = length_penalty

    def forward(
        self, source: Tensor, previous: Tensor | None = None, beam_size: int | None = None
    ) -> dict[str, Tensor]:
        output = {}
        if previous is not None:
            output["logits"] = self.model(source, previous)
        if beam_size is not None:
            output["ids"] = self._search(source, beam_size)
        return output

    @torch.compiler.disable
    def _search(self, source: Tensor, beam_size: int) -> Tensor:
        limits = 2 * (source != PAD).sum(1) + 10
        if beam_size == 1:
            return greedy_search(self.model, source, limits)
        return beam_search(self.model, source, limits, beam_size, self.length_penalty)


class TokenLoss(nn.Module):
    """Label-smoothed cross-entropy, averaged over the target tokens that are not padding."""

    def __init__(self, label_smoothing: float) -> None:
        super().__init__()
        self.cross_entropy = ts.CrossEntropy(label_smoothing, ignore_index=PAD)

    def forward(self, output: dict[str, Tensor], target: dict[str, Any]) -> Tensor:
        return self.cross_entropy(output["logits"].flatten(0, 1), target["ids"].flatten())

    def loss_weight(self, target: dict[str, Any]) -> Tensor:
        return self.cross_entropy.loss_weight(target["ids"])


def loss_normalizer(smoothing: float, vocabulary_size: int) -> float:
    """Return Paddle's entropy of a smoothed target, which is about the lowest possible loss."""
    rest = smoothing / (vocabulary_size - 1) + 1e-20
    return -((1 - smoothing) * math.log(1 - smoothing) + smoothing * math.log(rest))


class _Scored(NamedTuple):
    """One batch's translations, references, mean loss per token, and number of tokens."""

    translations: list[str]
    references: list[str]
    loss: float
    tokens: int


class TranslationScores:
    """A metric that reports corpus BLEU (0 to 100), perplexity and Paddle's normalized loss."""

    sync_on_compute = True
    """`compute` gathers the ranks' sentences, so the trainer need not gather their logits."""

    def __init__(self, vocabulary: Vocabulary, label_smoothing: float) -> None:
        self.vocabulary = vocabulary
        self.loss = TokenLoss(label_smoothing)
        self.normalizer = loss_normalizer(label_smoothing, len(vocabulary))
        self.batches: list[_Scored] = []

    def reset(self) -> None:
        self.batches = []

    def update(self, output: dict[str, Tensor], target: dict[str, Any]) -> None:
        translations = [self.vocabulary.decode(ids) for ids in output["ids"].tolist()]
        # A reference from records can hold "<unk>", which must not match a predicted "<unk>".
        references = [text.replace(MARKS[UNKNOWN], "<rare>") for text in target["text"]]
        loss, tokens = float(self.loss(output, target)), int(self.loss.loss_weight(target))
        self.batches.append(_Scored(translations, references, loss, tokens))

    def compute(self) -> dict[str, float]:
        per_rank = [self.batches]
        if dist.is_available() and dist.is_initialized():
            per_rank *= dist.get_world_size()
            dist.all_gather_object(per_rank, self.batches)
        translations, references, losses, tokens = zip(*chain(*per_rank), strict=True)
        bleu = BLEU(tokenize=self.vocabulary.bleu_tokenizer, force=True)
        loss = statistics.fmean(losses, tokens)
        return {
            "bleu": bleu.corpus_score([*chain(*translations)], [[*chain(*references)]]).score,
            "normalized_loss": loss - self.normalizer,
            "perplexity": math.exp(min(loss, 100)),
        }
