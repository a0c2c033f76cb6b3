"""The tissue rule, against drawn truth and real pixels."""

import tracemalloc

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.tissue.rule import find_tissue

GLASS = (236, 234, 238)
EOSIN = (215, 130, 180)
# Colour, and the standard deviation of its texture at 8 µm/px.
STAINS = {
    "flat pink": ((230, 160, 190), 0),
    "flat purple": ((120, 70, 160), 0),
    "flat brown": ((150, 100, 60), 0),
    "flat pale blue": ((205, 210, 230), 0),
    "H&E": (EOSIN, 20),
    "PAS": ((180, 90, 170), 15),
    "pale immunostain": ((222, 222, 232), 6),
    "grey silver": ((110, 110, 110), 30),
    "black silver": ((45, 42, 45), 25),
    "blue trichrome": ((70, 110, 190), 25),
    "green trichrome": ((80, 160, 140), 25),
}
INKS = {"blue": (25, 50, 170), "green": (20, 130, 70), "black": (15, 15, 18), "red": (205, 30, 35)}
SCALES = pytest.mark.parametrize("mpp", [8, 16, 32])


class Scene:
    """A square of glass, painted in millimetres at 8 µm/px."""

    def __init__(self, glass=GLASS, mm=4.096):
        side = round(mm / 0.008)
        self.rng = np.random.default_rng(0)
        self.y, self.x = (np.mgrid[:side, :side] + 0.5) * 0.008
        self.pixels = np.full((side, side, 3), glass, np.float32)
        self.absent = np.zeros((side, side), bool)

    def disc(self, x, y, diameter):
        return np.hypot(self.x - x, self.y - y) < diameter / 2

    def bar(self, x0, y0, x1, y1, width):
        dx, dy = x1 - x0, y1 - y0
        along = (((self.x - x0) * dx + (self.y - y0) * dy) / (dx**2 + dy**2)).clip(0, 1)
        return self.disc(x0 + along * dx, y0 + along * dy, width)

    def paint(self, where, colour, texture=0, opacity=1):
        paint = colour + self.rng.normal(0, texture, (where.sum(), 1))
        self.pixels[where] += opacity * (paint - self.pixels[where])
        return where

    def shade(self):
        """Vignetting of 8%, and scan stripes."""
        self.pixels *= (1 - 0.01 * ((self.x - 2) ** 2 + (self.y - 2) ** 2))[..., None]
        self.pixels -= 3 * (self.x // 0.7 % 2)[..., None]

    def find(self, mpp=8, noise=1.5):
        pixels = self.pixels + noise * self.rng.standard_normal(self.pixels.shape, np.float32)
        pixels[self.absent] = 255
        self.overview = np.asarray(Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).reduce(mpp // 8))
        return find_tissue(self.overview, mpp)


def share(mask, where):
    """How much of `where`, at the scene's scale, a coarser `mask` covers."""
    factor = len(where) // len(mask)
    return mask.repeat(factor, 0).repeat(factor, 1)[where].mean()


def away_from(where, mm=0.08):
    return ~ndimage.maximum_filter(where, 2 * round(mm / 0.008) + 1)


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


@SCALES
@pytest.mark.parametrize("stain", STAINS)
def test_cores_and_fragments_of_every_stain_are_kept(stain, mpp):
    scene = Scene()
    pieces = [scene.bar(0.6, 0.6, 3.4, 0.7, 0.5), scene.bar(0.6, 1.6, 2.4, 3.4, 0.5)]
    pieces += [scene.disc(3.3, 1.8, 0.2), scene.disc(0.61, 3.43, 0.2)]
    truth = scene.paint(np.any(pieces, 0), *STAINS[stain])
    found = scene.find(mpp)
    assert min(share(found.mask, piece) for piece in pieces) > 0.7
    assert share(found.mask, truth) > (0.95 if mpp < 32 else 0.9)
    assert share(found.mask, away_from(truth)) == 0
    assert not found.removed.any()
    assert np.abs(np.subtract(found.glass, GLASS)).max() <= 1


@pytest.mark.parametrize("glass", [(255, 255, 255), (250, 250, 250), (215, 212, 217), (214, 208, 198)])
def test_pale_tissue_is_judged_against_its_own_glass(glass):
    scene = Scene(glass)
    truth = scene.paint(scene.disc(2, 2, 2), np.subtract(glass, (14, 12, 6)), 6)
    scene.absent[:, :80] = True
    found = scene.find()
    assert iou(found.mask, truth) > 0.95
    assert found.doubts == ("very faint tissue",)


@SCALES
def test_fat_is_kept_whole(mpp):
    scene = Scene()
    truth = scene.disc(2, 2, 2.5)
    centres = scene.rng.random(truth.shape) < (8 / 90) ** 2  # cells about 90 µm across
    owner = ndimage.distance_transform_edt(~centres, return_distances=False, return_indices=True)
    walls = (np.diff(owner, axis=1, append=0) | np.diff(owner, axis=2, append=0)).any(0)
    scene.paint(truth & walls, EOSIN, opacity=0.25)
    found = scene.find(mpp)
    assert share(found.mask, scene.disc(2, 2, 2.3)) > 0.98
    assert share(found.mask, away_from(truth)) < 0.002


def test_a_large_hole_is_not_filled():
    scene = Scene()
    truth = scene.paint(scene.disc(2, 2, 2) & ~scene.disc(2, 2, 0.4), EOSIN, 20)
    assert iou(scene.find().mask, truth) > 0.99


@pytest.mark.parametrize("mm", [0.024, 0.25, 2])
@pytest.mark.parametrize("stain", ["flat pink", "H&E", "black silver", "blue trichrome"])
def test_tissue_that_fills_the_image_is_all_kept(stain, mm):
    scene = Scene(mm=mm)
    scene.paint(scene.x > 0, *STAINS[stain])
    found = scene.find()
    assert found.mask.mean() > 0.95
    assert found.glass is None
    assert found.doubts == ("no glass seen",)
    assert found.doubts[0].code == "no-glass"


@SCALES
@pytest.mark.parametrize("noise", [0, 2, 5])
@pytest.mark.parametrize("glass", [(255, 255, 255), (245, 243, 246), (218, 213, 222)])
def test_glass_alone_is_empty(glass, noise, mpp):
    scene = Scene(glass)
    scene.shade()
    for x, y, diameter in scene.rng.uniform((0, 0, 0.01), (4, 4, 0.06), (25, 3)):
        scene.paint(scene.disc(x, y, diameter), (90, 85, 80))
    scene.absent[:101, :203] = True
    found = scene.find(mpp, noise)
    assert not found.mask.any()
    assert found.doubts == ()


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (3, 2), (50, 70)])
@pytest.mark.parametrize("level", [0, 235, 255])
def test_a_blank_image_of_any_size_is_empty(shape, level):
    found = find_tissue(np.full((*shape, 3), level, np.uint8), 8)
    assert found.mask.shape == found.removed.shape == shape
    assert found.mask.dtype == found.removed.dtype == bool
    assert not found.mask.any()


