"""Patients' ids: when two spellings are one patient, and which patient and site a slide's name tells of."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.tables import is_spreadsheet_error
from slidewise.engine.inputs.splits import split_named

MISSING = {
    *("", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "--", "'--"),
    *("n.a", "[na]", "(null)", "<null>", "\\n"),
    *("not available", "not applicable", "not evaluated", "not reported"),
    *("[not available]", "[not applicable]", "[not evaluated]", "[not reported]"),
    *("[unknown]", "[discrepancy]", "[pending]", "[completed]", "[undefined]", "[not performed]"),
}
# These are no id and no number, though each can be a class.
PLACEHOLDERS = {"none", "unknown", "not known", "missing", "tbd", "n/d", "n.d.", "-", "?", "."}

# R writes a barcode with dots. The participant has a digit or starts with A, which a folder TCGA-OV-data does not.
BARCODE = re.compile(
    r"(?<![a-z])TCGA[-_.]([a-z0-9]{2})[-_.](?=a|[a-z]{0,3}\d)([a-z0-9]{4})(?![a-z0-9])"
    r"((?:[-_.]\d\d[a-z]?(?![a-z0-9])(?:[-_.]\d\d(?![a-z0-9])(?:[-_.][a-z]{2}[a-z0-9]{1,2}(?![a-z0-9]))?)?)?)",
    re.IGNORECASE | re.ASCII,
)
# patient3_slide1, subject-04, case12_HE. A case must be followed by a word, since case_2021_001 is not case 2021's.
NUMBERED_PATIENT = re.compile(
    r"(?<![a-z])(?:(?:patient|subject|participant|donor)[ _.-]?\d+|case[ _.-]?\d+(?=[ _./-]+[a-z]))", re.IGNORECASE
)
# a_crop3, a_tile_2, a_x512_y0, and QuPath's `a [d=2,x=0,y=0,...]` are all cut from a.
CROP = re.compile(
    r"^(.+?)[ _.\[(-]+(?:d=[\d.]+,)?(?:(?:crop|tile|patch|roi)[ _-]?\d|x[=_-]?\d+[ _,-]+y)", re.IGNORECASE
)
NOT_A_SOURCE = ("image", "img")
ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)


class Barcode(NamedTuple):
    """A TCGA barcode, in capitals and with dashes."""

    patient: str  # TCGA-A6-2686
    site: str  # A6, the tissue source site
    whole: str  # as far as it is given: TCGA-A6-2686-01Z-00-DX1

    @property
    def is_normal(self) -> bool:
        """Whether its sample type, 10 to 19, is that of normal tissue."""
        return self.whole.startswith(f"{self.patient}-1")


def is_missing(cell: str) -> bool:
    """Whether a cell says that it has no value: `NA`, `[Not Available]`, `#REF!` and their kin."""
    return cell.strip().casefold() in MISSING or is_spreadsheet_error(cell.strip())


def id_in(cell: str | None) -> str | None:
    """The id of a patient or a site in a cell, with its spaces made plain. None if the cell has none."""
    text = " ".join((cell or "").split())
    return None if is_missing(text) or text.casefold() in PLACEHOLDERS else text


def patient_in(cell: str | None, place: str) -> str | None:
    """As `id_in`, but a long number that a spreadsheet has rounded is refused: it would pool many patients."""
    patient = id_in(cell)
    if patient and ROUNDED.fullmatch(patient):
        raise SlidewiseError(
            f"{place}: the patient {patient!r} is a long number that a spreadsheet has rounded, so patients can no "
            "longer be told apart. Export the ids again from their source, with the column formatted as text."
        )
    return patient


def barcode_in(name: str) -> Barcode | None:
    """The last TCGA barcode in a name or a path, in any letter case."""
    found = BARCODE.findall(name)
    if not found:
        return None
    site, participant, rest = (text.upper() for text in found[-1])
    patient = f"TCGA-{site}-{participant}"
    return Barcode(patient, site, patient + re.sub("[_.]", "-", rest))


def site_of(name: str) -> str | None:
    """The tissue source site, if the name of a slide or a patient holds a barcode."""
    barcode = barcode_in(name)
    return barcode.site if barcode else None


def numbered_patient_in(name: str) -> str | None:
    """`patient3` for `patient3_slide1_tile_7.jpg`: the last such word and number in a name or a path."""
    found = NUMBERED_PATIENT.findall(name)
    return found[-1] if found else None


def source_image_in(file_name: str, label: str | None) -> str | None:
    """The image that a patch of the class `label` was cut from, if its name tells."""
    found = CROP.search(file_name)
    if not found or split_named(found[1]) or found[1].casefold() in (*NOT_A_SOURCE, (label or "").casefold()):
        return None  # tumour/tumour_patch_1.png is named after its class
    return found[1]


def patient_of(slide_id: str, recorded: str | None) -> str | None:
    """A slide's patient where no table is at hand: the one that a manifest gave, else the one in its barcode."""
    patient = id_in(recorded)
    if patient and not ROUNDED.fullmatch(patient):
        return patient
    barcode = barcode_in(slide_id)
    return barcode.patient if barcode else None


@lru_cache(1 << 18)
def patient_key(patient: str) -> str:
    """What patients are compared by. `007`, `7` and `7.0` have one key, and so have `P-01` and `p1`.

    Taking two patients for one costs a little data, whereas taking one patient for two is a leak.
    """
    text = patient if patient.isascii() else _as_typed(patient)
    text = text.casefold().strip(" '")
    barcode = barcode_in(text)
    if barcode:
        return barcode.patient
    text = re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", text)
    if re.fullmatch(r"\d{1,3}([, ]\d{3})+", text):  # thousands, as a spreadsheet shows them
        text = re.sub("[, ]", "", text)
    text = re.sub(r"(?<=\d)[\s_.-]+(?=\d)", "/", text)  # 1-11 is not 11-1
    text = re.sub(r"[\s_.-]+", "", text) or text
    return re.sub(r"(^\D*|/)0+(?=\d+(/|$))", r"\1", text)  # S19-0042 is S19-42


def _as_typed(text: str) -> str:
    """With plain dashes and digits, and without the invisible marks that pasting leaves."""
    letters = (letter for letter in unicodedata.normalize("NFKC", text) if unicodedata.category(letter) != "Cf")
    return "".join("-" if unicodedata.category(letter) == "Pd" else letter for letter in letters)
