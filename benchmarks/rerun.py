"""Time a rerun, and `status`, over a store in which every slide is finished: python -m benchmarks.rerun"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from slidewise.engine import embed
from slidewise.engine.core.settings import DEFAULT_ENCODER
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.store.records import write_record
from slidewise.engine.store.writer import FeatureWriter

SLIDE_BYTES = 1 << 20  # mostly a hole in the file, so that a fingerprint reads as many windows as on a real slide


def build(folder: Path, count: int, encoder: str) -> None:
    """Embed one small slide, and store its features again for `count - 1` files that differ in their last bytes."""
    (slides := folder / "slides").mkdir(parents=True)
    first = write_svs(slides / "0.svs", draw_kidney(1024, 1024, 0.5, seed=0).pixels[256:512, 384:640].copy(), 0.5)
    report = embed(slides, folder / "store", encoder)
    store, [record], stored, content = report.store, report.records, report.store["0"], first.read_bytes()
    features, coords, attributes = stored.features, stored.coords, stored.attrs
    assert coords is not None
    for name in map(str, range(1, count)):
        with (path := slides / f"{name}.svs").open("wb") as file:
            file.write(content)
            file.seek(SLIDE_BYTES)
            file.write(name.encode())
        mark = fingerprint(Source(name, path))
        provenance = json.dumps(stored.provenance | {"fingerprint": mark})
        with closing(FeatureWriter(stored.path.with_stem(name), features.shape[1], "float32")) as writer:
            writer.append(features)
            writer.publish("coords", coords, attributes, {"provenance": provenance})
        write_record(store.record_path(name), replace(record, id=name, source=str(path), fingerprint=mark))
        store.overlay_path(name).touch()


def timed(*arguments: str | Path) -> str:
    began = time.perf_counter()
    command = [Path(sys.executable).with_name("slidewise"), *arguments]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return f"{time.perf_counter() - began:.1f} s  ({shown.splitlines()[-1]})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=20_000)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--work", type=Path, help="keep the slides and the store here, and use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.work or Path(scratch)).absolute()
        if not (folder / "slides").exists():
            build(folder, options.slides, options.encoder)
        print("rerun: ", timed("embed", folder / "slides", "--out", folder / "store", "--encoder", options.encoder))
        print("status:", timed("status", folder / "store"))


if __name__ == "__main__":
    main()
