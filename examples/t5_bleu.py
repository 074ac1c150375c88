"""Fine-tune T5 to translate, and let the BLEU of its translations choose the best checkpoint.

python examples/t5_bleu.py train.en train.de val.en val.de

The files hold a sentence a line. Needs transformers.
"""

import argparse
from pathlib import Path

import sacrebleu
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

import truestep as ts


class Bleu:
    def reset(self):
        self.translations, self.references = [], []

    def update(self, translations, references):
        self.translations += translations
        self.references += references

    def compute(self):
        return sacrebleu.corpus_bleu(self.translations, [self.references]).score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=4)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/t5"))
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    network = AutoModelForSeq2SeqLM.from_pretrained(args.model)

    def loader(*files):
        sides = (file.read_text(encoding="utf-8").splitlines() for file in files)
        pairs = [tokenizer(args.prefix + a, text_target=b) for a, b in zip(*sides, strict=True)]
        return DataLoader(pairs, 8, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))

    def translate(network, batch):
        labels = batch["labels"].where(batch["labels"] >= 0, tokenizer.pad_token_id)
        generated = network.generate(
            batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=64
        )
        return tuple(
            tokenizer.batch_decode(t, skip_special_tokens=True) for t in (generated, labels)
        )

    trainer = ts.create_trainer(
        network,
        None,
        torch.optim.AdamW(network.parameters(), args.lr),
        {"bleu": Bleu()},
        eval_step=translate,
        gradient_accumulation_steps=2,
        clip_grad=True,
        clip_value=1.0,
    )
    checkpoint = ts.Checkpoint(args.out / "checkpoints", keep=1, best="bleu")
    validation = loader(*args.files[2:])
    trainer.train(
        args.epochs,
        loader(*args.files[:2]),
        eval_data=validation,
        callbacks=[ts.ProgressBar(), checkpoint],
    )

    ts.load_weights(network, checkpoint.best_path)
    bleu, weights = trainer.eval(validation)["bleu"], trainer.full_state_dict()
    if trainer.rank == 0:
        network.save_pretrained(args.out / "best", state_dict=weights)
        print(f"best bleu {bleu:.1f}")


if __name__ == "__main__":
    main()
