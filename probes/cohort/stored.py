"""A store as a dataset: `aligned` finds the tiles that its encoders share, and `labelling` says what each is."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.text import some
from slidewise.engine.store.rows import StackedRows
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.cohort.aligned import align
from slidewise.probes.cohort.annotations import Annotations
from slidewise.probes.cohort.dataset import Dataset, FittedOn
from slidewise.probes.cohort.label_tables import Tables
from slidewise.probes.cohort.labelling import label_tiles
from slidewise.probes.cohort.overlap import trained_rows, with_trained_patients
from slidewise.probes.cohort.patch_copies import without_copied_patches
from slidewise.probes.cohort.settings import TableOptions


def from_store(
    store: Store | str | Path,
    labels: Tables = (),
    annotations: Annotations | str | Path | None = None,
    *,
    encoders: str | Sequence[str] | None = None,
    split_file: str | Path | None = None,
    **table_options: Any,
) -> Dataset:
    """The labelled tiles of a store, or all its tiles where nothing gives a label.

    Classes come from `annotations`, else from the tables in `labels`, else from the patches' folders.

    Args:
        store: The folder that `embed` wrote.
        labels: One table or several, each a file or a pandas DataFrame.
        annotations: A folder with an annotation file for each slide, or `Annotations` for more control.
        encoders: The encoders to compare, by their folders in the store. By default, all.
        split_file: A split file in CLAM's form.
        **table_options: The fields of `TableOptions`, such as `label_column="MSI Status"` or `map={"MSI-L": "MSS"}`.
    """
    options = TableOptions(**table_options)
    store = as_store(store)
    chosen = choose_encoders(store, encoders)
    sources, notes = align(store, chosen)
    dataset = label_tiles(sources, labels, annotations, options, split_file)
    features = {}
    made_by = {}
    trained_on = {}
    for number, encoder in enumerate(chosen):
        files = [source.files[number] for source in sources]
        rows = [source.rows[number] for source in sources]
        features[encoder] = StackedRows([file.rows for file in files], rows)
        made_by[encoder] = FittedOn.of(*files)
        trained = np.concatenate([trained_rows(file)[own] for file, own in zip(files, rows, strict=True)])
        trained = with_trained_patients(dataset, trained, files)
        if trained.any():
            trained_on[encoder] = trained
    dataset = replace(dataset, features=features, made_by=made_by, trained_on=trained_on)
    dataset = replace(dataset, source=store.root.name, notes=(*notes, *dataset.notes))
    if dataset.labels.names:
        dataset = without_copied_patches(_labelled(dataset))
    assert dataset.places
    used = [sources[number].origin.id for number in np.unique(dataset.places.table[:, 0])]
    return dataset.without_unusable_path_split().noting(*store.warnings(used))


def choose_encoders(store: Store, encoders: str | Sequence[str] | None) -> list[str]:
    """The folders in the store of the encoders that were asked for, or else of all."""
    asked = [encoders] if isinstance(encoders, str) else encoders or store.encoders or [store.choose_encoder(None)]
    return list(dict.fromkeys(store.choose_encoder(encoder) for encoder in asked))


def _labelled(dataset: Dataset) -> Dataset:
    kept = dataset.take(np.flatnonzero(dataset.labels.codes >= 0))
    if len(kept) == len(dataset):
        return dataset
    bare = sorted(set(dataset.slides.names) - set(kept.slides.names))
    example = (
        f"Slides with none: {some(bare)}" if bare else f"One is {dataset.place(int(dataset.labels.codes.argmin()))}"
    )
    return kept.noting(f"{len(dataset) - len(kept):,} of {len(dataset):,} tiles have no label. {example}.")
