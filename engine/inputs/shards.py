"""Split the inputs between jobs that never talk to each other."""

import re
from collections import Counter
from contextlib import suppress

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.inputs.fingerprint import fingerprint, with_fingerprints
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.zarr_files import stored_bytes


def parse_shard(text: str) -> tuple[int, int]:
    """Read `I/N`. N/N is 0/N, so that arrays numbered from 0 and from 1 both cover every slide once."""
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not found or not int(found[2]) or int(found[1]) > int(found[2]):
        raise SlidewiseError(f"A shard is I/N, with I from 0 to N-1 or from 1 to N; {text!r} is not.")
    return int(found[1]) % int(found[2]), int(found[2])


def size_of(source: Source) -> int:
    """In bytes: the measure of work that is known before a slide is opened."""
    if source.remote:
        return source.remote.size
    with suppress(OSError):
        if source.patches:
            return sum(path.stat().st_size for path in source.files)
        return sum(map(stored_bytes, source.files))
    return 0


def take_shard(sources: list[Source], index: int, count: int) -> list[Source]:
    """Share `index` of `count`: every `count`-th source, from the largest down.

    Copies of one file stay together, so that one job sees that they are copies.
    """
    sizes = list(map(size_of, sources))
    counts = Counter(sizes)
    copies = {(-size, ""): [source] for source, size in zip(sources, sizes, strict=True) if counts[size] == 1}
    alike = [number for number, size in enumerate(sizes) if counts[size] > 1]
    for number, source in zip(alike, with_fingerprints([sources[number] for number in alike]), strict=True):
        content = ""
        with suppress(SlideError):
            content = fingerprint(source)
        copies.setdefault((-sizes[number], content), []).append(source)
    return [source for key in sorted(copies)[index::count] for source in copies[key]]
