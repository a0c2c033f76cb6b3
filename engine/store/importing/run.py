"""The `import` command: decide what becomes of each file, copy the features, and keep the records."""

import re
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slidewise.engine.core.errors import SlideError, SlidewiseError, StoppedError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice, Observer, as_observer
from slidewise.engine.core.settings import UNKNOWN_WEIGHTS
from slidewise.engine.core.text import counted, some
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.source import Source, id_problem
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.foreign import refuse_foreign_files
from slidewise.engine.store.importing.converted import Converted
from slidewise.engine.store.importing.files import FoundFile, find_files
from slidewise.engine.store.importing.settings import Units
from slidewise.engine.store.importing.slides import LinkedSlide, SlideNames, link_slide
from slidewise.engine.store.importing.tools import ToolFile, read_file
from slidewise.engine.store.importing.units import UnknownPlacesError, place
from slidewise.engine.store.ledger import Ledger, new_record
from slidewise.engine.store.notices import summarise
from slidewise.engine.store.records import OVERWRITE, Record
from slidewise.engine.store.sources import checked_source
from slidewise.engine.store.store import NOT_ENCODERS, Store, create_store, existing_store, settings_difference

COPYING_THREADS = 4  # they mostly wait for the disk
SAME_SCALE_RATIO = 1.25


@dataclass
class ImportReport:
    """What a call of `import_features` did."""

    store: Store
    records: list[Record] = field(default_factory=list)  # one for each feature file
    already_done: int = 0
    tiles: int = 0  # copied by this run
    seconds: float = 0
    run_warnings: list[Notice] = field(default_factory=list)  # those that concern no single slide

    @property
    def failed(self) -> list[Record]:
        """The records of the files that were refused, each with its `reason`."""
        return [record for record in self.records if record.status == "failed"]

    @property
    def warnings(self) -> list[Notice]:
        """The run's own warnings, then those of its slides, in one line for each kind."""
        return [*self.run_warnings, *summarise(self.records)]


@dataclass(frozen=True)
class Item:
    """A feature file, the id that it gets, and the slide that was given for it."""

    id: str
    found: FoundFile
    source: Source | None
    problem: str | None = None


def import_features(
    features: str | Path,
    out: str | Path,
    name: str,
    *,
    slides: Inputs | None = None,
    patches: str | Path | None = None,
    units: Units = Units(),
    overwrite: bool = False,
    observer: Observer | Callable[[str], None] | None = None,
) -> ImportReport:
    """Copy the features that TRIDENT, CLAM or STAMP made into a store. The same call resumes.

    Args:
        features: A folder of the tool's `.h5` or `.pt` files, or one such file. They are only read.
        out: The store: a folder, new or from an earlier run.
        name: The features' folder in the store, which other commands take as `--encoder`.
        slides: The slides, their folders or a manifest. They give overlays their tissue, and STAMP's tiles their scale.
        patches: The folder of the tool's files of patches, which say where the tiles of CLAM and of `.pt` files lie.
        units: What is known of the tiles where no file says it.
        overwrite: Replace stored features whose file now holds other values, or that get another slide.
        observer: Hears of progress, notes and warnings.
    """
    began = time.perf_counter()
    observer = as_observer(observer)
    out = user_path(out).absolute()
    _check_name(name, out)
    folder, files = find_files(user_path(features).absolute(), None if patches is None else user_path(patches))
    if out.resolve().is_relative_to(folder.resolve()) and user_path(features).is_dir():
        raise SlidewiseError(f"{out} is inside {folder}, which is to be imported. Give --out a folder of its own.")
    observer.note(f"Found {counted(len(files), 'feature file')} in {folder}.")
    sources = collect(slides, "slides", skip=[out]).sources if slides else []
    items = _match(files, sources, _stored_ids(out, name))
    if sources and not any(item.source or item.problem for item in items):
        raise SlidewiseError(
            f"None of the slides ({some([source.id for source in sources], 3)}) has the name of a feature file "
            f"({some([file.name for file in files], 3)})."
        )
    refuse_foreign_files(out, [Source(item.id, item.found.path) for item in items], [name])

    report = ImportReport(create_store(out))
    with SlideReader() as reader:
        Importer(report, name, units, overwrite, bool(sources), reader, observer).run(items)
    report.store.sweep()
    report.seconds = time.perf_counter() - began
    return report


def _check_name(name: str, out: Path) -> None:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name) or name.lower() in NOT_ENCODERS or name.endswith(".index"):
        raise SlidewiseError(
            f"{name!r} cannot name a folder of features. Use letters, digits and dashes, as in uni-clam."
        )
    store = existing_store(out)
    settings = store.settings_of(name) if store else None
    if settings and settings.get("weights_hash") != UNKNOWN_WEIGHTS:
        raise SlidewiseError(f"{out / name} holds features that Slidewise embedded. Give another --name.")


