"""Say when an encoder is tested on what it was trained on. Only Slidewise's own snapshots know what that was."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.encoders.snapshots import patients_seen
from slidewise.engine.encoders.spec import weights_file
from slidewise.engine.inputs.patients import patient_key
from slidewise.engine.store.features import SlideFeatures
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.leakage import with_their_groups
from slidewise.probes.cohort.table import Cohort


@dataclass(frozen=True)
class Used:
    """What encoders were trained or chosen on. A model on their features may learn from it, but is not tested on it."""

    slides: frozenset[str] = frozenset()  # their ids, or the names of folders of patches
    patients: frozenset[str] = frozenset()  # the `patient_key` of each

    def rows_of(self, cohort: Cohort) -> np.ndarray:
        """(N,) bool: these slides and patients, and all that share a patient or a file with them."""
        named = np.array([slide in self.slides for slide in cohort.slides.tolist()], bool)
        return with_their_groups(cohort, named | cohort.has_patient_among(self.patients))


def trained_rows(file: SlideFeatures) -> np.ndarray:
    """(N,) bool: the tiles that the file's encoder saw in training."""
    rows = np.zeros(len(file), bool)
    stated = file.provenance.get("trained_on", [])
    rows[slice(None) if stated is True else stated] = True
    return rows


def with_trained_patients(cohort: Cohort, trained: np.ndarray, files: Iterable[SlideFeatures]) -> np.ndarray:
    """(N,) bool: the `trained` rows, and every row of a patient whom the encoder of these files saw."""
    specs = {file.provenance.get("spec") or "" for file in files}
    patients = {patient_key(name) for path in map(weights_file, specs) if path for name in patients_seen(path)}
    return with_their_groups(cohort, trained | cohort.has_patient_among(patients))


def overlap_warnings(dataset: Dataset, tested: np.ndarray, things: str = "tiles") -> list[str]:
    """One warning for each set of encoders that saw the same `tested` rows."""
    encoders = defaultdict(list)
    for encoder in filter(dataset.trained_on.__contains__, dataset.features):
        rows = tested[dataset.trained_on[encoder][tested]]
        if len(rows):
            names = dataset.slides.take(rows).names or [dataset.place(row) for row in rows]
            encoders[len(rows), some(names)].append(encoder)
    return [overlap_warning(count, len(tested), things, names, listed) for (count, listed), names in encoders.items()]


def overlap_warning(count: int, tested: int, things: str, encoders: list[str], listed: str) -> str:
    """The warning that `count` of the `tested` slides, tiles or images were seen by these encoders."""
    return Notice(
        "overlap",
        f"OVERLAP: {count:,} of the {tested:,} {things} that are tested, or their patients, were in the "
        f"self-supervised training of {some(encoders)}, so those scores are optimistic for new patients: {listed}.",
    )
