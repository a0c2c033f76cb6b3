"""The index and its file, `STORE/<encoder>.index`: FAISS's own format, then the slides' means, then a JSON manifest."""

import json
import os
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlidewiseError, check_format, missing_extra, reading
from slidewise.engine.store.store import Store
from slidewise.kernels.faiss_threads import load_faiss
from slidewise.probes.search.catalogue import CatalogueEntry
from slidewise.probes.search.settings import RECALL, IndexKind

FORMAT_VERSION = 1
MAGIC = b"slidewise index\n"
FOOTER = struct.Struct(f"<QQII{len(MAGIC)}s")  # where the means and the manifest start, checksum, version, magic
CHUNK_BYTES = 1 << 20


class DamagedIndexError(SlidewiseError):
    """An index holds nothing that the store does not, so a damaged one can be replaced."""


class Effort(NamedTuple):
    """How widely a query searches a compressed index."""

    scanned: int  # codes compared with the query
    shortlist: int  # of those, the best, which are read from the store and scored exactly


@dataclass
class IndexManifest:
    """What an index holds, and what was measured of it. The fields' names are the keys in its file.

    Slides are numbered as they are added. A tile's id in FAISS is its slide's entry in `firsts` plus its row.
    """

    asked_kind: IndexKind = "auto"
    asked_recall: float = RECALL
    entries: list[CatalogueEntry] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)  # the id of each entry's first tile, in ascending order
    next_first: int = 0  # the id that the next tile will get
    trained_below: int = 0  # tiles from this id on were added after the quantiser was trained
    trained_tiles: int = 0  # the size of the store at that time
    trained_effort: list[int] | None = None  # what the recall took when the quantiser was new
    efforts: dict[str, list[int]] = field(default_factory=dict)  # by what a query leaves out
    recalls: list[dict[str, Any]] = field(default_factory=list)
    unmeasured: int = 0  # tiles that were added, removed or given to another patient since the recall was measured
    checked_below: int = 0  # tiles from this id on have had neither that measurement nor a spot check

    def added_from(self, tile_id: int) -> list[CatalogueEntry]:
        """The slides whose tiles have this id or a later one."""
        return [entry for entry, first in zip(self.entries, self.firsts, strict=True) if first >= tile_id]

    def widest_effort(self) -> list[int]:
        """The most that any kind of query needs."""
        return np.max(list(self.efforts.values()), axis=0).tolist()


@dataclass
class Index:
    """An index in memory."""

    faiss: Any  # IndexIDMap over IndexFlatIP, or IndexPreTransform over IndexIVFPQ; both of unit rows
    manifest: IndexManifest
    means: list[np.ndarray]  # (D,) for each entry

    @property
    def compressed(self) -> bool:
        """Whether it holds short codes in place of the features."""
        return isinstance(self.faiss, import_faiss().IndexPreTransform)


def import_faiss() -> Any:
    """The FAISS module, or an error that names the extra which brings it."""
    try:
        return load_faiss()
    except ImportError as error:
        raise missing_extra("FAISS", "cpu") from error


def index_path(store: Store, encoder: str) -> Path:
    """Where the index of an encoder's folder is kept."""
    return store.root / f"{encoder}.index"


def write_index(path: Path, index: Index) -> None:
    """Write the file, which takes its name only once it is whole."""
    faiss = import_faiss()
    manifest = vars(index.manifest) | {"entries": [entry.as_stored() for entry in index.manifest.entries]}
    with atomic_file(path) as file:
        faiss.write_index(index.faiss, faiss.PyCallbackIOWriter(file.write, CHUNK_BYTES))
        means_at = file.tell()
        file.writelines(mean.astype("<f4").tobytes() for mean in index.means)
        manifest_at = file.tell()
        file.write(json.dumps(manifest).encode())
        checksum = _checksum(file, file.tell())
        file.write(FOOTER.pack(means_at, manifest_at, checksum, FORMAT_VERSION, MAGIC))


def read_index(path: Path) -> Index | None:
    """The index at `path`, or None if there is no such file. A damaged one raises `DamagedIndexError`."""
    with reading(path):
        if not path.exists():
            return None
        with path.open("rb") as file:
            return _read(path, file)


def _read(path: Path, file: BinaryIO) -> Index:
    size = file.seek(0, os.SEEK_END)
    footer_at = file.seek(max(0, size - FOOTER.size))
    means_at, manifest_at, checksum, version, magic = FOOTER.unpack(file.read().ljust(FOOTER.size))
    damaged = DamagedIndexError(f"{path} is damaged; `slidewise index` builds it again.")
    if magic != MAGIC:
        raise damaged
    check_format(path, version, FORMAT_VERSION)
    if not means_at < manifest_at < footer_at or _checksum(file, footer_at) != checksum:
        raise damaged
    faiss = import_faiss()
    try:
        file.seek(manifest_at)
        stored = json.loads(file.read(footer_at - manifest_at))
        stored["entries"] = [CatalogueEntry.from_stored(row) for row in stored["entries"]]
        manifest = IndexManifest(**stored)
        file.seek(0)
        reader = faiss.PyCallbackIOReader(file.read, CHUNK_BYTES)
        faiss_index = faiss.read_index(reader, faiss.IO_FLAG_SKIP_PRECOMPUTE_TABLE)
        if file.tell() != means_at:
            raise damaged
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise damaged from error
    # Mapped, since only a search for whole slides reads them.
    means = np.memmap(file, "<f4", "r", means_at, (len(manifest.entries), faiss_index.d))
    return Index(faiss_index, manifest, list(np.asarray(means)))


def _checksum(file: BinaryIO, size: int) -> int:
    """The CRC of the first `size` bytes. The file's position is then `size`."""
    file.seek(0)
    crc = 0
    for start in range(0, size, CHUNK_BYTES):
        crc = zlib.crc32(file.read(min(CHUNK_BYTES, size - start)), crc)
    return crc
