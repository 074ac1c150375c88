"""The keys of the two translation recipes, and their published values."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.config.paths import expand
from truestep.recipes.config.settings import (
    Clip,
    Epochs,
    LossScalePolicy,
    Probability,
    ScoreOn,
    Settings,
    Width,
)

Fraction = Annotated[float, Field(ge=0, lt=1)]
SplitFiles = Path | tuple[Path, Path]


class TranslateSettings(Settings):
    """The keys that both translators have."""

    source_language: str = "de"
    """The ending of the source's files, or the name of its column."""
    target_language: str = "en"
    """The same for the target."""
    train_files: SplitFiles | None = None
    """[SOURCE, TARGET], or one TSV, CSV or JSONL file. Within --data, if that is given."""
    val_files: SplitFiles | None = None
    """The same for validation."""
    test_files: SplitFiles | None = None
    """The same for the test."""
    test_split: str | None = None
    """Unset: the one split whose name starts with "test"."""
    score_on: ScoreOn = "test"
    """The split of the final scores: test if the data has one, or val."""
    tokenizer: Literal["auto", "words", "sentencepiece"] = "auto"
    """`auto`: words where the training text has `.tok` files."""
    min_count: PositiveInt = 3
    """A word that the training text holds less often is unknown."""
    pieces: Annotated[int, Field(ge=8, le=1_000_000)] = 4000
    """The most entries of a sentencepiece vocabulary."""
    max_length: PositiveInt = 100
    """In tokens, without the start and end marks."""
    batch_tokens: PositiveInt | None = None
    """Also limits a batch's sentences times its longest sentence."""
    beam_size: Annotated[int, Field(ge=1, le=256)] = 4
    """For the final scores and `predict`. 1 is greedy, as validation during training always is."""
    length_penalty: Annotated[float, Field(ge=0, le=10)] = 1.0
    """How much beam search favours longer sentences."""
    label_smoothing: Fraction = 0.1
    """The share of each target that is spread over the vocabulary."""
    schedule: Literal["linear", "noam", "dynamic_lr"] = "linear"
    """linear, noam or dynamic_lr."""
    warmup_steps: NonNegativeInt | None = None
    """Unset: a tenth of the run."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """AdamW's."""
    eps: PositiveFloat = 1e-8
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    width: Width
    """Of the model's layers."""
    lr: PositiveFloat = 3e-3

    @model_validator(mode="after")
    def _languages_differ(self) -> Self:
        if self.source_language.lower() == self.target_language.lower():
            raise ValueError(
                f"source_language and target_language are both {self.source_language!r}. "
                "Set them to the endings of the two sides' files"
            )
        return self

    def split_files(self) -> dict[str, list[Path]]:
        """The files that the keys name, by key."""
        named = {key: getattr(self, key) for key in ("train_files", "val_files", "test_files")}
        return {
            key: [
                (self.data or Path()) / expand(path)
                for path in ([files] if isinstance(files, Path) else files)
            ]
            for key, files in named.items()
            if files
        }

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        idle["sharded"] = "another recipe: a translator is gathered whole"
        if self.tokenizer == "words":
            idle["pieces"] = "tokenizer=sentencepiece"
        if self.tokenizer == "sentencepiece":
            idle["min_count"] = "tokenizer=words"
        if self.beam_size == 1:
            idle["length_penalty"] = "a beam_size above 1"
        return idle


class GRUSettings(TranslateSettings):
    """The keys of `translate-gru`."""

    embedding_width: Width = 256
    """Of the word embeddings."""
    encoder_width: Width = 128
    """Of each direction."""
    width: Width = 256
    """Of the decoder and the attention."""
    dropout: Fraction = 0.2
    """The share of activations that are dropped in training."""
    teacher_forcing: Probability = 1.0
    """The chance that the decoder is fed the true word in training."""
    tie_output: bool = True
    """The output layer shares the target's embedding."""
    epochs: Epochs = 5
    clip_grad: bool | list[Clip] = [{"tensor_norm": 1.0}]  # noqa: RUF012
    loss_scale: float | LossScalePolicy | None = LossScalePolicy(initial=1024)


class TransformerSettings(TranslateSettings):
    """The keys of `translate-transformer`."""

    layers: Annotated[int, Field(gt=0, le=1000)] = 3
    """In the encoder, and in the decoder."""
    width: Annotated[int, Field(gt=0, le=65_536, multiple_of=2)] = 128
    heads: PositiveInt = 4
    """Of each attention layer."""
    feed_forward_width: Width = 256
    """Of the hidden layer in each block."""
    preprocess: str = ""
    """Before each sublayer: n is layer norm, d dropout."""
    postprocess: str = "dan"
    """After each sublayer: the same, and a adds the residual."""
    dropout: Fraction = 0.1
    """Where preprocess or postprocess has a d."""
    attention_dropout: Fraction = 0.0
    """On the attention weights."""
    relu_dropout: Fraction = 0.0
    """Inside the feed-forward network."""
    weight_sharing: Literal["none", "output", "all"] = "output"
    """none, output (with the target's embedding) or all."""
    epochs: Epochs = 8
    clip_grad: bool | list[Clip] = [{"norm": 1.0}]  # noqa: RUF012

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        for key, allowed in (("preprocess", "nd"), ("postprocess", "nda")):
            letters = getattr(self, key)
            if not set(letters) <= set(allowed) or len(set(letters)) < len(letters):
                raise ValueError(
                    f"{key} takes each of the letters {allowed!r} at most once, but got "
                    f"{letters!r} (n: layer norm, d: dropout, a: add the residual)"
                )
        return self


PUBLISHED_GRU: dict[str, Any] = {
    "min_count": 2,
    "max_length": 30,
    "encoder_width": 512,
    "width": 512,
    "tie_output": False,
    "dropout": 0.3,
    "teacher_forcing": 0.5,
    "label_smoothing": 0.0,
    "beam_size": 1,
    "epochs": 30,
    "batch_size": 16,
    "lr": 1e-3,
    "betas": [0.9, 0.999],
    "schedule": "dynamic_lr",
    "warmup_steps": 300,
}

PUBLISHED_TRANSFORMER: dict[str, Any] = {
    "min_count": 2,
    "layers": 6,
    "width": 512,
    "heads": 8,
    "feed_forward_width": 2048,
    "preprocess": "n",
    "postprocess": "da",
    "attention_dropout": 0.1,
    "relu_dropout": 0.1,
    "weight_sharing": "all",
    "max_length": 256,
    "epochs": 30,
    "batch_size": 4096,
    "batch_tokens": 4096,
    "lr": 2.0,
    "betas": [0.9, 0.997],
    "eps": 1e-9,
    "schedule": "noam",
    "warmup_steps": 8000,
    "clip_grad": False,
}
