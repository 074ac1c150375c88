"""Over many architectures, a split step is right or there is a warning."""

import copy

import pytest
import torch
import transformers as T

import truestep as ts
from support import real_jobs, tiny
from support.real_jobs import LENGTHS, SPLITS, RealJob, own_loss, token_samples

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
TEXT = SIZES | {"vocab_size": 20, "initializer_range": 0.3, "pad_token_id": 1}
DECODER = TEXT | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 2}
SEQ2SEQ = {
    "vocab_size": 20,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "init_std": 0.3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 0,
}
PICTURES = SIZES | {"image_size": 8, "patch_size": 4}


def labelled(label):
    masks = torch.arange(9) < torch.tensor(LENGTHS)[:, None]
    return [
        {"input_ids": sample["input_ids"], "attention_mask": mask.long(), "labels": label()}
        for sample, mask in zip(token_samples(), masks, strict=True)
    ]


def tagged():
    return [
        s | {"labels": s["labels"].where(s["labels"] < 0, s["labels"] % 2)} for s in token_samples()
    ]


def spans():
    places = ("start_positions", "end_positions")
    return [
        {"input_ids": s["input_ids"]} | {k: torch.randint(9, ()) for k in places} for s in tagged()
    ]


def speech():
    return [{"input_features": torch.randn(4, 12), "labels": s["labels"]} for s in token_samples()]


def pictures():
    return [{"pixel_values": torch.randn(3, 8, 8), "labels": torch.tensor(i % 2)} for i in range(8)]


def captioned():
    pairs = zip(pictures(), token_samples(), strict=True)
    return [{"pixel_values": p["pixel_values"], "input_ids": s["input_ids"]} for p, s in pairs]


class ClipWithLoss(T.CLIPModel):
    def forward(self, **batch):
        return super().forward(**batch, return_loss=True)


EXACT = {
    "GPT-2": lambda: (T.GPT2LMHeadModel(T.GPT2Config(**TEXT)), token_samples()),
    "Llama": lambda: (T.LlamaForCausalLM(T.LlamaConfig(**DECODER)), token_samples()),
    "Gemma 2": lambda: (
        T.Gemma2ForCausalLM(T.Gemma2Config(**DECODER, head_dim=8)),
        token_samples(),
    ),
    "BERT, masked": lambda: (T.BertForMaskedLM(T.BertConfig(**TEXT)), token_samples()),
    "RoBERTa, masked": lambda: (T.RobertaForMaskedLM(T.RobertaConfig(**TEXT)), token_samples()),
    "T5": lambda: (
        T.T5ForConditionalGeneration(
            T.T5Config(
                vocab_size=20,
                d_model=16,
                d_kv=8,
                d_ff=16,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        token_samples(),
    ),
    "Bart": lambda: (T.BartForConditionalGeneration(T.BartConfig(**SEQ2SEQ)), token_samples()),
    "Bart, decoder alone": lambda: (T.BartForCausalLM(T.BartConfig(**SEQ2SEQ)), token_samples()),
    "Whisper": lambda: (
        T.WhisperForConditionalGeneration(
            T.WhisperConfig(**SEQ2SEQ, num_mel_bins=4, max_source_positions=6)
        ),
        speech(),
    ),
    "BERT, tokens": lambda: (T.BertForTokenClassification(T.BertConfig(**TEXT)), tagged()),
    "BERT, classes": lambda: (
        T.BertForSequenceClassification(T.BertConfig(**TEXT)),
        labelled(lambda: torch.randint(2, ())),
    ),
    "DistilBERT, regression": lambda: (
        T.DistilBertForSequenceClassification(
            T.DistilBertConfig(**TEXT, hidden_dim=8, num_labels=1)
        ),
        labelled(lambda: torch.randn(())),
    ),
    "ELECTRA, several labels": lambda: (
        T.ElectraForSequenceClassification(T.ElectraConfig(**TEXT, num_labels=3)),
        labelled(lambda: torch.randint(2, (3,)).float()),
    ),
    "BERT, answers": lambda: (T.BertForQuestionAnswering(T.BertConfig(**TEXT)), spans()),
    "ViT": lambda: (T.ViTForImageClassification(T.ViTConfig(**PICTURES)), pictures()),
    **{
        name: lambda name=name: (real_jobs.job(name).network, real_jobs.job(name).samples)
        for name in ("CTC, mean", "CTC, sum", "Llava", "TrOCR")
    },
}
COUPLED = {
    "Mixtral, with its router's loss": lambda: (
        T.MixtralForCausalLM(
            T.MixtralConfig(**DECODER, output_router_logits=True, router_aux_loss_coef=0.1)
        ),
        token_samples(),
    ),
    "CLIP": lambda: (
        ClipWithLoss(T.CLIPConfig(text_config=DECODER, vision_config=PICTURES, projection_dim=8)),
        captioned(),
    ),
}


def without_dropout(network):
    network = copy.deepcopy(network)
    for module in network.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" or "dropout" in name):
                setattr(module, name, 0.0)
    return network


def outcome(build, split):
    """How far the update is from that of one batch, as a share of it, and the warnings."""
    torch.manual_seed(0)
    network, samples = build()
    task = RealJob(without_dropout(network), samples, own_loss)
    (weights, _, warned), (expected, _) = task.trained(split, ready=True), task.expected(split)

    def distance(a, b):
        return torch.cat([(a[key] - b[key]).double().flatten() for key in a]).norm()

    return distance(weights, expected) / distance(expected, task.network.state_dict()), warned


@pytest.mark.parametrize(
    "split", [SPLITS["unequal batches"], [[i] for i in range(8)]], ids=["unequal", "single"]
)
@pytest.mark.parametrize("name", EXACT)
def test_the_split_update_is_that_of_one_batch(name, split):
    error, warned = outcome(EXACT[name], split)
    assert (error < 1e-4, warned) == (True, [])


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_no_split_can_give_is_said_to_be_weighed_as_in_a_plain_loop(name, caplog):
    caplog.set_level("INFO", "truestep")
    error, warned = outcome(COUPLED[name], SPLITS["unequal batches"])
    assert error > 1e-4
    assert "as in a plain loop" in "".join(warned) or "weighed by samples" in caplog.text


@pytest.mark.parametrize("name", ["T5", "DistilBERT, regression", "Bart"])
def test_dropout_does_not_disturb_the_reading(name, caplog):
    caplog.set_level("INFO", "truestep")
    network, samples = EXACT[name]()
    assert RealJob(network, samples, own_loss).trained(SPLITS["unequal batches"])[2] == []
    assert (
        f"loss is a mean ({'mse_loss' if 'regression' in name else 'cross_entropy'})."
        in caplog.text
    )


def test_an_objective_has_its_labels_lined_up_as_its_loss_does():
    torch.manual_seed(0)
    network, tokens = T.LlamaForCausalLM(T.LlamaConfig(**DECODER)), torch.randint(3, 20, (64, 9))
    batch = {"input_ids": tokens, "labels": tokens}
    guesses = network(tokens).logits.argmax(2)
    objective = ts.Objective(lambda network, batch: network(**batch).loss)
    scores = tiny.trainer_for(network, loss=objective, metrics={"acc"}).eval([batch])
    assert scores["acc"] == pytest.approx((guesses[:, :-1] == tokens[:, 1:]).float().mean().item())
