"""The label tables of the commands that only need each slide's patient: search and view."""

from pathlib import Path
from typing import Annotated

from typer import Option

from slidewise.engine.core.settings import LABELS

PatientTables = Annotated[
    list[Path] | None,
    Option(
        "--labels",
        help="A table that gives each slide's patient, such as the one used in training. Repeat it to join several.",
        metavar="TABLE",
        rich_help_panel=LABELS,
    ),
]
