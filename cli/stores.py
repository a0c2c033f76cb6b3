"""The commands that read a store, or fill one with another tool's features: status, import, export."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise import engine
from slidewise.cli import options
from slidewise.cli.settings_options import expand_settings
from slidewise.engine.core.settings import ExportFormat
from slidewise.engine.core.text import counted, printable
from slidewise.engine.store.importing.settings import Units

STATUS_KEYS = ("id", "status", "tiles", "reason", "patient", "source", "dropped", "tissue_rule")


def status(
    store: options.StorePath,
    encoder: options.StoredEncoder = None,
    as_json: options.Json = False,
    sheet: Annotated[
        Path | None, Option(help="Also write an HTML page of the tissue overlays, with doubtful slides first.")
    ] = None,
) -> None:
    """Show where every input stands: done, empty, failed (with the reason) or pending.

    Example: slidewise status store/ --sheet tissue.html
    """
    from slidewise.cli.display import note, print_table, tally, warn
    from slidewise.engine.store.notices import summarise
    from slidewise.engine.store.records import doubts_to_store
    from slidewise.engine.tissue.rule import RULE_VERSION

    opened = engine.Store(store)
    records = opened.status(encoder)
    if sheet:
        from slidewise.engine.store.sheet import write_sheet

        write_sheet(opened, records, sheet)
    if as_json:
        listed = [{key: getattr(each, key) for key in STATUS_KEYS} | doubts_to_store(each.doubts) for each in records]
        print(json.dumps(listed, indent=1))
        return
    rows = ((each.id, each.status, f"{each.tiles:,}", each.reason or "; ".join(each.doubts)) for each in records)
    print_table(("id", "status", "tiles", "notes"), rows)
    print(f"{tally(records) or 'No inputs'}; {sum(record.tiles for record in records):,} tiles.", flush=True)
    if sheet:
        note(f"To see the tiles that were kept, open {sheet}")
    older = sum(record.tissue_rule not in (None, RULE_VERSION) for record in records)
    if older:
        print(
            f"Tiled by an older tissue rule: {counted(older, 'slide')}. "
            f"`slidewise retile {shlex.quote(printable(str(store)))}` redoes those whose tiles would change.",
            flush=True,
        )
    warn(*summarise(records))


@expand_settings
def import_features(
    features: Annotated[
        Path, Argument(metavar="FEATURES", help="A folder of .h5 or .pt files from TRIDENT, CLAM or STAMP.")
    ],
    out: Annotated[Path, Option(help="The store: a folder, new or from an earlier run.")],
    name: Annotated[str, Option(help="A name for these features, which other commands take as --encoder.")],
    units: Units,
    slides: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="The slides, as a folder or a manifest, matched by name. Repeat it for several."),
    ] = None,
    patches: Annotated[
        Path | None,
        Option(metavar="DIR", help="The tool's `patches` folder, which places the tiles of CLAM and of .pt files."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace stored features whose file or slide has changed.")
    ] = False,
) -> None:
    """Copy the features that TRIDENT, CLAM or STAMP made into a store. Run it again to resume.

    Example: slidewise import features_uni_v1/ --out store/ --name uni-trident --slides slides/
    """
    from slidewise.cli.display import Display, tally, warn

    with Display() as display:
        report = engine.import_features(
            features, out, name, slides=slides, patches=patches, units=units, overwrite=overwrite, observer=display
        )
    earlier = f" ({report.already_done:,} by an earlier run)" if report.already_done else ""
    print(printable(f"{tally(report.records)}{earlier}: {report.store.root / name}"), flush=True)
    warn(*report.warnings)
    raise Exit(bool(report.failed))


def export(
    store: options.StorePath,
    to: Annotated[
        ExportFormat,
        Option(help="The tool or format to write for. slides is one vector a slide, and tiles is their pictures."),
    ],
    out: Annotated[Path, Option(help="A new or empty folder for the exported files.")],
    encoder: options.StoredEncoder = None,
    slide_ids: Annotated[
        list[str] | None,
        Option("--slide", metavar="ID", help="Export only this slide. Repeat it for several.", show_default="all"),
    ] = None,
    tiles: Annotated[
        Path | None, Option(metavar="TABLE", help="For --to tiles: a table of the tiles, with slide_id, x and y.")
    ] = None,
    per_slide: Annotated[
        int | None, Option(metavar="N", help="For --to tiles: at most so many of each slide, drawn at random.")
    ] = None,
) -> None:
    """Write the features for CLAM, STAMP, pandas or scanpy, or one vector a slide, or pictures of tiles.

    Example: slidewise export store/ --to clam --out features/
    """
    from slidewise.cli.display import tally, warn
    from slidewise.engine.store.notices import summarise

    opened = engine.Store(store)
    exported = engine.export(opened, to, out, encoder, slide_ids=slide_ids or (), tiles=tiles, per_slide=per_slide)
    print(f"Exported {counted(exported, 'slide')} to {out}.", flush=True)
    records = opened.status(opened.choose_encoder(encoder))
    if slide_ids:
        records = [record for record in records if record.id in slide_ids]
    rest = [record for record in records if record.status != "done"]
    if rest:
        print(f"Not exported: {tally(rest)}. `slidewise status` says why.", flush=True)
    warn(*summarise(records))
