"""A contact sheet of the tissue overlays, with the slides that need a look first."""

import os
from collections import Counter
from html import escape
from pathlib import Path
from statistics import median
from urllib.parse import quote

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlidewiseError, writing
from slidewise.engine.core.text import counted
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store

FEW_TILES = 0.05  # of the store's median
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="Slidewise">"""
PAGE = """<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src * file:; style-src 'unsafe-inline'">
<title>Tissue overlays</title><style>
body { font: 14px system-ui, sans-serif; margin: 24px; color: #222 }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 16px; margin-top: 16px }
figure { margin: 0; padding: 8px; border: 1px solid #ccc; border-top-width: 4px; overflow-wrap: anywhere;
  content-visibility: auto; contain-intrinsic-size: auto 280px }
img { width: 100%; height: 200px; object-fit: contain } p { margin: 4px 0 }
.failed { border-top-color: #c00 } .empty, .doubtful { border-top-color: #e90 } .done { border-top-color: #083 }
</style><h1>Tissue overlays</h1>"""
LEGEND = "Green: tiles kept. Orange: ink and coverslip edges left out. Red: tiles that could not be read."
ORDER = ("failed", "empty", "doubtful", "done", "pending")


def write_sheet(store: Store, records: list[Record], out: Path) -> None:
    """One HTML page that links to the store's overlays, so that it stays small for any number of slides."""
    with writing(out):
        if out.is_dir() or (out.exists() and not out.read_bytes().startswith(HEAD.encode())):
            raise SlidewiseError(f"{out} exists and is not a contact sheet; name another file.")
    usual = median([record.tiles for record in records if record.status == "done"] or [0])
    cards = [card(store, record, usual, out.absolute().parent) for record in records]
    cards.sort(key=lambda ranked: ranked[0])
    counts = ", ".join(f"{n:,} {status}" for status, n in Counter(record.status for record in records).items())
    page = f"{HEAD}{PAGE}<p>{counts}.</p><p>{LEGEND}</p><main>{''.join(html for _, html in cards)}</main></html>"
    write_atomically(out, page.encode(errors="backslashreplace"))


def card(store: Store, record: Record, usual_tiles: float, folder: Path) -> tuple[int, str]:
    """One slide's rank in `ORDER`, and its HTML for a page that lies in `folder`."""
    doubts = [*record.doubts]
    if record.status == "done" and record.tiles < FEW_TILES * usual_tiles:
        doubts.append("far fewer tiles than most slides")
    rank = "doubtful" if doubts and record.status == "done" else record.status
    picture = ""
    overlay = store.overlay_path(record.id)
    if overlay.exists():
        link = quote(os.fsencode(os.path.relpath(overlay.resolve(), folder.resolve())))
        picture = f'<a href="./{link}"><img loading="lazy" alt="" src="./{link}"></a>'
    tiles = f", {counted(record.tiles, 'tile')}" if record.tiles else ""
    lines = [record.status + tiles, record.reason, *doubts]
    text = "".join(f"<p>{escape(line)}</p>" for line in lines if line)
    return ORDER.index(rank), f'<figure class="{rank}">{picture}<p><b>{escape(record.id)}</b></p>{text}</figure>\n'
