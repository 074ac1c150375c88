import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from truestep.recipes.translate.batches import Example, LengthBatches, collate, pad
from truestep.recipes.translate.dropout import Dropout
from truestep.recipes.translate.gru import AttentionGRU, Encoder
from truestep.recipes.translate.search import beam_search, greedy_search
from truestep.recipes.translate.tokens import END, PAD, START, UNKNOWN
from truestep.recipes.translate.transformer import Layer, Transformer, position_codes
from truestep.recipes.translate.translator import TokenLoss, Translator, loss_normalizer

SOURCES = [[4, 5, 4, END], [5, END], [UNKNOWN, 4, 4, 5, 5, END], [4, END], [5, 5, 4, END]]
WRITABLE = (UNKNOWN, 4, 5)


def gru(**changes):
    options = {"dropout": 0.0, "teacher_forcing": 1.0, "tie_output": True} | changes
    return AttentionGRU(6, 6, embedding_width=8, encoder_width=6, width=10, **options)


def transformer(**changes):
    options = {"preprocess": "n", "postprocess": "da", "weight_sharing": "none"} | changes
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "relu_dropout"), 0.0)
    return Transformer(
        6, 6, layers=2, width=8, heads=2, feed_forward_width=12, **options, **dropouts
    )


@pytest.fixture(params=[gru, transformer])
def model(request):
    """With weights large enough for the next token to depend on the source and on the past."""
    torch.manual_seed(0)
    model = request.param().double().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.6)
    return model


def next_log_probs(model, source, prefix):
    return model(torch.tensor([source]), torch.tensor([[START, *prefix]]))[0].log_softmax(-1)


def sentences(output):
    return [[token for token in row if token != PAD] for row in output.tolist()]


def test_writing_token_by_token_gives_the_logits_of_the_whole_sentence(model):
    source, previous = pad(SOURCES), torch.randint(4, 6, (len(SOURCES), 5))
    previous[:, 0] = START
    state = model.start(source)
    for tokens, expected in zip(previous.unbind(1), model(source, previous).unbind(1), strict=True):
        logits, state = model.advance(tokens, state)
        torch.testing.assert_close(logits, expected)


def test_padding_changes_neither_loss_nor_token_count(model):
    examples = [
        Example(source[:-1], [4, 5, 5, 4, 4][: i + 1], "") for i, source in enumerate(SOURCES)
    ]
    source, previous, target = collate(examples)
    loss = TokenLoss(0.1)
    alone = sum(
        F.cross_entropy(
            next_log_probs(model, [*each.source, END], each.target),
            torch.tensor([*each.target, END]),
            label_smoothing=0.1,
            reduction="sum",
        )
        for each in examples
    )
    assert loss.loss_weight(target) == 2 + 3 + 4 + 5 + 6
    torch.testing.assert_close(loss(Translator(model, 1.0)(source, previous), target), alone / 20)


def test_greedy_search_takes_the_likeliest_token(model):
    limits = [6, 0, 3, 5, 2]
    expected = []
    for source, limit in zip(SOURCES, limits, strict=True):
        written = []
        while END not in written:
            choices = (*WRITABLE, END) if len(written) < limit else (END,)
            written.append(max(choices, key=next_log_probs(model, source, written)[-1].__getitem__))
        expected.append(written)
    arguments = model, pad(SOURCES), torch.tensor(limits)
    assert sentences(greedy_search(*arguments)) == expected
    assert sentences(beam_search(*arguments, beam_size=1, length_penalty=1.0)) == expected


class Table:
    """A decoder whose log-probabilities are an arbitrary function of the source and the prefix."""

    def __init__(self):
        self.logits = 2 * torch.randn(1009, 6, generator=torch.Generator().manual_seed(0))

    def start(self, source):
        return (source[:, 0],)

    def advance(self, previous, state):
        key = (7 * state[0] + previous) % 1009
        return self.logits[key], (key,)

    def score(self, source, sentence):
        total, key = 0.0, source
        for previous, token in itertools.pairwise([START, *sentence]):
            key = (7 * key + previous) % 1009
            total += float(self.logits[key].log_softmax(-1)[token])
        return total


def test_a_beam_wide_enough_finds_what_brute_force_finds():
    table, source, limits = Table(), torch.arange(40)[:, None], torch.arange(40) % 4 + 1
    expected = [
        max(
            (
                [*words, END]
                for n in range(limit + 1)
                for words in itertools.product(WRITABLE, repeat=n)
            ),
            key=lambda sentence: table.score(row, sentence),
        )
        for row, limit in enumerate(limits.tolist())
    ]
    assert sentences(beam_search(table, source, limits, 128, length_penalty=0.0)) == expected
    assert sentences(greedy_search(table, source, limits)) != expected


@pytest.mark.parametrize(("beam_size", "penalty"), [(2, 1.0), (3, 0.6), (5, 2.0)])
def test_batched_beam_search_matches_one_written_with_lists(beam_size, penalty):
    table, source, limits = Table(), torch.arange(30)[:, None], torch.arange(30) % 7

    def search(row, limit):
        def value(sentence):
            return table.score(row, sentence) / len(sentence) ** penalty

        beams, ended = [[]], []
        while beams and (not ended or value(beams[0]) > max(map(value, ended))):
            choices = (*WRITABLE, END) if len(beams[0]) < limit else (END,)
            ranked = sorted(([*b, token] for b in beams for token in choices), key=value)[::-1]
            ended += [each for each in ranked[:beam_size] if each[-1] == END]
            beams = [each for each in ranked if each[-1] != END][:beam_size]
        return max(ended, key=value)

    expected = [search(row, limit) for row, limit in enumerate(limits.tolist())]
    assert sentences(beam_search(table, source, limits, beam_size, penalty)) == expected


