"""Text to ids and back: whole words for tokenised text, and sentencepiece for the rest."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import sentencepiece

from truestep.errors import InputError
from truestep.recipes.common.text import read_lines
from truestep.recipes.translate.tokens import END, MARKS, PAD, START, UNKNOWN

_TYPED_TOKEN = re.compile(r"\w+(?:(?:-|(?<=\d)[.,:](?=\d))\w+)*|(?<=\w)'\w+|\S")


class Words:
    """One id for each word of text that has spaces between its tokens."""

    suffix = ".words"
    bleu_tokenizer = "none"

    def __init__(self, path: Path) -> None:
        self.words = read_lines(path)
        if tuple(self.words[: len(MARKS)]) != MARKS:
            raise InputError(f"{path} is not a vocabulary of truestep's. Copy the run again.")
        self.ids = {word: index for index, word in enumerate(self.words) if word not in MARKS}
        self.lower_case = all(word == word.lower() for word in self.words)

    @staticmethod
    def learn(sentences: Iterable[str], path: Path, min_count: int) -> None:
        counts = Counter(word for sentence in sentences for word in sentence.split())
        words = [word for word, n in counts.most_common() if n >= min_count and word not in MARKS]
        if not words:
            raise InputError(
                f"no word occurs min_count={min_count} times in one side of the training text. "
                "Set min_count=1, or add text."
            )
        path.write_text("".join(f"{word}\n" for word in (*MARKS, *words)), encoding="utf-8")

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, sentence: str) -> list[int]:
        return [self.ids.get(word, UNKNOWN) for word in sentence.split()]

    def encode_typed(self, sentence: str) -> list[int]:
        """For text as people type it, with capitals and with punctuation on its words."""
        tokens: list[str] = []
        for word in (sentence.lower() if self.lower_case else sentence).split():
            tokens += [word] if word in self.ids or word in MARKS else _TYPED_TOKEN.findall(word)
        return self.encode(" ".join(tokens))

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.words[index] for index in ids if index not in (PAD, END))


class Pieces:
    """A byte-pair encoding, which splits and joins raw text itself."""

    suffix = ".model"
    bleu_tokenizer = "13a"

    def __init__(self, path: Path) -> None:
        self.processor = sentencepiece.SentencePieceProcessor()
        try:
            self.processor.load_from_serialized_proto(path.read_bytes())
        except RuntimeError:
            raise InputError(f"{path} is not a sentencepiece model. Copy the run again.") from None

    @staticmethod
    def learn(sentences: Iterable[str], path: Path, most: int) -> None:
        try:
            with path.open("wb") as file:
                sentencepiece.SentencePieceTrainer.train(
                    sentence_iterator=iter(sentences),
                    model_writer=file,
                    model_type="bpe",
                    vocab_size=most,
                    hard_vocab_limit=False,
                    character_coverage=1.0,
                    unk_id=UNKNOWN,
                    pad_id=PAD,
                    bos_id=START,
                    eos_id=END,
                    unk_surface=MARKS[UNKNOWN],
                    minloglevel=2,
                )
        except RuntimeError as error:
            raise InputError(
                f"sentencepiece can't learn pieces={most} from the training text. There must be "
                f"more pieces than different characters. It says: {str(error).rpartition('] ')[2]}"
            ) from None

    def __len__(self) -> int:
        return len(self.processor)

    def encode(self, sentence: str) -> list[int]:
        return self.processor.encode(sentence)

    encode_typed = encode

    def decode(self, ids: Iterable[int]) -> str:
        return self.processor.decode(list(ids))


Vocabulary = Words | Pieces
