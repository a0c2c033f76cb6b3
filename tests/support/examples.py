"""Run the manual's examples as they are written: `make examples`, or `python tests/support/examples.py docs/mil.md`.

Each page starts in its own copy of the synthetic inputs, and its sh and python blocks run in order. A page that does
not write `store/` itself is given one, of ResNet-50's features. manual.py says how to mark what cannot run.

The examples of the released manual, in tests/released/manual/, run too, unless today's manual has the same ones.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from example_inputs import write_inputs
from manual import PAGES, RELEASED_PAGES, blocks, blocks_to_run

INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
WRITES_STORE = re.compile(r"--out store/|embed\(.*\"store\"")
TIMEOUT_S = 600
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_WAIT_POLICY": "PASSIVE",  # pages share the cores
}


def execute(language, code, folder):
    command = ["timeout", str(TIMEOUT_S), *INTERPRETERS[language], code]  # it stops the block's children too
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, text=True, **streams)


def run_page(page, scratch, verbose):
    """Whether every block ended with status 0. Later blocks may need an earlier one, so the first failure ends it."""
    to_run = blocks_to_run(page)
    if not to_run:
        return True
    folder = shutil.copytree(scratch / "inputs", scratch / page.resolve().parent.name / page.name)
    found = blocks(page)
    if not any(WRITES_STORE.search(block.code) for block in found if block.runs):
        shutil.copytree(scratch / "given-store", folder / "store")
    for block in found:
        if block.file:
            (folder / block.file).write_text(block.code)
    for block in to_run:
        if block.needs:
            print(f"skipped {block.place}: needs {block.needs}", flush=True)
        elif block.runs:
            began = time.monotonic()
            done = execute(block.language, block.code, folder)
            verdict = f"FAILED with status {done.returncode}:" if done.returncode else "ok     "
            details = f"{block.code}\n{done.stdout}\n" if done.returncode or verbose else ""
            print(f"{verdict} {block.place}, {time.monotonic() - began:.0f} s\n{details}", end="", flush=True)
            if done.returncode:
                return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=[*PAGES, *RELEASED_PAGES])
    parser.add_argument("--verbose", action="store_true", help="show what each block prints")
    parser.add_argument("--keep", action="store_true", help="keep the scratch folder")
    given = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="slidewise-examples-"))
    write_inputs(scratch / "inputs")
    done = execute("sh", "slidewise embed manifest.csv --out ../given-store", scratch / "inputs")
    if done.returncode:
        sys.exit(done.stdout)
    with ThreadPoolExecutor(2) as pool:
        passed = all(list(pool.map(partial(run_page, scratch=scratch, verbose=given.verbose), given.pages)))
    if given.keep or not passed:
        print(f"The files are in {scratch}")
    else:
        shutil.rmtree(scratch)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