def _stored_ids(out: Path, name: str) -> dict[str, str]:
    """The id that each file of an earlier import got, by the file's name."""
    store = existing_store(out)
    return {file.provenance["imported"]["name"]: file.id for file in (store.readable_files(name) if store else ())}


def _match(files: list[FoundFile], sources: list[Source], stored_ids: dict[str, str]) -> list[Item]:
    """A file keeps its id in the store. A new one takes its slide's id, as `embed` would, or else its own name."""
    names = SlideNames(sources)
    items = []
    for found in files:
        source = None
        problem = None
        try:
            source = names.find(found.name)
        except SlideError as error:
            problem = str(error)
        slide_id = stored_ids.get(found.name) or (source.id if source and not source.problem else found.name)
        items.append(Item(slide_id, found, source, problem))
    by_id: dict[str, list[Item]] = {}
    for item in items:
        by_id.setdefault(item.id, []).append(item)
    unique = []
    for slide_id, rivals in by_id.items():
        problem = id_problem(slide_id)
        if problem:
            problem = f"its name cannot be an id, since {problem}"
        elif len(rivals) > 1:
            problem = f"{some([rival.found.path for rival in rivals], 3)} would all be the slide {slide_id}"
        unique += [_refused(rival, problem) for rival in rivals] if problem else rivals
    return unique


def _refused(item: Item, problem: str) -> Item:
    return Item(Source(item.id, item.found.path).spare_id, item.found, None, problem)


def _holds_values(stored: SlideFeatures, file: ToolFile) -> bool:
    """The fingerprint samples the rows, so all are compared unless the tool's file is untouched since its import."""
    if file.features.fingerprint not in stored.fingerprints:
        return False
    return stored.provenance["imported"].get("stamp") == file.features.stamp or file.features.equals(stored.rows)


