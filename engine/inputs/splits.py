"""The names by which a folder or a table gives a split."""

from pathlib import PurePosixPath

SPLITS = ("train", "val", "test")
PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_of(patch: str) -> str | None:
    """By the nearest train, val or test folder above it in this path."""
    folders = reversed(PurePosixPath(patch.lower()).parts[:-1])
    return next((PART_NAMES[folder] for folder in folders if folder in PART_NAMES), None)
