"""The settings of the language-model recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from truestep.recipes.config.paths import expand
from truestep.recipes.config.settings import Clip, Epochs, ScoreOn, Section, Settings, Size, Width

Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]

WITH_LORA: dict[str, Any] = {"lr": 2e-4, "checkpoint": {"trainable_only": True}}
"""The defaults that replace the usual defaults when LoRA is on."""


class LoRASettings(Section):
    """The settings of LoRA, which trains W + alpha / rank * B A with W frozen (Hu et al., 2021)."""

    rank: Width = 16
    """The rank of the update B A."""
    alpha: PositiveFloat = 32.0
    """The update is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """The dropout rate on the adapter's input."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """The layers to adapt, by the ends of their names. Unset: all linear layers but the output."""
    bits: Literal[4] | None = None
    """4 holds the frozen linear layers in 4-bit NF4 through bitsandbytes, which is QLoRA."""
    merge: bool = True
    """Whether `export` adds the update to the weights. false writes only the adapter."""


class DPOSettings(Section):
    """The settings of DPO, which trains on pairs of a chosen and a rejected answer."""

    beta: PositiveFloat = 0.1
    """How closely the model is held to what it was at the start. A higher value holds it closer."""
    lr: PositiveFloat | None = None
    """The peak learning rate on pairs, unless you set `lr`. Unset: a tenth of `lr`'s default."""


Column = Name | Literal[False] | None


class ColumnSettings(Section):
    """The names that the fields of a record have in the data. false ignores a field."""

    text: Column = None
    """The column with a document, all of which is learnt."""
    prompt: Column = None
    """The column with a prompt, as text or as messages."""
    completion: Column = None
    """The column with the answer to the prompt."""
    messages: Column = None
    """The column with a chat's list of messages."""
    system: Column = None
    """The column with the system message."""
    tools: Column = None
    """The column with the tools that the assistant may call."""
    instruction: Column = None
    """The column with the user's instruction, as in Alpaca's form."""
    input: Column = None
    """The column with the text that follows the instruction."""
    output: Column = None
    """The column with the answer to the instruction."""
    history: Column = None
    """The column with the pairs of question and answer before the instruction or prompt."""
    chosen: Column = None
    """The column with the better answer of a preference pair."""
    rejected: Column = None
    """The column with the worse answer of a preference pair."""
    label: Column = None
    """The column in which false marks an answer that must not be learnt."""
    train: Column = None
    """The column in which false marks a record of any form that must not be learnt."""

    @model_validator(mode="after")
    def _input_follows_an_instruction(self) -> Self:
        if self.input and any([self.prompt, self.completion, self.messages, self.text]):
            raise ValueError(
                "columns.input is read only after an instruction. Name the other columns with "
                "columns.instruction and columns.output."
            )
        return self


