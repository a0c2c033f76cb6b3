"""Time the viewer in real Chromium, on a synthetic slide of 100,000 px a side: python -m benchmarks.viewing"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import simplejpeg
from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright
from tifffile import TiffFile, TiffWriter

from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.store.records import Record, write_record
from slidewise.engine.store.store import create_store
from slidewise.engine.store.writer import FeatureWriter

CHUNK = 256
PERIOD = 7  # the picture repeats every PERIOD stored tiles
MPP = 0.25
TILE_PX = 512
WIDTH = 768
CLICKS = 20
MANY_LABELS = 2000
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# In the page: the time from now, or from the start of navigation, until a condition holds and a frame is drawn.
UNTIL = """async () => {{
  const began = {began}; {action};
  do await new Promise(requestAnimationFrame); while (!({condition}));
  await new Promise(requestAnimationFrame);
  return (performance.now() - began) / 1000;
}}"""
DRAWN = """document.querySelector('#map[aria-busy=false] .leaflet-tile-loaded')
  && [...document.querySelectorAll('.leaflet-tile')].every((square) => square.style.opacity == 1)"""  # and faded in


def write_slide(path: Path, side: int, factors: Sequence[int]) -> Path:
    """Each level's table lists every tile, but points at only a few streams, so the file takes a few megabytes."""
    picture = Image.fromarray(draw_kidney(CHUNK * PERIOD, CHUNK * PERIOD, 0.5, seed=0).pixels)
    with TiffWriter(path, bigtiff=True) as writer:
        for factor in factors:
            pixels = np.tile(picture.reduce(factor), (factor, factor, 1))
            own = side // factor
            chunks = pixels.reshape(PERIOD, CHUNK, PERIOD, CHUNK, 3).swapaxes(1, 2).reshape(-1, CHUNK, CHUNK, 3)
            streams = [simplejpeg.encode_jpeg(chunk, 80, colorsubsampling="420") for chunk in chunks]
            count = (-(-own // CHUNK)) ** 2
            layout = {"shape": (own, own, 3), "dtype": "uint8", "tile": (CHUNK, CHUNK), "compression": "jpeg"}
            tags = {"photometric": "ycbcr", "metadata": None, "description": f"Aperio synthetic|MPP = {MPP}"}
            writer.write(iter((streams + [b""] * count)[:count]), **layout, **tags)
    with TiffFile(path, mode="r+b") as file:
        for page in file.pages:
            rows, columns = np.indices(page.aspage().chunked[:2]) % PERIOD
            stream = (rows * PERIOD + columns).ravel() % min(PERIOD**2, rows.size)
            for tag in (page.aspage().tags[name] for name in ("TileOffsets", "TileByteCounts")):
                tag.overwrite(np.array(tag.value)[stream].tolist())
    return path


def write_store(root: Path, slide: Path, side: int, slides: int, linked: bool = True) -> Path:
    """Random features for every tile of the slide. With `linked`, further slides are links to the first one's file."""
    store = create_store(root)
    mark = fingerprint(Source("0", slide))
    starts = np.arange(0, side - TILE_PX + 1, TILE_PX)
    coords = np.stack(np.meshgrid(starts, starts), -1).reshape(-1, 2)
    facts = {"fingerprint": mark, "tiles": len(coords), "dropped": 0, "doubts": [], "settings": {}}
    sizes = {"patch_size_level0": TILE_PX, "patch_height_level0": TILE_PX, "level0_width": side, "level0_height": side}
    first = store.features_path("random", "0")
    with closing(FeatureWriter(first, WIDTH, "float32")) as writer:
        writer.append(np.random.default_rng(0).random((len(coords), WIDTH), np.float32))
        writer.publish("coords", coords, sizes, {"provenance": json.dumps(facts | {"slide_mpp": [MPP, MPP]})})
    write_record(store.record_path("0"), Record("0", str(slide), "done", fingerprint=mark, encoders=["random"]))
    record = json.loads(store.record_path("0").read_text())
    duplicate = os.link if linked else shutil.copyfile
    for name in map(str, range(1, slides)):
        duplicate(first, store.features_path("random", name))
        store.record_path(name).write_text(json.dumps(record | {"id": name}))
    return root


@contextmanager
def viewing(store: Path) -> Iterator[tuple[str, int]]:
    """The real command's address, and its process id."""
    command = [str(Path(sys.executable).with_name("slidewise")), "view", str(store)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().split()[-1], server.pid
        finally:
            server.terminate()


def time_teaching(page: Page, store: Path, side: int) -> dict[str, float]:
    """Mark tiles of two classes with the mouse, and time each click until the slide has its new colours."""

    def refit(labels: int, x: int, y: int) -> float:
        learnt = f"document.getElementById('legend').textContent.includes('from {labels:,} examples')"
        began = time.perf_counter()
        page.mouse.click(x, y)
        page.evaluate(UNTIL.format(began=0, action="", condition=learnt))
        return time.perf_counter() - began

    def until(selector: str, began: float) -> float:
        page.wait_for_selector(selector, state="attached")
        return time.perf_counter() - began

    for name in ("one", "two"):
        page.fill("#class-name", name)
        page.keyboard.press("Enter")
        page.wait_for_selector(f"#marking:has-text('{name}')")
    page.mouse.click(500, 300)
    seconds = []
    for number in range(1, CLICKS):
        page.locator(".choose").nth((number + 1) % 2).click()
        seconds.append(refit(number + 1, 500 + 30 * number, 300))
    found = {"first fit": seconds[0], "refit, median": median(seconds[1:]), "refit, worst": max(seconds[1:])}

    began = time.perf_counter()
    page.click("#unsure-tab")
    found["least certain tiles"] = until("#unsure-tiles .hit", began)
    page.click("#similar-tab")
    page.select_option("#order", "one")
    refit(CLICKS + 1, 500, 400)
    page.wait_for_selector("#ranking:has-text('%')")
    found["refit while ranking"] = refit(CLICKS + 2, 530, 400)
    found["then the ranking"] = until("#ranking:empty", time.perf_counter())
    page.select_option("#order", "")

    slides = len(list(store.glob("records/*.json")))
    rng = np.random.default_rng(0)
    across = side // TILE_PX
    rows = ["slide_id,x,y,label"]
    for tile in rng.choice(across**2, MANY_LABELS - CLICKS - 3, replace=False):
        row, column = divmod(tile, across)
        rows.append(f"{rng.integers(1, slides)},{column * TILE_PX},{row * TILE_PX},{rng.choice(['one', 'two'])}")
    page.set_input_files("#table", {"name": "many.csv", "mimeType": "text/csv", "buffer": "\n".join(rows).encode()})
    page.wait_for_selector(f"#legend:has-text('from {MANY_LABELS - 1:,} examples')")
    found[f"refit, {MANY_LABELS:,} labels"] = refit(MANY_LABELS, 560, 400)
    (store / "clicked-labels.jsonl").unlink()
    return found


def visit(browser: Browser, store: Path, side: int, also: str) -> dict[str, float]:
    """Time one visit, with a new server and an empty browser context, so that neither has anything cached."""
    began = time.perf_counter()
    with viewing(store) as (address, process), browser.new_context(viewport={"width": 1920, "height": 1080}) as context:
        found = {"command to address": time.perf_counter() - began}
        page = context.new_page()

        def until(condition: str, action: str = "") -> float:
            began = "performance.now()" if action else 0
            return page.evaluate(UNTIL.format(began=began, action=action, condition=condition))

        page.goto(f"{address}#slide=0", wait_until="commit")
        found["first view"] = until(DRAWN)
        if also == "statuses":
            found["every status"] = until("document.querySelector('.row.done')")
            typing = "const box = document.getElementById('filter'); box.value = '199'"
            found["filter"] = until("true", f"{typing}; box.dispatchEvent(new Event('input'))")
        if also == "sharpening":
            found["whole slide sharp"] = until("!document.getElementById('sharpening').textContent")
        if also == "overlays":
            arrived = f"document.getElementById('power').textContent == '40×' && {DRAWN}"
            found["jump to 40x"] = until(arrived, "location.hash = '#slide=0&x=9000&y=9000&z=0'")
            chosen = "location.hash = '#slide=0&from=0&qx=0&qy=0&overlay=similarity'"
            found["similarity map"] = until("document.querySelector('.overlay canvas')", chosen)
            chosen = "location.hash = '#slide=0&overlay=components'"
            found["components"] = until("document.querySelector('.swatch')", chosen)
        if also == "teaching":
            found |= time_teaching(page, store, side)
        peak = Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]
        return found | {"server's peak, GB": int(peak) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.viewing", description=__doc__)
    parser.add_argument("--side", type=int, default=100_000)
    parser.add_argument("--slides", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sharpen", action="store_true", help="also wait until the slide without a pyramid is sharp")
    parser.add_argument("--teach", type=int, metavar="TILES", help="time teaching alone, in a store of so many tiles")
    options = parser.parse_args()
    cases = {
        "levels 1, 4, 16, 64": ((1, 4, 16, 64), 1, "overlays"),
        "levels 1, 4, 16": ((1, 4, 16), 1, ""),
        "no pyramid": ((1,), 1, "sharpening" if options.sharpen else ""),
        f"levels 1, 4, 16, 64, among {options.slides:,} slides": ((1, 4, 16, 64), options.slides, "statuses"),
    }
    if options.teach:
        each = (options.side // TILE_PX) ** 2
        count = max(2, -(-options.teach // each))
        cases = {f"teaching, on {count * each:,} tiles of {count} slides": ((1, 4, 16, 64), count, "teaching")}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for name, (factors, slides, also) in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                slide = write_slide(Path(folder, "0.svs"), options.side, factors)
                store = write_store(Path(folder, "store"), slide, options.side, slides, linked=also != "teaching")
                runs = [visit(browser, store, options.side, also) for _ in range(options.repeats)]
            print(f"{name}: median (worst) of {options.repeats}, in seconds", flush=True)
            for key in runs[0]:
                print(f"  {key:<22}{median(run[key] for run in runs):7.2f} ({max(run[key] for run in runs):.2f})")


if __name__ == "__main__":
    main()
