"""A store as a whole: its encoders, its slides, and where each one stands."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidewise.engine.core.atomic import has_ended, temporary_files
from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import FAITHFUL
from slidewise.engine.inputs.source import id_problem
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import OVERWRITE, Record, read_record, tissue_rule_of

RECORDS, OVERLAYS = "records", "overlays"
NOT_ENCODERS = (RECORDS, OVERLAYS, "lost+found")  # the last, which only root may read, is at the top of most disks


class Store:
    """Opens nothing until it is asked. `encoder` may be left out where the store has only one."""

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
        folders = (path for path in self.root.glob("*/") if path.name not in NOT_ENCODERS)
        return sorted(folder.name for folder in folders if folder.is_dir() and any(names_below(folder, ".h5")))

    def slides(self, encoder: str | None = None) -> Iterator[SlideFeatures]:
        """Every finished slide in order of id, less those that a later run found out of date."""
        encoder = self.choose_encoder(encoder)
        first = None
        for slide_id in sorted(names_below(self.root / encoder, ".h5")):
            slide = SlideFeatures(self.features_path(encoder, slide_id), slide_id)
            first = first or slide
            if difference := settings_difference(first.provenance["settings"], slide.provenance["settings"]):
                raise SlidewiseError(f"{first.path} and {slide.path} were made with different settings: {difference}.")
            if not self._outdated(slide):
                yield slide

    def slide(self, slide_id: str, encoder: str | None = None) -> SlideFeatures:
        encoder = self.choose_encoder(encoder)
        if id_problem(slide_id) or not (path := self.features_path(encoder, slide_id)).exists():
            raise SlidewiseError(f"{self.root / encoder} has no slide {slide_id!r}.")
        slide = SlideFeatures(path, slide_id)
        if reason := self._outdated(slide):
            raise SlidewiseError(f"{path} is out of date: {reason}.")
        return slide

    __getitem__ = slide
    __iter__ = slides

    def __contains__(self, slide_id: str) -> bool:
        """Whether `store[slide_id]` would give its features."""
        encoder = self.choose_encoder(None) if self.encoders else None
        with suppress(SlidewiseError):
            self.slide(slide_id, encoder)
            return True
        return False

    def _outdated(self, slide: SlideFeatures) -> str | None:
        record = self.record(slide.id)
        return record.outdates(slide.provenance) if record else None

    def status(self, encoder: str | None = None) -> list[Record]:
        """Every input, in order of id. Without `encoder`, done means done by the encoders of the slide's last run."""
        records, stored = self.records(), self.encoders_by_slide()
        if encoder is not None and not any(encoder in record.encoders for record in records.values()):
            encoder = self.choose_encoder(encoder)
        for slide_id in {*stored, *names_below(self.root / RECORDS, ".json")}.difference(records):
            records[slide_id] = Record(slide_id, "", encoders=stored.get(slide_id, []))  # its record is lost
        return [
            self._checked(record, [encoder] if encoder else record.encoders, stored.get(slide_id, []))
            for slide_id, record in sorted(records.items())
        ]

    def _checked(self, record: Record, encoders: list[str], stored: list[str]) -> Record:
        """The files are the truth: a record may be a step behind them, or they may have been deleted."""
        paths = [self.features_path(encoder, record.id) for encoder in encoders if encoder in stored]
        try:
            found = [SlideFeatures(path, record.id).provenance for path in paths]
            problem = next(filter(None, map(record.outdates, found)), None)
        except SlidewiseError as error:
            found, problem = [], str(error)
        if found and len(found) == len(encoders) and not problem:
            return record.done(found[0])
        if record.status in ("empty", "failed"):
            return record
        being_redone = record.status == "pending" and record.fingerprint and set(encoders) <= set(record.encoders)
        if problem and not being_redone:
            return record.failed(f"{problem}; {OVERWRITE}")
        return replace(record, status="pending", tiles=0, dropped=0, doubts=[])

    def encoders_by_slide(self) -> dict[str, list[str]]:
        """For each id with a feature file, current or not, the encoders that have one."""
        found = defaultdict(list)
        for encoder in self.encoders:
            for slide_id in names_below(self.root / encoder, ".h5"):
                found[slide_id].append(encoder)
        return dict(found)

    def choose_encoder(self, encoder: str | None) -> str:
        encoders = self.encoders
        if encoder in encoders or (encoder is None and len(encoders) == 1):
            return encoder or encoders[0]
        if not encoders:
            raise SlidewiseError(f"{self.root} holds no features yet.")
        asked = "Name an encoder" if encoder is None else f"There is no encoder {encoder!r}"
        raise SlidewiseError(f"{asked}: {self.root} holds {', '.join(encoders)}.")

    def records(self) -> dict[str, Record]:
        found = ((slide_id, self.record(slide_id)) for slide_id in sorted(names_below(self.root / RECORDS, ".json")))
        return {slide_id: record for slide_id, record in found if record}

    def record(self, slide_id: str) -> Record | None:
        return read_record(self.record_path(slide_id))

    def features_path(self, encoder: str, slide_id: str) -> Path:
        return self.root / f"{encoder}/{slide_id}.h5"

    def record_path(self, slide_id: str) -> Path:
        return self.root / f"{RECORDS}/{slide_id}.json"

    def overlay_path(self, slide_id: str) -> Path:
        return self.root / f"{OVERLAYS}/{slide_id}.jpg"

    def check_settings(self, encoder: str, settings: dict[str, Any]) -> None:
        """One folder holds one setting, so any of its files speaks for all."""
        for slide_id in names_below(self.root / encoder, ".h5"):
            try:
                stored = SlideFeatures(self.features_path(encoder, slide_id), slide_id).provenance["settings"]
            except SlidewiseError:
                continue  # it is reported as that slide's failure
            if difference := settings_difference(stored, settings):
                raise SlidewiseError(
                    f"{self.root / encoder} holds features made with other settings ({difference}). "
                    "Use the same settings, or another store."
                )
            return

    def sweep(self) -> None:
        """Remove the temporary files of dead writers, and those whose slide is done."""
        for temporary, final, writer in temporary_files(self.root):
            with suppress(OSError, SlidewiseError):
                if has_ended(writer) or self._is_finished(final):
                    temporary.unlink()

    def _is_finished(self, path: Path) -> bool:
        slide_id = path.relative_to(self.root).as_posix().partition("/")[2].removesuffix(path.suffix)
        if path.suffix == ".h5":
            return not self._outdated(SlideFeatures(path, slide_id))
        record = self.record(slide_id)
        return record is not None and record.status != "pending"


def as_store(given: Store | str | Path) -> Store:
    return given if isinstance(given, Store) else Store(given)


def create_store(root: str | Path) -> Store:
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