@SCALES
@pytest.mark.parametrize("opacity", [1, 0.5])
@pytest.mark.parametrize("ink", INKS)
def test_ink_is_removed_on_glass_and_beside_tissue(ink, opacity, mpp):
    scene = Scene()
    tissue = scene.paint(scene.disc(1.5, 2, 2), EOSIN, 20)
    ring = scene.disc(1.5, 2, 2.8) & ~tissue & (scene.x > 1.5)
    strokes = ring | scene.disc(3.5, 0.6, 0.5) | scene.bar(3.6, 1.5, 3.7, 3.6, 0.1)
    scene.paint(strokes, INKS[ink], 2, opacity)
    found = scene.find(mpp)
    assert share(found.mask, away_from(tissue)) == 0
    assert share(found.removed, strokes) > 0.95
    assert share(found.mask, tissue & away_from(strokes, 0.15)) > 0.99
    assert not (found.mask & found.removed).any()
    assert found.doubts == ("much ink or coverslip edge",)


@SCALES
@pytest.mark.parametrize("ink", INKS)
def test_a_ring_of_ink_drawn_wholly_over_tissue_is_removed(ink, mpp):
    scene = Scene()
    tissue = scene.paint(scene.disc(2, 2, 3.8), EOSIN, 15)
    ring = scene.disc(2, 2, 2.8) & ~scene.disc(2, 2, 2)
    scene.pixels[ring] *= np.divide(INKS[ink], 255)
    found = scene.find(mpp)
    assert share(found.mask, ring) < 0.01
    assert share(found.mask, tissue & away_from(ring, 0.15)) > 0.98


