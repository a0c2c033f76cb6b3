"""A store as a dataset: its encoders' rows aligned by slide and place, labelled, and read only when needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from slidewise.engine.errors import SlidewiseError
from slidewise.engine.paths import user_path
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import Store
from slidewise.engine.text import some
from slidewise.probes.annotations import Annotations
from slidewise.probes.dataset import PART_NAMES, Column, Dataset, Origin, Places
from slidewise.probes.labels import Facts, Labels, check_spelling, read_labels
from slidewise.probes.overlap import trained_patients, trained_rows
from slidewise.probes.saved import FittedOn
from slidewise.probes.splits import linked, with_their_patients

OPEN_MAPS = 32
FACTS = ("label", "patient", "slide", "split")


@lru_cache(OPEN_MAPS)
def _mapped(slide: SlideFeatures) -> np.ndarray:
    return slide.features


class StoredRows:
    """Rows of many feature files as one matrix."""

    def __init__(self, files: Sequence[SlideFeatures], rows: Sequence[np.ndarray]) -> None:
        self._files, self._rows = files, np.concatenate(rows)
        self._ends = np.cumsum([len(each) for each in rows])
        self.shape: tuple[int, ...] = len(self._rows), _mapped(files[0]).shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        files = np.searchsorted(self._ends, rows, "right")
        order = np.argsort(files, kind="stable")
        found = np.empty((len(rows), self.shape[1]), np.float32)
        for run in np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if len(rows) else ():
            found[run] = _mapped(self._files[files[run[0]]])[self._rows[rows[run]]]
        return found


@dataclass(frozen=True)
class Tiles:
    """The tiles of one slide, or the patches of one part, that every encoder has."""

    origin: Origin
    files: list[SlideFeatures]  # one for each encoder, as are `rows`
    rows: list[np.ndarray]
    places: np.ndarray  # (n, 2)
    size: tuple[int, int]  # of the slide

    @property
    def patient(self) -> str | None:
        return (self.origin.record and self.origin.record.patient) or None

    def patch_names(self) -> list[str]:
        """With the name of the input folder, which may itself be a class or a split."""
        folder = Path(self.origin.record.source).name if self.origin.record else ""
        return [f"{folder}/{path}".lstrip("/") for path in self.origin.patches or ()]


def from_store(
    store: Store | str | Path,
    labels: str | Path | Sequence[str | Path] = (),
    annotations: Annotations | str | Path | None = None,
    *,
    encoders: str | Sequence[str] | None = None,
    label_column: str | None = None,
    split_file: str | Path | None = None,
) -> Dataset:
    """The labelled tiles, or all tiles where nothing gives a label.

    Classes come from `annotations`, else from the tables in `labels`, else from the patches' folders.
    """
    store = store if isinstance(store, Store) else Store(store)
    chosen = choose_encoders(store, encoders)
    sources, notes = _align(store, chosen)
    dataset = describe(sources, labels, annotations, label_column, split_file, notes)
    features, made_by, trained_on = {}, {}, {}
    for n, encoder in enumerate(chosen):
        files, rows = [source.files[n] for source in sources], [source.rows[n] for source in sources]
        features[encoder], made_by[encoder] = StoredRows(files, rows), FittedOn.of(*files)
        trained_on[encoder] = np.concatenate([trained_rows(file)[own] for file, own in zip(files, rows, strict=True)])
        trained_on[encoder] |= trained_patients(files, dataset.patients)
    trained_on = with_their_patients(trained_on, dataset.patients, dataset.slides)
    dataset = replace(dataset, features=features, made_by=made_by, trained_on=trained_on)
    return _labelled(dataset) if dataset.labels.names else dataset


def describe(
    sources: list[Tiles],
    labels: str | Path | Sequence[str | Path],
    annotations: Annotations | str | Path | None,
    label_column: str | None,
    split_file: str | Path | None,
    notes: list[str],
) -> Dataset:
    """Every tile's class, patient, slide and split, as far as it has them, and no features."""
    slides = {source.origin.id: source.patient for source in sources if source.origin.patches is None}
    tables = read_labels(
        [user_path(table) for table in ([labels] if isinstance(labels, str | Path) else labels)],
        slides,
        [name for source in sources for name in source.patch_names()],
        label_column,
        None if split_file is None else user_path(split_file),
    )
    notes += tables.notes
    annotate = None
    if annotations is not None:
        annotations = annotations if isinstance(annotations, Annotations) else Annotations(annotations)
        annotate = _annotator(annotations, list(slides), notes)
    elif labels and slides and not tables.has_labels:
        raise SlidewiseError("No table has a column named label or class: name the one to use with --label-column.")

    dataset = Dataset(
        {},
        *_columns(sources, tables, annotate, notes),
        places=Places(
            [source.origin for source in sources],
            np.concatenate([np.insert(source.places, 0, n, 1) for n, source in enumerate(sources)]),
        ),
        notes=tuple(notes),
    )
    if not tables.has_split and len(folders := dataset.parts.names) == 1 and (dataset.parts.codes == 0).all():
        dataset = replace(dataset, parts=Column(np.full(len(dataset), -1)))
        dataset = dataset.noting(f"The folders give no split: there are only {folders[0]} patches.")
    if annotate:
        check_spelling(dataset.labels.names)
    if not dataset.labels.names and (annotate or tables.has_labels):
        lacking = "is covered enough by a region with a class" if annotate else "has a label in the tables"
        raise SlidewiseError(" ".join([f"No tile {lacking}.", *notes]))
    return dataset


