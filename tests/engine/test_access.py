"""Paths that are out of reach give a short message, and cost no other slide."""

import os
import shutil
import subprocess

import pytest
from conftest import QUICK_ENCODER, command
from stores import put, reasons, slide

from slidewise.engine import SlidewiseError, Store, export
from slidewise.engine.inputs.collect import collect
from slidewise.engine.store.sheet import write_sheet

AS_A_USER = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] * (os.geteuid() == 0)


@pytest.mark.slow
@pytest.mark.skipif(bool(AS_A_USER) and not shutil.which("setpriv"), reason="root reads everything")
def test_slides_out_of_reach_fail_alone_on_a_disk_of_the_stores_own(tmp_path):
    for name in ("a.svs", "b.mrxs", "c.dcm"):
        slide(tmp_path / "locked" / name)
    put(tmp_path / "list.csv", "path\nlocked/a.svs\nlocked/b.mrxs\nlocked/c.dcm\n")
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    slide(tmp_path / "good.svs")
    locked = [tmp_path / "locked", tmp_path / "disk/lost+found", slide(tmp_path / "private.svs")]
    for path in locked:
        path.chmod(0)
    arguments = command("embed", "list.csv", "private.svs", "good.svs", "--out", "disk", "--encoder", QUICK_ENCODER)
    result = subprocess.run([*AS_A_USER, *arguments, "--device", "cpu"], cwd=tmp_path, capture_output=True, text=True)
    for path in locked:
        path.chmod(0o700)
    assert "1 done, 4 failed" in result.stdout, result.stderr
    assert all("Permission denied" in reason for reason in reasons(tmp_path / "disk").values() if reason)


def test_a_path_that_cannot_be_looked_up_is_a_plain_error(tmp_path, embedder):
    store = embedder.embed(slide(tmp_path / "a.svs"), tmp_path / "store").store
    beyond = tmp_path / ("x" * 300)
    for call in (
        lambda: collect(tmp_path / "a.svs", masks=beyond),
        lambda: Store(beyond),
        lambda: export(store, "stamp", beyond),
        lambda: write_sheet(store, [], beyond),
    ):
        with pytest.raises(SlidewiseError, match="xxx"):
            call()
