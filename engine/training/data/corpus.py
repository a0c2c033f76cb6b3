"""The tiles that a run trains on: which slides and patches, and where. No pixel is kept."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.identity import hashed_text
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice, Observer, as_observer
from slidewise.engine.core.settings import InputKind, Settings
from slidewise.engine.core.text import counted, some
from slidewise.engine.core.validation import check_range
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.fingerprint import patch_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.inputs.splits import SPLITS, split_of
from slidewise.engine.pipeline.task import Request
from slidewise.engine.training.data.draws import Purpose, generator
from slidewise.engine.training.data.members import Checked, Member, TissueFinder, check_sources
from slidewise.engine.training.data.stored_tiles import StoredTiles, check_is_no_store
from slidewise.engine.training.data.tile_map import TileMap

Keep = Callable[[str, str | None], bool]  # given a slide's id, or a patch's path below its folder, and the patient


@dataclass(frozen=True)
class SourceInfo:
    """A slide, or a numbered part of a patch folder. Its id and fingerprint are those that a store would give it."""

    id: str
    patient: str | None
    fingerprint: str
    path: str
    tiles: int
    patches: tuple[str, ...] = ()  # those of the part that are trained on, below `path`


class Corpus:
    """Tiles are numbered source by source and block by block. A patch is a block by itself."""

    def __init__(self, members: list[Member], settings: Settings, failed: dict[str, str], notes: list[str]) -> None:
        self.members = members
        self.settings = settings
        self.failed = failed
        self.notes = notes
        self.sources: list[SourceInfo] = []
        numbers = []
        sizes = []
        digest = hashlib.sha256(repr((settings.tile, settings.icc)).encode())
        for member in members:
            source = member.source
            count = len(source.patches)
            blocks = member.chosen.blocks() if member.chosen else (np.arange(count), np.ones(count))
            numbers.append(blocks[0].astype(np.int32))
            sizes.append(blocks[1].astype(np.uint8))
            tiles = int(blocks[1].sum())
            self.sources.append(
                SourceInfo(source.id, source.patient, member.fingerprint, str(source.path), tiles, source.patches)
            )
            digest.update(os.fsencode("\0".join((member.fingerprint, *source.patches))))
            for tile_map in filter(None, (member.chosen, member.tissue)):
                lattice = hashed_text("Lattice", tile_map.lattice.as_stored())
                digest.update(f"({lattice}, {tile_map.bits.shape})".encode() + tile_map.bits.tobytes())
        self.digest = digest.hexdigest()[:32]
        self.block_sizes = np.concatenate(sizes)
        self._block_numbers = np.concatenate(numbers)
        self.block_starts = np.cumsum(self.block_sizes, dtype=np.int64) - self.block_sizes
        self._member_ends = np.cumsum([info.tiles for info in self.sources])

    def __len__(self) -> int:
        return int(self._member_ends[-1])

    def locate(self, first: int, count: int = 1) -> tuple[Member, np.ndarray]:
        """Consecutive tiles of one block: (count, 2) cells of a slide, or the (1,) number of a patch in its part."""
        member = self.members[self._member_ends.searchsorted(first, "right")]
        block = self.block_starts.searchsorted(first, "right") - 1
        number = self._block_numbers[block : block + 1]
        if not member.chosen:
            return member, number
        return member, member.chosen.cells(number)[first - self.block_starts[block] :][:count]

    def name(self, tile: int) -> str:
        """What messages call this tile."""
        member, (where,) = self.locate(tile)
        return member.name(where)

    def patch_fingerprints(self) -> set[str]:
        """Of every patch that is trained on, to be compared with `patch_fingerprint` of any file."""
        files = (file for member in self.members if member.source.patches for file in member.source.files)
        return set(filter(None, map(patch_fingerprint, files)))


def open_corpus(
    inputs: Inputs,
    settings: Settings | None = None,
    *,
    slide_mpp: float | None = None,
    kind: InputKind = "auto",
    masks: str | Path | None = None,
    tiles_from: str | Path | None = None,
    max_tiles: int | None = None,
    max_sources: int | None = None,
    seed: int = 0,
    keep: Keep | Collection[str] | None = None,
    splits: Collection[str] = ("train",),
    any_split: Collection[str] = (),
    cache: str | Path | None = None,
    skip: Collection[Path] = (),
    observer: Observer | Callable[[str], None] | None = None,
) -> Corpus:
    """Find the tiles to train on. It takes inputs as `embed` does, and finds the same tiles.

    Args:
        inputs: Slides, folders of slides or of patches, or manifests.
        settings: The scale and size of the tiles.
        slide_mpp: Microns per pixel of slides that state no believable scale.
        kind: Whether small plain images are slides or patches.
        masks: A folder of your own tissue masks, named by slide id.
        tiles_from: A store of these slides, whose tiles are taken without a new search for tissue.
        max_tiles: Take a random but fixed sample of at most so many tiles of each slide.
        max_sources: Open slides in a random order, until so many have tiles.
        seed: The seed of that order.
        keep: The slide ids or patch paths to take, or a function of such a name and its patient that says so.
        splits: The splits to take. Images that no folder, name or manifest puts in a split are always taken.
        any_split: Names that are taken whatever their split: those that a run began with, so that it can resume.
        cache: A folder that remembers where the tissue is.
        skip: Folders among the inputs that hold none.
        observer: Hears of progress, notes and warnings.
    """
    settings = settings or Settings()
    observer = as_observer(observer)
    inputs = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    for given in inputs:
        check_is_no_store(given)
    stored = None if tiles_from is None else StoredTiles(tiles_from, settings, slide_mpp)
    settings = stored.settings if stored else settings
    request = Request(settings, slide_mpp, own_masks=masks is not None)
    check_range("max_tiles", max_tiles, 1)
    unknown = set(splits) - set(SPLITS)
    if unknown:
        raise SlidewiseError(f"A split is train, val or test, not {min(unknown)!r}.")
    found = collect(inputs, kind, masks, skip)
    named = {Path(origin).resolve() for origin in {source.origin for source in found.sources} if origin}
    both = named.intersection(map(Path.resolve, skip))
    if both:
        raise SlidewiseError(f"{min(both)} is both an input and --out: its plots would be taken for patches.")
    wanted, notes = select(found.sources, keep, splits, any_split)
    notes = [*found.notes, *notes]
    for note in notes:
        observer.note(note)

    checked = Checked()
    waiting = list(wanted)
    enough = max_sources or len(waiting)
    if len(waiting) > enough:
        generator(seed, Purpose.SAMPLE).shuffle(waiting)
    with closing(TissueFinder(request, None if cache is None else user_path(cache), stored)) as finder:
        while waiting and len(checked.members) < enough:
            lacking = enough - len(checked.members)
            taken = {source: wanted[source] for source in waiting[:lacking]}
            del waiting[:lacking]
            check_sources(taken, finder, observer, checked)
    if stored:
        notes.append(_reuse_note(stored, checked.members))
        observer.note(notes[-1])
    if checked.empty:
        notes.append(Notice("no-tissue", f"Left out, with no tile of tissue: {some(checked.empty)}."))
        observer.warn(notes[-1])
    members = checked.members
    if not members:
        reasons = [f"{name}: {reason}" for name, reason in checked.failed.items()]
        raise SlidewiseError(f"There is nothing to train on. {some(reasons, between='; ') or notes[-1]}")
    if max_tiles:
        members = [replace(member, chosen=sample(member, max_tiles)) for member in members]
    return Corpus(members, settings, checked.failed, notes)


def _reuse_note(stored: StoredTiles, members: list[Member]) -> str:
    slides = counted(sum(member.is_stored for member in members), "slide")
    settings = stored.settings
    note = f"Took the tiles of {slides} from {stored.store.root}: {settings.tile} px at {settings.mpp:g} µm/px."
    searched = [member.source.id for member in members if member.tissue and not member.is_stored]
    return f"{note} It lacks {some(searched)}, whose tissue was found anew." if searched else note


def sample(member: Member, count: int) -> TileMap | None:
    """A random choice of at most `count` of a slide's tiles, which depends only on the slide."""
    return member.tissue and member.tissue.sample(count, generator(int(member.fingerprint, 16), Purpose.SAMPLE))


