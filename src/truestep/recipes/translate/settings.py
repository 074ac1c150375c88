"""The settings of the two translation recipes, and the presets with their published values."""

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
    """The settings that `translate-gru` and `translate-transformer` share."""

    source_language: str = "de"
    """The source language: the ending of its files' names, or the name of its column."""
    target_language: str = "en"
    """The target language: the ending of its files' names, or the name of its column."""
    train_files: SplitFiles | None = None
    """The training files: [SOURCE, TARGET], or one TSV, CSV or JSONL file. Relative to --data."""
    val_files: SplitFiles | None = None
    """The validation files, in the same form as train_files."""
    test_files: SplitFiles | None = None
    """The test files, in the same form as train_files."""
    test_split: str | None = None
    """The name of the test split. Unset: the only split whose name starts with "test"."""
    tsv_line_breaks: bool = True
    """Whether a quoted cell of a TSV file may go on in the next line, as spreadsheets write it."""
    score_on: ScoreOn = "test"
    """The split for the final scores: test (val if the data has no test split), or val."""
    tokenizer: Literal["auto", "words", "sentencepiece"] = "auto"
    """The kind of vocabulary. auto uses words if there are `.tok` files, else sentencepiece."""
    min_count: PositiveInt = 3
    """Words that occur less often than this in the training text become `<unk>`."""
    pieces: Annotated[int, Field(ge=8, le=1_000_000)] = 4000
    """The maximum size of a sentencepiece vocabulary."""
    max_length: PositiveInt = 100
    """The most tokens in a sentence. Longer pairs are dropped in training and cut in scoring."""
    batch_tokens: PositiveInt | None = None
    """The most tokens in a batch, padding included. batch_size also applies."""
    beam_size: Annotated[int, Field(ge=1, le=256)] = 4
    """The beam width for final scores and `predict`. 1 is greedy, as validation always is."""
    length_penalty: Annotated[float, Field(ge=0, le=10)] = 1.0
    """Beam search divides log-probability by length to this power, which favours long output."""
    label_smoothing: Fraction = 0.1
    """The share of each target's probability that is spread over the vocabulary."""
    schedule: Literal["linear", "wsd", "noam", "dynamic_lr"] = "linear"
    """The learning-rate schedule: linear, wsd, noam, or MindSpore's dynamic_lr. All warm up."""
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The last share of the run, in which schedule=wsd lowers the learning rate to 0."""
    warmup_steps: NonNegativeInt | None = None
    """The number of warm-up steps. Unset: a tenth of the run."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """AdamW's decay rates for the first and second moments."""
    eps: PositiveFloat = 1e-8
    """The epsilon in AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay, applied to all parameters."""
    width: Width
    """The hidden size of the model's layers."""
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
        """Return the paths in `train_files`, `val_files` and `test_files`, for each that is set."""
        named = {key: getattr(self, key) for key in ("train_files", "val_files", "test_files")}
        return {
            key: [
                (self.data or Path()) / expand(path)
                for path in ([files] if isinstance(files, Path) else files)
            ]
            for key, files in named.items()
            if files
        }

    def with_absolute_paths(self) -> Self:
        """Return the settings with absolute paths.

        If `data` is set, `train_files`, `val_files` and `test_files` stay relative to that folder.
        """
        named = {} if self.data else self.split_files()
        absolute = {key: tuple(map(Path.resolve, paths)) for key, paths in named.items()}
        files = {key: paths if paths[1:] else paths[0] for key, paths in absolute.items()}
        return super().with_absolute_paths().model_copy(update=files)

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        idle["sharded"] = "another recipe: a translator is gathered whole"
        if self.tokenizer == "words":
            idle["pieces"] = "tokenizer=sentencepiece"
        if self.tokenizer == "sentencepiece":
            idle["min_count"] = "tokenizer=words"
        if self.schedule != "wsd":
            idle["cooldown"] = "schedule=wsd"
        if self.beam_size == 1:
            idle["length_penalty"] = "a beam_size above 1"
        return idle


class GRUSettings(TranslateSettings):
    """The settings of the recipe `translate-gru`."""

    embedding_width: Width = 256
    """The size of the word embeddings."""
    encoder_width: Width = 128
    """The hidden size of each direction of the encoder."""
    width: Width = 256
    """The hidden size of the decoder and of the attention."""
    dropout: Fraction = 0.2
    """The share of activations that are dropped in training."""
    teacher_forcing: Probability = 1.0
    """The probability that a training sentence is decoded from its true previous tokens."""
    tie_output: bool = True
    """Whether the output layer shares its weight with the target embedding."""
    epochs: Epochs = 5
    clip_grad: bool | list[Clip] = [{"tensor_norm": 1.0}]  # noqa: RUF012
    loss_scale: float | LossScalePolicy | None = LossScalePolicy(initial=1024)


class TransformerSettings(TranslateSettings):
    """The settings of the recipe `translate-transformer`."""

    layers: Annotated[int, Field(gt=0, le=1000)] = 3
    """The number of layers in the encoder, and also in the decoder."""
    width: Annotated[int, Field(gt=0, le=65_536, multiple_of=2)] = 128
    heads: PositiveInt = 4
    """The number of heads in each attention layer."""
    feed_forward_width: Width = 256
    """The hidden size of each layer's feed-forward network."""
    preprocess: str = ""
    """The operations before each sublayer, in order: n is layer norm, d is dropout."""
    postprocess: str = "dan"
    """The operations after each sublayer: n is layer norm, d dropout, a adds the residual."""
    dropout: Fraction = 0.1
    """The dropout rate on the embeddings, and for each d in preprocess or postprocess."""
    attention_dropout: Fraction = 0.0
    """The dropout rate on the attention weights."""
    relu_dropout: Fraction = 0.0
    """The dropout rate after the ReLU of the feed-forward network."""
    weight_sharing: Literal["none", "output", "all"] = "output"
    """What is tied to the target embedding: none, output, or all (output and source embedding)."""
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
