"""The folder that a command writes: claimed before any work, tied to one job, and published whole.

    with RunFolder(out, "mil", outputs=("results.json", "report.html", "models")) as folder:
        folder.check_job({"seed": 0, "labels": digest})   # refuses a folder that holds another job
        with folder.open("checkpoint.safetensors") as file:  # takes its name at once, for resuming
            ...
        folder.publish({"report.html": page, "results.json": results})  # all of them or none, the last one last

A hidden manifest records the job and its files. Nothing that it does not list is ever replaced or deleted.
"""

import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

from slidewise.engine.core.atomic import atomic_file, has_ended, remove, temporary_files
from slidewise.engine.core.claim import Claim
from slidewise.engine.core.errors import SlidewiseError, check_format, reading, writing
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.threads import in_background

FORMAT_VERSION = 1
MANIFEST = ".slidewise-run.json"
MAX_FLUSHING = 8  # staged files that are on their way to the disk at once
STAGING = ".slidewise-staging"


@dataclass(frozen=True)
class Manifest:
    """What a folder holds."""

    command: str
    job: dict[str, Any] = field(default_factory=dict)  # the settings and data that decide the results
    outputs: list[str] = field(default_factory=list)  # the files and folders that the command may write and replace
    published: list[str] = field(default_factory=list)  # the files of its last results
    finished: bool = False


