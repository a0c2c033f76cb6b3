"""The released manual's examples still parse and import. `make examples` runs them."""

import ast
import importlib
import shlex

import manual
import pytest
from manual import RELEASED_PAGES, blocks, blocks_to_run
from test_manual import parse


@pytest.mark.parametrize("page", RELEASED_PAGES, ids=lambda page: page.name)
def test_its_commands_parse_and_its_imports_exist(page):
    for block in blocks(page):
        if block.language == "sh":
            for line in block.code.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                if "slidewise" in words:
                    parse(words[words.index("slidewise") + 1 :])
        elif block.language == "python":
            for node in ast.walk(ast.parse(block.code)):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("slidewise."):
                    module = importlib.import_module(node.module)
                    assert all(hasattr(module, alias.name) for alias in node.names), block.place


@pytest.mark.parametrize(("today", "run"), [("abc", ""), ("axbc", ""), ("axc", "ab"), ("ab", "abc")])
def test_a_released_page_runs_up_to_its_last_example_that_today_lacks(today, run, tmp_path, monkeypatch):
    for kind, commands in (("PAGES", today), ("RELEASED_PAGES", "abc")):
        page = tmp_path / kind / "page.md"
        page.parent.mkdir()
        page.write_text("".join(f"```sh\n{command}\n```\n" for command in commands))
        monkeypatch.setattr(manual, kind, [page])
    assert [block.code.strip() for block in blocks_to_run(page)] == list(run)
