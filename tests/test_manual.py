"""Every command line in the manual and in --help is one that the CLI takes. `make examples` runs them."""

import ast
import inspect
import os
import re
import shlex

import api_reference
import pytest
from conftest import run_command
from manual import FENCE, PAGES, ROOT, blocks
from typer.main import get_command

from slidewise.cli.main import make_app

CLI = get_command(make_app())


def commands(command=CLI, words=("slidewise",)):
    yield " ".join(words), command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, (*words, name))


def parse(words, command=CLI):
    """Raise as the CLI would on a wrong command, option or value, and run nothing."""
    if not hasattr(command, "commands"):
        command.make_context(command.name, words)
    elif words[0].startswith("-"):  # a group's own options act as soon as they are parsed
        assert words[0] in ("--help", *(flag for option in command.params for flag in option.opts))
    else:
        parse(words[1:], command.commands[words[0]])


@pytest.mark.parametrize(
    "line", ["embedd a --out b", "embed a", "embed a --out b --tiles 2", "probe svm a --out b -k 2"]
)
def test_a_wrong_line_does_not_parse(line):
    with pytest.raises(Exception, match=r"embedd|[Mm]issing|No such option"):
        parse(line.split())


@pytest.mark.parametrize("name", dict(commands()))
def test_each_help_has_an_example_of_its_own_command(name):
    [example] = re.findall(r"Example: (.*)", dict(commands())[name].help)
    assert example.startswith(name)
    parse(shlex.split(example)[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_blocks_parse(page):
    for block in blocks(page):
        if block.language == "python":
            ast.parse(block.code)
        elif block.language == "sh":
            for line in block.code.replace("\\\n", " ").splitlines():
                if "slidewise" in (words := shlex.split(line, comments=True)):
                    parse(words[words.index("slidewise") + 1 :])
            for module in re.findall(r"-m benchmarks\.(\w+)", block.code):
                assert any((ROOT / "benchmarks" / name).exists() for name in (module, f"{module}.py")), block.place
        else:
            hidden = re.search(r"^(slidewise|torchrun) [\w-]", block.code, re.MULTILINE)
            assert not hidden, f"{block.place} holds a command: mark it as sh, so that it is run"


@pytest.mark.parametrize(
    ("typed", "offered"), [("pre", ["predict", "preview"]), ("probe li", ["linear"]), ("export --to pa", ["parquet"])]
)
def test_the_shell_completes_commands_and_values(typed, offered):
    asked = {"COMP_WORDS": f"slidewise {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert run_command(env=os.environ | asked | {"_SLIDEWISE_COMPLETE": "complete_bash"}).stdout.split() == offered


def test_the_api_reference_is_up_to_date():
    assert api_reference.PAGE.read_text() == api_reference.page_text(), "run `make api`"


@pytest.mark.parametrize("module", api_reference.MODULES)
def test_public_functions_explain_each_argument(module):
    for name, value in api_reference.public_names(module).items():
        prose, explained = api_reference.split_docstring(value)
        assert prose, name
        if inspect.isfunction(value):
            assert list(explained) == [each.name for each in api_reference.parameters(value)], name


def test_each_option_has_a_sentence_of_help():
    for name, command in commands():
        for option in command.params:
            assert re.fullmatch(r"\S+ .*\.", option.help or "", re.DOTALL), f"{name} {option.opts[0]}"


def headings(page):
    """The anchors that GitHub gives a page's headings."""
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in headings(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []
