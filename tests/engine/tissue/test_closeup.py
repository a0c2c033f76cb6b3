"""Doubtful places are settled at a finer level, whichever command lays the tiles."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy import ndimage
from slide_files import corrupt_chunks, write_tiff

from slidewise.engine.core.settings import Settings
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue import closeup
from slidewise.engine.tissue.closeup import Verdict, judge, settle
from slidewise.engine.tissue.grid import tile_shares
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.rule import find_tissue
from slidewise.engine.tissue.scale import Scale
from slidewise.engine.tissue.tiling import tile_slide

GLASS = (240, 240, 240)
MPP = 2
SCALE = Scale((MPP, MPP), "file")
SETTINGS = Settings(mpp=2, tile=64)
CORE, STROKE, SMUDGE = np.s_[100:200, 100:900], np.s_[400:490, 100:900], np.s_[650:900, 300:700]


def nuclei(shape, cytoplasm=(200, 203, 220), nucleus=(110, 115, 175)):
    """Synthetic haematoxylin-only tissue at 2 µm/px."""
    dots = ndimage.binary_dilation(np.random.default_rng(0).random(shape) < 0.02, iterations=2)
    return np.where(dots[..., None], nucleus, cytoplasm)


def scene():
    """A thin core, a stroke of pale blue ink as thin, and a grey smudge, on 2 mm of glass."""
    pixels = np.full((1024, 1024, 3), GLASS, np.uint8)
    pixels[STROKE] = (150, 160, 210)
    pixels[SMUDGE] = (215, 215, 225)
    pixels = np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(6)))
    pixels[CORE] = nuclei((100, 800))
    return pixels


def share(mask, box):
    rows, columns = box
    return mask[rows.start // 4 : rows.stop // 4, columns.start // 4 : columns.stop // 4].mean()


def settled(path, change=lambda found: found):
    with open_slide(path) as slide:
        overview = read_overview(slide, SCALE, 0)
        found = change(find_tissue(overview.pixels, overview.mpp))
        return found, settle(slide, SCALE, overview, found)


def test_what_has_no_nuclei_gets_no_tiles(tmp_path):
    path = write_tiff(tmp_path / "a.tif", scene(), MPP, (1, 4))
    found, after = settled(path)
    assert min(share(found.mask, box) for box in (CORE, STROKE, SMUDGE)) > 0.9
    assert share(after.mask, CORE) > 0.99
    assert share(after.mask, STROKE) == share(after.mask, SMUDGE) == 0
    assert share(after.removed, STROKE) > 0.95
    with open_slide(path) as slide:
        tiling = tile_slide(slide, SCALE, read_overview(slide, SCALE, 0), SETTINGS)
    assert len(tiling.grid) >= 24
    assert tiling.grid.coords[:, 1].max() < 200


def test_tissue_that_was_taken_for_ink_is_given_back_and_ink_over_tissue_is_not(tmp_path):
    pixels = scene()
    pixels[STROKE] = nuclei((90, 800)) * (0.2, 0.3, 0.75)

    def remove_all(found):
        nothing = np.zeros_like(found.mask)
        return replace(found, mask=nothing, removed=found.mask | found.removed, uncertain=nothing)

    _, after = settled(write_tiff(tmp_path / "a.tif", pixels, MPP, (1, 4)), remove_all)
    assert share(after.mask, CORE) > 0.99
    assert share(after.removed, CORE) == share(after.mask, STROKE) == share(after.mask, SMUDGE) == 0


def test_what_cannot_be_read_stays(tmp_path):
    path = write_tiff(tmp_path / "a.tif", scene(), MPP, (1, 4))
    with open_slide(path) as slide:
        chunks = slide.levels[0].chunks
    corrupt_chunks(path, range(chunks), start=0)
    found, after = settled(path)
    assert np.array_equal(after.mask, found.mask)


def test_what_the_budget_does_not_reach_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(closeup, "MAX_CLOSEUPS", 3)
    _, after = settled(write_tiff(tmp_path / "a.tif", scene(), MPP, (1, 4)))
    assert share(after.mask, SMUDGE) == 0  # the largest comes first
    assert share(after.mask, STROKE) > 0.95


def test_a_tile_with_more_ink_than_tissue_is_left_out(tmp_path):
    pixels = np.full((1024, 1024, 3), GLASS, np.uint8)
    pixels[128:896, 128:480] = nuclei((768, 352), (220, 140, 185), (120, 70, 160))
    pixels[128:896, 480:768] = (25, 50, 170)
    with open_slide(write_tiff(tmp_path / "a.tif", pixels, MPP, (1, 4))) as slide:
        overview = read_overview(slide, SCALE, 0)
        tiling = tile_slide(slide, SCALE, overview, Settings(mpp=2, tile=64, min_tissue=0.1))
        everything = tile_slide(slide, SCALE, overview, Settings(mpp=2, tile=64, min_tissue=0))
    assert set(tiling.grid.coords[:, 0]) == set(range(128, 448, 64))
    assert tile_shares(tiling.grid, tiling.mask, overview.downsample).min() > 0.95
    assert len(everything.grid) == 16 * 16


@pytest.mark.parametrize("degrees", [0, 10, 22, 45, 80])
@pytest.mark.parametrize("radius_um", [1000, 1e6])
def test_the_edge_of_a_coverslip_or_a_bubble_is_no_tissue(degrees, radius_um):
    y, x = np.mgrid[-96:96, -96:96]
    angle = np.radians(degrees)
    distance = np.hypot(x - radius_um * np.cos(angle), y - radius_um * np.sin(angle)) - radius_um
    image = Image.fromarray(np.where(np.abs(distance) < 20, 90, 240).astype(np.uint8)).convert("RGB")
    assert judge(np.asarray(image.resize((48, 48), Image.Resampling.BILINEAR)), GLASS) is Verdict.NO_TISSUE


def test_real_kidney_is_never_judged_to_be_no_tissue_even_when_blurred(real_data):
    paths = [path for name in ("pt", "dt", "vessel") for path in sorted((real_data / "kidney" / name).glob("*.jpg"))]
    verdicts = []
    for path in paths:
        image = Image.open(path).convert("RGB").crop((32, 32, 224, 224))  # about 1 µm/px
        verdicts.append(judge(np.asarray(image.reduce(4)), GLASS))
        blurred = image.filter(ImageFilter.GaussianBlur(6)).reduce(4)
        assert judge(np.asarray(blurred), GLASS) is not Verdict.NO_TISSUE, path.name
    assert Verdict.NO_TISSUE not in verdicts
    assert verdicts.count(Verdict.TISSUE) > 0.85 * len(paths) > 0


def test_every_real_immunostained_fragment_has_tiles(real_data):
    with open_slide(real_data / "slides/ihc-fragments.svs") as slide:
        scale = Scale(slide.mpp, "file")
        overview = read_overview(slide, scale, 0)
        tiling = tile_slide(slide, scale, overview, Settings())
    assert not tiling.removed.any()
    centres = tiling.grid.coords + np.divide(tiling.grid.tile_level0, 2)
    for fragment in ((7420, 7070), (8160, 7280), (5200, 6400), (5560, 6550), (4650, 6850), (3050, 1950)):
        assert np.abs(centres - fragment).max(1).min() < 200, fragment
