"""A contact sheet of the tissue overlays, with the slides that need a look first."""

import io
from base64 import b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from functools import partial
from html import escape
from itertools import count, groupby, takewhile
from pathlib import Path
from statistics import median
from urllib.parse import quote

from PIL import Image

from slidewise.engine.core.atomic import remove, write_atomically
from slidewise.engine.core.errors import SlidewiseError, writing
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.core.text import counted, printable
from slidewise.engine.store.notices import summarise
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store

FEW_TILES = 0.05  # of the store's median
SLIDES_PER_PAGE = 500
PICTURE_PX = 720
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="Slidewise">"""
# Green, orange and red mean something in the pictures, so nothing else on the page has those colours.
STYLE = """<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><title>Tissue overlays</title><style>
body { font: 14px/1.4 system-ui, sans-serif; margin: 24px; color: #222 }
h2 { font-size: 17px; margin: 28px 0 10px; break-after: avoid } p, li { margin: 4px 0 } nav a { margin-right: 10px }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 16px }
figure { margin: 0; padding: 8px; border: 1px solid #ccc; overflow-wrap: anywhere; break-inside: avoid }
.failed figure, .empty figure, .doubtful figure { border: 2px solid #222 }
img { display: block; width: 100%; height: 240px; object-fit: contain; cursor: zoom-in }
.swatch { display: inline-block; width: 14px; height: 14px; margin: 0 5px -2px 0 }
.kept { width: 8px; height: 8px; border: 3px solid #3f3; outline: 1px solid #030 }
.removed { background: #ff9600 } .unreadable { background: #dc0000 }
@media screen { figure:has(img:focus) { grid-column: 1 / -1 } img:focus { height: 85vh; outline: 0; cursor: auto } }
@media print { section { grid-template-columns: repeat(3, 1fr); font-size: 10px } img { height: 45mm } }
</style>"""
LEGEND = """<p><span class="swatch kept"></span>Tiles that were embedded. &nbsp;
<span class="swatch removed"></span>Ink and coverslip edges that were left out. &nbsp;
<span class="swatch unreadable"></span>Tiles that could not be read. &nbsp; Click a picture to enlarge it.</p>"""
HEADINGS = {
    "failed": "Failed",
    "empty": "Empty: no tile was kept",
    "doubtful": "Doubtful: embedded, but with a warning",
    "done": "Done, with no warning",
    "pending": "Pending: not embedded yet",
}


@dataclass(frozen=True)
class Card:
    """One slide on the sheet."""

    record: Record
    group: str  # a key of HEADINGS
    doubts: list[str]


def write_sheet(store: Store, records: list[Record], out: Path) -> list[Path]:
    """Write the contact sheet, and return its pages. Each page holds its own pictures, so it can be sent alone.

    Args:
        store: The store that holds the overlays.
        records: The slides to show.
        out: The first page. Further pages, for over 500 slides, lie beside it as `NAME-2.html` and so on.
    """
    cards = sorted_cards(records)
    starts = range(0, max(1, len(cards)), SLIDES_PER_PAGE)
    pages = [page_path(out, number) for number in range(1, len(starts) + 1)]
    for page in pages:
        with writing(page):
            if page.exists() and not is_sheet(page):
                raise SlidewiseError(f"{page} exists and is not a contact sheet; name another file.")

    top = opening(store, cards)
    with ThreadPoolExecutor(usable_cores()) as pool:
        for page, start in zip(pages, starts, strict=True):
            parts = [HEAD, STYLE, top, navigation(pages, page)]
            for group, members in groupby(cards[start : start + SLIDES_PER_PAGE], lambda card: card.group):
                figures = "".join(pool.map(partial(figure, store), members))
                parts.append(f'<h2>{HEADINGS[group]}</h2><section class="{group}">{figures}</section>')
            write_atomically(page, "".join([*parts, navigation(pages, page), "</html>"]).encode())
    later_pages = (page_path(out, number) for number in count(len(pages) + 1))
    remove(*takewhile(partial(is_page_of, out), later_pages))  # of an earlier, longer sheet
    return pages


def page_path(first: Path, number: int) -> Path:
    """Where the page of this number lies, counting from 1."""
    return first if number == 1 else first.with_name(f"{first.stem}-{number}{first.suffix}")


def is_sheet(path: Path) -> bool:
    """Whether Slidewise wrote this file as a contact sheet."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEAD)) == HEAD.encode()


def is_page_of(first: Path, path: Path) -> bool:
    """Whether `path` is a later page of the sheet `first`, and not a sheet of its own with such a name."""
    return is_sheet(path) and link(first, 1).encode() in path.read_bytes()


def sorted_cards(records: list[Record]) -> list[Card]:
    """The slides in the order of `HEADINGS`."""
    usual_tiles = median([record.tiles for record in records if record.status == "done"] or [0])
    cards = []
    for record in records:
        doubts = [*record.doubts]
        if record.status == "done" and record.tiles < FEW_TILES * usual_tiles:
            doubts.append("far fewer tiles than most slides")
        group = "doubtful" if doubts and record.status == "done" else record.status
        cards.append(Card(record, group, doubts))
    order = list(HEADINGS)
    return sorted(cards, key=lambda card: order.index(card.group))


def opening(store: Store, cards: list[Card]) -> str:
    """What the whole store holds and how many slides need a look, for the top of every page."""
    counts = Counter(card.group for card in cards)
    troubled = counts["failed"] + counts["empty"] + counts["doubtful"]
    verdict = f"Slides to look at: {troubled:,} of {len(cards):,}." if troubled else "No slide has a warning."
    tally = ", ".join(f"{number:,} {group}" for group, number in counts.items()) or "No inputs"
    tiles = counted(sum(card.record.tiles for card in cards), "tile")
    warnings = "".join(f"<li>{text(warning)}</li>" for warning in summarise(card.record for card in cards))
    return (
        f"<h1>Tissue overlays of {text(store.root.resolve().name)}</h1>"
        f"<p><b>{verdict}</b> {tally}; {tiles}. Written on {date.today().isoformat()}.</p><ul>{warnings}</ul>{LEGEND}"
    )


def link(page: Path, number: int) -> str:
    """A link to a page in the same folder."""
    return f'<a href="./{quote(page.name, errors="surrogateescape")}">{number}</a>'


def navigation(pages: list[Path], current: Path) -> str:
    """Links to the other pages, if there are any."""
    if len(pages) == 1:
        return ""
    links = [f"<a><b>{n}</b></a>" if page == current else link(page, n) for n, page in enumerate(pages, 1)]
    return f"<nav><p>Pages of {SLIDES_PER_PAGE} slides: {' '.join(links)}</p></nav>"


def figure(store: Store, card: Card) -> str:
    """One slide's picture and caption."""
    record = card.record
    lines = [counted(record.tiles, "tile") if record.tiles else None, record.reason, *card.doubts]
    caption = "".join(f"<p>{text(line)}</p>" for line in lines if line)
    return f"<figure>{picture(store.overlay_path(record.id))}<p><b>{text(record.id)}</b></p>{caption}</figure>\n"


def picture(overlay: Path) -> str:
    """A smaller copy of the overlay, inside the page. Patches and slides that could not be opened have none."""
    jpeg = io.BytesIO()
    try:
        with Image.open(overlay, formats=["JPEG"]) as image:
            image.thumbnail((PICTURE_PX, PICTURE_PX))
            image.save(jpeg, "JPEG", quality=75)
    except FileNotFoundError:
        return ""
    except OSError:
        return "<p>Its overlay cannot be read.</p>"
    return f'<img tabindex="0" alt="" src="data:image/jpeg;base64,{b64encode(jpeg.getvalue()).decode()}">'


def text(words: str) -> str:
    """A user's words as text in a page."""
    return escape(printable(words))
