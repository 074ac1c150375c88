"""The keys of the language-model recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    field_validator,
)

from truestep.recipes.config.settings import Clip, Epochs, ScoreOn, Section, Settings, Size, Width

Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]

WITH_LORA: dict[str, Any] = {"lr": 2e-4, "checkpoint": {"trainable_only": True}}
"""The defaults that differ with LoRA."""


class LoRASettings(Section):
    """A low-rank update of frozen weights: W + alpha / rank * B A (Hu et al., 2021)."""

    rank: Width = 16
    alpha: PositiveFloat = 32.0
    dropout: Fraction = 0.0
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """The ends of the adapted layers' names. Unset: every linear layer but the output."""
    merge: bool = True
    """`export` adds the update to the weights. false writes the adapter alone."""


class LanguageModelSettings(Settings):
    """The keys of `language-model`."""

    model: Name | None = None
    """A name on the Hugging Face Hub, or a folder that `save_pretrained` wrote."""
    revision: Name | None = None
    """A branch, tag or commit on the Hub."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the loaded weights. LoRA's own are always float32."""
    lora: bool | LoRASettings = False
    """true, or any of rank, alpha, dropout, targets and merge. false trains the whole model."""
    val_data: Path | None = None
    """A file or folder to validate on, in place of any in --data."""
    score_on: ScoreOn = "test"
    """The split of the final scores: test if the data has one, or val."""
    score_before: bool = True
    """Also score the model before its first step."""
    as_chat: bool = False
    """Read each prompt and completion as a user's and an assistant's message."""
    chat_template: Path | None = None
    """A Jinja file, in place of the model's own template."""
    max_length: Annotated[int, Field(ge=2, le=1 << 24)] | None = None
    """In tokens. Unset: 2048, or the model's limit if that is less."""
    packing: bool = True
    """Put several documents in a row, where the model keeps them apart. The loss is the same."""
    samples: Annotated[int, Field(ge=0, le=1000)] = 4
    """Generations to show in the report."""
    max_new_tokens: Size = 128
    """The longest generation."""
    temperature: NonNegativeFloat = 0.0
    """For `predict`. 0 takes the likeliest token."""
    warmup_steps: NonNegativeInt | None = None
    """Unset: 3% of the run."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's, on matrices only."""
    epochs: Epochs = 1
    batch_size: Size = 8
    """Documents in a batch, on each rank."""
    lr: PositiveFloat = 2e-5
    """The peak learning rate. With LoRA the default is 2e-4."""
    clip_grad: bool | list[Clip] = [{"norm": 1.0}]  # noqa: RUF012

    @field_validator("lora")
    @classmethod
    def _true_is_the_defaults(cls, lora: bool | LoRASettings) -> bool | LoRASettings:
        return LoRASettings() if lora is True else lora

    @property
    def adapter(self) -> LoRASettings | None:
        return self.lora if isinstance(self.lora, LoRASettings) else None

    def named_code(self) -> list[str]:
        return []  # `model` is never imported.

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.model and Path(self.model).is_absolute():
            idle["revision"] = "a model from the Hub"
        return idle
