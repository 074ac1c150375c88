"""The keys of the two translation recipes, and their published values."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.config.settings import Clip, LossScalePolicy, Probability, Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]


class TranslateSettings(Settings):
    """The keys that both translators have."""

    source_language: str = "de"
    target_language: str = "en"
    test_split: str | None = None
    """Unset: the one split whose name starts with "test"."""
    score_on: Literal["test", "validation"] = "test"
    """Where the final scores come from. Data without a test split is scored on validation."""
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
    label_smoothing: Fraction = 0.1
    schedule: Literal["linear", "noam", "dynamic_lr"] = "linear"
    warmup_steps: NonNegativeInt | None = None
    """Unset: a tenth of the run."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    width: PositiveInt
    lr: PositiveFloat = 3e-3

    @model_validator(mode="after")
    def _languages_differ(self) -> Self:
        if self.source_language.lower() == self.target_language.lower():
            raise ValueError(
                f"source_language and target_language are both {self.source_language!r}. "
                "Set them to the endings of the two sides' files"
            )
        return self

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

    embedding_width: PositiveInt = 256
    encoder_width: PositiveInt = 128
    """Of each direction."""
    width: PositiveInt = 256
    """Of the decoder and the attention."""
    dropout: Fraction = 0.2
    teacher_forcing: Probability = 1.0
    tie_output: bool = True
    epochs: PositiveInt = 5
    clip_grad: bool | list[Clip] = [{"tensor_norm": 1.0}]  # noqa: RUF012
    loss_scale: float | LossScalePolicy | None = LossScalePolicy(initial=1024)


class TransformerSettings(TranslateSettings):
    """The keys of `translate-transformer`."""

    layers: PositiveInt = 3
    """In the encoder, and in the decoder."""
    width: Annotated[int, Field(gt=0, multiple_of=2)] = 128
    heads: PositiveInt = 4
    feed_forward_width: PositiveInt = 256
    preprocess: str = ""
    postprocess: str = "dan"
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0
    relu_dropout: Fraction = 0.0
    weight_sharing: Literal["none", "output", "all"] = "output"
    epochs: PositiveInt = 8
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
