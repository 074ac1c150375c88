"""Converting text to token ids and back: by words if it is tokenised, or by sentencepiece."""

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
    """A vocabulary with one id per word, for text that has spaces between all its tokens."""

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
        """Write to `path` the words that occur at least `min_count` times, most frequent first."""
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
        """Encode untokenised text, such as a sentence that a user typed for `predict`.

        Punctuation is split from unknown words, and the text is lower-cased if the vocabulary is.
        """
        tokens: list[str] = []
        for word in (sentence.lower() if self.lower_case else sentence).split():
            tokens += [word] if word in self.ids or word in MARKS else _TYPED_TOKEN.findall(word)
        return self.encode(" ".join(tokens))

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.words[index] for index in ids if index not in (PAD, END))


class Pieces:
    """A sentencepiece vocabulary (byte-pair encoding), for text that is not tokenised."""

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
        """Train a sentencepiece model of at most `most` pieces, and write it to `path`."""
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
