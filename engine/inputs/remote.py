"""A slide in a bucket or on a web server: its files, and reading them in parts."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from slidewise.engine.core.errors import SlideError
from slidewise.engine.inputs.clients import CHANGED, Client, RemoteFile
from slidewise.engine.slides.zarr_files import zarr_hash

PART_BYTES = 8 << 20
BYTES_IN_FLIGHT = 4 * PART_BYTES  # for one slide
REQUESTS_IN_FLIGHT = 17  # all the windows of a fingerprint

Span = tuple[RemoteFile, int, int]  # a file, and the start and stop of some of its bytes


@dataclass(frozen=True)
class RemoteSlide:
    """Where a slide is, and what was there when it was listed. It never leaves the process that listed it."""

    url: str  # without credentials
    files: dict[str, RemoteFile] = field(default_factory=dict, hash=False)  # by path; the main file comes first
    is_zarr: bool = False  # the paths then start inside its folder, and otherwise beside its main file
    client: Client | None = field(default=None, compare=False)
    fingerprint: str | None = field(default=None, compare=False)  # once it is known

    @property
    def size(self) -> int:
        """In bytes, of all its files."""
        return sum(file.size for file in self.files.values())

    @property
    def version(self) -> str | None:
        """Changes whenever one of its files does. None where the server does not tell versions apart."""
        if not self.files or not all(file.version for file in self.files.values()):
            return None
        stated = [(name, file.size, file.version) for name, file in self.files.items()]
        return hashlib.sha256(repr((self.url, stated)).encode()).hexdigest()[:32]

    def read(self, spans: Iterable[Span]) -> Generator[bytes, None, None]:
        """The bytes of each span, in order. Several are under way at once."""
        assert self.client
        under_way: deque[tuple[Future[bytes], int]] = deque()
        try:
            for file, start, stop in spans:
                under_way.append((self.client.read(file, start, stop), stop - start))
                while len(under_way) >= REQUESTS_IN_FLIGHT or sum(size for _, size in under_way) >= BYTES_IN_FLIGHT:
                    yield under_way.popleft()[0].result()
            while under_way:
                yield under_way.popleft()[0].result()
        finally:
            for future, _ in under_way:
                future.cancel()

    def zarr_hash(self, hash_chunk: Callable[[RemoteFile], bytes], every_chunk: bool = False) -> bytes:
        """The hash that the same Zarr folder has on a disk."""

        def content(name: str) -> bytes:
            return b"".join(self.read(parts_of(self.files[name])))

        sizes = {name: file.size for name, file in self.files.items()}
        return zarr_hash(sizes, content, lambda name: hash_chunk(self.files[name]), every_chunk)

    def check_unchanged(self) -> None:
        """Raise SlideError if a file has been written since it was listed: its parts may then be of two versions."""
        assert self.client
        if self.is_zarr:
            now: dict[str, RemoteFile | None] = dict(self.client.listing(self.url))
        else:
            now = {name: self.client.look_up(file.address) for name, file in self.files.items()}
        if any(now.get(name) != file for name, file in self.files.items()):
            raise SlideError(CHANGED)


def parts_of(file: RemoteFile) -> list[Span]:
    """The spans in which a whole file is fetched."""
    return [(file, start, min(start + PART_BYTES, file.size)) for start in range(0, file.size, PART_BYTES)]
