"""A tile covers the same microns on every scanner, and a scale is never guessed."""

import numpy as np
import pytest
from PIL import Image
from slide_files import embed_one, embeds, reduced, squares, write_pages, write_tiff

from slidewise.engine import Settings
from slidewise.engine.slides.svs import write_svs

EVERY_TILE = Settings(min_tissue=0)


@pytest.fixture(scope="module")
def pixels(kidney):
    return kidney[512:1024, 384:1152]


def resized(pixels, x, y):
    return np.asarray(Image.fromarray(pixels).resize((round(pixels.shape[1] * x), round(pixels.shape[0] * y))))


@pytest.mark.parametrize(
    ("mpp", "step", "level", "side"),
    [
        (0.23, 2, 1, 278),
        (0.23, 4, 0, 557),
        (0.25, 2, 1, 256),
        (0.25, 4, 0, 512),
        (0.265, 2, 0, 483),  # 0.53 is more than 5% coarser
        (0.265, 4, 0, 483),
        (0.5, 2, 0, 256),
        (0.5, 4, 0, 256),
    ],
)
def test_tiles_cover_the_same_microns(tmp_path, embedder, pixels, mpp, step, level, side):
    scan = resized(pixels, 0.5 / mpp, 0.5 / mpp)
    _, stored = embed_one(embedder, write_tiff(tmp_path / "a.tif", scan, mpp, (1, step)), EVERY_TILE)
    assert stored.attrs["level"] == level
    assert stored.attrs["patch_size_level0"] * mpp == pytest.approx(128, rel=0.01)
    assert stored.coords[1] * mpp == pytest.approx([128, 0], rel=0.01)
    factor = step**level
    assert embeds(stored, lambda x, y: squares(reduced(scan, factor), side)(x // factor, y // factor))


def test_the_objective_never_decides(tmp_path, embedder, pixels):
    _, stored = embed_one(embedder, write_svs(tmp_path / "a.svs", pixels, "0.5|AppMag = 40"))
    assert stored.attrs["patch_size_level0"] == 256
    record, _ = embed_one(embedder, write_tiff(tmp_path / "b.svs", pixels, None, description="Aperio |AppMag = 20"))
    assert "scale is unknown" in record.reason


@pytest.mark.parametrize(
    ("tags", "shown"),
    [
        ({}, "ResolutionUnit = none"),
        (
            {"resolution": (72, 72), "resolutionunit": "INCH"},
            "XResolution = 72, ResolutionUnit = inch, which would mean 352.8",
        ),
        ({"resolution": (10, 10), "resolutionunit": "CENTIMETER"}, "centimeter, which would mean 1000 µm/px"),
        ({"description": "Aperio |MPP = 0"}, "MPP = 0"),
        ({"description": "Aperio |MPP = nan"}, "MPP = nan"),
    ],
)
def test_an_unknown_scale_fails_until_it_is_given(tmp_path, embedder, pixels, tags, shown):
    path = write_tiff(tmp_path / "a.tif", pixels, None, **tags)
    record, _ = embed_one(embedder, path)
    assert record.status == "failed"
    assert shown in record.reason and "--slide-mpp" in record.reason
    _, stored = embed_one(embedder, path, slide_mpp=0.25)
    assert (stored.attrs["patch_size_level0"], stored.provenance["mpp_source"]) == (512, "--slide-mpp")


def test_slide_mpp_only_fills_gaps_and_a_manifest_overrides(tmp_path, embedder, pixels):
    _, stored = embed_one(embedder, write_tiff(tmp_path / "a.tif", pixels, 0.5), slide_mpp=0.25)
    assert (stored.attrs["patch_size_level0"], stored.provenance["mpp_source"]) == (256, "file")
    (tmp_path / "slides.csv").write_text("path,mpp\na.tif,0.4\n")
    _, stored = embed_one(embedder, tmp_path / "slides.csv", slide_mpp=0.25)
    assert (stored.attrs["patch_size_level0"], stored.provenance["mpp_source"]) == (320, "manifest")


def test_a_decimal_comma(tmp_path, embedder, pixels):
    _, stored = embed_one(embedder, write_svs(tmp_path / "a.svs", pixels, "0,5000"))
    assert stored.provenance["slide_mpp"] == [0.5, 0.5]


def test_imagej_states_microns(tmp_path, embedder, pixels):
    options = {"resolution": (4, 4), "metadata": {"unit": "um"}}
    _, stored = embed_one(embedder, write_pages(tmp_path / "a.tif", (pixels, options), imagej=True))
    assert stored.provenance["slide_mpp"] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("mpp", "width", "height"), [((0.5, 0.50025), 256, 256), ((0.25, 0.5), 512, 256), ((0.5, 1.0), 256, 128)]
)
def test_each_axis_has_its_own_scale(tmp_path, embedder, pixels, mpp, width, height):
    scan = resized(pixels, 0.5 / mpp[0], 0.5 / mpp[1])
    _, stored = embed_one(embedder, write_tiff(tmp_path / "a.tif", scan, mpp), EVERY_TILE)
    assert stored.coords.tolist() == [[x * width, y * height] for y in range(2) for x in range(3)]
    assert embeds(stored, lambda x, y: scan[y : y + height, x : x + width])


def test_a_factor_of_4_006_serves_4x_on_whole_pixels_without_drift(tmp_path, embedder, kidney):
    base, level = np.full((2051, 2051, 3), 255, np.uint8), kidney[512:1024, 512:1024]
    tiled = {"tile": (256, 256), "compression": "zstd", "description": "Aperio |MPP = 0.5"}
    path = write_pages(tmp_path / "a.svs", (base, tiled), (level, tiled))
    _, stored = embed_one(embedder, path, Settings(mpp=2, tile=64, min_tissue=0))
    factor = 2051 / 512
    assert stored.attrs["level"] == 1
    assert stored.coords[:8, 0].tolist() == [0, 256, 513, 769, 1026, 1282, 1538, 1795]
    assert embeds(stored, lambda x, y: squares(level, 64)(round(x / factor), round(y / factor)))


@pytest.mark.parametrize("mpp", [0.7, 2, 29])
def test_a_coarse_slide_is_refused_with_both_figures(tmp_path, embedder, pixels, mpp):
    record, _ = embed_one(embedder, write_tiff(tmp_path / "a.tif", pixels, mpp))
    assert record.status == "failed"
    assert f"too coarse: {mpp} µm/px, and 0.5 µm/px was asked for" in record.reason


def test_a_slightly_coarse_slide_is_enlarged(tmp_path, embedder, pixels):
    _, stored = embed_one(embedder, write_tiff(tmp_path / "a.tif", pixels, 0.55))
    assert embeds(stored, squares(pixels, 233))
