"""A made-up German that turns into English word by word, except that the verb moves."""

import itertools
import random

SUBJECTS = {"hund": "dog", "bär": "bear", "kind": "child", "möwe": "gull", "fuchs": "fox"}
COLOURS = {"": "", "roter": "red", "grüner": "green", "weißer": "white"}
VERBS = {"sieht": "sees", "hört": "hears", "trägt": "carries", "sucht": "seeks"}
THINGS = {"brot": "bread", "käse": "cheese", "holz": "wood", "wasser": "water", "öl": "oil"}


def toy_splits():
    """Tokenised pairs by split. No sentence is in two of them."""
    tables = (table.items() for table in (COLOURS, SUBJECTS, VERBS, THINGS))
    pairs = []
    for colour, subject, verb, thing in itertools.product(*tables):
        german = "ein", colour[0], subject[0], thing[0], verb[0], "."
        english = "a", colour[1], subject[1], verb[1], thing[1], "."
        pairs.append((" ".join(filter(None, german)), " ".join(filter(None, english))))
    random.Random(0).shuffle(pairs)
    return {"train": pairs[:340], "val": pairs[340:370], "test": pairs[370:]}


def as_typed(sentence):
    return sentence.capitalize().replace(" .", ".")


def write_toy(folder, splits=None, *, tok=True):
    folder.mkdir(exist_ok=True)
    for name, pairs in (splits or toy_splits()).items():
        for language, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
            text = "".join(f"{line if tok else as_typed(line)}\n" for line in lines)
            path = folder / f"{name}{'.tok' if tok else ''}.{language}"
            path.write_text(text, encoding="utf-8")
    return folder
