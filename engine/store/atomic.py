"""Write a file whole or not at all, without locks."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from slidewise.engine.errors import SlidewiseError, cause

TEMPORARY = re.compile(r"\.(?P<final>.+)\.(?P<writer>[\w-]+-\d+)\.tmp", re.DOTALL)


def writer_name(pid: int | None = None) -> str:
    host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0])[-24:]
    return f"{host}-{pid or os.getpid()}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SlidewiseError(f"Cannot write {path}: {cause(error)}.") from error


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only when the block ends well.

    Another job removes our temporary file only once `path` is there, so its loss is no error.
    """
    temporary = path.with_name(f".{path.name}.{writer_name()}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("w+b") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            try:
                temporary.replace(path)
            except FileNotFoundError:
                if not path.exists():
                    raise
        finally:
            temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """For small files that a rerun would write again, and that are therefore not flushed to the disk."""
    with atomic_file(path, durable=False) as file:
        file.write(content)


def temporary_files(root: Path) -> Iterator[tuple[Path, Path, str]]:
    """Each temporary file below `root`, the file it was to become, and its writer."""
    for folder, _, names in os.walk(root):
        for name in names:
            if found := TEMPORARY.fullmatch(name):
                yield Path(folder, name), Path(folder, found["final"]), found["writer"]


def has_ended(writer: str) -> bool:
    """Whether the writer is known to be dead, which can be told only on its own machine."""
    pid = int(writer.rpartition("-")[2])
    if writer == writer_name(pid):
        with suppress(PermissionError):
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return True
    return False
