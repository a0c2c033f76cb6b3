"""Pieces of a self-contained page. Whatever is not `Html` is text, and is escaped."""

import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

from slidewise.engine.core.text import printable

HEAD = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="Slidewise report">'
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
TAGS = re.compile(r"<[^<>]*>")
LONG_WORD = 16
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2329; background: #fff; max-width: 1080px; margin: 32px auto;
  padding: 0 20px; overflow-wrap: break-word }
h2 { margin-top: 44px; border-bottom: 1px solid #d5d9dd } h3 { margin: 28px 0 8px; font-size: 16px }
.split, .warning { padding: 8px 14px; margin: 8px 0; border-left: 4px solid #0072b2; background: #eef5fa }
.warning { border-color: #d55e00; background: #fdf2e9 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 8px 0 }
th, td { padding: 4px 16px 4px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e6e9ec }
small, figcaption { color: #59636e; font-size: 12px } small { display: block; white-space: nowrap }
figure { margin: 12px 0 } img { max-width: 100% } summary { cursor: pointer; margin: 6px 0 }
.strip { display: flex; gap: 8px } .strip figure { flex: 0 1 168px; min-width: 0; margin: 4px 0;
  overflow-wrap: anywhere }
.strip img, .absent { display: block; width: 100%; aspect-ratio: 1; box-sizing: border-box; border: 4px solid #1d2329 }
.absent { background: #eee; padding: 8px; font-size: 12px } .query { margin-right: 16px !important }
.right img, .right .absent { border-color: #0072b2 } .wrong img, .wrong .absent { border: 4px dashed #d55e00 }
@media screen { details:not([open]) + .folded { display: none } }
@page { margin: 15mm }
@media print {
  body { font-size: 12px; max-width: none; margin: 0; padding: 0 } h3, summary { font-size: 13px; font-weight: 600 }
  summary { list-style: none } img { max-height: 150mm; object-fit: contain; object-position: left }
  figure, tr, .strip, .together, .split, .warning { break-inside: avoid }
  h2, h3, details, p:has(+ figure), p:has(+ img), p:has(+ .strip) { break-after: avoid }
  .scroll { overflow: visible; font-size: min(11px, 100px / var(--columns)) } .scroll table { font-size: inherit }
  th, td { padding: 0.3em 0.8em 0.3em 0 } td small { font-size: 0.85em } figcaption { font-size: 9px }
  .long { overflow-wrap: anywhere; min-width: 8em }
}
"""


class Html(str):
    """Markup that is already safe."""


def join(parts: Iterable[object]) -> Html:
    """The parts one after another."""
    return Html("".join(part if isinstance(part, Html) else escape(printable(str(part))) for part in parts))


def tag(name: str, *content: object, style: str = "") -> Html:
    """An element around `content`. `style` is its CSS class."""
    opening = f'{name} class="{style}"' if style else name
    return Html(f"<{opening}>{join(content)}</{name}>")


def image(content: bytes, kind: str, description: str) -> Html:
    """An image whose file is inside the page. `kind` is its media subtype, such as "jpeg"."""
    return Html(f'<img alt="{join([description])}" src="data:image/{kind};base64,{b64encode(content).decode()}">')


def table(headers: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """A table. Where it is too wide, it scrolls sideways on a screen, and is set in smaller type on paper."""
    head = tag("thead", tag("tr", *(_cell("th", header) for header in headers)))
    lines = (tag("tr", *(_cell("td", cell) for cell in row)) for row in rows)
    return Html(f'<div class="scroll" style="--columns: {len(headers)}">{tag("table", head, *lines)}</div>')


def _cell(name: str, content: object) -> Html:
    """A long name may be broken anywhere to fit the paper. A number never is."""
    longest_word = max(map(len, TAGS.sub(" ", str(content)).split()), default=0)
    return tag(name, content, style="long" if longest_word > LONG_WORD else "")


def folding(title: object, *content: object) -> Html:
    """Content that is folded away on a screen until its title is clicked, and that always prints.

    Browsers do not print the inside of a closed `details` element, so the content follows it.
    """
    return join([tag("details", tag("summary", title)), tag("div", *content, style="folded")])


def page(title: str, *content: object) -> bytes:
    """A whole page, which loads nothing from elsewhere and runs no script."""
    head = f'{HEAD}<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    head += f'<meta name="viewport" content="width=device-width">{tag("title", title)}<style>{STYLE}</style>'
    return f"{head}<body>{tag('h1', title)}{join(content)}</body></html>".encode()
