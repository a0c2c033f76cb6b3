"""A store as a whole: its encoders, its slides, and where each one stands."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from shutil import copyfileobj
from typing import TYPE_CHECKING, Any

from slidewise.engine.core.atomic import atomic_file, has_ended, temporary_files
from slidewise.engine.core.errors import SlidewiseError, needs_encoder, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice, Observer, as_observer
from slidewise.engine.core.settings import FAITHFUL, UNKNOWN_WEIGHTS
from slidewise.engine.inputs.patients import patient_of
from slidewise.engine.inputs.source import id_problem
from slidewise.engine.store import notices
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import OVERWRITE, Provenance, Record, read_record, tissue_rule_of

if TYPE_CHECKING:
    from PIL.Image import Image

RECORDS = "records"
OVERLAYS = "overlays"
REPLACED = "replaced"  # feature files that are out of use, kept because nobody asked to delete them
NOT_ENCODERS = (RECORDS, OVERLAYS, REPLACED, "lost+found")  # only root may read the last, at the top of most disks
# The settings that decide what becomes of a tile. All others decide which tiles there are.
NOT_OF_TILING = (
    "architecture", "weights_hash", "input_size", "interpolation", "mean", "std",
    "icc", "dtype", "precision", "lossy_version",
)  # fmt: skip


class Store:
    """The folder that `embed` or `import` wrote. It opens nothing until it is asked.

    Wherever a method takes `encoder`, that is the name of a folder in the store, and it may be left out where the
    store has only one.

    Args:
        root: The store's folder.
    """

    def __init__(self, root: str | Path) -> None:
        self.root = user_path(root).absolute()
        with reading(self.root):
            if not (self.root / RECORDS).is_dir() and not self.encoders:
                why = "" if self.root.exists() else ": it does not exist"
                raise SlidewiseError(f"{root} is not a Slidewise store{why}.")

    def __repr__(self) -> str:
        return f"Store({str(self.root)!r})"

    @property
    def encoders(self) -> list[str]:
        """The names of the folders that hold features."""
        folders = (path for path in self.root.glob("*/") if path.name not in NOT_ENCODERS)
        return sorted(folder.name for folder in folders if folder.is_dir() and any(names_below(folder, ".h5")))

    def slides(self, encoder: str | None = None, observer: Observer | None = None) -> Iterator[SlideFeatures]:
        """Every slide whose features are there and up to date, in order of id.

        Args:
            encoder: Whose features to give.
            observer: After the last slide it is warned of the store's other inputs: those that are empty, failed,
                unfinished or out of date. Without one, the warning goes to the `slidewise` logger.
        """
        encoder = self.choose_encoder(encoder)
        stored = sorted(names_below(self.root / encoder, ".h5"))
        left_out = {}
        first = None
        for slide_id in stored:
            slide = SlideFeatures(self.features_path(encoder, slide_id), slide_id)
            first = first or slide
            difference = settings_difference(first.provenance["settings"], slide.provenance["settings"])
            if difference:
                raise SlidewiseError(f"{first.path} and {slide.path} were made with different settings: {difference}.")
            reason = self._outdated(slide)
            if reason:
                left_out[slide_id] = reason
            else:
                yield slide
        for slide_id in sorted(set(names_below(self.root / RECORDS, ".json")).difference(stored)):
            record = self.record(slide_id)
            left_out[slide_id] = (record and record.reason) or "not embedded yet"
        if left_out:
            as_observer(observer).warn(notices.left_out(left_out, encoder))

    def slide(self, slide_id: str, encoder: str | None = None) -> SlideFeatures:
        """One slide's features. It is an error if they are missing or out of date.

        Args:
            slide_id: The slide's id, as `status` shows it.
            encoder: Whose features to give.
        """
        encoder = self.choose_encoder(encoder)
        path = self.features_path(encoder, slide_id)
        if id_problem(slide_id) or not path.exists():
            raise SlidewiseError(f"{self.root / encoder} has no slide {slide_id!r}.")
        slide = SlideFeatures(path, slide_id)
        reason = self._outdated(slide)
        if reason:
            raise SlidewiseError(f"{path} is out of date: {reason}.")
        return slide

    def chosen_slides(
        self, slide_ids: str | Iterable[str] | None, encoder: str | None = None, observer: Observer | None = None
    ) -> list[SlideFeatures]:
        """The features of these slides in this order, or with None those of `slides`. An empty list is an error."""
        encoder = self.choose_encoder(encoder)
        if slide_ids is None:
            found = list(self.slides(encoder, observer))
        else:
            found = [
                self.slide(str(each), encoder) for each in ([slide_ids] if isinstance(slide_ids, str) else slide_ids)
            ]
        if not found:
            no_slide = f"{self.root / encoder} has no slide that is up to date."
            raise SlidewiseError(no_slide if slide_ids is None else "The list of slides is empty.")
        return found

    __getitem__ = slide
    __iter__ = slides

    def __contains__(self, slide_id: str) -> bool:
        """Whether `store[slide_id]` would give its features."""
        encoder = self.choose_encoder(None) if self.encoders else None
        try:
            self.slide(slide_id, encoder)
        except SlidewiseError:
            return False
        return True

    def tile_image(self, slide_id: str, row: int, encoder: str | None = None, size: int | None = None) -> "Image":
        """The picture of one stored tile or patch, read again from its source. For many, `TileDataset` is quicker.

        Args:
            slide_id: The slide's id, as `status` shows it.
            row: The tile's row in the slide's features.
            encoder: Whose features the row belongs to.
            size: The picture's side in pixels. By default a tile has its own size, and a patch is not resized.
        """
        from slidewise.engine.store.tiles import stored_pictures

        return next(stored_pictures(self.slide(slide_id, encoder), self.record(slide_id), [row], size))

    def _outdated(self, slide: SlideFeatures) -> str | None:
        record = self.record(slide.id)
        return record.outdates(slide.provenance) if record else None

    def warnings(self, slide_ids: Iterable[str] | None = None) -> list[Notice]:
        """The warnings of finished slides, such as that one is out of focus, summed up in one line for each kind.

        Args:
            slide_ids: The slides that are being used. By default, all of them.
        """
        if slide_ids is None:
            slide_ids = names_below(self.root / RECORDS, ".json")
        encoders = self.encoders
        records = []
        for slide_id in sorted(set(slide_ids)):
            record = self.record(slide_id) or Record(slide_id, "")
            if record.status != "done" or record.tissue_rule is None:  # the record may lag, or be an early one
                files = self.current_files(record, encoders)
                record = record.done(files) if files else record
            records.append(record)
        return notices.summarise(records)

    def current_files(self, record: Record, encoders: Iterable[str]) -> dict[str, Provenance]:
        """By encoder, the provenance of each of the slide's feature files that is readable and up to date."""
        files = {}
        for encoder in encoders:
            with suppress(SlidewiseError):
                provenance = SlideFeatures(self.features_path(encoder, record.id), record.id).provenance
                if not record.outdates(provenance):
                    files[encoder] = provenance
        return files

    def status(self, encoder: str | None = None) -> list[Record]:
        """Where every input stands, in order of id.

        Args:
            encoder: Whose features count. By default, those of the encoders in each slide's last run.
        """
        records = self.records()
        stored = self.encoders_by_slide()
        if encoder is not None and not any(encoder in record.encoders for record in records.values()):
            encoder = self.choose_encoder(encoder)
        for slide_id in {*stored, *names_below(self.root / RECORDS, ".json")}.difference(records):
            records[slide_id] = Record(slide_id, "", encoders=stored.get(slide_id, []))  # its record is lost
        return [self._checked(records[slide_id], encoder, stored.get(slide_id, [])) for slide_id in sorted(records)]

    def _checked(self, record: Record, asked: str | None, stored: list[str]) -> Record:
        """The files are the truth: a record may be a step behind them, or they may have been deleted."""
        encoders = [asked] if asked else record.encoders
        paths = {encoder: self.features_path(encoder, record.id) for encoder in encoders if encoder in stored}
        try:
            files = {encoder: SlideFeatures(path, record.id).provenance for encoder, path in paths.items()}
            problem = next(filter(None, map(record.outdates, files.values())), None)
        except SlidewiseError as error:
            files = {}
            problem = str(error)
        if files and len(files) == len(encoders) and not problem:
            others = [] if asked else [encoder for encoder in stored if encoder not in files]
            return record.done(files | self.current_files(record, others))
        if record.status == "empty":
            return replace(record, tissue_rule=record.rule_that_found_nothing)
        if record.status == "failed":
            return record
        being_redone = record.status == "pending" and record.fingerprint and set(encoders) <= set(record.encoders)
        if problem and not being_redone:
            return record.failed(f"{problem}; {OVERWRITE}")
        return replace(record, status="pending", tiles=0, dropped=0, doubts=[], tissue_rule=None)

    def encoders_by_slide(self) -> dict[str, list[str]]:
        """For each id with a feature file, current or not, the encoders that have one."""
        found = defaultdict(list)
        for encoder in self.encoders:
            for slide_id in names_below(self.root / encoder, ".h5"):
                found[slide_id].append(encoder)
        return dict(found)

    def choose_encoder(self, encoder: str | None) -> str:
        """The encoder that was named, or the store's only one. It is an error if there is no such encoder."""
        encoders = self.encoders
        if encoder in encoders or (encoder is None and len(encoders) == 1):
            return encoder or encoders[0]
        if not encoders:
            raise SlidewiseError(f"{self.root} holds no features yet.")
        asked = "Name an encoder" if encoder is None else f"There is no encoder {encoder!r}"
        raise SlidewiseError(f"{asked}: {self.root} holds {', '.join(encoders)}.")

    def records(self) -> dict[str, Record]:
        """Every record as it was written, by id. `status` also checks them against the feature files."""
        found = {slide_id: self.record(slide_id) for slide_id in sorted(names_below(self.root / RECORDS, ".json"))}
        return {slide_id: record for slide_id, record in found.items() if record}

    def record(self, slide_id: str) -> Record | None:
        """The record of the slide with this id, or None if it has none."""
        return read_record(self.record_path(slide_id))

    def patient(self, slide_id: str) -> str | None:
        """The slide's patient, from its manifest or its TCGA barcode. None if the store does not know."""
        record = self.record(slide_id)
        return patient_of(slide_id, record.patient if record else None)

    def features_path(self, encoder: str, slide_id: str) -> Path:
        """Where this encoder's features of the slide are, or would be."""
        return self.root / f"{encoder}/{slide_id}.h5"

    def record_path(self, slide_id: str) -> Path:
        """Where the slide's record is, or would be."""
        return self.root / f"{RECORDS}/{slide_id}.json"

    def overlay_path(self, slide_id: str) -> Path:
        """Where the picture of the slide's tiles is, or would be."""
        return self.root / f"{OVERLAYS}/{slide_id}.jpg"

    def readable_files(self, encoder: str) -> Iterator[SlideFeatures]:
        """The encoder's feature files, up to date or not, in no order. Damaged ones are passed over."""
        for slide_id in names_below(self.root / encoder, ".h5"):
            try:
                slide = SlideFeatures(self.features_path(encoder, slide_id), slide_id)
            except SlidewiseError:
                continue  # it is reported as that slide's failure
            yield slide

    def settings_of(self, encoder: str) -> dict[str, Any] | None:
        """The settings of an encoder's folder, or None if it is new. Any of its files speaks for all."""
        for slide in self.readable_files(encoder):
            return slide.provenance["settings"]
        return None

    def check_settings(self, encoder: str, settings: dict[str, Any]) -> None:
        """Refuse settings that differ from those of the encoder's folder."""
        stored = self.settings_of(encoder)
        if stored and stored.get("weights_hash") == UNKNOWN_WEIGHTS:
            raise needs_encoder(encoder)
        difference = stored and settings_difference(stored, settings)
        if difference:
            raise SlidewiseError(
                f"{self.root / encoder} holds features made with other settings ({difference}). "
                "Use the same settings, or another store."
            )

    def keep_a_copy(self, encoder: str, slide_id: str) -> None:
        """Copy a feature file into `replaced/`, before it is replaced or removed without `--overwrite`."""
        path = self.features_path(encoder, slide_id)
        with reading(path), suppress(FileNotFoundError), path.open("rb") as original:  # another job may be ahead
            digest = hashlib.file_digest(original, "sha256").hexdigest()[:8]
            original.seek(0)
            with atomic_file(self.root / f"{REPLACED}/{encoder}/{slide_id}.{digest}.h5") as copy:
                copyfileobj(original, copy)

    def sweep(self) -> None:
        """Remove the temporary files of writers that have died, and those whose slide is done."""
        for temporary, final, writer in temporary_files(self.root):
            with suppress(OSError, SlidewiseError):
                if has_ended(writer) or self._is_finished(final):
                    temporary.unlink()

    def _is_finished(self, path: Path) -> bool:
        slide_id = path.relative_to(self.root).as_posix().partition("/")[2].removesuffix(path.suffix)
        record = self.record(slide_id)
        if record and record.status == "pending":  # `retile` may be replacing a file that is still in use
            return False
        if path.suffix == ".h5":
            return not self._outdated(SlideFeatures(path, slide_id))
        return record is not None


