"""The one rule by which a table's cell, a folder or a file name says train, val or test."""

import re
import unicodedata
from pathlib import PurePosixPath

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The word, then perhaps one capital letter and digits: train, testA, val2017. Not testis, tests or valve.
SPLIT_NAME = re.compile(rf"((?i:{'|'.join(SPLIT_WORDS)}))[A-Z]?(?![A-Za-z])\d*")

SET_ENDING = re.compile(r"[ _.-]*((sub)?set|data(set)?|cohort|split)$", re.IGNORECASE)  # test_set, Training cohort


def split_named(text: str) -> str | None:
    """The split that a cell or a folder's name stands for: `Training set`, `testA` and `val2017` each name one."""
    plain = unicodedata.normalize("NFKC", text).strip(" .")
    found = SPLIT_NAME.fullmatch(SET_ENDING.sub("", plain))
    return SPLIT_WORDS.get(found[1].lower()) if found else None


def split_of(path: str, is_slide: bool = False) -> str | None:
    """The split of the nearest folder in `path` that names one, or else the split that the file's name starts with.

    Args:
        path: A path with forward slashes, below the folder that the user named.
        is_slide: A whole slide takes its split from folders only, since `test3.ndpi` is an ordinary name for one.
    """
    *folders, name = PurePosixPath(path).parts or [""]
    for folder in reversed(folders):
        if split := split_named(folder):
            return split
    found = None if is_slide else SPLIT_NAME.match(name)
    return SPLIT_WORDS.get(found[1].lower()) if found else None


def class_of(patch: str) -> str | None:
    """A patch's class is the name of its folder, unless that folder names a split."""
    folder = PurePosixPath(patch).parent.name
    return folder if folder and not split_named(folder) else None
