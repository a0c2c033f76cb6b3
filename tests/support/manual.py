"""The fenced blocks of the README and of docs/.

A comment on the line above a block changes what `make examples` does with it:

    <!-- needs: a GPU -->       it is not run, though its `slidewise` lines are still parsed
    <!-- file: study.toml -->   it is saved under that name before the page's blocks run

A block with `make` or a benchmark needs the checkout, whether or not it says so.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED_PAGES = sorted(ROOT.glob("tests/released/manual/*.md"))  # the examples of release 0.2.0
FENCE = re.compile(r"^(?:<!-- (needs|file): ([^\n]+) -->\n+)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# The changelog's upgrade steps, which are applied to the released examples.
UPGRADES = {'recipe("H"': 'recipe("srcl"'}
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
    if page.resolve() in RELEASED_PAGES:
        for old, new in UPGRADES.items():
            text = text.replace(old, new)
    for match in FENCE.finditer(text):
        key, value, language, code = match.groups()
        line, comment = text.count("\n", 0, match.start(4)), {key: value}
        needs = comment.get("needs", "the checkout" if IN_CHECKOUT.search(code) else None)
        found.append(Block(f"{os.path.relpath(page, ROOT)}:{line}", language, code, needs, comment.get("file")))
    return found


def blocks_to_run(page):
    """All of a page's blocks, or of a released page those that today's page of the same name does not repeat.

    A block may need the ones before it, so a released page is kept up to its last block that is not repeated.
    """
    found = blocks(page)
    if page.resolve() not in RELEASED_PAGES:
        return found
    today = [block for other in PAGES if other.name == page.name for block in blocks(other)]
    repeated = {(block.code, block.file) for block in today if block.runs or block.file}
    missing = [block for block in found if (block.runs or block.file) and (block.code, block.file) not in repeated]
    if any(block.file for block in missing):
        return found
    return found[: found.index(missing[-1]) + 1] if missing else []
