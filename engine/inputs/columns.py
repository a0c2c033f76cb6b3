"""The one table of column names, for manifests and label tables alike, and the rules that choose among columns."""

import re
from collections.abc import Collection

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.tables import Column, Table, column_key, column_name
from slidewise.engine.inputs.patients import id_in, patient_key
from slidewise.engine.inputs.splits import split_named

# In each row, the first name that a table has is taken. Case, spaces, dots, dashes and underscores do not matter.
PATH = ("path", "wsi", "file_path", "slide_path", "wsi_path", "image_path")
SLIDE_ID = ("slide_id", "slide")
SLIDE = (*SLIDE_ID, "filename", *PATH, "slide_name", "slide_barcode", "slide_submitter_id", "wsi_id", "image_id")
PATCH = ("path", "filename", "patch", "image")
PERSONS = ("patient", "subject", "participant", "donor")
ID_WORDS = ("id", "number", "no", "nr", "num", "code", "barcode", "identifier", "key", "ref", "uuid", "uid", "ids")
PATIENT = (
    *("patient_id", "patient", "bcr_patient_barcode", "tcga_participant_barcode", "case_submitter_id"),
    *(f"{person}_{word}" for person in PERSONS for word in ID_WORDS),
    *PERSONS,
    *(f"{person}_{word}" for person in ("pat", "pt", "person", "individual") for word in ("id", "number", "no", "nr")),
    *("pid", "usubjid", "subjid", "mrn", "medical_record_number", "nhs_number"),
)
CASE = ("case_id", "case", "case_number", "case_no")  # may be an accession, of which a patient can have several
SITE = ("site", "site_id", "center", "centre", "hospital", "institution", "laboratory", "tissue_source_site")
LABEL = ("label", "class")
SPLIT = ("split",)
OTHER_SPLIT = ("set", "subset", "partition", "fold", "data_split")
SPLIT_FLAGS = (
    *("is_train", "is_training", "is_val", "is_valid", "is_validation", "is_test", "is_testing"),
    *("train", "train_set", "training_set", "test_set", "holdout", "is_holdout", "held_out"),
)
X = ("x", "tile_x", "coord_x", "x_coord")
Y = ("y", "tile_y", "coord_y", "y_coord")
MPP = ("mpp",)

# Longer headers that name a patient's id all the same, such as `Patient ID (anonymised)` and `id_of_subject`.
_PERSON, _ID = "|".join(PERSONS), "|".join(ID_WORDS)
LONG_PATIENT = re.compile(rf"({_PERSON})(en)?[_.]?(({_ID})(?![a-z])|#)|(?<![a-z])id_?(of_)?({_PERSON})")


def patient_column(table: Table, remedy: str) -> Column | None:
    """The column that names the patients, not counting one of cases.

    Args:
        table: Any table.
        remedy: What the user can do where two columns disagree on which rows are one patient's.
    """
    long_names = [column.header for column in table.columns if LONG_PATIENT.search(column_name(column.header))]
    names = [name for name in (*PATIENT, *long_names) if table.has(name)]
    candidates = list(dict.fromkeys(filter(None, map(table.find, names))))
    if not candidates:
        return None
    chosen, *others = candidates
    for other in others:
        if _joins_more_rows(table.values(other), table.values(chosen)):
            raise SlidewiseError(
                f"{table.name} has two columns that could name the patients, {chosen.header!r} and {other.header!r}, "
                f"and they disagree on which rows are one patient's. {remedy}"
            )
    return chosen


def case_column(table: Table) -> Column | None:
    """The column that names the cases. One that only tells cases from controls does not."""
    column = table.find(*CASE)
    if column and {"control", "controls", "no", "false"} & {cell.casefold() for cell in table.values(column)}:
        return None
    return column


def _joins_more_rows(others: list[str], chosen: list[str]) -> bool:
    """Whether two rows share an id in `others` and not in `chosen`."""
    first: dict[str, object] = {}
    for number, (other, own) in enumerate(zip(map(id_in, others), map(id_in, chosen), strict=True)):
        patient = patient_key(own) if own else number
        if other and first.setdefault(patient_key(other), patient) != patient:
            return True
    return False


def split_columns(table: Table, used: Collection[Column | None]) -> list[Column]:
    """The column `split`, or else the columns that seem to give a split, whatever they are called.

    Args:
        table: Any table.
        used: The columns that already have another meaning.
    """
    named = table.find(*SPLIT)
    if named and named not in used:
        return [named]
    usual_names = {column_key(name) for name in OTHER_SPLIT}
    found = []
    for column in table.columns:
        splits = set(map(split_named, set(table.values(column)))) - {None}
        # Alone, `valid` or `test` may mean something else. Beside `train`, any word may name a set that is held out.
        is_plain = len(splits) > 1 or ("train" in splits and len(set(filter(id_in, table.values(column)))) > 1)
        if column not in used and (is_plain or (splits and column_key(column.header) in usual_names)):
            found.append(column)
    return found or list(filter(None, [table.find(*SPLIT_FLAGS)]))
