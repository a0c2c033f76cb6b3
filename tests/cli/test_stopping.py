"""Real signals that reach a command half-way through its work."""

import signal
import subprocess
import sys

import pytest
from bag_stores import cohort

from slidewise.engine import export

EXPORT_UNTIL_SIGNAL = """
import os, sys
from pathlib import Path
from slidewise.cli.main import main
from slidewise.engine.core.run_folder import Staging

number = int(sys.argv.pop())

def open_or_signal(staging, name, open_file=Staging.open):
    if len(staging.files) == 2:
        Path(staging.folder, "notes.txt").write_text("mine")
        os.kill(os.getpid(), number)
    return open_file(staging, name)

Staging.open = open_or_signal
main()
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_export_keeps_the_users_file_and_leaves_no_smaller_cohort(tmp_path, number, status):
    store, _ = cohort(tmp_path, patients=4)
    out = tmp_path / "out"
    arguments = ["export", store, "--to", "clam", "--out", out, str(number.value)]
    stopped = subprocess.run([sys.executable, "-c", EXPORT_UNTIL_SIGNAL, *arguments], capture_output=True, text=True)
    assert stopped.returncode == status, stopped.stderr
    assert (out / "notes.txt").read_text() == "mine"
    assert not [*out.rglob("*.h5"), *out.rglob("*.pt")]
    assert bool(list(out.glob("UNFINISHED.*"))) == (number == signal.SIGKILL)

    (out / "notes.txt").unlink()
    assert export(store, "clam", out) == 4
    assert len(list(out.glob("pt_files/*.pt"))) == 4 and not list(out.glob("UNFINISHED.*"))
