"""How label tables are read and how a cohort is split, for Python, a study's TOML file and the command line alike."""

import re
from dataclasses import fields
from typing import Any, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import LABELS, SPLIT
from slidewise.engine.core.validation import setting, settings_class

SplitChoice = Literal["auto", "site", "patient", "slide", "random"]
ScoredPart = Literal["test", "val"]

MIN_COVER = 0.5  # the share of a tile that an annotated class must cover


def _column(help: str, default_text: str) -> Any:
    return setting(None, help, panel=LABELS, metavar="NAME", default_text=default_text)


def is_switched_off(choice: str | None) -> bool:
    """Whether the user wrote `none` in place of a column or a pattern."""
    return choice is not None and choice.strip().lower() == "none"


@settings_class
class TableOptions:
    """Which columns of the label tables are read, and what becomes of their classes."""

    label_column: str | None = _column("The column that holds the classes.", "label or class")
    slide_column: str | None = _column("The column that names the slides or patches.", "by its header")
    patient_column: str | None = _column("The column that names the patients, or none.", "by its header")
    site_column: str | None = _column(
        "The column that names the hospital or laboratory, or none. Naming it keeps each site on one side of a split.",
        "by its header",
    )
    split_column: str | None = _column(
        "The column that says train, val or test. With none, no column or folder gives a split.", "by its cells"
    )
    sheet_name: str | None = _column("The sheet of a workbook that holds the table.", "the one with these columns")
    map: dict[str, str] = setting(
        {}, "Rename a class, or merge it into another. Repeat it for several.", panel=LABELS, metavar="OLD=NEW"
    )
    drop: tuple[str, ...] = setting(
        (), "Leave out whatever has this class. Repeat it for several.", panel=LABELS, metavar="VALUE"
    )
    patient_pattern: str | None = setting(
        None,
        "A regular expression whose first group is the patient in a slide's or patch's name, as in '(case\\d+)'. "
        "With none, names are not read.",
        panel=LABELS,
        metavar="REGEX",
        default_text="TCGA barcodes and names like patient3",
    )

    def __post_init__(self) -> None:
        try:
            re.compile(self.patient_pattern or "")
        except re.error as error:
            raise SlidewiseError(f"patient_pattern is not a regular expression: {error}.") from error

    def table_options(self) -> dict[str, Any]:
        """These fields alone, as keyword arguments, even of a subclass that has more."""
        return {each.name: getattr(self, each.name) for each in fields(TableOptions)}


@settings_class
class Protocol:
    """Which tiles a probe learns from, and which it is scored on."""

    split: SplitChoice = setting(
        "auto",
        "What is kept on one side of the split. auto takes a supplied split, else the sites of --site-column, else "
        "patients, else slides. random mixes the tiles, which can leak.",
        panel=SPLIT,
        positional=True,
    )
    score_on: ScoredPart = setting("test", "The set of a supplied split that is scored.", panel=SPLIT)
    seed: int = setting(0, "The seed of every random choice.", low=0, high=2**31)