def choose_encoders(store: Store, encoders: str | Sequence[str] | None) -> list[str]:
    """Those asked for, or else all."""
    asked = [encoders] if isinstance(encoders, str) else encoders or store.encoders or [store.choose_encoder(None)]
    return list(dict.fromkeys(store.choose_encoder(encoder) for encoder in asked))


def _align(store: Store, encoders: list[str]) -> tuple[list[Tiles], list[str]]:
    stored = [{slide.id: slide for slide in store.slides(encoder)} for encoder in encoders]
    ids = sorted(set().union(*stored))
    shared = [_share(store, [each[name] for each in stored]) for name in ids if all(name in each for each in stored)]
    notes = []
    if partial := [name for name in ids if not all(name in each for each in stored)]:
        notes.append(f"Left out, since not every encoder has them: {some(partial)}.")
    if uneven := [source.origin.id for source in shared if len(source.places) < max(map(len, source.files))]:
        notes.append(f"Only the tiles that every encoder has are used, in {some(uneven)}.")
    if not (shared := [source for source in shared if len(source.places)]):
        raise SlidewiseError(f"No tile is stored for all of {some(encoders)}: choose among them with --encoder.")
    return shared, notes


def _share(store: Store, files: list[SlideFeatures]) -> Tiles:
    name, attrs = files[0].id, [file.attrs for file in files]
    tiles = [(int(a.get("patch_size_level0", 0)), int(a.get("patch_height_level0", 0))) for a in attrs]
    if len(set(tiles)) > 1 or len({file.provenance["fingerprint"] for file in files}) > 1:
        sizes = some([f"{file.provenance['encoder']}: {tile[0]} px" for file, tile in zip(files, tiles, strict=True)])
        raise SlidewiseError(
            f"The encoders did not see the same tiles of {name} ({sizes}), so they cannot be compared row by row. "
            "Choose among them with --encoder."
        )
    is_slide = "patch_size_level0" in attrs[0]
    keys = [np.asarray(file.coords) @ [1, 1 << 32] if is_slide else np.array(file.paths) for file in files]
    common = keys[0]
    for other in keys[1:]:
        common = common[np.isin(common, other)]
    rows = [(order := each.argsort())[np.searchsorted(each, common, sorter=order)] for each in keys]
    origin = Origin(name, store.record(name), tiles[0], None if is_slide else common.tolist())
    y, x = np.divmod(common if is_slide else np.arange(len(common)), 1 << 32)
    size = int(attrs[0].get("level0_width", 0)), int(attrs[0].get("level0_height", 0))
    return Tiles(origin, files, rows, np.stack([x, y], 1), size)


