"""Tell which sources are copies of others. A file is read in full only when another shares its fingerprint."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from slidewise.engine.core.errors import SlideError
from slidewise.engine.inputs.clients import RemoteFile
from slidewise.engine.inputs.remote import RemoteSlide, parts_of
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.zarr_files import is_zarr, zarr_folder_hash


@dataclass(frozen=True)
class Original:
    """The source that stands for some content, of which another source is a copy."""

    id: str
    compared: bool = True  # False: only the fingerprints are known to be equal

    def refusal(self, own_fault: str | None = None) -> str:
        """Why its copy is not stored. Where the original has a fault of its own, that is the true reason."""
        if own_fault:
            return f"{own_fault} (a copy of {self.id})"
        if self.compared:
            return f"it is a duplicate of {self.id}, and is not stored twice"
        return (
            f"it looks like a duplicate of {self.id}, whose file is no longer there to compare; "
            f"delete the features of {self.id} to store it under this id"
        )


class Originals:
    """The first id to claim some content stands for it. No source is read twice, however many copies there are."""

    def __init__(self) -> None:
        self._claims: dict[str, set[str]] = defaultdict(set)  # these four are by fingerprint
        self._unread: dict[str, list[Source]] = defaultdict(list)
        self._by_digest: dict[str, dict[bytes, str]] = defaultdict(dict)
        self._gone: dict[str, str] = {}
        self._digests: dict[str, bytes | None] = {}  # by id

    def add(self, slide_id: str, fingerprint: str, source: Source | None) -> None:
        """A slide that is stored already. `source` is None where its file has gone."""
        self._claims[fingerprint].add(slide_id)
        if source is None:
            self._gone.setdefault(fingerprint, slide_id)
        else:
            self._unread[fingerprint].append(source)

    def claim(self, source: Source, fingerprint: str) -> Original | None:
        """What `source` is a copy of. If nothing, it is an original from now on."""
        claims = self._claims[fingerprint]
        others = len(claims) - 1 if source.id in claims else len(claims)
        if others:
            known = self._by_digest[fingerprint]
            for earlier in self._unread.pop(fingerprint, []):
                digest = self._digest(earlier)
                if digest:
                    known.setdefault(digest, earlier.id)
                else:
                    self._gone.setdefault(fingerprint, earlier.id)
            digest = self._digest(source)
            if digest and known.get(digest, source.id) != source.id:
                return Original(known[digest])
            if source.id not in claims and fingerprint in self._gone:
                return Original(self._gone[fingerprint], compared=False)
        self.add(source.id, fingerprint, source)
        return None

    def _digest(self, source: Source) -> bytes | None:
        if source.id not in self._digests:
            self._digests[source.id] = full_digest(source)
        return self._digests[source.id]


def full_digest(source: Source) -> bytes | None:
    """A hash of all of a source, or None if it cannot be read. A slide's files may be renamed, so order is ignored."""
    try:
        digests = _remote_digests(source.remote) if source.remote else _local_digests(source)
    except (OSError, SlideError):
        return None
    return hashlib.sha256(b"".join(digests if source.patches else sorted(digests))).digest()


def _local_digests(source: Source) -> list[bytes]:
    if not source.patches and is_zarr(source.path):
        return [zarr_folder_hash(source.path, _file_digest, every_chunk=True)]
    return list(map(_file_digest, source.files))


def _remote_digests(remote: RemoteSlide) -> list[bytes]:
    def file_digest(file: RemoteFile) -> bytes:
        digest = hashlib.sha256()
        for part in remote.read(parts_of(file)):
            digest.update(part)
        return digest.digest()

    if remote.is_zarr:
        return [remote.zarr_hash(file_digest, every_chunk=True)]
    return list(map(file_digest, remote.files.values()))


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
