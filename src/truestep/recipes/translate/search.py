"""Greedy and beam search, over a whole batch of sentences at a time."""

from typing import Protocol

import torch
from torch import Tensor

from truestep.recipes.translate.tokens import END, PAD, START

State = tuple[Tensor, ...]


class Decoder(Protocol):
    """A model that generates one token at a time. Each state tensor has one row per sentence."""

    def start(self, source: Tensor) -> State:
        """Return the state before the first token, for padded (B, S) source ids."""

    def advance(self, previous: Tensor, state: State) -> tuple[Tensor, State]:
        """Return the (B, V) logits of the tokens after the (B,) `previous`, and the new state."""


def greedy_search(model: Decoder, source: Tensor, limits: Tensor) -> Tensor:
    """Translate `source` by taking the likeliest token at each step, and return (B, T) ids.

    Row i has at most `limits[i]` tokens, then `END`, then padding.
    """
    output = source.new_full((len(source), int(limits.max()) + 1), PAD)
    rows = torch.arange(len(source), device=source.device)
    tokens, state = torch.full_like(rows, START), model.start(source)
    for position in range(output.size(1)):
        logits, state = model.advance(tokens, state)
        tokens = _allowed(logits, position >= limits[rows]).argmax(-1)
        output[rows, position] = tokens
        unfinished = (tokens != END).nonzero().squeeze(1)
        if not len(unfinished):
            break
        if len(unfinished) < len(rows):
            rows, tokens, state = rows[unfinished], tokens[unfinished], _select(state, unfinished)
    return output


def beam_search(
    model: Decoder, source: Tensor, limits: Tensor, beam_size: int, length_penalty: float
) -> Tensor:
    """Translate `source` by beam search, and return (B, T) ids as `greedy_search` does.

    A translation's score is log-probability / length ** `length_penalty`, where the length includes
    `END`. At each step, any of the best `beam_size` candidates that ends is finished, and the best
    `beam_size` unfinished candidates continue. A sentence is done when no unfinished candidate,
    scored at its present length, beats the best finished translation.
    """
    count, device = len(source), source.device
    output = source.new_full((count, int(limits.max()) + 1), PAD)
    rows = torch.arange(count, device=device)
    best = torch.full((count,), -torch.inf, device=device)
    scores = torch.zeros(count, 1, device=device)
    prefixes, state = source.new_full((count, 1), START), model.start(source)
    for position in range(output.size(1)):
        logits, state = model.advance(prefixes[:, -1], state)
        width, vocabulary_size = scores.size(1), logits.size(1)
        must_end = (position >= limits[rows]).repeat_interleave(width)
        log_probs = _allowed(logits.float().log_softmax(-1), must_end)
        candidates = (scores.view(-1, 1) + log_probs).view(len(rows), -1)
        # At most one candidate of each beam is END, so `beam_size` of these are unfinished.
        scores, indices = candidates.topk(min(beam_size + width, candidates.size(1)))
        first_beams = width * torch.arange(len(rows), device=device)[:, None]
        parents, tokens = first_beams + indices // vocabulary_size, indices % vocabulary_size
        penalty = (position + 1) ** length_penalty

        ended, which = scores.masked_fill(tokens != END, -torch.inf)[:, :beam_size].max(1)
        better = ended / penalty > best
        best = torch.maximum(best, ended / penalty)
        winners = parents.gather(1, which[:, None])[better, 0]
        output[rows[better], :position] = prefixes[winners, 1:]
        output[rows[better], position] = END

        scores = scores.masked_fill(tokens == END, -torch.inf)
        scores, kept = scores.topk(min(beam_size, scores.size(1)))
        unfinished = scores[:, 0] / penalty > best
        if not unfinished.any():
            break
        parents, tokens = (each.gather(1, kept)[unfinished].flatten() for each in (parents, tokens))
        rows, best, scores = rows[unfinished], best[unfinished], scores[unfinished]
        prefixes = torch.cat([prefixes[parents], tokens[:, None]], dim=1)
        state = _select(state, parents)
    return output


def _allowed(scores: Tensor, must_end: Tensor) -> Tensor:
    """Set the (B, V) `scores` of forbidden tokens to -inf, in place, and return `scores`.

    `PAD` and `START` are always forbidden. In the rows that `must_end`, only `END` is allowed.
    """
    ending = scores[:, END].clone()
    scores[must_end] = -torch.inf
    scores[:, [PAD, START]] = -torch.inf
    scores[:, END] = ending
    return scores


def _select(state: State, rows: Tensor) -> State:
    return tuple(tensor.index_select(0, rows) for tensor in state)