Annotator = Callable[[Tiles], list[str | None] | None]


def _annotator(annotations: Annotations, slides: list[str], notes: list[str]) -> Annotator:
    files, unmatched = annotations.files(slides)
    notes += unmatched

    def annotate(source: Tiles) -> list[str | None] | None:
        if (path := files.get(source.origin.id)) is None:
            return None
        classes, unclassed = annotations.label(path, source.places, source.origin.tile_level0, source.size)
        if unclassed:
            notes.append(f"{path.name} has {unclassed:,} region(s) without a class.")
        return classes

    return annotate


def _columns(
    sources: list[Tiles], tables: Labels, annotate: Annotator | None, notes: list[str]
) -> tuple[Column, Column, Column, Column]:
    """Facts are listed once for each patch and each class of a slide, and then spread over the rows."""
    facts: list[Facts] = []
    recorded: list[str | None] = []
    index = []
    for source in sources:
        if source.origin.patches is not None:
            listed = [_patch_facts(name, tables, source.patient, not annotate) for name in source.patch_names()]
            codes = np.arange(len(listed))
        else:
            own = tables.of(source.origin.id, source.patient) | {"slide": source.origin.id}
            classes = annotate(source) if annotate else _table_classes(source, tables, own.get("label"), notes)
            column = Column.of(classes or [None] * len(source.places))
            listed, codes = [own | {"label": name} for name in ("", *column.names)], column.codes + 1
        index.append(len(facts) + codes)
        facts += listed
        recorded += [source.patient] * len(listed)
    labels, patients, slides, parts = (Column.of([each.get(fact) for each in facts]) for fact in FACTS)
    rows = np.concatenate(index)
    return labels.take(rows), merged_patients(patients, recorded).take(rows), slides.take(rows), parts.take(rows)


def _table_classes(source: Tiles, tables: Labels, label: str | None, notes: list[str]) -> list[str | None]:
    if (tiles := tables.tiles.get(source.origin.id)) is None:
        return [label] * len(source.places)
    classes = [tiles.get((x, y)) for x, y in source.places.tolist()]
    if missing := len(tiles) - sum(name is not None for name in classes):
        notes.append(f"{missing:,} of the places labelled on {source.origin.id} are no tile's top-left corner.")
    return classes


def _patch_facts(name: str, tables: Labels, patient: str | None, labelled: bool) -> Facts:
    """Its class is its folder, and its split the nearest train, val or test folder, unless the tables say."""
    folders = PurePosixPath(name).parts[:-1]
    parts = [PART_NAMES[folder.lower()] for folder in folders if folder.lower() in PART_NAMES]
    facts = {"split": parts[-1]} if parts and not tables.has_split else {}
    if not tables.has_labels and folders and folders[-1].lower() not in PART_NAMES:
        facts["label"] = folders[-1]
    return facts | tables.of(name, patient) | ({} if labelled else {"label": ""})


def merged_patients(patients: Column, recorded: list[str | None]) -> Column:
    """Slides are one patient's if either the tables or the store's records say so."""
    both = Column.of([*(patients[row] for row in range(len(recorded))), *recorded])
    stated, stored = np.split(both.codes, 2)
    pairs = (stated >= 0) & (stored >= 0)
    first = linked(stated[pairs], stored[pairs], len(both.names))
    return Column(np.append(first, -1)[stated], both.names)


def _labelled(dataset: Dataset) -> Dataset:
    kept = dataset.take(np.flatnonzero(dataset.labels.codes >= 0))
    if len(kept) == len(dataset):
        return dataset
    bare = sorted(set(dataset.slides.names) - set(kept.slides.names))
    example = (
        f"Slides with none: {some(bare)}" if bare else f"One is {dataset.place(int(dataset.labels.codes.argmin()))}"
    )
    return kept.noting(f"{len(dataset) - len(kept):,} of {len(dataset):,} tiles have no label. {example}.")
