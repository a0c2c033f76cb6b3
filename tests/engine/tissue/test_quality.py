"""Each tile's share of tissue and focus, and the warning for a slide that is out of focus."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from slide_files import write_tiff

from slidewise.engine.core.settings import Settings
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.quality import (
    FOCUS,
    TISSUE,
    blurred_share,
    focus_warning,
    sampled_focus_warning,
    score_tiles,
)
from slidewise.engine.tissue.scale import Scale
from slidewise.engine.tissue.tiling import tile_slide
from slidewise.kernels.filters import InputFormat
from slidewise.kernels.resample import resample

IMAGENET = InputFormat(224, "bicubic", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
OTHER_FORMATS = [InputFormat(size, "bilinear", (0.5,) * 3, (0.5,) * 3) for size in (224, 256, 518)]


def scores_of(tiles, input_format=IMAGENET, glass=None):
    inputs = resample([np.asarray(tile) for tile in tiles], len(tiles), [input_format])[input_format]
    return score_tiles(inputs, input_format, glass).numpy()


def tiles_of(image, side, most=12):
    corners = [(x, y) for y in range(0, image.height - side + 1, side) for x in range(0, image.width - side + 1, side)]
    return [image.crop((x, y, x + side, y + side)) for x, y in corners[:: 1 + len(corners) // most]]


def defocused(image, sigma_px):
    """Blurred by the lens, and then given a camera's noise and JPEG's."""
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(sigma_px)))
    noise = 1.5 * np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    stream = io.BytesIO()
    Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8)).save(stream, "JPEG", quality=75)
    return Image.open(stream)


@pytest.fixture(scope="module")
def tile(kidney):
    return Image.fromarray(kidney[640:896, 640:896])


@pytest.mark.parametrize("glass", [(255, 255, 255), (236, 234, 238), (214, 208, 198)])
@pytest.mark.parametrize("share", [0, 0.25, 0.5, 1])
def test_the_share_of_tissue_is_what_was_drawn(share, glass):
    pixels = np.full((256, 256, 3), glass, np.uint8)
    pixels[: round(256 * share)] -= np.uint8([20, 18, 5])  # a pale counterstain
    assert scores_of([pixels], glass=glass)[0, TISSUE] == pytest.approx(share, abs=0.02)


def test_focus_falls_with_blur(tile):
    focus = scores_of([tile.filter(ImageFilter.GaussianBlur(sigma)) for sigma in (0, 1, 2, 4, 8)])[:, FOCUS]
    assert (np.diff(focus) < 0).all()
    assert 1 >= focus[0] > 0.5 > 0.2 > focus[-1] >= 0


def test_scores_depend_little_on_stain_scanner_and_encoder(tile):
    pale = Image.blend(tile, Image.new("RGB", tile.size, (240, 240, 240)), 0.6)
    finer = tile.resize((512, 512), Image.Resampling.LANCZOS)
    expected = scores_of([tile])[0]
    assert scores_of([pale, finer])[:, FOCUS] == pytest.approx(expected[FOCUS], abs=0.03)
    for input_format in OTHER_FORMATS:
        assert scores_of([tile], input_format)[0] == pytest.approx(expected, abs=0.04)


def test_scores_do_not_depend_on_the_batch_or_on_half_precision(kidney):
    tiles = [np.asarray(tile) for tile in tiles_of(Image.fromarray(kidney), 256)]
    inputs = resample(tiles, len(tiles), [IMAGENET])[IMAGENET]
    before = inputs.clone()
    scores = score_tiles(inputs, IMAGENET)
    assert torch.equal(inputs, before)
    assert torch.equal(score_tiles(inputs.half(), IMAGENET), scores)
    torch.testing.assert_close(torch.cat([score_tiles(one[None], IMAGENET) for one in inputs]), scores)


def test_a_sample_of_a_slides_tiles_gives_the_same_warning(tmp_path, kidney):
    scale = Scale((0.5, 0.5), "file")
    warnings = []
    for sigma in (0, 4):
        pixels = np.asarray(Image.fromarray(kidney).filter(ImageFilter.GaussianBlur(sigma)))
        with open_slide(write_tiff(tmp_path / f"{sigma}.tif", pixels, 0.5)) as slide:
            tiling = tile_slide(slide, scale, read_overview(slide, scale, 0), Settings())
            warnings.append(sampled_focus_warning(slide, tiling, 128))
    assert warnings == [None, "out of focus: 100% of its tiles are blurred"]


def test_the_warning_counts_blurred_tiles_of_tissue_alone():
    sharp, blurred, glass = [1, 0.7], [1, 0.2], [0.1, 0]
    assert focus_warning(np.array([sharp] * 3 + [blurred] + [glass] * 9), 128) is None
    assert focus_warning(np.array([glass]), 128) is None
    assert focus_warning(np.zeros((0, 2)), 128) is None
    warning = focus_warning(np.array([sharp, blurred, glass]), 128)
    assert warning == "out of focus: 50% of its tiles are blurred"
    assert warning.code == "out-of-focus"


@pytest.mark.parametrize(
    ("name", "box", "slide_mpp"),
    [
        ("CMU-1-Small-Region.svs", (600, 700, 1100, 2100), 0.499),
        ("tcga-cr-7395-01a-01-ts1.svs", (1200, 800, 2048, 2048), 0.5),
        ("ihc-fragments.svs", (7200, 6800, 1200, 900), 0.503),
        ("OS-1-detail.ome.tif", (0, 0, 1101, 1101), 0.227),
        ("OS-2-ndpi.ome.tif", (0, 0, 2202, 2202), 0.227),
    ],
)
def test_real_slides_warn_only_when_blurred(real_data, name, box, slide_mpp):
    with open_slide(real_data / "slides" / name) as slide:
        image = slide.read_region(*box)
    for tile_um, blur_um in ((64, 2), (128, 2), (256, 4), (512, 8)):
        tiles = tiles_of(image, round(tile_um / slide_mpp), 12 if tile_um < 256 else 3)
        if tiles:
            assert focus_warning(scores_of(tiles), tile_um) is None
            blurred = [defocused(tile, blur_um / slide_mpp) for tile in tiles]
            assert blurred_share(scores_of(blurred), tile_um) > 0.9


@pytest.mark.parametrize(("folder", "mpp"), [("kidney/ptc", 0.25), ("kidney/pt", 1), ("kidney/tuft", 2)])
def test_real_kidney_stains_warn_only_when_blurred(real_data, folder, mpp):
    tiles = [Image.open(path).convert("RGB") for path in sorted((real_data / folder).glob("*.jpg"))]
    assert focus_warning(scores_of(tiles), 256 * mpp) is None
    assert blurred_share(scores_of([defocused(tile, max(4, 2 / mpp)) for tile in tiles]), 256 * mpp) > 0.9
