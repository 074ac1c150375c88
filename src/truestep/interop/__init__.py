"""Weights and data that MindSpore, MindCV and Paddle wrote, read without those frameworks."""

from truestep.interop.mindcv_layouts import use_same_stem_pool
from truestep.interop.mindrecord import MindRecordDataset
from truestep.interop.numpy_pickle import read_numpy_pickle
from truestep.interop.report import WeightReport
from truestep.interop.weights import SAME_STEM_POOL, load_weights

__all__ = [
    "SAME_STEM_POOL",
    "MindRecordDataset",
    "WeightReport",
    "load_weights",
    "read_numpy_pickle",
    "use_same_stem_pool",
]
