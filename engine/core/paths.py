"""A folder as a user typed it."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.urls import URL_IN_TEXT

Paths = str | Path | Sequence[str | Path]


def user_path(given: str | Path) -> Path:
    """With `~` expanded, and safe to resolve. It need not exist."""
    if URL_IN_TEXT.match(str(given)):  # or `--out s3://lab/store` would make a folder named `s3:` here
        raise SlidewiseError(f"Cannot use {given}: a path on a disk is needed here, not a URL.")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 - pathlib raises for a folder named ~old
    if str(path).startswith("~") and not os.path.lexists(home := path.parts[0]):
        raise SlidewiseError(f"Cannot use {given}: {home} is neither a user's home folder nor a folder here.")
    try:
        path.stat()
    except OSError as error:  # any other cause is named by whatever then reads or writes there
        if error.errno == errno.ELOOP:
            raise SlidewiseError(f"Cannot use {given}: it leads through a loop of symbolic links.") from error
    return path


def user_paths(given: Paths) -> list[Path]:
    """A lone path stands for a list of one."""
    return [user_path(path) for path in ([given] if isinstance(given, str | Path) else given)]