@SCALES
@pytest.mark.parametrize("degrees", [0, 20, 45, 90])
def test_a_thin_haematoxylin_core_is_kept_at_every_angle(degrees, mpp):
    y, x = np.mgrid[-4.5 : 4.5 : mpp / 1000, -4.5 : 4.5 : mpp / 1000]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    core = (np.abs(x * cos + y * sin) < 4) & (np.abs(y * cos - x * sin) < 0.1)
    for colour, texture in (((110, 120, 190), 0), ((150, 160, 205), 3), ((120, 150, 200), 0), ((200, 203, 215), 8)):
        pixels = np.full((*core.shape, 3), GLASS, np.uint8)
        pixels[core] = (colour + np.random.default_rng(0).normal(0, texture, (core.sum(), 1))).clip(0, 255)
        found = find_tissue(pixels, mpp)
        assert found.mask[core].mean() > 0.98
        assert not found.removed.any()


@SCALES
@pytest.mark.parametrize("colour", [(200, 50, 60), (205, 80, 115), (95, 60, 35), (85, 45, 125)])
def test_smooth_blood_melanin_and_lymphoid_tissue_survive_beside_a_pen(colour, mpp):
    scene = Scene()
    tissue = scene.paint(scene.disc(1.6, 2, 2.6), EOSIN, 20)
    scene.paint(scene.disc(1.6, 2, 1.5), colour, 4)
    ink = scene.paint(scene.bar(3.6, 0.4, 3.6, 3.6, 0.5), INKS["black"], 2)
    found = scene.find(mpp)
    assert share(found.mask, tissue) > 0.98
    assert share(found.mask, ink) == 0


@pytest.mark.parametrize("ink", ["green", "blue"])
def test_a_trichrome_core_survives_ink_of_its_own_colour(ink):
    scene = Scene()
    core = scene.bar(0.5, 2, 3.5, 2, 0.5)
    stroke = scene.paint(scene.bar(2, 0.5, 2, 1.8, 0.5) & ~core, INKS[ink], 2)
    scene.paint(core, STAINS[f"{ink} trichrome"][0], 60)  # as rough at 32 µm/px as the real kidney's trichrome
    found = scene.find()
    assert share(found.mask, core) > 0.9
    assert share(found.mask, stroke) < 0.02


@pytest.mark.parametrize("stain", ["black silver", "grey silver"])
def test_silver_survives_the_black_ink_that_touches_it(stain):
    scene = Scene()
    core = scene.bar(0.5, 2, 3.5, 2, 0.5)
    ink = scene.paint(scene.bar(2, 0.5, 2, 1.8, 0.5) & ~core, INKS["black"], 2)
    scene.paint(core, *STAINS[stain])
    found = scene.find()
    assert share(found.mask, core) > 0.9
    assert share(found.mask, ink) < 0.02


