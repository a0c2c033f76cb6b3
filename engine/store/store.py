"""A store as a whole: its encoders, its slides, and where each one stands."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidewise.engine.errors import SlidewiseError
from slidewise.engine.inputs.source import id_problem
from slidewise.engine.store.atomic import has_ended, temporary_files
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record, read_record

RECORDS, OVERLAYS = "records", "overlays"


class Store:
    """Opens nothing until it is asked. `encoder` may be left out where the store has only one."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        if not (self.root / RECORDS).is_dir() and not self.encoders:
            raise SlidewiseError(
                f"{root} is not a Slidewise store{'' if self.root.exists() else ': it does not exist'}."
            )

    def __repr__(self) -> str:
        return f"Store({str(self.root)!r})"

    @property
    def encoders(self) -> list[str]:
        folders = (path for path in self.root.glob("*/") if path.name not in (RECORDS, OVERLAYS))
        return sorted(folder.name for folder in folders if folder.is_dir() and any(names_below(folder, ".h5")))

    def slides(self, encoder: str | None = None) -> Iterator[SlideFeatures]:
        """Every finished slide in order of id, less those whose source has since been replaced."""
        encoder = self.choose_encoder(encoder)
        first = None
        for slide_id in sorted(names_below(self.root / encoder, ".h5")):
            slide = SlideFeatures(self.features_path(encoder, slide_id), slide_id)
            first = first or slide
            if difference := settings_difference(first.provenance["settings"], slide.provenance["settings"]):
                raise SlidewiseError(f"{first.path} and {slide.path} were made with different settings: {difference}.")
            if is_current(slide, self.record(slide_id)):
                yield slide

    def slide(self, slide_id: str, encoder: str | None = None) -> SlideFeatures:
        encoder = self.choose_encoder(encoder)
        if id_problem(slide_id) or not (path := self.features_path(encoder, slide_id)).exists():
            raise SlidewiseError(f"{self.root / encoder} has no slide {slide_id!r}.")
        slide = SlideFeatures(path, slide_id)
        if not is_current(slide, self.record(slide_id)):
            raise SlidewiseError(f"{path} is out of date, since its source has changed: embed it with --overwrite.")
        return slide

    __getitem__ = slide
    __iter__ = slides

    def status(self, encoder: str | None = None) -> list[Record]:
        """Every input ever given. Without `encoder`, done means done by the encoders of the slide's last run."""
        records = self.records()
        if encoder is not None and not any(encoder in record.encoders for record in records.values()):
            encoder = self.choose_encoder(encoder)
        return [self._checked(record, [encoder] if encoder else record.encoders) for record in records.values()]

    def _checked(self, record: Record, encoders: list[str]) -> Record:
        """The files are the truth: a record may be a step behind them, or they may have been deleted."""
        if record.status in ("empty", "failed") and set(encoders) <= set(record.encoders):
            return record
        paths = [self.features_path(encoder, record.id) for encoder in encoders]
        if paths and all(path.exists() for path in paths):
            try:
                slides = [SlideFeatures(path, record.id) for path in paths]
            except SlidewiseError as error:
                return replace(record, status="failed", tiles=0, reason=str(error))
            if all(is_current(slide, record) for slide in slides):
                return as_done(record, slides[0].provenance)
        if record.status in ("empty", "failed"):
            return record
        return replace(record, status="pending", tiles=0)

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
            slide_id = final.relative_to(self.root).as_posix().partition("/")[2].removesuffix(final.suffix)
            record = self.record(slide_id)
            if has_ended(writer) or (record and record.status != "pending" and final.exists()):
                with suppress(OSError):
                    temporary.unlink()


def create_store(root: str | Path) -> Store:
    try:
        for folder in (RECORDS, OVERLAYS):
            (Path(root).expanduser() / folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SlidewiseError(f"Cannot create the store {root}: {error.strerror}.") from error
    return Store(root)


def names_below(folder: Path, suffix: str) -> Iterator[str]:
    """The ids of the files below `folder` that end in `suffix`, found one by one."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in names_below(Path(entry.path), suffix))
            elif entry.name.endswith(suffix) and not entry.name.startswith("._"):
                yield entry.name.removesuffix(suffix)


def is_current(slide: SlideFeatures, record: Record | None) -> bool:
    return record is None or record.fingerprint in (None, slide.provenance["fingerprint"])


def as_done(record: Record, provenance: dict[str, Any]) -> Record:
    facts = {key: provenance[key] for key in ("tiles", "dropped", "doubts")}
    return replace(record, status="done", reason=None, **facts)


def settings_difference(stored: dict[str, Any], asked: dict[str, Any]) -> str:
    """Empty where there is none."""
    differing = (key for key in {**stored, **asked} if stored.get(key) != asked.get(key))
    return "; ".join(f"{key} is {stored.get(key)}, not {asked.get(key)}" for key in differing)
