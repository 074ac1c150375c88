"""Fine-tune a Hugging Face language model, with accumulation weighted by tokens.

    python examples/hugging_face.py multi30k/train.en.gz multi30k/val.en.gz

Each file has one sentence a line, plain or gzipped. The four batches of a step have different
numbers of tokens, and the update equals that of one large batch with all their sentences.
"""

import argparse
import gzip
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import truestep as ts


def sentences(path):
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        return [line.strip() for line in file if line.strip()]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", default="runs/language-model")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model)

    def collate(lines):
        batch = tokenizer(lines, padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    trainer = ts.create_trainer(
        model,
        ts.CausalLM(),  # The model's usual loss, computed without holding all the logits
        torch.optim.AdamW(model.parameters(), lr=options.lr),
        {"perplexity"},
        amp_level="auto",
        gradient_accumulation_steps=4,
        clip_grad=True,
        clip_value=1.0,
    )
    data = DataLoader(sentences(options.train), 4, shuffle=True, collate_fn=collate)
    validation = DataLoader(sentences(options.validation)[:128], 16, collate_fn=collate)

    print(f"perplexity before {trainer.eval(validation)['perplexity']:.1f}")
    callbacks = [ts.ProgressBar(), ts.Checkpoint(options.out, every_minutes=5, keep=1)]
    trainer.train(None, data, max_steps=options.steps, callbacks=callbacks)
    print(f"perplexity after {trainer.eval(validation)['perplexity']:.1f}")


if __name__ == "__main__":
    main()