@SCALES
@pytest.mark.parametrize(("width", "level"), [(0.03, 90), (0.08, 190), (0.15, 110), (0.4, 150)])
def test_coverslip_edges_are_removed(width, level, mpp):
    scene = Scene()
    edges = scene.bar(0.5, -1, 0.6, 5, width) | scene.bar(0.5, 3.6, 5, 3.5, width)
    scene.paint(edges, (level,) * 3, 10 if width < 0.2 else 2)
    tissue = scene.paint(scene.disc(2.2, 2.5, 2), EOSIN, 20)
    found = scene.find(mpp)
    assert share(found.mask, away_from(tissue, 0.2)) == 0
    assert share(found.removed, edges & away_from(tissue)) > 0.9
    assert share(found.mask, tissue) > 0.97


@SCALES
def test_black_margins_and_absent_tiles_are_background(mpp):
    scene = Scene()
    tissue = scene.paint(scene.disc(1.5, 2, 2.6), EOSIN, 20)
    margin = scene.paint((scene.x < 0.61) | (scene.y > 3.8), (0, 0, 0))
    scene.absent[256:272, 192:208] = True
    found = scene.find(mpp)
    assert share(found.mask, scene.absent) == 0
    assert share(found.mask, margin) == 0
    assert share(found.mask, away_from(tissue)) == 0
    assert share(found.mask, tissue & ~margin) > 0.95
    assert not found.removed.any()


@pytest.mark.parametrize("mpp", [8, 11.3, 16])
def test_the_synthetic_kidney_matches_its_truth(mpp):
    drawing = draw_kidney(round(1600 / mpp), round(1440 / mpp), mpp, seed=1, pen=True)
    found = find_tissue(drawing.pixels, mpp)
    assert iou(found.mask, drawing.tissue) > 0.93
    assert found.removed[len(found.mask) // 2, found.mask.shape[1] // 2]


@pytest.mark.parametrize("mpp", [8, 16])
def test_memory_stays_within_fifteen_bytes_a_pixel(mpp):
    scene = Scene()
    scene.paint(scene.disc(2, 2, 3), EOSIN, 20)
    scene.find()
    overview = np.tile(scene.overview, (3, 3, 1))
    tracemalloc.start()
    find_tissue(overview, mpp)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15 * overview[..., 0].size


def read(path, factor):
    if path.name.endswith(".ome.tif"):
        return np.asarray(Image.fromarray(tifffile.imread(path)).reduce(factor))
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB").reduce(factor))


@pytest.mark.parametrize(
    ("name", "factor", "mpp", "least", "most"),
    [
        ("CMU-1-Small-Region.svs", 16, 8, 0.33, 0.42),
        ("tcga-cr-7395-01a-01-ts1.svs", 16, 8, 0.6, 0.67),
        ("OS-1-detail.ome.tif", 35, 8, 1, 1),
        ("OS-2-ndpi.ome.tif", 35, 8, 0.8, 1),
        ("dicom_jpeg/camelyon.dcm", 1, 29, 0.2, 0.42),
        ("dicom_jpeg/camelyon.dcm", 16, 8, 0.2, 0.6),
    ],
)
def test_real_slides_keep_their_stained_pixels(real_data, name, factor, mpp, least, most):
    overview = read(real_data / "slides" / name, factor)
    found = find_tissue(overview, mpp)
    assert least <= found.mask.mean() <= most
    assert found.mask[np.ptp(overview, axis=2) > 40].mean() > 0.98


@SCALES
def test_real_kidney_in_four_stains_is_never_taken_for_ink(real_data, mpp):
    paths = [path for name in ("tuft", "capsule") for path in sorted((real_data / "kidney" / name).glob("*.jpg"))]
    assert paths
    for path in paths:
        patch = np.asarray(Image.open(path).convert("RGB").reduce(mpp // 2))  # about 2 µm/px
        core = np.pad(patch, ((0, 0), (0, 3 * len(patch)), (0, 0)), "symmetric")
        border = ((20, 20), (20, 20))
        found = find_tissue(np.pad(core, (*border, (0, 0)), constant_values=240), mpp)
        assert found.mask[np.pad(core.min(2) < 200, border)].mean() > 0.97, path.name