def as_store(given: Store | str | Path) -> Store:
    """The store itself, or the store in this folder."""
    return given if isinstance(given, Store) else Store(given)


def existing_store(root: Path) -> Store | None:
    """The store in this folder, or None if there is none yet."""
    try:
        return Store(root)
    except SlidewiseError:
        return None


def create_store(root: str | Path) -> Store:
    """The store in this folder, which is made if there is none."""
    try:
        for folder in (RECORDS, OVERLAYS):
            (user_path(root) / folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SlidewiseError(f"Cannot create the store {root}: {error.strerror}.") from error
    return Store(root)


def names_below(folder: Path, suffix: str) -> Iterator[str]:
    """The ids of the files below `folder` that end in `suffix`, found one by one."""
    with reading(folder), suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in names_below(Path(entry.path), suffix))
            elif entry.name.endswith(suffix) and not entry.name.startswith("._"):
                yield entry.name.removesuffix(suffix)


def shared_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """What a file's `settings` have in common with all the others in its folder.

    Slides of one folder may be tiled by different versions of the tissue rule, so every version counts as the first.
    """
    return settings if tissue_rule_of(settings) is None else settings | {"tissue": "rule 1"}


def settings_difference(stored: dict[str, Any], asked: dict[str, Any]) -> str:
    """Say how two files' settings differ, in ways that one folder cannot hold. Empty where they do not."""
    stored = {"precision": FAITHFUL} | stored
    asked = {"precision": FAITHFUL} | asked
    ours = shared_settings(stored)
    theirs = shared_settings(asked)
    differing = [key for key in stored | asked if ours.get(key) != theirs.get(key)]
    if "precision" in differing:  # which explains any other lossy_version
        differing = [key for key in differing if key != "lossy_version"]
    return "; ".join(f"{key} is {stored.get(key)}, not {asked.get(key)}" for key in differing)


def share_tiles(settings: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two folders with these settings cut a slide into the same tiles, under one tissue rule."""
    ours = shared_settings(settings)
    theirs = shared_settings(other)
    return all(ours.get(key) == theirs.get(key) for key in ours | theirs if key not in NOT_OF_TILING)
