"""The commands that read a store: status, export."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from slidewise import engine
from slidewise.cli import options
from slidewise.engine.core.settings import ExportFormat
from slidewise.engine.core.text import counted, printable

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
    from slidewise.cli.display import print_table, tally, warn
    from slidewise.engine.store.notices import summarise
    from slidewise.engine.store.records import doubts_to_store
    from slidewise.engine.store.sheet import write_sheet
    from slidewise.engine.tissue.rule import RULE_VERSION

    opened = engine.Store(store)
    records = opened.status(encoder)
    if sheet:
        write_sheet(opened, records, sheet)
    if as_json:
        listed = [{key: getattr(each, key) for key in STATUS_KEYS} | doubts_to_store(each.doubts) for each in records]
        print(json.dumps(listed, indent=1))
        return
    rows = ((each.id, each.status, f"{each.tiles:,}", each.reason or "; ".join(each.doubts)) for each in records)
    print_table(("id", "status", "tiles", "notes"), rows)
    print(f"{tally(records) or 'No inputs'}; {sum(record.tiles for record in records):,} tiles.", flush=True)
    older = sum(record.tissue_rule not in (None, RULE_VERSION) for record in records)
    if older:
        print(
            f"Tiled by an older tissue rule: {counted(older, 'slide')}. "
            f"`slidewise retile {shlex.quote(printable(str(store)))}` redoes those whose tiles would change.",
            flush=True,
        )
    warn(*summarise(records))


def export(
    store: options.StorePath,
    to: Annotated[ExportFormat, Option(help="The tool or file format to write for.")],
    out: Annotated[Path, Option(help="A new or empty folder for the exported files.")],
    encoder: options.StoredEncoder = None,
) -> None:
    """Write the features as CLAM, STAMP or Parquet readers take them.

    Example: slidewise export store/ --to clam --out features/
    """
    from slidewise.cli.display import tally, warn
    from slidewise.engine.store.notices import summarise

    opened = engine.Store(store)
    exported = engine.export(opened, to, out, encoder)
    print(f"Exported {counted(exported, 'slide')} to {out}.", flush=True)
    records = opened.status(opened.choose_encoder(encoder))
    rest = [record for record in records if record.status != "done"]
    if rest:
        print(f"Not exported: {tally(rest)}. `slidewise status` says why.", flush=True)
    warn(*summarise(records))


COMMANDS = (status, export)
