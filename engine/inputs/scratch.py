"""Fetch slides ahead into a scratch folder of bounded size, while others are being read."""

import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Self

from slidewise.engine.core.atomic import TEMPORARY, has_ended, writer_name
from slidewise.engine.core.errors import SlideError, cause, writing
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import SCRATCH_GB, Runtime
from slidewise.engine.inputs.clients import CHANGED
from slidewise.engine.inputs.remote import PART_BYTES, RemoteSlide, parts_of
from slidewise.engine.inputs.shards import size_of
from slidewise.engine.inputs.source import Source, id_problem
from slidewise.engine.slides.zarr_files import is_zarr, zarr_sizes

FOLDER_PREFIX = ".slidewise-scratch-"
FETCHES_AT_ONCE = 4
SLIDES_AHEAD = 8  # of those being read; more would only be lost when a run is stopped


class Scratch:
    """Hands out each source once it can be read from a local disk. Use it in a `with` block.

    URLs are always fetched. Local slides are copied only where the user has chosen a scratch folder.

    Args:
        sources: In the order in which they are wanted.
        runtime: Gives the folder and its limit.
        readers: How many slides are read at once.
    """

    def __init__(self, sources: Sequence[Source], runtime: Runtime, readers: int) -> None:
        self.sources = sources
        self.runtime = runtime
        self.is_used = runtime.scratch is not None or any(source.remote for source in sources)
        self._most_slides = readers + SLIDES_AHEAD
        self._held: dict[str, tuple[Path, int]] = {}  # by id, the folder of each copy and its bytes
        self._fetching = 0
        self._closed = False
        self._changed = threading.Condition()
        self._arrived: SimpleQueue[Source | Exception | None] = SimpleQueue()

    def __enter__(self) -> Self:
        if self.is_used:
            parent = user_path(self.runtime.scratch or tempfile.gettempdir()).absolute()
            with writing(parent):
                parent.mkdir(parents=True, exist_ok=True)
                _remove_abandoned(parent)
                default = min(SCRATCH_GB * 1e9, shutil.disk_usage(parent).free / 2)
                self.limit = self.runtime.scratch_gb * 1e9 if self.runtime.scratch_gb else default
                self.folder = Path(tempfile.mkdtemp(f".{writer_name()}.tmp", FOLDER_PREFIX, parent))  # the user's alone
            threading.Thread(target=self._start_fetches, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing may be reading a copy by now: a Zarr folder that has lost chunks would read as glass."""
        if self.is_used:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
            self._arrived.put(None)
            shutil.rmtree(self.folder, ignore_errors=True)

    def __iter__(self) -> Iterator[Source]:
        """The sources as they arrive, each naming local files. One that could not be fetched has a `problem`."""
        if not self.is_used:
            yield from self.sources
            return
        for _ in self.sources:
            arrived = self._arrived.get()
            if isinstance(arrived, Exception):
                raise arrived
            if arrived is None:
                return
            yield arrived

    def is_copy(self, source: Source) -> bool:
        """Whether a source that was handed out lies in the scratch folder."""
        return source.id in self._held

    def release(self, source: Source) -> None:
        """Delete a source's copy, which makes room for the next."""
        if self.is_copy(source):
            shutil.rmtree(self._held[source.id][0], ignore_errors=True)
            with self._changed:
                del self._held[source.id]
                self._changed.notify_all()

    def _start_fetches(self) -> None:
        for number, source in enumerate(self.sources):
            size = size_of(source)
            if source.remote and size > self.limit:
                sizes = f"it has {size / 1e9:.3g} GB, and the scratch folder may hold {self.limit / 1e9:.3g} GB"
                self._arrived.put(_failed(source, f"{sizes}; raise --scratch-gb, or give --scratch a larger disk"))
            elif not source.remote and not (self.runtime.scratch and _can_be_copied(source) and size <= self.limit):
                self._arrived.put(source)
            else:
                folder = self.folder / str(number)
                with self._changed:
                    self._changed.wait_for(partial(self._may_start, size))
                    if self._closed:
                        return
                    self._held[source.id] = (folder, size)
                    self._fetching += 1
                threading.Thread(target=self._fetch, args=(source, folder), daemon=True).start()

    def _may_start(self, size: int) -> bool:
        fits = size + sum(held for _, held in self._held.values()) <= self.limit
        return self._closed or (fits and self._fetching < FETCHES_AT_ONCE and len(self._held) < self._most_slides)

    def _fetch(self, source: Source, folder: Path) -> None:
        try:
            paths = self._download(source.remote, folder) if source.remote else self._copy(source, folder)
            self._arrived.put(replace(source, path=paths[0], companions=tuple(paths[1:]), remote=None))
        except SlideError as error:
            self.release(source)
            self._arrived.put(_failed(source, str(error)))
        except Exception as error:  # such as a full disk, which ends the run
            self._arrived.put(error)
        finally:
            with self._changed:
                self._fetching -= 1
                self._changed.notify_all()

    def _download(self, remote: RemoteSlide, folder: Path) -> list[Path]:
        """Returns the slide's files, or its Zarr folder. Parts of the next files are under way during each."""
        root = folder / "slide.zarr" if remote.is_zarr else folder
        with closing(remote.read(part for file in remote.files.values() for part in parts_of(file))) as parts:
            for name, file in remote.files.items():
                problem = id_problem(name)
                if problem:
                    raise SlideError(f"its file {name!r} cannot be stored under that name, since {problem}")
                self._write(root / name, (next(parts) for _ in parts_of(file)))
        remote.check_unchanged()
        return [root] if remote.is_zarr else [root / name for name in remote.files]

    def _copy(self, source: Source, folder: Path) -> list[Path]:
        """Returns the copies of the slide's files, or of its Zarr folder."""
        beside = source.path.parent
        try:
            files = [source.path / name for name in zarr_sizes(source.path)] if is_zarr(source.path) else source.files
            before = list(map(_stamp, files))
            for file in files:
                self._write(folder / file.relative_to(beside), _parts_on_disk(file))
            if list(map(_stamp, files)) != before:
                raise SlideError(CHANGED)
        except OSError as error:
            raise SlideError(f"it cannot be read: {cause(error)}") from error
        return [folder / file.relative_to(beside) for file in source.files]

    def _write(self, path: Path, parts: Iterator[bytes]) -> None:
        with writing(self.folder):
            with self._changed:  # so that nothing is made again once the folder is being deleted
                if self._closed:
                    raise SlideError("the run has ended")
                try:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    file = path.open("xb")
                except (FileExistsError, NotADirectoryError) as error:  # a bucket can hold both `a` and `a/b`
                    raise SlideError(f"two of its files would both be {path.name} on this disk") from error
            with file:
                for part in parts:
                    if self._closed:
                        raise SlideError("the run has ended")
                    file.write(part)


def _failed(source: Source, problem: str) -> Source:
    return replace(source, problem=problem, remote=None)


def _can_be_copied(source: Source) -> bool:
    """Patches are read once each anyway. A VMS file names its other files, and a folder is whatever it holds."""
    is_other_folder = source.path.is_dir() and not is_zarr(source.path)
    return not (source.patches or is_other_folder or source.path.suffix.lower() in (".vms", ".vmu"))


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _parts_on_disk(path: Path) -> Iterator[bytes]:
    """A fault in reading is the slide's own, unlike one in writing."""
    try:
        with path.open("rb") as file:
            yield from iter(partial(file.read, PART_BYTES), b"")
    except OSError as error:
        raise SlideError(f"{path} cannot be read: {cause(error)}") from error


def _remove_abandoned(parent: Path) -> None:
    """The folders of this machine's jobs that were killed."""
    for folder in parent.glob(f"{FOLDER_PREFIX}*"):
        found = TEMPORARY.fullmatch(folder.name)
        if found and has_ended(found["writer"]):
            with suppress(OSError):
                shutil.rmtree(folder)