def test_a_translation_does_not_depend_on_its_batch(model):
    together = sentences(beam_search(model, pad(SOURCES), torch.full((5,), 6), 3, 1.0))
    for source, expected in zip(SOURCES, together, strict=True):
        assert sentences(beam_search(model, pad([source]), torch.tensor([6]), 3, 1.0)) == [expected]


def test_the_encoder_is_pytorchs_packed_bidirectional_gru():
    torch.manual_seed(0)
    encoder, theirs = Encoder(3, 4), nn.GRU(3, 4, batch_first=True, bidirectional=True)
    leftward = {f"{key}_reverse": value for key, value in encoder.leftward.state_dict().items()}
    theirs.load_state_dict(encoder.rightward.state_dict() | leftward)
    words, lengths = torch.randn(3, 5, 3), torch.tensor([5, 3, 1])
    packed, last = theirs(nn.utils.rnn.pack_padded_sequence(words, lengths, batch_first=True))
    expected, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    outputs, final = encoder(words, lengths)
    real = torch.arange(5) < lengths[:, None]
    torch.testing.assert_close(outputs[real], expected[real])
    torch.testing.assert_close(final, torch.cat(list(last), dim=-1))


def test_teacher_forcing_is_drawn_for_each_sentence():
    torch.manual_seed(0)
    model = gru(teacher_forcing=0.25, tie_output=False)
    model.output.bias.data[5] = 5
    source = torch.tensor([SOURCES[0]] * 400)
    truth, guesses = (torch.tensor([[START, token, token, token]] * 400) for token in (4, 5))
    logits = model(source, truth)
    forced, free = (
        (logits - model.eval()(source, previous)).abs().amax((1, 2)) < 1e-5
        for previous in (truth, guesses)
    )
    assert (forced ^ free).all()
    assert 70 < forced.sum() < 130


@pytest.mark.parametrize(("commands", "norm_first"), [(("n", "da"), True), (("", "dan"), False)])
def test_commands_give_pytorchs_pre_norm_and_post_norm_layers(commands, norm_first):
    torch.manual_seed(0)
    ours = Layer(8, 2, 12, commands, (0.0, 0.0, 0.0), decoder=True)
    theirs = nn.TransformerDecoderLayer(8, 2, 12, 0.0, batch_first=True, norm_first=norm_first)
    theirs.linear1, _, _, theirs.linear2 = ours.feed_forward
    for own, other in [
        (ours.self_attention, theirs.self_attn),
        (ours.source_attention, theirs.multihead_attn),
    ]:
        other.in_proj_weight.data = torch.cat([own.query.weight, own.key.weight, own.value.weight])
        other.out_proj.weight = own.output.weight
    x, memory = torch.randn(2, 4, 8), torch.randn(2, 3, 8)
    causal, padding = (
        torch.ones(4, 4, dtype=torch.bool).tril(),
        torch.tensor([[0, 0, 0], [0, 0, 1]]) > 0,
    )
    source = (*ours.source_attention.project(memory), ~padding[:, None, None])
    expected = theirs(x, memory, tgt_mask=~causal, memory_key_padding_mask=padding)
    torch.testing.assert_close(ours(x, causal, source)[0], expected)


@pytest.mark.parametrize(("sharing", "matrices"), [("none", 3), ("output", 2), ("all", 1)])
def test_weight_sharing(sharing, matrices):
    model = transformer(weight_sharing=sharing)
    assert sum(parameter.shape == (6, 8) for parameter in model.parameters()) == matrices


def test_position_codes():
    angles = [7, 7 / 100, 7 / 10_000]
    expected = torch.tensor([[*map(math.sin, angles), *map(math.cos, angles)]])
    torch.testing.assert_close(position_codes(torch.tensor([7]), 6), expected)


def test_the_normalizer_has_its_published_value():
    assert loss_normalizer(0.1, 10_000) == pytest.approx(1.24611, abs=1e-5)
    assert loss_normalizer(0.0, 10_000) == 0


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(401, 501)
    output = Dropout(0.3)(ones).flatten()
    dropped = output == 0
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.7])
    for lane in range(4):
        assert dropped[lane::4].float().mean() == pytest.approx(0.3, abs=0.01)
    assert (dropped[1:] & dropped[:-1]).float().mean() == pytest.approx(0.09, abs=0.005)
    assert torch.equal(Dropout(0.3).eval()(ones), ones)


@pytest.mark.parametrize("tokens", [None, 60])
def test_length_batches_hold_each_pair_once_within_their_limits(tokens):
    draw = random.Random(0).randint
    examples = [Example([4] * draw(1, 12), [4] * draw(1, 12), "") for _ in range(999)]
    sampler = LengthBatches(examples, 8, tokens, shuffle=True)
    torch.manual_seed(0)
    first, second = list(sampler), list(sampler)
    assert len(first) == len(second) == len(sampler)
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
    assert sorted(itertools.chain(*first)) == list(range(999))
    padded = [ids for batch in first for ids in collate([examples[i] for i in batch])[:2]]
    assert max(map(len, padded)) == 8
    assert max(ids.numel() for ids in padded) <= (tokens or 8 * 13)
    assert sum((ids == PAD).sum() for ids in padded) < 0.1 * sum(ids.numel() for ids in padded)
