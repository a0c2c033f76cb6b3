"""The commands that show a store in a browser, and that find its slides again: view, relink."""

from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise import engine, viewer
from slidewise.cli import options
from slidewise.cli.settings_options import expand_settings
from slidewise.engine.core.settings import LABELS
from slidewise.engine.core.text import counted, some
from slidewise.probes.cohort.settings import TableOptions


@expand_settings
def view(
    store: options.StorePath,
    table: TableOptions,
    encoder: options.StoredEncoder = None,
    model: Annotated[
        list[Path] | None,
        Option(metavar="RUN", help="Overlay the scores of this linear probe or MIL run. Repeat it for several."),
    ] = None,
    layer: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Overlay your own scores for each tile, saved as a layer. Repeat it for several."),
    ] = None,
    annotations: Annotated[
        Path | None, Option(metavar="DIR", help="Draw the outlines in this folder, which has a file for each slide.")
    ] = None,
    journal: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The .jsonl file that keeps the labels you click.",
            show_default="clicked-labels.jsonl in the store",
        ),
    ] = None,
    port: Annotated[int | None, Option(help="The port to listen on, at 127.0.0.1.", show_default="a free one")] = None,
    labels: Annotated[
        list[Path] | None,
        Option(
            metavar="TABLE",
            help="A table that gives each slide's label and patient, as in training. Repeat it to join several.",
            rich_help_panel=LABELS,
        ),
    ] = None,
) -> None:
    """Browse the slides, search by clicking and teach classes by clicking, in a page that only this machine can open.

    Example: slidewise view store/ --model probe/
    """
    from slidewise.cli.display import Display

    served = viewer.serve(
        store,
        encoder,
        model or (),
        port,
        labels=labels or (),
        layers=layer or (),
        annotations=annotations,
        journal=journal,
        observer=Display(),
        slide_warnings=True,
        **table.table_options(),
    )
    with served as address:
        print(f"Open {address}\nKeep the address to yourself: it is the key to the slides. Ctrl-C stops.", flush=True)
        Event().wait()


def relink(
    store: options.StorePath,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Where the slides are now: files, folders or manifests.")
    ],
) -> None:
    """Tell a store where its slides are, after they have been moved or renamed. Nothing is embedded again.

    Example: slidewise relink store/ /new/disk/slides/
    """
    from slidewise.cli.display import warn

    relinked = engine.relink(store, inputs)
    in_place = f"; {len(relinked.unchanged):,} had not moved" if relinked.unchanged else ""
    print(f"Relinked {counted(len(relinked.moved), 'slide')}{in_place}.", flush=True)
    if relinked.missing:
        warn(f"Still missing, since no input has the same content: {some(relinked.missing)}.")
        raise Exit(1)
