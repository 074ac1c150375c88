"""Tiny versions of the jobs that people bring, each with its loss written out by hand."""

import functools

import torch

from support.real_jobs import batch_types, detection, hugging_face, objectives
from support.real_jobs.base import LENGTHS, SPLITS, RealJob, own_loss, sgd, token_samples
from support.real_jobs.hugging_face import llama
from support.real_jobs.objectives import (
    Distilled,
    TwoTowers,
    contrastive_loss,
    encode_pair,
    info_nce,
    masked,
)

__all__ = [
    "JOBS",
    "LENGTHS",
    "SPLITS",
    "Distilled",
    "RealJob",
    "TwoTowers",
    "contrastive_loss",
    "encode_pair",
    "info_nce",
    "job",
    "llama",
    "masked",
    "own_loss",
    "sgd",
    "token_samples",
    "train_all",
]

JOBS = {
    "LoRA": hugging_face.lora,
    "prompt tuning": hugging_face.prompt_tuning,
    "DPO": hugging_face.dpo,
    "CTC, mean": functools.partial(hugging_face.ctc, "mean"),
    "CTC, sum": functools.partial(hugging_face.ctc, "sum"),
    "Llava": hugging_face.llava,
    "TrOCR": hugging_face.trocr,
    "Faster R-CNN": detection.detector,
    "graphs": batch_types.graphs,
    "dataclass": batch_types.dataclass_batches,
    "packed sequences": batch_types.packed_sequences,
    "distillation": objectives.distillation,
    "InfoNCE": objectives.contrastive,
    "terms, measured": functools.partial(objectives.terms_with_their_own_counts, "auto"),
    "terms, declared": functools.partial(
        objectives.terms_with_their_own_counts, {"tags": objectives.tags_in, "y": "samples"}
    ),
    "terms, one declared": functools.partial(
        objectives.terms_with_their_own_counts, {"tags": "auto", "y": "samples"}
    ),
    "late count": objectives.late_count,
}


@functools.cache
def job(name):
    torch.manual_seed(0)
    return JOBS[name]()


def train_all(strategies):
    """On this rank, every job under each strategy."""
    split = SPLITS["unequal batches"]
    return {(n, s): job(n).trained(split, strategy=s) for n in JOBS for s in strategies}
