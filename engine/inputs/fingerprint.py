"""Recognise a source by its content, wherever it has been moved, without reading all of it."""

import hashlib
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from slidewise.engine.core.errors import SlideError, cause
from slidewise.engine.core.threads import in_parallel
from slidewise.engine.inputs.clients import RemoteFile
from slidewise.engine.inputs.remote import RemoteSlide
from slidewise.engine.inputs.source import SUFFIXES_WITH_BOUNDS, Source
from slidewise.engine.slides.zarr_files import is_zarr, zarr_folder_hash

WINDOW_BYTES = 4096
SLIDE_WINDOWS = 17  # odd, so that one is the middle of the file
PATCH_WINDOWS = 3
REMOTE_SLIDES_AT_ONCE = 16
HOLE_CLASS = re.compile(rb'(?<!Region)\*"|"[Ee]xclusion"|"_2"')
TOOL_KEY = re.compile(rb'"(objectType|object_type|classification|isLocked|lineColor|\w+_girder_id)"')


def fingerprint(source: Source) -> str:
    """A hash of each file's size and of evenly spaced windows that include its first and last bytes."""
    if source.remote:
        return source.remote.fingerprint or _remote_fingerprint(source.remote)
    digest = hashlib.sha256(os.fsencode("\0".join(source.patches)))  # a patch's path is its label
    windows = PATCH_WINDOWS if source.patches else SLIDE_WINDOWS
    samples = []
    for path in source.files:
        try:
            if not source.patches and is_zarr(path):
                samples.append(zarr_folder_hash(path, partial(sample_hash, windows=PATCH_WINDOWS)))
            else:
                samples.append(sample_hash(path, windows))
        except (OSError, UnicodeEncodeError) as error:  # a manifest may hold a name that the locale cannot
            if not source.patches:  # an unreadable patch is dropped and counted when its turn comes
                raise SlideError(f"{path} cannot be read: {cause(error)}") from error
            samples.append(b"")
    digest.update(b"".join(samples if source.patches else sorted(samples)))
    return digest.hexdigest()[:32]


def with_fingerprints(sources: Sequence[Source]) -> list[Source]:
    """The sources, each URL among them knowing its fingerprint or its `problem`. Many are sampled at once."""

    def sampled(source: Source) -> Source:
        if not source.remote or source.problem:
            return source
        try:
            return replace(source, remote=replace(source.remote, fingerprint=fingerprint(source)))
        except SlideError as error:
            return replace(source, problem=str(error))

    has_urls = any(source.remote for source in sources)
    return in_parallel(sampled, sources, REMOTE_SLIDES_AT_ONCE) if has_urls else list(sources)


def _remote_fingerprint(remote: RemoteSlide) -> str:
    """The fingerprint that the same files have on a disk, so that a slide is recognised wherever it lies."""

    def sample(file: RemoteFile, windows: int) -> bytes:
        spans = [(file, start, start + length) for start, length in _windows(file.size, windows)]
        return hashlib.sha256(file.size.to_bytes(8) + b"".join(remote.read(spans))).digest()

    if not remote.files:
        raise SlideError(f"{remote.url} cannot be read")
    if remote.is_zarr:
        samples = [remote.zarr_hash(partial(sample, windows=PATCH_WINDOWS))]
    else:
        samples = [sample(file, SLIDE_WINDOWS) for file in remote.files.values()]
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:32]


def patch_fingerprint(path: Path) -> str | None:
    """Recognises a patch under any name, in any folder. None where it cannot be read."""
    try:
        return sample_hash(path, PATCH_WINDOWS).hex()[:16]
    except OSError:
        return None


def sample_hash(path: Path, windows: int) -> bytes:
    """A hash of one file's size and of so many evenly spaced windows."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a slide file of a supported format")
        digest = hashlib.sha256(status.st_size.to_bytes(8))
        spans = _windows(status.st_size, windows)
        if len(spans) > 1 and hasattr(os, "posix_fadvise"):  # all at once, so that a slow disk is waited for once
            for start, length in spans:
                os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)
        for start, length in spans:
            digest.update(os.pread(descriptor, length, start))
        return digest.digest()
    finally:
        os.close(descriptor)


def _windows(size: int, count: int) -> list[tuple[int, int]]:
    """The start and length of each window. A small file is one window."""
    if size <= count * WINDOW_BYTES:
        return [(0, size)]
    return [((size - WINDOW_BYTES) * window // (count - 1), WINDOW_BYTES) for window in range(count)]


def selection_fingerprint(source: Source) -> str | None:
    """Recognises what the user gave to select a slide's tissue: its mask, its file of regions, or both."""
    mask = mask_fingerprint(source.mask)
    marks = [mask, source.regions and mask_fingerprint(source.regions.path)]
    if _reads_differently_since_0_2(source):
        marks.append("classes and bounds")
    elif source.regions is None:
        return mask
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:32]


def _reads_differently_since_0_2(source: Source) -> bool:
    """Version 0.2.0 embedded a mask's ignored regions, and did not count QuPath's coordinates from the scanned area.

    What it stored under such a mask must not pass for done.
    """
    if source.mask is None or source.mask.suffix.lower() != ".geojson":
        return False
    content = source.mask.read_bytes()
    has_bounds = source.path.suffix.lower() in SUFFIXES_WITH_BOUNDS
    return bool(HOLE_CLASS.search(content) or (has_bounds and TOOL_KEY.search(content)))


def mask_fingerprint(path: Path | None) -> str | None:
    """Masks are small, and an edit can be anywhere, so all of the file counts."""
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise SlideError(f"its mask {path} cannot be read: {cause(error)}") from error
