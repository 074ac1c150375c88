"""Greedy and beam search, over a whole batch of sentences at a time."""

from typing import Protocol

import torch
from torch import Tensor

from truestep.recipes.translate.tokens import END, PAD, START

State = tuple[Tensor, ...]


class Decoder(Protocol):
    """A model that writes one token at a time. Each tensor of its state has a row a sentence."""

    def start(self, source: Tensor) -> State:
        """The state before the first token, for padded (B, S) source ids."""

    def advance(self, previous: Tensor, state: State) -> tuple[Tensor, State]:
        """The (B, V) logits of the token that follows the (B,) `previous`, and the new state."""


def greedy_search(model: Decoder, source: Tensor, limits: Tensor) -> Tensor:
    """The likeliest token at each step, as padded (B, T) ids that end with `END`.

    Row i has at most `limits[i]` tokens before its `END`.
    """
    output = source.new_full((len(source), int(limits.max()) + 1), PAD)
    rows = torch.arange(len(source), device=source.device)
    tokens, state = torch.full_like(rows, START), model.start(source)
    for position in range(output.size(1)):
        logits, state = model.advance(tokens, state)
        tokens = _allowed(logits, position >= limits[rows]).argmax(-1)
        output[rows, position] = tokens
        going = (tokens != END).nonzero().squeeze(1)
        if not len(going):
            break
        if len(going) < len(rows):
            rows, tokens, state = rows[going], tokens[going], _select(state, going)
    return output


def beam_search(
    model: Decoder, source: Tensor, limits: Tensor, beam_size: int, length_penalty: float
) -> Tensor:
    """As `greedy_search`, for the highest log-probability / length ** `length_penalty`.

    The length counts `END`. At each step the candidates among the best `beam_size` that end are
    set aside, and the best `beam_size` that don't go on. A sentence is done when none of those,
    scored at its present length, is ahead of the best that has ended.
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
        scores, places = candidates.topk(min(beam_size + width, candidates.size(1)))
        first_beams = width * torch.arange(len(rows), device=device)[:, None]
        parents, tokens = first_beams + places // vocabulary_size, places % vocabulary_size
        penalty = (position + 1) ** length_penalty

        ended, which = scores.masked_fill(tokens != END, -torch.inf)[:, :beam_size].max(1)
        better = ended / penalty > best
        best = torch.maximum(best, ended / penalty)
        winners = parents.gather(1, which[:, None])[better, 0]
        output[rows[better], :position] = prefixes[winners, 1:]
        output[rows[better], position] = END

        scores = scores.masked_fill(tokens == END, -torch.inf)
        scores, kept = scores.topk(min(beam_size, scores.size(1)))
        going = scores[:, 0] / penalty > best
        if not going.any():
            break
        parents, tokens = (each.gather(1, kept)[going].flatten() for each in (parents, tokens))
        rows, best, scores = rows[going], best[going], scores[going]
        prefixes = torch.cat([prefixes[parents], tokens[:, None]], dim=1)
        state = _select(state, parents)
    return output


def _allowed(scores: Tensor, must_end: Tensor) -> Tensor:
    """Rules out, in place, `PAD` and `START`, and all but `END` in the rows that must end."""
    ending = scores[:, END].clone()
    scores[must_end] = -torch.inf
    scores[:, [PAD, START]] = -torch.inf
    scores[:, END] = ending
    return scores


def _select(state: State, rows: Tensor) -> State:
    return tuple(tensor.index_select(0, rows) for tensor in state)
