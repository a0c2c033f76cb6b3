"""Synthetic inputs, of shapes that nothing was tuned to. Each function fills a folder with `count` of something."""

import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from benchmarks import mil, viewing
from benchmarks.commands import calls, peer_probes, peers
from benchmarks.commands.cases import ENCODER
from benchmarks.probes import correlated
from slidewise.engine import Units, import_features
from slidewise.engine.sample.kidney import GLASS, STAINS, draw_kidney
from slidewise.engine.slides.svs import write_svs
from tests.support.feature_files import COLUMNS, TILE_PX, corner, put_slide
from tests.support.tool_files import write_trident

WIDE, CLASSES = 2560, 24
STUDY = """
[data]
inputs = "patches"
[runs.simclr]
[train]
encoder = "resnet18@random"
size = 64
epochs = 1
batch = 8
[probes.linear]
fractions = [0.5]
draws = 2
"""


@cache
def core() -> np.ndarray:
    """A needle core of 1 x 0.5 mm, on a little glass."""
    return draw_kidney(2048, 1200, 0.5, seed=1).pixels


def crop(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    x, y = rng.integers(400, 1650 - width), rng.integers(200, 1000 - height)
    return Image.fromarray(core()[y : y + height, x : x + width])


def tiny_slides(folder: Path, count: int) -> None:
    """About ten tiles each. A copy has bytes added, so that it is no duplicate."""
    content = write_svs(folder / "0.svs", core()[100:1100, 500:1400], 0.46, downsamples=(1, 4)).read_bytes()
    for number in range(1, count):
        (folder / f"{number}.svs").write_bytes(content + bytes(number))


def annotated_slides(folder: Path, count: int) -> None:
    tiny_slides(folder, count)
    (folder / "regions").mkdir()
    outline = {"type": "Polygon", "coordinates": [[[0, 0], [900, 0], [900, 400], [0, 700], [0, 0]]]}
    for number in range(count):
        (folder / f"regions/{number}.geojson").write_text(json.dumps(outline))


def embedded(folder: Path, count: int) -> None:
    """Tiny slides, their store, and an image to search for."""
    tiny_slides(folder, count)
    calls.embed(folder, folder / "store", **ENCODER)
    crop(np.random.default_rng(0), 256, 256).save(folder / "query.png")


def odd_slide(folder: Path, count: int) -> None:
    """All tissue, at 0.33 µm/px in stored tiles of 512 px, with room for tiles of 582 px at a stride of 436."""
    across = math.isqrt(count)
    size = (436 * across + 160, 436 * (count // across) + 160)
    write_svs(folder / "0.svs", core()[200:1000, 400:1650], 0.33, size=size, chunk=512, downsamples=(1, 2, 8))


def needles(folder: Path, count: int) -> None:
    glass, across = np.full((5200, 6000, 3), GLASS, np.uint8), math.isqrt(count)
    glass[2000:3200, 2000:4048] = core()
    write_svs(folder / "0.svs", glass, 0.46, size=(6000 * across, 5200 * (count // across)), chunk=256)


def patches(folder: Path, count: int, classes: int = 9) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        (own := folder / f"class-{number % classes}").mkdir(parents=True, exist_ok=True)
        crop(rng, 150, 150).save(own / f"{number}.png", compress_level=1)


def study(folder: Path, count: int) -> None:
    patches(folder / "patches", count, classes=2)
    (folder / "study.toml").write_text(STUDY)


def masked(folder: Path, count: int) -> None:
    """Images of 420 x 300 px, each with twenty dark discs and their mask."""
    rng = np.random.default_rng(0)
    for number in range(count):
        image, mask = crop(rng, 420, 300), Image.new("L", (420, 300))
        for centre in rng.integers(12, (408, 288), (20, 2)).tolist():
            ImageDraw.Draw(image).circle(centre, 10, STAINS["nucleus"])
            ImageDraw.Draw(mask).circle(centre, 10, 255)
        for kind, picture in (("images", image), ("masks", mask)):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            picture.save(folder / kind / f"{number}.png", compress_level=1)


def slide_and_unet(folder: Path, count: int) -> None:
    """A slide with `count` pixels of tissue, and a U-Net that has had thirty steps."""
    if not (shared := folder.with_name("unet")).exists():
        masked(images := folder.with_name("unet-images"), 6)
        calls.segment(images, shared, steps=30, batch=2, crop=64, validations=1, slide_mpp=0.4, **ENCODER)
    (folder / "run").symlink_to(shared.absolute())
    (folder / "slides").mkdir()
    side = math.isqrt(count)
    write_svs(folder / "slides/0.svs", core()[200:1000, 400:1650], 0.4, size=(side, side))


def labelled_store(folder: Path, count: int, width: int, a_slide: int, classes: int = CLASSES) -> None:
    """Each slide is a patient, and labels.csv gives each tile a class."""
    features, labels = correlated(count, width, classes, gap=0.6)
    lines = ["slide_id,x,y,label"]
    extent = (COLUMNS * TILE_PX, math.ceil(a_slide / COLUMNS) * TILE_PX)
    for number, start in enumerate(range(0, count, a_slide)):
        slide, rows = f"{number:05d}", slice(start, start + a_slide)
        put_slide(folder, slide, features[rows], f"patient {number}", extent=extent)
        lines += ["{},{},{},class {}".format(slide, *corner(row), label) for row, label in enumerate(labels[rows])]
    (folder / "labels.csv").write_text("\n".join(lines))


def wide_tiles(folder: Path, count: int) -> None:
    labelled_store(folder, count, WIDE, min(100, count // 10))


def tiles_at_sites(folder: Path, count: int) -> None:
    labelled_store(folder, count, WIDE, 50, classes=4)
    header, *lines = (folder / "labels.csv").read_text().splitlines()
    lines = [f"{line},site {row // 50 % 3}" for row, line in enumerate(lines)]
    (folder / "labels.csv").write_text("\n".join([f"{header},site", *lines]))


def trident(folder: Path, count: int) -> None:
    features, _ = correlated(count, WIDE)
    coords = np.stack(corner(np.arange(100)), 1)
    for number, rows in enumerate(np.split(features, count // 100)):
        written = write_trident(folder, f"{number:05d}", rows, coords, slide_size=(25_600, 256))
    written.rename(folder / "features")


def imported(folder: Path, count: int) -> None:
    """A store that knows its scale."""
    with TemporaryDirectory(dir=folder.parent) as theirs:
        trident(Path(theirs), count)
        assert not import_features(Path(theirs, "features"), folder, "theirs", units=Units(slide_mpp=0.5)).failed


def many_slides(folder: Path, count: int) -> None:
    labelled_store(folder, 4 * count, 64, 4)


def indexed(folder: Path, count: int) -> None:
    """With our index and the peer's."""
    labelled_store(folder, count, 1280, 250)
    calls.index(folder, folder)
    peer_probes.index(folder, folder / "peer.faiss")
    np.save(folder / "peer-means.npy", [peers.read(path).mean(0) for path in peers.feature_files(folder)])


def bags(folder: Path, count: int, patients: str = "") -> None:
    """Each bag is one patient, whose id begins with `patients`."""
    sizes = np.random.default_rng(0).integers(20, 180, count)
    drawn = ((rows, label, f"{patients}{number}", "") for rows, label, number, _ in mil.synthetic(sizes, WIDE))
    mil.Job(folder.parent, "cpu", 1, None, None).store(folder.name, drawn)


def outcome_bags(folder: Path, count: int) -> None:
    """With value.csv and survival.csv, in which a quarter of the times are censored."""
    bags(folder, count)
    days = np.random.default_rng(0).integers(1, 3000, count)
    values = [f"{number:05d},{number},{day}" for number, day in enumerate(days)]
    (folder / "value.csv").write_text("\n".join(["slide_id,patient_id,label", *values]))
    times = [f"{line},{int(number % 4 > 0)}" for number, line in enumerate(values)]
    (folder / "survival.csv").write_text("\n".join(["slide_id,patient_id,time,event", *times]))


def link_run(folder: Path, name: str, fit: Callable[..., None], **options: Any) -> None:
    """`run` in the folder is a model that all sizes share. It was fitted on twelve other bags."""
    if not (shared := folder.with_name(name)).exists():
        bags(training := folder.with_name(f"{name}-bags"), 12, "trained ")
        fit(training, shared, **options)
    (folder / "run").symlink_to(shared.absolute())


def bags_and_model(folder: Path, count: int) -> None:
    bags(folder, count)
    link_run(folder, "clam", calls.mil, folds=3, epochs=1)


def bags_and_probe(folder: Path, count: int) -> None:
    bags(folder, count)
    link_run(folder, "probe", calls.linear, fractions=[0.5], draws=1)


def viewable(folder: Path, count: int) -> None:
    slide = viewing.write_slide(folder.with_suffix(".svs"), 30_000, (1, 4, 16))
    viewing.write_store(folder, slide.absolute(), 30_000, count)
