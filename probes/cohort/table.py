"""The cohort: one table with the class, patient, slide, site and split of everything that a command evaluates."""

import os
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import counted, some
from slidewise.engine.inputs.patients import patient_key
from slidewise.probes.cohort.classes import class_key
from slidewise.probes.cohort.targets import TargetKind

Unit = Literal["patient", "slide", "tile"]

MAX_CLASSES = 200
MAX_GRADES = 10  # more numbers than this are more likely measurements than classes
COLUMNS = ("labels", "patients", "slides", "sites", "splits", "copies")


@dataclass(frozen=True)
class Categorical:
    """A name for each row, as an index into `names`; -1 where a row has none."""

    codes: np.ndarray
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: Any) -> Self:
        """From one value for each row. None, NaN and empty text are no name. Numbers keep their numeric order."""
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        values = [os.fsdecode(value) if isinstance(value, bytes) else value for value in values]  # as HDF5 gives text
        distinct = [value for value in set(values) if value is not None and str(value) not in ("", "<NA>")]
        distinct = [value for value in distinct if value == value]
        distinct.sort(key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value)))
        names = {name: code for code, name in enumerate(dict.fromkeys(map(str, distinct)))}
        codes = {value: names[str(value)] for value in distinct}
        return cls(np.fromiter((codes.get(value, -1) for value in values), np.int64, len(values)), tuple(names))

    @classmethod
    def empty(cls, count: int) -> Self:
        """`count` rows without a name."""
        return cls(np.full(count, -1))

    def take(self, rows: np.ndarray) -> "Categorical":
        """These rows. Names that none of them has are dropped."""
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.names) + 1)[1:] > 0
        renumbered = np.append(used.cumsum() - 1, -1)
        return Categorical(renumbered[codes], tuple(name for name, kept in zip(self.names, used, strict=True) if kept))

    def renamed(self, rename: Callable[[str], str | None]) -> "Categorical":
        """With each name replaced. Names may merge, and rows whose name becomes None have none."""
        new = [rename(name) for name in self.names]
        codes = {name: code for code, name in enumerate(dict.fromkeys(filter(None, new)))}
        renumbered = np.array([*(codes[name] if name else -1 for name in new), -1])
        return Categorical(renumbered[self.codes], tuple(codes))

    def rows(self, name: str) -> np.ndarray:
        """The numbers of the rows that have this name, ascending."""
        return np.flatnonzero(self.codes == self.names.index(name)) if name in self.names else np.empty(0, np.int64)

    def tolist(self) -> list[str | None]:
        """Each row's name."""
        names = [*self.names, None]
        return [names[code] for code in self.codes.tolist()]

    def __getitem__(self, row: int) -> str | None:
        code = self.codes[row]
        return self.names[code] if code >= 0 else None


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """A row is a slide, a patch, a tile or a bag, whichever the command splits. `read_cohort` makes one."""

    labels: Categorical
    patients: Categorical  # one name for each patient, however the sources spell it
    slides: Categorical  # of a patch, the slide or the image that it was cut from
    sites: Categorical  # the hospital or laboratory
    splits: Categorical  # train, val or test, where a split was supplied
    copies: Categorical  # rows with one name hold the same slide under different ids
    values: np.ndarray | None = (
        None  # in place of labels: a measurement, or a time of follow-up. NaN where none is known
    )
    events: np.ndarray | None = None  # for survival, whether the time ended in the event; if not, it is censored
    patient_keys: Mapping[str, frozenset[str]] = field(default_factory=dict)  # of all the ids that a patient goes by
    target: str | None = None  # what the labels are of: their column's header, "annotations" or "folders"
    split_in_paths: bool = False  # the split comes from folders and names, and from no table
    sites_named: bool = False  # the user named the column of sites, so splits keep each site whole
    sources: tuple[str, ...] = ()  # sentences that say which columns and names were read
    notes: tuple[str, ...] = ()  # warnings on what was left out or is doubtful

    def __len__(self) -> int:
        return len(self.labels.codes)

    @property
    def unit(self) -> Unit:
        """The largest thing that is known of the rows, and so can be kept on one side of a split."""
        if self.patients.names:
            return "patient"
        return "slide" if self.slides.names else "tile"

    @property
    def target_kind(self) -> TargetKind:
        """Whether the rows have classes, values or survival times."""
        if self.values is None:
            return "class"
        return "value" if self.events is None else "survival"

    @property
    def is_labelled(self) -> np.ndarray:
        """(N,) bool: the rows whose class, value or survival is known."""
        return self.labels.codes >= 0 if self.values is None else ~np.isnan(self.values)

    def truth_codes(self) -> np.ndarray:
        """(N,): a number that is equal for the rows that have the same class, the same value or the same survival."""
        if self.values is None:
            return self.labels.codes
        codes = np.unique(self.values, return_inverse=True)[1]
        return codes if self.events is None else 2 * codes + self.events

    def take(self, rows: np.ndarray) -> Self:
        """These rows, in this order."""
        columns: dict[str, Any] = {name: getattr(self, name).take(rows) for name in COLUMNS}
        columns["values"] = None if self.values is None else self.values[rows]
        columns["events"] = None if self.events is None else self.events[rows]
        return replace(self, **columns)

    def noting(self, *notes: str) -> Self:
        """With further warnings."""
        return replace(self, notes=(*self.notes, *notes))

    def keys_of(self, patient: str | None) -> frozenset[str]:
        """The `patient_key` of every id that a patient goes by, for comparing with another cohort's patients."""
        if patient is None:
            return frozenset()
        return self.patient_keys.get(patient) or frozenset([patient_key(patient)])

    def all_patient_keys(self) -> set[str]:
        """`keys_of` all its patients."""
        return {key for name in self.patients.names for key in self.keys_of(name)}

    def has_patient_among(self, keys: Set[str]) -> np.ndarray:
        """(N,) bool: the rows whose patient has one of these values of `patient_key`."""
        codes = [code for code, name in enumerate(self.patients.names) if self.keys_of(name) & keys]
        return np.isin(self.patients.codes, codes)

    def without_unusable_path_split(self, scored: Collection[str] = ("val", "test")) -> Self:
        """Folders are a split only if they give something to train on, and one of the sets that can be `scored`."""
        found = self.splits.names
        if not self.split_in_paths or ("train" in found and any(name in scored for name in found)):
            return self
        unsplit = replace(self, splits=Categorical.empty(len(self)), split_in_paths=False)
        return unsplit.noting(f"The folders give no split: they hold only {' and '.join(found)}.") if found else unsplit

    def check_class_count(self) -> None:
        """Refuse a single class, and so many that they are more likely ids or measurements."""
        classes = self.labels.names
        if not 2 <= len(classes) <= MAX_CLASSES:
            found = "1 class" if len(classes) == 1 else f"{len(classes):,} classes"
            problem = f"The labels name {found} ({some(classes)}), and 2 to {MAX_CLASSES} are needed."
            raise SlidewiseError(" ".join(filter(None, [problem, self.measurement_hint()])))

    def measurement_hint(self) -> str | None:
        """Advice, if the classes look like the values of a measurement."""
        keys = [class_key(name) for name in self.labels.names]
        numbers = [key for key in keys if isinstance(key, float)]
        if len(numbers) <= (MAX_GRADES if all(number.is_integer() for number in numbers) else MAX_GRADES // 2):
            return None
        return (
            f"The labels are {len(numbers):,} different numbers, and each is taken for a class. If they are "
            "measurements, `mil` learns them with --target value, or with --target survival if they are times."
        )

    def class_counts(self) -> dict[str, int]:
        """How many patients have each class; how many slides, or else rows, where patients are not known."""
        owners = {"patient": self.patients.codes, "slide": self.slides.codes, "tile": np.arange(len(self))}[self.unit]
        known = (owners >= 0) & (self.labels.codes >= 0)
        classes = max(1, len(self.labels.names))
        pairs = np.unique(owners[known] * classes + self.labels.codes[known])
        return dict(zip(self.labels.names, np.bincount(pairs % classes, minlength=classes).tolist(), strict=False))

    def describe(self) -> list[str]:
        """What every run states: the columns that it read, its target, and each class's count of patients."""
        if self.values is not None:
            return [*self.sources, f"Target: {self.target}. {self._outcomes_in_words()}"]
        if not self.labels.names:
            return list(self.sources)
        counts = some([f"{name}: {count:,}" for name, count in self.class_counts().items()], 20, "; ")
        target = f"Target: {self.target}. " if self.target else ""
        return [*self.sources, f"{target}{self.unit.capitalize()}s in each class: {counts}."]

    def summary(self) -> dict[str, Any]:
        """The same, as keys of results.json."""
        about = {"sources": list(self.sources), "counted": self.unit, "class_counts": self.class_counts()}
        return {"target": self.target, "target_kind": self.target_kind, "cohort": about}

    def _outcomes_in_words(self) -> str:
        owners = np.where(self.patients.codes < 0, -1 - np.arange(len(self)), self.patients.codes)
        known = np.flatnonzero(self.is_labelled)
        pairs = np.column_stack([owners, self.truth_codes()])[known]
        once = self.take(known[np.unique(pairs, axis=0, return_index=True)[1]])
        if once.values is None or not len(once):
            return "No value is known."
        low, median, high = np.quantile(once.values, [0, 0.5, 1])
        spread = f"from {low:,.6g} to {high:,.6g}, with a median of {median:,.6g}"
        counts = counted(len(np.unique(owners[known])), self.unit)
        if once.events is None:
            return f"The values of {counts} run {spread}."
        events = int(once.events.sum())
        return f"Of {counts}, {events:,} had the event and {len(once) - events:,} are censored. Times run {spread}."
