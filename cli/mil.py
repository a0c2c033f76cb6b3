"""The command that learns a class, a value or survival of slides from their tiles' features."""

from pathlib import Path
from typing import Annotated

from typer import Option

from slidewise.cli import options
from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.engine.core.settings import LABELS, SPLIT
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.mil.settings import HEATMAPS, Mil
from slidewise.probes.solvers.settings import Compute

LabelTables = Annotated[
    list[Path],
    Option(
        help="A table of slides or patients with their labels. Repeat it to join several.",
        metavar="TABLE",
        rich_help_panel=LABELS,
    ),
]
SplitFiles = Annotated[
    list[Path] | None,
    Option(
        "--split-file",
        help="A split file in CLAM's form, which is one fold, or a folder of such files. Repeatable.",
        metavar="FILE",
        rich_help_panel=SPLIT,
    ),
]
Heatmaps = Annotated[int, Option(help="Number of slides pictured with their attention. 0 keeps tissue out.")]


@expand_settings
def mil(
    store: options.StorePath,
    labels: LabelTables,
    out: Annotated[Path, Option(help="The folder for the report, the predictions and the saved model.")],
    settings: Mil,
    table: TableOptions,
    compute: Annotated[Compute, Offer(only=("device",))],
    encoders: options.StoredEncoders = None,
    examples: Heatmaps = HEATMAPS,
    split_files: SplitFiles = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Allow the earlier run's other saved models in --out to be deleted.")
    ] = False,
) -> None:
    """Learn a class, a value or survival from one label a slide, cross-validate it, and show where the model looks.

    Run it again to resume.

    Example: slidewise mil store/ --labels labels.csv --out run/
    """
    from slidewise.cli.display import Display, print_scores
    from slidewise.engine.core.text import printable
    from slidewise.probes.mil import classify_slides
    from slidewise.probes.report import summary
    from slidewise.probes.report.measured import findings

    done = classify_slides(
        store,
        labels,
        out,
        settings,
        encoders=encoders,
        split_files=split_files or (),
        examples=examples,
        device=compute.device,
        overwrite=overwrite,
        observer=Display(),
        **table.table_options(),
    )
    print_scores(*summary.headline(done.result))
    for line in (*findings(done.result), f"Open {done.report}"):
        print(printable(line))
