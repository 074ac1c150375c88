import gzip
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

import truestep as ts
from truestep.recipes.common.folders import class_folders
from truestep.recipes.common.images import examine, image_size, open_image
from truestep.recipes.common.text import read_lines, read_names


def test_a_class_list_from_any_editor_equals_a_clean_one(tmp_path):
    text = unicodedata.normalize("NFD", "café \r\n\r\n\tankle boot\rÉclair\r\n\r\n")
    (tmp_path / "classes.txt").write_bytes(text.encode("utf-8-sig"))
    assert read_names(tmp_path / "classes.txt") == ["café", "ankle boot", "Éclair"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat\ndog\ncat\n", "classes.txt:3: 'cat' is already on line 1"),
        (b"\n\n", "is empty"),
        ("café".encode("cp1252"), "not UTF-8"),
        ("cat\ndog".encode("utf-16-le"), "not UTF-8"),
        (b"\n" * 100_001, "100,000 lines"),
        (b"a" * 1_000_001, "1,000,000 characters"),
    ],
    ids=["twice", "empty", "cp1252", "utf-16", "many", "long"],
)
def test_a_bad_class_list_is_refused(tmp_path, content, message):
    (tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(ts.InputError, match=message):
        read_names(tmp_path / "classes.txt")


def test_lines_keep_their_numbers(tmp_path):
    path = tmp_path / "text.gz"
    path.write_bytes(gzip.compress("a\u2028b\x0cc\r\n\r\nd".encode()))
    assert read_lines(path) == ["a\u2028b\x0cc", "", "d"]
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(ts.InputError, match="not a whole gzip file"):
        read_lines(path)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "jpg"), ("I;16", "png")],
)
def test_every_kind_of_picture_gives_the_same_grey(tmp_path, mode, suffix):
    grey = Image.new("RGB", (8, 8), (102,) * 3)
    picture = Image.new(mode, (8, 8), 102 * 257) if mode == "I;16" else grey.convert(mode)
    picture.save(tmp_path / f"a.{suffix}")
    pixels = np.asarray(open_image(tmp_path / f"a.{suffix}"), dtype=int)
    assert pixels.shape == (8, 8, 3)
    assert abs(pixels - 102).max() <= 1  # JPEG rounds


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 200, 9, 0)).save(tmp_path / "a.png")
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_a_turned_photograph_is_put_upright(tmp_path, suffix):
    upright = Image.new("RGB", (16, 32))
    upright.paste((255, 255, 255), (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a.{suffix}"
    upright.rotate(90, expand=True).save(path, exif=exif)
    picture = open_image(path)
    assert picture.size == image_size(path) == (16, 32)
    assert picture.getpixel((8, 4))[0] > 240 > 15 > picture.getpixel((8, 28))[0]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_a_picture_past_the_limit_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    patched = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(ts.InputError, match="80,000,000 pixels"):
        open_image(patched)


def test_a_damaged_picture_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(ts.InputError, match=r"cut\.jpg can't be read"):
        open_image(tmp_path / "cut.jpg")
    with pytest.raises(ts.InputError, match=r"page\.jpg is not a picture"):
        image_size(tmp_path / "page.jpg")


def test_pictures_that_are_left_out_and_names_that_cannot_be_kept_are_reported(tmp_path):
    (tmp_path / "a\nb").mkdir()
    for name in ("1.png", "2.HEIC"):
        (tmp_path / "a\nb" / name).touch()
    with pytest.warns(UserWarning, match="HEIC"), pytest.raises(ts.InputError, match="Rename it"):
        class_folders(tmp_path)


def test_class_folders_skip_litter_and_find_every_spelling(tmp_path):
    cafe = unicodedata.normalize("NFD", "café au lait")
    pictures = [f"{cafe}/A 1.JPG", f"{cafe}/more/é.Png", "tea/b.jpeg"]
    litter = [".DS_Store", "tea/._b.jpeg", "tea/Thumbs.db", "__MACOSX/tea/b.jpeg", "notes.txt"]
    for name in (*pictures, *litter, ".ipynb_checkpoints/c.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "tea/loop").symlink_to(tmp_path)
    assert class_folders(tmp_path) == {
        "café au lait": [tmp_path / name for name in pictures[:2]],
        "tea": [tmp_path / pictures[2]],
    }


def test_colour_of_twelve_bits_is_not_flattened_in_silence(tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(struct.pack(">B3H", 0, 4095, 2000, 0))
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.warns(UserWarning, match="16 bits a channel"):
        examine(tmp_path / "a.png")