class LanguageModelSettings(Settings):
    """The settings of the recipe `language-model`."""

    reads_hub = True

    model: Name | None = None
    """The model: a name on the Hub, a folder of `save_pretrained`, an adapter or an earlier run."""
    revision: Name | None = None
    """The model's branch, tag or commit on the Hub."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype in which the model is loaded. LoRA's weights are always float32."""
    lora: bool | LoRASettings = False
    """Train with LoRA: true, or any of rank, alpha, dropout, targets, bits and merge."""
    dpo: DPOSettings = DPOSettings()
    """For data of preference pairs: DPO's beta, and lr."""
    val_data: Path | None = None
    """A file or folder to validate on, in place of a validation split in --data."""
    score_on: ScoreOn = "test"
    """The split for the final scores: test (val if the data has no test split), or val."""
    score_before: bool = True
    """Also score the model before its first step."""
    columns: ColumnSettings = ColumnSettings()
    """The data's names for a record's fields, as in columns.prompt=question."""
    mix: dict[Name, NonNegativeFloat] = {}  # noqa: RUF012
    """Each source's share of the learnt tokens, by file or folder: mix.wiki=3 mix.code=1."""
    max_items: PositiveInt | None = None
    """End the run after this many learnt tokens, or preference pairs, in place of `epochs`."""
    as_chat: bool = False
    """Read each prompt and completion as a user's and an assistant's message."""
    chat_template: Path | None = None
    """A Jinja file that replaces the model's chat template."""
    inline: list[Literal["system", "tools", "reasoning"]] = []  # noqa: RUF012
    """What to write into the messages' text, for a chat template that has no place for it."""
    max_length: Annotated[int, Field(ge=2, le=1 << 24)] | None = None
    """The most tokens in a sequence. Unset: 2048, or the model's limit if that is less."""
    packing: bool = True
    """Pack several documents into one sequence if the model supports it. The loss is the same."""
    samples: Annotated[int, Field(ge=0, le=1000)] = 4
    """The number of sample generations in the report."""
    max_new_tokens: Size = 128
    """The most tokens to generate for a prompt."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature of `predict`. 0 takes the likeliest token."""
    schedule: Literal["linear", "cosine", "wsd", "constant"] = "linear"
    """The schedule after the warm-up: linear, cosine, wsd (hold, then cool down) or constant."""
    min_lr: NonNegativeFloat = 0
    """The final learning rate of schedule=linear or cosine."""
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The last share of the run, in which schedule=wsd lowers the learning rate to 0."""
    warmup_steps: NonNegativeInt | None = None
    """The number of warm-up steps. Unset: 3% of the run."""
    optimizer: Literal["adamw", "adamw8bit", "adafactor", "lion", "sgd"] = "adamw"
    """The optimizer: adamw, adamw8bit (of bitsandbytes), adafactor, lion or sgd."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's decay rates for the first and second moments."""
    eps: PositiveFloat = 1e-8
    """The epsilon in AdamW's denominator."""
    momentum: Fraction = 0.9
    """The momentum of sgd."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimizer's weight decay. Biases and norms are not decayed."""
    epochs: Epochs = 1
    batch_size: Size = 8
    """The number of examples in a batch, on each rank."""
    lr: PositiveFloat = 2e-5
    """The peak learning rate. With LoRA the default is 2e-4. On pairs, see `dpo`."""
    clip_grad: bool | list[Clip] = [{"norm": 1.0}]  # noqa: RUF012

    @field_validator("lora")
    @classmethod
    def _true_is_the_defaults(cls, lora: bool | LoRASettings) -> bool | LoRASettings:
        return LoRASettings() if lora is True else lora

    @field_validator("mix")
    @classmethod
    def _reads_a_source(cls, mix: dict[str, float]) -> dict[str, float]:
        if mix and not any(mix.values()):
            raise ValueError("at least one weight must be above 0.")
        return mix

    @field_validator("max_items", mode="before")
    @classmethod
    def _may_have_an_exponent(cls, items: Any) -> Any:
        return int(items) if isinstance(items, float) and items.is_integer() else items

    @model_validator(mode="after")
    def _can_be_divided(self) -> Self:
        if self._needs_whole_weights and self.strategy in ("sharded", "tensor_parallel", "plan"):
            raise ValueError(
                f"{self._needs_whole_weights} needs whole weights on each rank, so it doesn't work "
                f"with strategy={self.strategy}. Use strategy=data_parallel."
            )
        return self

    @property
    def _needs_whole_weights(self) -> str | None:
        """The setting that rules out sharded or split weights, as text, or None."""
        if self.adapter and self.adapter.bits:
            return "lora.bits=4"
        is_whole = self.optimizer in ("adamw8bit", "adafactor")
        return f"optimizer={self.optimizer}" if is_whole else None

    def trainer_options(self) -> dict[str, Any]:
        options = super().trainer_options()
        if self._needs_whole_weights and options["strategy"] == "auto":
            options["strategy"] = "data_parallel"
        return options

    @property
    def has_default_lr(self) -> bool:
        """Whether `lr` has its default value, which depends on `lora`."""
        usual = LanguageModelSettings.model_fields["lr"].default
        return self.lr == (WITH_LORA["lr"] if self.adapter else usual)

    @property
    def lr_on_pairs(self) -> float:
        """The peak learning rate of DPO."""
        return (self.dpo.lr or self.lr / 10) if self.has_default_lr else self.lr

    @property
    def adapter(self) -> LoRASettings | None:
        """The LoRA settings, or None if the whole model is trained."""
        return self.lora if isinstance(self.lora, LoRASettings) else None

    @property
    def named_columns(self) -> dict[str, str | bool]:
        """The entries of `columns` that are set."""
        return self.columns.model_dump(exclude_none=True)

    def with_absolute_paths(self) -> Self:
        named = {"val_data": self.val_data, "chat_template": self.chat_template}
        paths: dict[str, Any] = {key: expand(path).resolve() for key, path in named.items() if path}
        if self.model and (self.model.startswith((".", "~")) or expand(self.model).exists()):
            paths["model"] = str(expand(self.model).resolve())
        return super().with_absolute_paths().model_copy(update=paths)

    def named_code(self) -> list[str]:
        return []  # `model` is never imported.

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.model and Path(self.model).is_absolute():
            idle["revision"] = "a model from the Hub"
        if self.schedule != "wsd":
            idle["cooldown"] = "schedule=wsd"
        if self.schedule not in ("linear", "cosine"):
            idle["min_lr"] = "schedule=linear or cosine"
        if not self.optimizer.startswith("adamw"):
            idle |= dict.fromkeys(["betas", "eps"], "optimizer=adamw")
        if self.optimizer != "sgd":
            idle["momentum"] = "optimizer=sgd"
        if self.max_items:
            idle["epochs"] = "max_items=null"
        return idle
