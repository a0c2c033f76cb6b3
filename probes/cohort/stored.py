"""A store as a dataset: `aligned` finds the tiles that its encoders share, and `labelling` says what each is."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.paths import Paths
from slidewise.engine.core.text import some
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.cohort.aligned import StoredRows, align
from slidewise.probes.cohort.annotations import Annotations
from slidewise.probes.cohort.dataset import Dataset, FittedOn
from slidewise.probes.cohort.labelling import describe
from slidewise.probes.cohort.overlap import trained_patients, trained_rows
from slidewise.probes.cohort.splits import with_their_patients


def from_store(
    store: Store | str | Path,
    labels: Paths = (),
    annotations: Annotations | str | Path | None = None,
    *,
    encoders: str | Sequence[str] | None = None,
    label_column: str | None = None,
    split_file: str | Path | None = None,
) -> Dataset:
    """The labelled tiles, or all tiles where nothing gives a label.

    Classes come from `annotations`, else from the tables in `labels`, else from the patches' folders.
    """
    store = as_store(store)
    chosen = choose_encoders(store, encoders)
    sources, notes = align(store, chosen)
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


def choose_encoders(store: Store, encoders: str | Sequence[str] | None) -> list[str]:
    """Those asked for, or else all."""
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
