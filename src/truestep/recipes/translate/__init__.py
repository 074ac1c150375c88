"""Translation with an attention GRU or a Transformer, on one text pipeline."""

from truestep.recipes.translate.recipe import TranslateGRU, TranslateTransformer

__all__ = ["TranslateGRU", "TranslateTransformer"]
