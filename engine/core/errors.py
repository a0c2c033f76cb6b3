"""The errors that a user can mend. Their messages are shown as they are, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from slidewise.engine.core.urls import without_credentials


class SlidewiseError(Exception):
    """The job cannot start, or cannot go on."""

    def __init__(self, *arguments: object) -> None:
        """A message may quote a table's cell or a path, and that may be a signed URL."""
        super().__init__(*(without_credentials(each) if type(each) is str else each for each in arguments))


class SlideError(SlidewiseError):
    """One input cannot be embedded; the others can."""


class BrokenChunkError(SlideError):
    """One stored tile does not decode; the rest of its slide may."""


class StoppedError(SlidewiseError):
    """A run that had started cannot go on, as when the disk is full. What it finished is kept."""


def missing_extra(package: str, extra: str) -> SlidewiseError:
    """The error for an optional package that is absent, which names the extra that brings it."""
    return SlidewiseError(f"{package} is not installed. It comes with the `{extra}` extra: pip install '.[{extra}]'.")


def needs_encoder(folder: str) -> SlidewiseError:
    """The refusal of anything that would have to make more features like those of an imported folder."""
    return SlidewiseError(
        f"The features of {folder} were imported from another tool, so Slidewise has no encoder to make more of them. "
        "Extract the new features with that tool and run `slidewise import`, or embed all the slides with an "
        "--encoder of Slidewise's under another name."
    )


def check_format(path: Path, version: int, newest: int) -> None:
    """Refuse the file at `path` if its format's `version` is later than the `newest` that this release reads."""
    if version > newest:
        raise SlidewiseError(f"{path} has format {version}, from a newer Slidewise than this one.")


def cause(error: BaseException) -> str:
    """A library's error in one line."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().partition("\n")[0][:300] or type(error).__name__


@contextmanager
def accessing(verb: str, path: str | Path) -> Iterator[None]:
    """Even `Path.exists` raises, below a folder that is out of reach."""
    try:
        yield
    except OSError as error:
        raise SlidewiseError(f"Cannot {verb} {path}: {cause(error)}.") from error


reading = partial(accessing, "read")
writing = partial(accessing, "write")
