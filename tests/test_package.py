import ast
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [name for name in ("kernels", "engine", "probes", "viewer", "cli") if (ROOT / name).is_dir()]


def sources(layer):
    return [path for path in (ROOT / layer).rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def test_the_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, tmp_path / layer)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("dist/*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"slidewise/{path.relative_to(ROOT)}" for layer in LAYERS for path in sources(layer)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_imports_run_one_way():
    wrong = [
        (str(path), name)
        for rank, layer in enumerate(LAYERS)
        for path in (ROOT / layer).rglob("*.py")
        for name in imported(path)
        if name.startswith(tuple(f"slidewise.{later}" for later in LAYERS[rank + 1 :]))
        or (layer != "cli" and name.startswith(("typer", "argparse")))
    ]
    assert wrong == []


def folder_of(name):
    """The folder of the module from which `slidewise.engine.core.errors.cause`, for example, is imported."""
    path = ROOT.joinpath(*name.split(".")[1:])
    return next(each for each in (path, *path.parents) if each.is_dir())


def test_no_folders_import_each_other_in_a_cycle():
    """An `__init__.py` only gathers public names from the folders below it, so those imports do not count."""
    needs = defaultdict(set)
    for layer in LAYERS:
        for path in (ROOT / layer).rglob("*.py"):
            folders = {folder_of(name) for name in imported(path) if name.startswith("slidewise.")} - {path.parent}
            if path.name == "__init__.py":
                folders = {folder for folder in folders if not folder.is_relative_to(path.parent)}
            needs[path.parent] |= folders
    order = list(TopologicalSorter(needs).static_order())  # a cycle raises, and names its folders
    assert order.index(ROOT / "engine/core") < order.index(ROOT / "engine/pipeline") < order.index(ROOT / "probes/mil")
