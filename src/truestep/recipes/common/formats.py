"""Naming the formats of pictures and labels that are not read, for the message of a refusal."""

import re
from pathlib import Path

from truestep.recipes.common.file_tree import FileTree

_SAVE = "Save the pictures in it as JPEG or PNG files."
_CONVERT = "Convert the pictures to JPEG, PNG or TIFF."
_FORMATS = (  # (the end of a file's name, what the file is, what to do)
    (r"\.(zip|7z|rar|tar|tgz|tar\.(gz|bz2|xz|zst))", "an archive", "Unpack it."),
    (r"\.(hei[cf]|avif|jxl|jp2|cr2|nef|dng|svg|psd|exr)", "a picture in another format", _CONVERT),
    (r"\.(dcm|dicom)", "a DICOM file", _CONVERT),
    (r"\.nii(\.gz)?", "a NIfTI volume", "Save its slices as PNG or TIFF files."),
    (r"\.(mp4|avi|mov|mkv|webm)", "a video", "Save its frames as JPEG or PNG files."),
    (r"\.tfrecords?(-\d+-of-\d+)?", "a TFRecord file", _SAVE),
    (r"\.rec", "a RecordIO file", _SAVE),
    (r"\.mdb", "an LMDB database", _SAVE),
    (r"\.(h5|hdf5)", "an HDF5 file", _SAVE),
    (r"\.np[yz]", "a NumPy array", _SAVE),
    (r"^data_batch_\d", "CIFAR-10's Python version, a pickle", "Download the binary version."),
    (r"\.(xlsx?|ods)", "a spreadsheet", "Save it as CSV in UTF-8."),
    (r"\.mat", "a MATLAB file", "Save the labels in it as a CSV file of file names and labels."),
)
_PATTERN = re.compile("|".join(f"(?P<f{n}>{row[0]})$" for n, row in enumerate(_FORMATS)), re.I)


def unread_format(tree: FileTree, folder: Path) -> str:
    """Return sentences that name a file in or below `folder` whose format is known but not read.

    They start with a space, and say what to do. Without such a file, the result is empty.
    """
    for path in tree.below(folder) if folder.is_dir() else [folder]:
        if match := _PATTERN.search(path.name):
            _, kind, repair = _FORMATS[int(str(match.lastgroup)[1:])]
            return f" {tree.name_of(path)} is {kind}, which is not read. {repair}"
    return ""
