"""The tables and pictures of a network's mistakes that a recipe gives to the run's report."""

import base64
import io
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from PIL import Image
from pydantic import BaseModel, Field, NonNegativeInt, model_validator

FILE_NAME = "findings.json"
THUMBNAIL_SIDE = 192


class Table(BaseModel):
    """A table in the report, such as the scores by class or sample translations."""

    kind: Literal["table"] = "table"
    title: str
    note: str = ""
    headings: list[str]
    rows: Sequence[Sequence[str | int | float | None]]


class Confusion(BaseModel):
    """A confusion matrix: `counts[i][j]` items of `classes[i]` were predicted as `classes[j]`."""

    kind: Literal["confusion"] = "confusion"
    title: str = "Confusion matrix"
    note: str = ""
    classes: list[str]
    counts: list[list[NonNegativeInt]]

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if {len(self.counts), *map(len, self.counts)} != {len(self.classes)}:
            raise ValueError("counts needs a row and a column for each class")
        return self


class Thumbnail(BaseModel):
    """A small PNG picture in Base64, and its caption."""

    png: str = Field(pattern=r"^[A-Za-z0-9+/]+=*$")
    caption: str = ""

    @classmethod
    def of(cls, picture: Image.Image, caption: str = "", side: int = THUMBNAIL_SIDE) -> Self:
        """Return a thumbnail of `picture`, shrunk to at most `side` pixels each way."""
        small, file = picture.copy(), io.BytesIO()
        small.thumbnail((side, side))
        small.save(file, "PNG")
        printable = caption.encode(errors="replace").decode()  # a file's name may not be UTF-8
        return cls(png=base64.b64encode(file.getvalue()).decode(), caption=printable)


class Gallery(BaseModel):
    """A row of pictures in the report, each shown `height` pixels high."""

    kind: Literal["gallery"] = "gallery"
    title: str
    note: str = ""
    height: int = 96
    pictures: list[Thumbnail]


class MarkedText(BaseModel):
    """A text in `parts` that alternate between plain and marked, starting with a plain part."""

    caption: str = ""
    parts: list[str]


class MarkedTexts(BaseModel):
    """Texts in the report in which some parts are marked, such as the tokens that are learnt."""

    kind: Literal["texts"] = "texts"
    title: str
    note: str = ""
    texts: list[MarkedText]


Finding = Annotated[Table | Confusion | Gallery | MarkedTexts, Field(discriminator="kind")]


class Findings(BaseModel):
    """The contents of a run's `findings.json`: report sections about the network at `step`."""

    step: int
    sections: list[Finding]
