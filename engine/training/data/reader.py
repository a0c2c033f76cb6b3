"""Read tiles of a corpus as uint8, decoding each stored tile under them once. A GPU's decoder leaves them there."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import DecoderName
from slidewise.engine.core.validation import check_choice
from slidewise.engine.pipeline.batches import Batch, chunks_under, cut, slide_batches
from slidewise.engine.pipeline.choose import RECHECKED_CHUNKS, pixel_mismatch
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, CpuDecoder, LibraryDecoder, Pixels, libraries_to_try
from slidewise.engine.slides.base import Level
from slidewise.engine.slides.images import read_patch, to_srgb
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.training.data.corpus import Corpus
from slidewise.engine.training.data.members import Member
from slidewise.engine.training.data.places import Places
from slidewise.engine.training.data.shelf import Shelf
from slidewise.kernels.filters import InputFormat
from slidewise.kernels.resample import resample

MAX_KEPT = 1.25  # a tile stored with more than so many times `Settings.tile` pixels a side is reduced to that
GROUP_PX = 8_000_000  # decoded at a time
TRIAL_BLOCKS = 3


@dataclass(frozen=True)
class Damage:
    name: str
    reason: str


class Reader:
    """Safe to call from many threads."""

    def __init__(self, corpus: Corpus, decoder: DecoderName, device: torch.device) -> None:
        check_choice("decoder", decoder, DecoderName)
        self.corpus, self.device, self.shelf = corpus, device, Shelf(corpus.settings.icc)
        if decoder in LIBRARY_DECODERS:
            LIBRARY_DECODERS[decoder].library()
        self.libraries = libraries_to_try(decoder, device)
        self.decoders: dict[str, str] = {}  # by slide id, for those read so far
        self.refusals: dict[str, str] = {}  # by slide id, why no library decodes it

    def run(self, first: int, count: int = 1) -> list[Pixels | Damage]:
        """Consecutive tiles of one block."""
        return self.read(*self.corpus.locate(first, count))

    def read(self, member: Member, wheres: np.ndarray) -> list[Pixels | Damage]:
        """Each (H, W, 3) uint8, or else what is wrong with it."""
        found: list[Pixels | str]
        try:
            if member.chosen:
                found = self._tiles(member, member.chosen, wheres)
            else:
                found = [read_patch(member.source.path / member.source.patches[wheres[0]], self.corpus.settings.icc)]
        except SlideError as error:
            found = [str(error)] * len(wheres)
        return [
            Damage(member.name(where), tile) if isinstance(tile, str) else tile
            for where, tile in zip(wheres, found, strict=True)
        ]

    def _tiles(self, member: Member, places: Places, cells: np.ndarray) -> list[Pixels | str]:
        grid = places.lattice.grid(cells)
        tiles: list[Pixels | str] = []
        with self.shelf.borrow(member, grid.level) as opened:
            level, profile = opened.level, opened.profile
            assert level is not None
            cpu = CpuDecoder(lambda index: to_srgb(level.read(index), profile))
            with opened.lock:
                if opened.library is None and profile is None:
                    opened.library = self._library(member, places, level, cpu)
            library = opened.library
            broken = library.cpu.broken if library else cpu.broken
            cut_out = partial(cut_on, self.device) if library and self.device.type == "cuda" else cut_up
            chunks: dict[int, Pixels | None] = {}
            for batch in slide_batches(level, grid, max(1, GROUP_PX // (grid.tile_width * grid.tile_height))):
                decoded = decode_or_ask_the_cpu(library, batch.fresh) if library else cpu.decode(batch.fresh)
                chunks.update(zip(batch.fresh, decoded, strict=True))
                whole = {index: pixels for index, pixels in chunks.items() if pixels is not None}
                faults = [next((i for i in under if i not in whole), None) for under in rows_of(batch)]
                rows, to = [row for row, fault in enumerate(faults) if fault is None], self._format(grid)
                sound = iter(cut_out(batch, rows, whole, to))
                tiles += (next(sound) if i is None else broken.get(i, "a stored tile does not decode") for i in faults)
                for index in batch.spent:
                    del chunks[index]
        return tiles

    def _format(self, grid: Grid) -> InputFormat:
        """Grey levels as they are. Reducing bounds the memory, and gives every scanner's views the same detail."""
        side = self.corpus.settings.tile
        if grid.tile_width == grid.tile_height <= MAX_KEPT * side:
            side = grid.tile_width
        return InputFormat(side, "bicubic", (0, 0, 0), (1 / 255, 1 / 255, 1 / 255))

    def _library(self, member: Member, places: Places, level: Level, cpu: CpuDecoder) -> LibraryDecoder | None:
        """The first that matches the CPU decoder on this slide. None is timed, so a resumed run chooses the same."""
        source, number = member.source, places.lattice.level
        if not self.libraries or source.id in self.refusals:
            return None
        if not isinstance(level, CodedLevel):
            self.refusals[source.id] = "its tiles are not stored as JPEG or JPEG 2000"
            return None
        if name := self.decoders.get(source.id):
            return LIBRARY_DECODERS[name](source.path, level, number, self.device, cpu)
        blocks = places.blocks()[0]
        grid = places.lattice.grid(places.cells(blocks[len(blocks) // 2 :][:TRIAL_BLOCKS]))
        under = np.unique(chunks_under(level, grid, grid.corners)).tolist()
        for name in self.libraries:
            library = LIBRARY_DECODERS[name](source.path, level, number, self.device, cpu)
            chunks = list(filter(library.looks_whole, under))[:RECHECKED_CHUNKS]
            problem = pixel_mismatch(library, chunks) if chunks else "it has no whole stored tile to try it on"
            if not problem:
                self.decoders[source.id] = name
                return library
        self.refusals[source.id] = str(problem)
        return None


def decode_or_ask_the_cpu(library: LibraryDecoder, chunks: list[int]) -> list[Pixels | None]:
    """A library may refuse all of them for one that is damaged. The strict decoder tells which."""
    try:
        return library.decode(chunks)
    except RuntimeError:
        return library.cpu.decode(chunks)


def rows_of(batch: Batch) -> list[list[int]]:
    return batch.chunks.reshape(len(batch), -1).tolist()


def cut_up(batch: Batch, rows: list[int], chunks: dict, to: InputFormat) -> list[Pixels]:
    tiles = (cut(batch, row, chunks) for row in rows)
    if batch.shape == (to.size, to.size):
        return list(tiles)
    return [resample([tile], 1, [to])[to][0].permute(1, 2, 0).numpy().astype(np.uint8) for tile in tiles]


def cut_on(device: torch.device, batch: Batch, rows: list[int], chunks: dict, to: InputFormat) -> list[Pixels]:
    """The same pixels as `cut_up`, in one kernel."""
    from slidewise.kernels.gather import gather_resample

    if not rows or batch.shape is None:
        return []
    needed, slots = np.unique(batch.chunks[rows], return_inverse=True)
    stack = torch.stack([torch.as_tensor(chunks[index], device=device) for index in needed.tolist()])
    tables = (slots.reshape(batch.chunks[rows].shape), batch.offsets[rows])
    table, offsets = (torch.tensor(values, dtype=torch.int32, device=device) for values in tables)
    tiles = gather_resample(stack, table, offsets, batch.shape, to).permute(0, 2, 3, 1).to(torch.uint8)
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()  # other threads' streams will read them
    return list(tiles)
