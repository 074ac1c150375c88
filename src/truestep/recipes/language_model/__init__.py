"""Fine-tuning a Hugging Face causal language model, whole or with LoRA."""

from truestep.recipes.language_model.recipe import LanguageModel

__all__ = ["LanguageModel"]
