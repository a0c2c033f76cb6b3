"""The index and its file, `STORE/<encoder>.index`: FAISS's own format, then the slides' means, then a JSON manifest."""

import json
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlidewiseError, check_format, missing_extra, reading
from slidewise.engine.store.store import Store
from slidewise.probes.search.catalogue import Entry
from slidewise.probes.search.settings import RECALL, IndexKind

FORMAT_VERSION = 1
MAGIC = b"slidewise index\n"
FOOTER = struct.Struct(f"<QQII{len(MAGIC)}s")  # where the means and the manifest start, checksum, version, magic
CHUNK_BYTES = 1 << 20


class DamagedIndexError(SlidewiseError):
    """An index holds nothing that the store does not, so a damaged one can be replaced."""


class Effort(NamedTuple):
    scanned: int  # codes compared with the query
    shortlist: int  # of those, the best, which are read from the store and scored exactly


@dataclass
class Manifest:
    """A tile's number in FAISS is its slide's `first` plus its row."""

    asked_kind: IndexKind = "auto"
    asked_recall: float = RECALL
    entries: list[Entry] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)  # ascending
    next_first: int = 0
    trained_below: int = 0  # slides numbered from here on came after the quantiser was trained
    trained_tiles: int = 0
    trained_effort: list[int] | None = None  # what the recall took when the quantiser was new
    efforts: dict[str, list[int]] = field(default_factory=dict)  # by what a query leaves out
    recalls: list[dict[str, Any]] = field(default_factory=list)
    unmeasured: int = 0  # tiles that were added, removed or given to another patient since the recall was measured
    checked_below: int = 0  # slides numbered from here on have had neither that measurement nor a spot check

    def since(self, number: int) -> list[Entry]:
        return [entry for entry, first in zip(self.entries, self.firsts, strict=True) if first >= number]


@dataclass
class Index:
    faiss: Any  # IndexIDMap over IndexFlatIP, or IndexPreTransform over IndexIVFPQ; both of unit rows
    manifest: Manifest
    means: list[np.ndarray]  # (D,) for each entry

    @property
    def compressed(self) -> bool:
        return isinstance(self.faiss, import_faiss().IndexPreTransform)


def import_faiss() -> Any:
    try:
        import faiss
    except ImportError as error:
        raise missing_extra("FAISS", "cpu") from error
    return faiss


def index_path(store: Store, encoder: str) -> Path:
    return store.root / f"{encoder}.index"


def write_index(path: Path, index: Index) -> None:
    faiss = import_faiss()
    manifest = vars(index.manifest) | {"entries": [entry.as_stored() for entry in index.manifest.entries]}
    with atomic_file(path) as file:
        faiss.write_index(index.faiss, faiss.PyCallbackIOWriter(file.write, CHUNK_BYTES))
        means_at = file.tell()
        file.writelines(mean.astype("<f4").tobytes() for mean in index.means)
        manifest_at = file.tell()
        file.write(json.dumps(manifest).encode())
        file.write(FOOTER.pack(means_at, manifest_at, checksum(file, file.tell()), FORMAT_VERSION, MAGIC))


def read_index(path: Path) -> Index | None:
    with reading(path):
        if not path.exists():
            return None
        with path.open("rb") as file:
            return _read(path, file)


def _read(path: Path, file: BinaryIO) -> Index:
    end = file.seek(max(0, file.seek(0, 2) - FOOTER.size))
    means_at, manifest_at, expected, version, magic = FOOTER.unpack(file.read().ljust(FOOTER.size))
    if magic == MAGIC:
        check_format(path, version, FORMAT_VERSION)
    damaged = DamagedIndexError(f"{path} is damaged; `slidewise index` builds it again.")
    if magic != MAGIC or not means_at < manifest_at < end or checksum(file, end) != expected:
        raise damaged
    faiss = import_faiss()
    try:
        file.seek(manifest_at)
        stored = json.loads(file.read(end - manifest_at))
        manifest = Manifest(**stored | {"entries": [Entry.from_stored(entry) for entry in stored["entries"]]})
        file.seek(0)
        found = faiss.read_index(faiss.PyCallbackIOReader(file.read, CHUNK_BYTES), faiss.IO_FLAG_SKIP_PRECOMPUTE_TABLE)
        if file.tell() != means_at:
            raise damaged
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise damaged from error
    means = np.memmap(file, "<f4", "r", means_at, (len(manifest.entries), found.d))  # read by slide queries only
    return Index(found, manifest, list(np.asarray(means)))


def checksum(file: BinaryIO, size: int) -> int:
    """Of the first `size` bytes, after which the file is left."""
    total = file.seek(0)
    for start in range(0, size, CHUNK_BYTES):
        total = zlib.crc32(file.read(min(CHUNK_BYTES, size - start)), total)
    return total