class RunFolder:
    """A context that holds a folder for one job. A job that fails before its first write leaves no trace.

    Args:
        path: The folder, which need not exist.
        command: The command's name. A folder that another command wrote is refused.
        outputs: The files and folders in it that the command may write. If one of them exists and is not that of an
            earlier run of this command, the folder is refused.
        read_unlisted: For a folder without a manifest, as version 0.2.0 wrote them: a function of the folder that
            gives the `Manifest` that it would have, or None if this command did not write it.
    """

    def __init__(
        self,
        path: str | Path,
        command: str,
        outputs: Iterable[str] = (),
        read_unlisted: Callable[[Path], Manifest | None] | None = None,
    ) -> None:
        self.path = user_path(path)
        self.command = command
        self.earlier: Manifest | None = None  # what the folder held when it was claimed
        self._outputs = list(outputs)
        self._read_unlisted = read_unlisted
        self._begun = False

    def __enter__(self) -> Self:
        with writing(self.path):
            self._created = [folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)]
            if self.path.exists() and not self.path.is_dir():
                raise SlidewiseError(f"Cannot write to {self.path}: it is a file, not a folder.")
            self.path.mkdir(parents=True, exist_ok=True)
        self._claim = Claim(self.path)
        try:
            self.earlier = self._read_manifest()
            self._manifest = self.earlier or Manifest(self.command)
            if self._manifest.command != self.command:
                raise SlidewiseError(
                    f"{self.path} holds the results of `{self._manifest.command}`: choose another --out."
                )
            self._refuse_foreign(self._outputs)
            shutil.rmtree(self.path / STAGING, ignore_errors=True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.release()
        for folder in self._created:
            with suppress(OSError):  # it goes only if it is empty
                folder.rmdir()

    def check_job(self, job: Mapping[str, Any], overwrite: bool = False) -> bool:
        """Tie the folder to `job`, a dictionary of JSON values. Returns whether it held this same job before.

        A folder that holds another job is refused, with the difference, unless `overwrite` is set.
        """
        asked = json.loads(json.dumps(job))
        differences = difference(self.earlier.job, asked) if self.earlier else ""
        if differences and not overwrite:
            raise SlidewiseError(
                f"{self.path} holds a run with other settings or data ({differences}). Use the same, or another --out."
            )
        self._manifest = replace(self._manifest, job=asked)
        self._begun = False
        return self.earlier is not None and not differences

    def begin(self) -> None:
        """Record the job and its outputs. Call it before writing to `path` by other means than this class."""
        self._claim.check()
        if self._begun:
            return
        self._refuse_foreign(self._outputs)
        self._record(outputs=sorted({*self._manifest.outputs, *self._outputs}), finished=False)
        self._begun = True
        for temporary, _, writer in temporary_files(self.path):
            if has_ended(writer):
                remove(temporary)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Write one of the `outputs`, such as a checkpoint. It takes its name as soon as it is whole."""
        self.begin()
        self._refuse_foreign([name])
        with atomic_file(self.path / name) as file:
            yield file
            self._claim.check()

    def publish(self, files: Mapping[str, bytes], keep: Iterable[str] = ()) -> None:
        """Write these files, by name, through `staging`."""
        with self.staging(keep) as staging:
            for name, content in files.items():
                with staging.open(name) as file:
                    file.write(content)

    @contextmanager
    def staging(self, keep: Iterable[str] = ()) -> Iterator["Staging"]:
        """Collect the results. They take their names, in the order written, only once all are on the disk.

        The files of earlier results that are not written again are then deleted, apart from those in `keep`.
        """
        staging = Staging(self.path)
        try:
            yield staging
            staging.wait_for_disk()
            self._put_in_place(staging.files, set(keep))
        finally:
            wait(staging.flushing)
            shutil.rmtree(self.path / STAGING, ignore_errors=True)

    def _put_in_place(self, staged: dict[str, Path], keep: set[str]) -> None:
        self.begin()
        self._refuse_foreign(staged)
        earlier = self._manifest.published
        self._record(published=sorted({*earlier, *staged}), finished=False)
        added = [self.path / name for name in staged if not (self.path / name).exists()]
        try:
            for name, temporary in staged.items():
                with writing(self.path / name):
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    temporary.replace(self.path / name)
        except BaseException:  # a part of the results would pass for a smaller whole
            remove(*added)
            raise
        remove(*(self.path / name for name in earlier if name not in staged and name not in keep))
        self._record(published=sorted({*staged, *keep.intersection(earlier)}), finished=True)

    def _refuse_foreign(self, names: Iterable[str]) -> None:
        ours = {*self._manifest.outputs, *self._manifest.published}
        folders_of_ours = {parent.as_posix() for name in ours for parent in Path(name).parents}
        for name in names:
            is_ours = name in ours or name in folders_of_ours
            is_ours = is_ours or any(parent.as_posix() in ours for parent in Path(name).parents)
            if not is_ours and os.path.lexists(self.path / name):
                raise SlidewiseError(
                    f"{self.path / name} exists and was not written by `{self.command}`: choose another --out."
                )

    def _record(self, **changes: Any) -> None:
        self._manifest = replace(self._manifest, **changes)
        with atomic_file(self.path / MANIFEST) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **asdict(self._manifest)}, indent=1).encode())

    def _read_manifest(self) -> Manifest | None:
        manifest = read_manifest(self.path)
        if manifest is None and self._read_unlisted:
            manifest = self._read_unlisted(self.path)
        if manifest and not all(map(_stays_inside, [*manifest.outputs, *manifest.published])):
            raise SlidewiseError(f"{self.path} lists files outside itself as its own: choose another --out.")
        return manifest


class Staging:
    """Files that wait for their names. Until then they have numbers, so that no reader takes one for a result."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        self.flushing: deque[Future[None]] = deque()

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """The file that will be `name`, a relative path with `/` in it. It goes to the disk while the next is made."""
        self.wait_for_disk(leaving=MAX_FLUSHING - 1)
        temporary = self.files.setdefault(name, self.folder / STAGING / str(len(self.files)))
        with writing(self.folder / name):
            temporary.parent.mkdir(exist_ok=True)
            with temporary.open("w+b") as file:
                yield file
                file.flush()
                self.flushing.append(in_background(partial(self._flush, name, os.dup(file.fileno()))))

    def wait_for_disk(self, leaving: int = 0) -> None:
        """Wait until all but the latest `leaving` files are on the disk. It is an error if one cannot be."""
        while len(self.flushing) > leaving:
            self.flushing.popleft().result()

    def _flush(self, name: str, descriptor: int) -> None:
        with writing(self.folder / name):
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def read_manifest(folder: Path) -> Manifest | None:
    """What a folder's manifest says, or None if it has none."""
    path = folder / MANIFEST
    with reading(path):
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            check_format(folder, stored.pop("format_version"), FORMAT_VERSION)
            return Manifest(**stored)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SlidewiseError(f"{path} is damaged, so it is not known what {folder} holds.") from error


def difference(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> str:
    """The keys whose values differ, as "seed is 0, not 1". Empty where there are none."""
    keys = [key for key in {**stored, **asked} if stored.get(key) != asked.get(key)]
    return "; ".join(f"{key} is {stored.get(key)}, not {asked.get(key)}" for key in keys)


def _stays_inside(name: str) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
