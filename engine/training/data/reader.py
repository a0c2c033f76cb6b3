"""Read tiles of a corpus as uint8. The CPU decodes in a child process; a GPU's decoder leaves its pixels there."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import DecoderName
from slidewise.engine.core.threads import in_background
from slidewise.engine.core.validation import check_choice
from slidewise.engine.pipeline.batches import Batch, chunks_under, cut, slide_batches
from slidewise.engine.pipeline.choose import RECHECKED_CHUNKS, first_sound, pixel_mismatch
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, CpuDecoder, LibraryDecoder, Pixels, libraries_to_try
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.training.data import decoding
from slidewise.engine.training.data.corpus import Corpus
from slidewise.engine.training.data.members import Member
from slidewise.engine.training.data.slide_cache import SlideCache, SlideLevel
from slidewise.engine.training.data.tile_map import TileMap
from slidewise.engine.workers.worker import CrashError, Worker
from slidewise.kernels.filters import InputFormat
from slidewise.kernels.resample import resample

MAX_KEPT = 1.25  # a tile stored with more than so many times `Settings.tile` pixels a side is reduced to that
GROUP_PX = 8_000_000  # decoded at a time
TRIAL_BLOCKS = 3


@dataclass(frozen=True)
class Damage:
    """Stands in for a tile that cannot be read."""

    name: str  # of the tile, or of the slide or patch file if all of it has failed
    reason: str
    whole_file: bool = False
    tiles_out_of_reach: int = 0  # how many tiles went with a file that has gone or changed, and may come back


class TileReader:
    """Safe to call from many threads. A slide that crashes or hangs the decoder is not read again."""

    def __init__(self, corpus: Corpus, decoder: DecoderName, device: torch.device) -> None:
        check_choice("decoder", decoder, DecoderName)
        if decoder in LIBRARY_DECODERS:
            LIBRARY_DECODERS[decoder].library()
        self.corpus = corpus
        self.device = device
        self.libraries = libraries_to_try(decoder, device)
        self.decoders: dict[str, str] = {}  # by slide id, the library that decodes each slide read so far
        self.refusals: dict[str, str] = {}  # by slide id, why no library decodes it
        self.worker = Worker()
        in_background(partial(self.worker.call, decoding.read_patches, [], False))  # it starts while the model is built
        self._gpu_slides = SlideCache()  # those that a library decodes, in this process
        self._tile_counts = {info.id: info.tiles for info in corpus.sources}

    def close(self) -> None:
        self.worker.close()
        self._gpu_slides.close()

    def read_runs(self, runs: Sequence[tuple[int, int]]) -> list[Pixels | Damage]:
        """The tiles of some runs. A run is consecutive tiles of one block: its first id, and how many."""
        located = [self.corpus.locate(first, count) for first, count in runs]
        paths = [member.patch_path(positions[0]) for member, positions in located if not member.chosen]
        patches = iter(self._read_patches(paths))
        tiles: list[Pixels | Damage] = []
        for member, positions in located:
            tiles += self.read_cells(member, positions) if member.chosen else [next(patches)]
        return tiles

    def read_tile(self, tile: int) -> Pixels | Damage:
        """One tile, by its id."""
        return self.read_runs([(tile, 1)])[0]

    def read_cells(self, member: Member, cells: np.ndarray) -> list[Pixels | Damage]:
        """The tiles in (n, 2) cells of a slide's grid: each (H, W, 3) uint8, or else what is wrong with it."""
        try:
            tiles = self._decode(member, cells)
        except SlideError as error:
            out_of_reach = 0 if isinstance(error, CrashError) else self._tile_counts[member.source.id]
            return [Damage(member.source.id, str(error), True, out_of_reach)] * len(cells)
        return [
            Damage(member.name(cell), tile) if isinstance(tile, str) else tile
            for cell, tile in zip(cells, tiles, strict=True)
        ]

    def _read_patches(self, paths: list[Path]) -> list[Pixels | Damage]:
        """In one call, since a call costs about as much as a small patch does."""
        if not paths:
            return []
        try:
            alone = paths[0] if len(paths) == 1 else None
            found = self.worker.call(decoding.read_patches, paths, self.corpus.settings.icc, subject=alone)
        except CrashError as error:
            if alone:
                return [Damage(str(alone), str(error), whole_file=True)]
            return [patch for path in paths for patch in self._read_patches([path])]
        patches: list[Pixels | Damage] = []
        for path, patch in zip(paths, found, strict=True):
            if isinstance(patch, str):
                gone = not os.access(path, os.R_OK)
                patches.append(Damage(str(path), patch, gone, int(gone)))
            else:
                patches.append(patch)
        return patches

    def _decode(self, member: Member, cells: np.ndarray) -> list[Pixels | str]:
        assert member.chosen is not None
        lattice = member.chosen.lattice
        source = replace(member.source, path=member.source.path.absolute())
        slide = SlideLevel(source, member.fingerprint, lattice.level, self.corpus.settings.icc)
        group = max(1, GROUP_PX // (lattice.tile[0] * lattice.tile[1]))
        tiles: list[Pixels | str] = []
        for start in range(0, len(cells), group):
            grid = lattice.grid(cells[start : start + group])
            to = self._format(grid)
            found = self._decode_with_library(slide, member.chosen, grid, to)
            if found is None:
                stored = self.worker.call(decoding.read_tiles, slide, grid, subject=slide)
                found = [tile if isinstance(tile, str) else reduced(tile, to) for tile in stored]
            tiles += found
        return tiles

    def _format(self, grid: Grid) -> InputFormat:
        """Grey levels as they are. Reducing bounds the memory, and gives every scanner's views the same detail."""
        side = self.corpus.settings.tile
        if grid.tile_width == grid.tile_height <= MAX_KEPT * side:
            side = grid.tile_width
        return InputFormat(side, "bicubic", (0, 0, 0), (1 / 255, 1 / 255, 1 / 255))

    def _decode_with_library(
        self, slide: SlideLevel, tile_map: TileMap, grid: Grid, to: InputFormat
    ) -> list[Pixels | str] | None:
        """None if no library decodes this slide."""
        slide_id = slide.source.id
        if not self.libraries or slide_id in self.refusals:
            return None
        if slide_id not in self.decoders:
            obstacle = self.worker.call(decoding.gpu_obstacle, slide, subject=slide)
            if obstacle:
                self.refusals[slide_id] = obstacle
                return None
        with self._gpu_slides.borrow(slide) as opened:
            assert isinstance(opened.level, CodedLevel)
            with opened.lock:
                opened.gpu_decoder = opened.gpu_decoder or self._choose_library(slide, tile_map, opened.level)
            library = opened.gpu_decoder
            if library is None:
                return None
            (batch,) = slide_batches(opened.level, grid, len(grid))
            decoded = dict(zip(batch.fresh, decode_or_ask_the_cpu(library, batch.fresh), strict=True))
        unexplained = "a stored tile does not decode"
        broken = {i: library.cpu.broken.get(i, unexplained) for i, pixels in decoded.items() if pixels is None}
        faults = decoding.faults_in(batch, broken)
        rows = [row for row, fault in enumerate(faults) if not fault]
        cut_out = partial(cut_on, self.device) if self.device.type == "cuda" else cut_up
        sound = iter(cut_out(batch, rows, decoded, to))
        return [fault or next(sound) for fault in faults]

    def _choose_library(self, slide: SlideLevel, tile_map: TileMap, level: CodedLevel) -> LibraryDecoder | None:
        """The first that matches the CPU decoder on this slide. None is timed, so a resumed run chooses the same."""
        source = slide.source
        cpu = CpuDecoder(partial(self.worker.call, decoding.read_chunk, slide, subject=slide))
        name = self.decoders.get(source.id)
        if name:
            return LIBRARY_DECODERS[name](source.path, level, slide.number, self.device, cpu)
        blocks = tile_map.blocks()[0]
        grid = tile_map.lattice.grid(tile_map.cells(blocks[len(blocks) // 2 :][:TRIAL_BLOCKS]))
        under = np.unique(chunks_under(level, grid, grid.corners)).tolist()
        for name in self.libraries:
            library = LIBRARY_DECODERS[name](source.path, level, slide.number, self.device, cpu)
            chunks = first_sound(library, under, RECHECKED_CHUNKS)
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


def reduced(tile: np.ndarray, to: InputFormat) -> np.ndarray:
    """(H, W, 3) uint8 -> (to.size, to.size, 3) uint8."""
    if tile.shape[:2] == (to.size, to.size):
        return tile
    return resample([tile], 1, [to])[to][0].permute(1, 2, 0).numpy().astype(np.uint8)


def cut_up(batch: Batch, rows: list[int], chunks: dict, to: InputFormat) -> list[Pixels]:
    """These rows of the batch, put together from decoded chunks on the host."""
    return [reduced(cut(batch, row, chunks), to) for row in rows]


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
