"""Pieces of a self-contained page. Whatever is not `Html` is text, and is escaped."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

from slidewise.engine.core.text import printable

HEAD = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="Slidewise report">'
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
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
    """A table that scrolls sideways where it is too wide."""
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("tr", *(tag("th", header) for header in headers)), *lines), style="scroll")


def page(title: str, *content: object) -> bytes:
    """A whole page, which loads nothing from elsewhere and runs no script."""
    head = f'{HEAD}<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    head += f'<meta name="viewport" content="width=device-width">{tag("title", title)}<style>{STYLE}</style>'
    return f"{head}<body>{tag('h1', title)}{join(content)}</body></html>".encode()
