"""The fenced blocks of the README and of docs/.

A comment on the line above a block changes what `make examples` does with it:

    <!-- needs: a GPU -->       it is not run, though its `slidewise` lines are still parsed
    <!-- file: study.toml -->   it is saved under that name before the page's blocks run

A block with `make` or a benchmark needs the checkout, whether or not it says so.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(?:<!-- (needs|file): ([^\n]+) -->\n+)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
IN_CHECKOUT = re.compile(r"^make |-m benchmarks", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    needs: str | None
    file: str | None

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.needs and not self.file


def blocks(page):
    text, found = page.read_text(), []
    for match in FENCE.finditer(text):
        key, value, language, code = match.groups()
        line, comment = text.count("\n", 0, match.start(4)), {key: value}
        needs = comment.get("needs", "the checkout" if IN_CHECKOUT.search(code) else None)
        found.append(Block(f"{page.name}:{line}", language, code, needs, comment.get("file")))
    return found
