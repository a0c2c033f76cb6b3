"""Say when an encoder is tested on what it was trained on. Only Slidewise's own snapshots know what that was."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from slidewise.engine.core.text import some
from slidewise.engine.encoders.snapshots import patients_seen
from slidewise.engine.store.features import SlideFeatures
from slidewise.probes.cohort.dataset import Column, Dataset


def trained_rows(file: SlideFeatures) -> np.ndarray:
    """(N,) bool: the tiles that the file's encoder saw in training."""
    rows, stated = np.zeros(len(file), bool), file.provenance.get("trained_on", [])
    rows[slice(None) if stated is True else stated] = True
    return rows


def trained_patients(files: Iterable[SlideFeatures], patients: Column) -> np.ndarray:
    """(N,) bool: the rows whose patient the files' encoder saw, though only a table of labels may name that patient."""
    weights = {(file.provenance.get("spec") or "").partition("@")[2] for file in files}
    seen = {name for path in weights if path for name in patients_seen(Path(path))}
    return np.isin(patients.codes, [code for code, name in enumerate(patients.names) if name in seen])


def overlap_warnings(dataset: Dataset, tested: np.ndarray, things: str = "tiles") -> list[str]:
    """One for each set of encoders that saw the same `tested` rows."""
    encoders = defaultdict(list)
    for encoder in filter(dataset.trained_on.__contains__, dataset.features):
        if len(rows := tested[dataset.trained_on[encoder][tested]]):
            names = dataset.slides.take(rows).names or [dataset.place(row) for row in rows]
            encoders[len(rows), some(names)].append(encoder)
    return [overlap_warning(count, len(tested), things, names, listed) for (count, listed), names in encoders.items()]


def overlap_warning(count: int, tested: int, things: str, encoders: list[str], listed: str) -> str:
    return (
        f"OVERLAP: {count:,} of the {tested:,} {things} that are tested, or their patients, were in the "
        f"self-supervised training of {some(encoders)}, so those scores are optimistic for new patients: {listed}."
    )
