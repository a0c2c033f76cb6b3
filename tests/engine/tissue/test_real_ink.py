"""The tissue rule on real pen marks, and on real tissue that looks like them."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue.cells import spread
from slidewise.engine.tissue.rule import find_tissue

THUMBNAIL_MPP = 28  # none is stated; this makes the widest 29 mm


def rgb(path):
    return np.asarray(Image.open(path).convert("RGB"))


def without_specks(mask):
    return spread(spread(mask, 1, np.minimum), 1, np.maximum)


def test_pen_marks_are_left_out_and_the_tissue_around_them_is_kept(real_data):
    """Colour thresholds pick the pixels that are unmistakably ink or H&E, on every fourth thumbnail."""
    kept = []
    for path in sorted((real_data / "thumbnails/pen").glob("*.jpg"))[1::4]:
        pixels = rgb(path)
        red, green, blue = np.moveaxis(pixels.astype(np.int16), 2, 0)
        ink = without_specks((np.maximum.reduce([red, green, blue]) < 75) | ((blue - red > 70) & (red < 70)))
        stained = without_specks((red - green > 18) & (blue - green > 12) & (red > 100))
        mask = find_tissue(pixels, THUMBNAIL_MPP).mask
        assert mask[stained & ~spread(ink, 10, np.maximum)].mean() > 0.98, path.name
        if ink.sum() >= 1000:
            kept.append(mask[ink].mean())
    assert len(kept) > 15
    assert np.mean(kept) < 0.05
    assert max(kept) < 0.25


@pytest.mark.parametrize("colour", ["green", "red", "black"])
def test_published_pen_masks_are_left_out(real_data, colour):
    folder = real_data / "thumbnails/other"
    pen = rgb(folder / f"pen_{colour}_mask.png")[..., 0] > 127
    assert find_tissue(rgb(folder / f"pen_{colour}.png"), THUMBNAIL_MPP).mask[pen].mean() < 0.15


def test_fat_and_a_dyed_surgical_margin_are_kept(real_data):
    pixels = rgb(real_data / "thumbnails/other/pen_green.png")
    found = find_tissue(pixels, THUMBNAIL_MPP)
    assert not found.removed[560:].any()
    assert found.mask[560:][pixels[560:].min(2) < 200].mean() > 0.99


def test_every_spot_of_a_tissue_microarray_is_kept(real_data):
    pixels = rgb(real_data / "thumbnails/other/tma_spots.jpeg")[1150:2650]
    found = find_tissue(pixels, THUMBNAIL_MPP)
    assert found.mask[pixels.min(2) < 200].mean() > 0.995


def test_immunostained_fragments_are_kept_at_every_scale_and_shift(real_data):
    with open_slide(real_data / "slides/ihc-fragments.svs") as slide:
        image = slide.read_region(0, 0, slide.width, slide.height, level=1)
        mpp = 4 * slide.mpp[0]
    for factor in (4, 6, 8, 16):
        for shift in range(4):
            pixels = np.asarray(image.reduce(factor))[shift:, shift:]
            dark = pixels.min(2) < 215
            pieces, _ = ndimage.label(ndimage.binary_closing(dark))
            large = np.bincount(pieces.ravel())[pieces] * (factor * mpp / 1000) ** 2 > 0.015
            assert find_tissue(pixels, factor * mpp).mask[dark & large & (pieces > 0)].mean() > 0.95


@pytest.mark.parametrize("stain", ["he", "pas", "sil", "tri"])
@pytest.mark.parametrize("pen", [(0.15, 0.12, 0.16), (0.15, 0.3, 0.75)], ids=["black", "blue"])
def test_a_real_kidney_core_survives_the_stroke_that_crosses_it(real_data, stain, pen):
    paths = sorted((real_data / "kidney").glob(f"[dp]t/{stain}_*.jpg"))
    assert paths
    for path in paths:
        patch = np.asarray(Image.open(path).convert("RGB").reduce(16))  # about 16 µm/px
        pixels = np.full((160, 400, 3), 240, np.uint8)
        pixels[56:104, 40:360] = np.pad(patch, ((0, 32), (0, 304), (0, 0)), "symmetric")
        stained = pixels.min(2) < 200
        stained[:, 170:230] = False
        pixels[10:150, 180:220] = pixels[10:150, 180:220] * pen
        found = find_tissue(pixels, 16)
        assert found.mask[stained].mean() > 0.95, path.name
        assert not found.mask[10:45, 180:220].any(), path.name


def test_a_blot_is_left_out_of_the_core_that_it_touches(real_data):
    pixels = rgb(real_data / "thumbnails/other/slide_with_ink.jpeg")[::2, ::2]
    mask = find_tissue(pixels, 8).mask
    red, green, blue = np.moveaxis(pixels.astype(np.int16), 2, 0)
    assert mask[(blue - red > 70) & (red < 70)].mean() < 0.25
    assert mask[(red - green > 30) & (red > 150)].mean() > 0.99


def test_thin_green_ink_is_left_out_over_tissue(real_data):
    """H&E lets less green through than red, so whatever is green is ink."""
    pixels = rgb(sorted((real_data / "thumbnails/pen").glob("*.jpg"))[16])
    green = without_specks((pixels[..., 1] > pixels[..., 0]) & (pixels[..., 0] < 180))
    assert find_tissue(pixels, THUMBNAIL_MPP).mask[green].mean() < 0.1
