"""The commands that read a store: status, export."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from slidewise import engine
from slidewise.cli import options
from slidewise.engine.core.settings import ExportFormat

STATUS_KEYS = ("id", "status", "tiles", "reason", "patient", "source", "dropped", "doubts")


def status(
    store: options.StorePath,
    encoder: options.StoredEncoder = None,
    as_json: options.Json = False,
    sheet: Annotated[
        Path | None, Option(help="Also write an HTML page of the tissue overlays, doubtful first.")
    ] = None,
) -> None:
    """Show where every input stands: done, empty, failed (with the reason) or pending.

    Example: slidewise status store/ --sheet tissue.html
    """
    from slidewise.cli.display import print_table, tally
    from slidewise.engine.store.sheet import write_sheet

    opened = engine.Store(store)
    records = opened.status(encoder)
    if sheet:
        write_sheet(opened, records, sheet)
    if as_json:
        print(json.dumps([{key: getattr(record, key) for key in STATUS_KEYS} for record in records], indent=1))
    else:
        rows = ((r.id, r.status, f"{r.tiles:,}", r.reason or "; ".join(r.doubts)) for r in records)
        print_table(("id", "status", "tiles", "notes"), rows)
        print(f"{tally(records) or 'No inputs'}; {sum(record.tiles for record in records):,} tiles.")


def export(
    store: options.StorePath,
    to: Annotated[ExportFormat, Option(help="The format.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    encoder: options.StoredEncoder = None,
) -> None:
    """Write the features as CLAM, STAMP or Parquet readers take them.

    Example: slidewise export store/ --to clam --out features/
    """
    from slidewise.cli.display import tally

    opened = engine.Store(store)
    print(f"Exported {engine.export(opened, to, out, encoder):,} slide(s) to {out}.")
    if rest := [record for record in opened.status(opened.choose_encoder(encoder)) if record.status != "done"]:
        print(f"Not exported: {tally(rest)}. `slidewise status` says why.")


COMMANDS = (status, export)