@dataclass
class Importer:
    """One run. Files are judged in order, so that the first decides the folder's settings, and copied in threads."""

    report: ImportReport
    name: str
    units: Units
    overwrite: bool
    slides_were_given: bool
    reader: SlideReader
    observer: Observer

    def __post_init__(self) -> None:
        self.store = self.report.store
        self.ledger = Ledger(self.store)
        self.settings: dict[str, Any] | None = self.store.settings_of(self.name)
        self.tile_microns: dict[str, float] = {}
        self.unlinked: dict[str, str] = {}  # why each of these got none of the slides that were given

    def run(self, items: list[Item]) -> None:
        """Import these files. A fault of one file fails it alone; a fault of the store's disk stops the run."""
        clashes = self.ledger.clashes([Source(item.id, item.found.path) for item in items], [self.name])
        items = [_refused(item, clashes[item.id]) if item.id in clashes else item for item in items]
        copying: deque[tuple[Item, Future[Record] | Record]] = deque()
        try:
            with ThreadPoolExecutor(COPYING_THREADS) as pool:
                for item in items:
                    copying.append((item, self._start(item, pool)))
                    if len(copying) > COPYING_THREADS:
                        self._finish(*copying.popleft(), len(items))
                while copying:
                    self._finish(*copying.popleft(), len(items))
        except SlidewiseError as error:
            raise StoppedError(f"{error} Finished slides are kept; the same command goes on from there.") from error
        if self.unlinked:
            listed = some([f"{slide_id} ({reason})" for slide_id, reason in self.unlinked.items()], 3, "; ")
            self.report.run_warnings.append(Notice("no-slide", f"These were imported without a slide: {listed}."))
        self._compare_scales()

    def _start(self, item: Item, pool: ThreadPoolExecutor) -> Future[Record] | Record:
        """The file's record, or the copy that will give it."""
        try:
            if item.problem:
                raise SlideError(item.problem)
            file = read_file(item.found)
            if not file.features.shape[0]:
                if self._stored(item):
                    raise SlideError("its file now holds no tiles; the stored features are kept")
                return replace(self._record(item, None), status="empty", reason=f"{file.tool} found no tiles in it")
            return self._start_copy(item, file, pool)
        except SlideError as error:
            return self._record(item, None).failed(str(error))

    def _start_copy(self, item: Item, file: ToolFile, pool: ThreadPoolExecutor) -> Future[Record] | Record:
        difference = self.settings and settings_difference(file.settings(self.name), self.settings)
        if difference:
            raise SlideError(f"it is unlike the other features of {self.name}: its {difference}")
        stored = self._stored(item)
        has_same_values = stored is not None and _holds_values(stored, file)
        if stored is not None and not has_same_values and not self.overwrite:
            raise SlideError(f"the store holds other values for it; {OVERWRITE}")

        earlier = self.ledger.records.get(item.id)
        current = stored if has_same_values and stored and earlier and not earlier.outdates(stored.provenance) else None
        try:
            converted = self._convert(item, file, stored if has_same_values and not self.overwrite else None)
        except SlideError:
            if current is None or item.source:
                raise
            return self._keep(item, current, None)  # its slide is out of reach, which costs no finished work
        record = self._record(item, converted.slide)
        if current is not None and converted.is_stored_as(current):
            return self._keep(item, current, converted.slide)
        self.settings = file.settings(self.name)
        return pool.submit(self._copy, converted, record)

    def _convert(self, item: Item, file: ToolFile, stored: SlideFeatures | None) -> Converted:
        doubts: list[str] = []
        slide = self._slide(item)
        units = replace(self.units, slide_mpp=self._record(item, None).slide_mpp)
        try:
            placement = place(file, slide, units, stored)
        except UnknownPlacesError as error:
            placement = None
            text = f"imported without coordinates, so it gets no overlays and its tiles cannot be shown: {error}"
            doubts.append(Notice("no-coordinates", text))
        converted = Converted(item.id, self.name, item.found, file, slide, placement, units.slide_mpp, doubts)
        if converted.tile_microns:
            self.tile_microns[item.id] = converted.tile_microns
        return converted

    def _slide(self, item: Item) -> LinkedSlide | None:
        """The slide that was given, or else the one that the store has under this id."""
        earlier = self.ledger.records.get(item.id) or Record(item.id, "")
        is_linked = earlier.fingerprint is not None
        source = item.source or (checked_source(earlier) if is_linked else None)
        if source is None:
            if self.slides_were_given:
                self.unlinked[item.id] = "no slide has its name"
            return None
        source = replace(source, id=item.id, mpp=source.mpp if source.has_mpp_cell else earlier.mpp)
        try:
            slide = link_slide(source, self.units.slide_mpp or earlier.slide_mpp, self.reader)
        except SlideError as error:
            if is_linked:
                raise SlideError(f"its slide {source.path} cannot be used: {error}") from error
            self.unlinked[item.id] = f"{source.path.name}: {error}"
            return None
        holders = self.ledger.stored.get(item.id, [])
        if is_linked and holders and slide.fingerprint != earlier.fingerprint:
            taken = f"the id {item.id} belongs to another slide in this store, {earlier.source}"
            if holders != [self.name]:
                raise SlideError(taken)
            if not self.overwrite:
                raise SlideError(f"{taken}; {OVERWRITE}")
        return slide

    def _stored(self, item: Item) -> SlideFeatures | None:
        path = self.store.features_path(self.name, item.id)
        try:
            return SlideFeatures(path, item.id) if path.exists() else None
        except SlidewiseError as error:
            if self.overwrite:
                return None
            raise SlideError(f"{error}; {OVERWRITE}") from error

    def _record(self, item: Item, slide: LinkedSlide | None) -> Record:
        """What this run does not say of a slide stays as it was."""
        earlier = self.ledger.records.get(item.id) or Record(item.id, "")
        patient = (item.source and item.source.patient) or earlier.patient
        slide_mpp = self.units.slide_mpp or earlier.slide_mpp
        record = replace(earlier, patient=patient, encoders=[self.name], slide_mpp=slide_mpp)
        if slide is None:
            return record
        seen = new_record(slide.source, [self.name])
        return replace(
            record,
            source=seen.source,
            version=seen.version,
            companions=seen.companions,
            origin=seen.origin or earlier.origin,
            fingerprint=slide.fingerprint,
            mpp=seen.mpp,
        )

    def _keep(self, item: Item, stored: SlideFeatures, slide: LinkedSlide | None) -> Record:
        self.report.already_done += 1
        return self._record(item, slide).done({self.name: stored.provenance})

    def _copy(self, converted: Converted, record: Record) -> Record:
        converted.write(self.store.features_path(self.name, converted.id))
        return record.done({self.name: converted.provenance})

    def _finish(self, item: Item, outcome: Future[Record] | Record, total: int) -> None:
        if isinstance(outcome, Record):
            record = outcome
        else:
            try:
                record = outcome.result()
                self.report.tiles += record.tiles
            except SlideError as error:
                record = self._record(item, None).failed(str(error))
        if record.status == "done":
            self.ledger.write(record.done(self.store.current_files(record, self._encoders_of(item.id))))
        elif item.id not in self.ledger.stored:  # a refusal costs no finished work
            self.ledger.write(record)
        self.report.records.append(record)
        self.observer.settled(record)
        done = len(self.report.records)
        self.observer.progress(self.report.tiles, done, total, done / total)

    def _encoders_of(self, slide_id: str) -> list[str]:
        return [self.name, *self.ledger.stored.get(slide_id, [])]

    def _compare_scales(self) -> None:
        """A level and a size in pixels mean different areas on different scanners, and nothing in the files says so."""
        widths = self.tile_microns
        if widths and max(widths.values()) > SAME_SCALE_RATIO * min(widths.values()):
            narrow = min(widths, key=widths.__getitem__)
            wide = max(widths, key=widths.__getitem__)
            text = (
                f"These features mix scales: a tile is {widths[narrow]:.0f} µm wide in {narrow}, and "
                f"{widths[wide]:.0f} µm in {wide}. A model could learn that difference in place of the tissue."
            )
            self.report.run_warnings.append(Notice("mixed-scales", text))
