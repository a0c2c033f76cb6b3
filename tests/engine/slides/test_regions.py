"""The public reader: regions and thumbnails against OpenSlide and Pillow, and what it leaves in the process."""

import logging
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openslide import OpenSlide
from PIL import Image

from slidewise.engine import open_slide
from slidewise.engine.core.errors import BrokenChunkError, SlideError
from slidewise.engine.slides import regions
from slidewise.engine.slides.images import ArrayLevel, open_picture, read_patch
from slidewise.engine.slides.svs import write_svs


@pytest.fixture(scope="module")
def path(tmp_path_factory, kidney):
    return write_svs(tmp_path_factory.mktemp("regions") / "a.svs", kidney[:1280], 0.5, "deflate")


def difference(one, other):
    return np.abs(np.asarray(one, int) - np.asarray(other, int))


def test_any_rectangle_has_openslides_pixels_and_is_white_outside(path):
    generator = np.random.default_rng(0)
    with open_slide(str(path)) as slide, OpenSlide(path) as reference:
        assert (slide.width, slide.height, slide.mpp) == (1536, 1280, (0.5, 0.5))
        for _ in range(60):
            level = int(generator.integers(2))
            x, y = (4 * generator.integers(-150, 450, 2)).tolist()
            size = tuple(generator.integers(1, 300, 2).tolist())
            expected = Image.alpha_composite(
                Image.new("RGBA", size, "white"), reference.read_region((x, y), level, size)
            )
            region = slide.read_region(x, y, size[0] * 4**level, size[1] * 4**level, level=level)
            assert np.array_equal(region, expected.convert("RGB"))


@pytest.mark.parametrize("limit_px", [4096**2, 100**2])
def test_a_resized_region_is_one_resize_of_the_nearest_level(path, kidney, monkeypatch, limit_px):
    monkeypatch.setattr(regions, "MAX_READ_PX", limit_px)
    whole = Image.fromarray(kidney[:1280])
    with open_slide(path) as slide:
        expected = whole.resize((300, 200), Image.Resampling.BILINEAR, (501, 300, 1101, 700))
        assert difference(slide.read_region(501, 300, 600, 400, mpp=1), expected).max() <= 1
        expected = whole.reduce(4).resize((100, 100), Image.Resampling.BILINEAR, (25.5, 0, 275.5, 250))
        assert difference(slide.read_region(102, 0, 1000, 1000, size=(100, 100)), expected).max() <= 1
        assert np.asarray(slide.read_region(-500, -500, 1000, 1000, size=(30, 30)))[:14].min() == 255


def test_a_thumbnail_shows_the_whole_slide(path, kidney):
    with open_slide(path) as slide:
        sizes = [slide.thumbnail(size).size for size in (300, 5000, (70, 90))]
        assert sizes == [(300, 250), (1536, 1280), (70, 90)]
        assert np.array_equal(slide.thumbnail(300), Image.fromarray(kidney[:1280]).reduce(4).resize((300, 250)))


def test_memory_follows_the_result_not_the_level(monkeypatch):
    monkeypatch.setattr(regions, "MAX_READ_PX", 512**2)
    monkeypatch.setattr(regions, "CACHE_PX", 512**2)
    level = ArrayLevel(4096, 4096, 256, 256, (1, 1), np.broadcast_to(np.uint8(7), (4096, 4096, 3)))
    tracemalloc.start()
    small = regions.RegionReader(level).read_resized((0, 0, 4096, 4096), (200, 200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (small == 7).all() and peak < 5_000_000


def test_damage_is_an_error_in_a_region_and_white_in_a_thumbnail(tmp_path, kidney):
    path = write_svs(tmp_path / "a.svs", kidney[:480, :480], 0.5, "deflate", downsamples=(1,))
    with open_slide(path) as slide:
        offset = slide.levels[0].extents.offsets.item(0)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes(100))
        with pytest.raises(BrokenChunkError):
            slide.read_region(0, 0, 10, 10)
        assert np.asarray(slide.thumbnail(48))[:20, :20].min() == 255
        reader = regions.RegionReader(slide.levels[0], skip_damage=True)
        assert reader.read(0, 0, 480, 240)[:, :240].min() == 255
        assert reader.is_damaged(0, 0, 1, 1) and not reader.is_damaged(240, 0, 1, 1)


def test_mistakes_are_named(path, tmp_path):
    slide = open_slide(path)
    for arguments, options, message in [
        ((0, 0, 0, 5), {}, "no rectangle"),
        ((0, 0, 5, 5), {"level": 3}, "levels are 0 to 2"),
        ((0, 0, 5, 5), {"level": 0, "mpp": 1}, "at most one"),
        ((0, 0, 10**6, 10**6), {}, "must have 1 to 250,000,000"),
    ]:
        with pytest.raises(ValueError, match=message):
            slide.read_region(*arguments, **options)
    slide.close()
    with pytest.raises(ValueError, match="closed"):
        slide.thumbnail()
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    with pytest.raises(SlideError, match=r"scale .* is unknown"):
        open_slide(tmp_path / "a.png").read_region(0, 0, 5, 5, mpp=1)


def test_importing_the_readers_changes_no_library():
    code = """if True:
        import logging, warnings, PIL.Image, pydicom, tifffile
        def state():
            return PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters), logging.getLogger("tifffile").level
        before = state()
        import slidewise.engine.slides.formats, slidewise.engine.slides.dicom
        assert state() == before
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("error")
def test_threads_that_read_large_images_leave_the_libraries_as_they_were(path, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    pictures = [tmp_path / f"a.{suffix}" for suffix in ("png", "tif", "webp", "bmp", "jpg")]
    for picture in pictures:
        Image.new("RGB", (64, 64), "red").save(picture)
    filters = list(warnings.filters)

    def read(picture):
        open_slide(path).close()
        return read_patch(picture).shape

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, pictures * 10)) == {(64, 64, 3)}
    assert Image.MAX_IMAGE_PIXELS == 100 and warnings.filters == filters and not logging.getLogger("tifffile").filters

    Image.new("RGB", (9, 9)).save(pictures[0])
    with open_picture(pictures[0]):
        assert Image.MAX_IMAGE_PIXELS == 100