def select(
    sources: list[Source], keep: Keep | Collection[str] | None, splits: Collection[str], any_split: Collection[str]
) -> tuple[dict[Source, tuple[str, ...]], list[str]]:
    """The sources that are wanted, each with those of its patches that are, and notes on the rest."""
    if keep is not None and not callable(keep):
        names = {keep} if isinstance(keep, str) else set(keep)
        unknown = names.difference(name for source in sources for name in source.patches or [source.id])
        if unknown:
            raise SlidewiseError(f"These were to be trained on, and are not among the inputs: {some(sorted(unknown))}.")
        return select(sources, lambda name, _: name in names, splits, any_split)
    wanted = {}
    held_out = Counter[str]()
    refused = 0
    for source in sources:
        kept = []
        for name in source.patches or [source.id]:
            split = source.split or split_of(name, is_slide=not source.patches)
            if split and split not in splits and name not in any_split:
                held_out[split] += 1
            elif keep is None or keep(name, source.patient):
                kept.append(name)
            else:
                refused += 1
        if kept:
            wanted[source] = tuple(kept) if source.patches else ()
    notes = [f"Left out, as asked: {refused:,} of the slides and patches."] if refused else []
    notes += [f"Left out the {count:,} images of the {split} split." for split, count in sorted(held_out.items())]
    return wanted, notes
