"""Write a file whole or not at all, without locks."""

import os
import re
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from slidewise.engine.core.errors import writing

TEMPORARY = re.compile(r"\.(?P<final>.+)\.(?P<writer>[\w-]+-\d{1,9})\.tmp", re.DOTALL)


def writer_name(pid: int | None = None) -> str:
    """Names a process of this machine, by default this one, as `HOST-NAMESPACE-PID`."""
    host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0])[-17:]
    return f"{host}-{_pid_namespace()}-{pid or os.getpid()}"


@cache
def _pid_namespace() -> str:
    """Containers may share a host name and a folder while their process ids mean different things."""
    facts = ""
    with suppress(OSError):
        facts = Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(facts.encode()) >> 8:06x}"


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A temporary name in the folder of `path`, whose file is deleted when the block ends."""
    temporary = path.with_name(f".{path.name}.{writer_name()}.tmp")
    with writing(path):
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only when the block ends well and all of it is on the disk.

    Another job removes our temporary file only once it has finished the same work, so its loss is no error.
    """
    with temporary_beside(path) as temporary:
        with temporary.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            temporary.replace(path)
        except FileNotFoundError:
            if not path.exists():
                raise


def write_atomically(path: Path, content: bytes, replace: bool = True) -> None:
    """For small files that a rerun would write again, and that are therefore not flushed to the disk."""
    with temporary_beside(path) as temporary:
        while True:
            temporary.write_bytes(content)
            with suppress(FileNotFoundError):  # another job swept it away, and ours may be the newer content
                return os.replace(temporary, path) if replace else name_if_new(temporary, path)  # noqa: PTH105


def name_if_new(temporary: Path, path: Path) -> None:
    """A hard link never replaces a file, even one that another machine made this instant."""
    try:
        path.hardlink_to(temporary)
    except OSError:  # it is there, or the file system has no links
        if not path.exists():
            temporary.replace(path)


def remove(*paths: Path) -> None:
    """Delete these files. One that is already gone is no error."""
    for path in paths:
        with writing(path):
            path.unlink(missing_ok=True)


def remove_abandoned(*paths: Path) -> None:
    """Delete the temporary files that dead processes left while writing these files."""
    for path in paths:
        for temporary in path.parent.glob(".*.tmp"):
            found = TEMPORARY.fullmatch(temporary.name)
            if found and found["final"] == path.name and has_ended(found["writer"]):
                remove(temporary)


def temporary_files(root: Path) -> Iterator[tuple[Path, Path, str]]:
    """Each temporary file below `root`, the file it was to become, and its writer."""
    for folder, _, names in os.walk(root):
        for name in names:
            found = TEMPORARY.fullmatch(name)
            if found:
                yield Path(folder, name), Path(folder, found["final"]), found["writer"]


def is_local(writer: str) -> bool:
    """Whether the writer's process id is one that this process can look up."""
    return writer == writer_name(int(writer.rpartition("-")[2]))


def has_ended(writer: str) -> bool:
    """Whether the writer is known to be dead, which can be told only on its own machine."""
    if not is_local(writer):
        return False
    try:
        os.kill(int(writer.rpartition("-")[2]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # it lives, and is another user's
        pass
    return False
