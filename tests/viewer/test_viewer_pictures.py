"""The viewer's pictures of a slide, against the pixels that were written."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import slide_files as files
from PIL import Image

from slidewise.engine.core.cache import Cache
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.svs import write_svs
from slidewise.viewer import drawing
from slidewise.viewer.drawing import UNREADABLE, Drawing, Window, coarse_to_fine


@pytest.fixture(scope="module")
def pixels(kidney):
    return kidney[512:1024, 384:1024].copy()


def reader(slide):
    return lambda number, index: slide.levels[number].read(index)


def drawn(slide, window):
    picture = Drawing(slide, window)
    while picture.progress < 1:
        picture.advance(slide, reader(slide), 1)
    return picture


def png(path, pixels):
    Image.fromarray(pixels).save(path, compress_level=1)
    return path


WRITERS = {
    "pyramid": lambda at, p: [files.write_tiff(at / "a.tif", p, factors=(1, 2, 4))],
    "a level missing": lambda at, p: [files.write_tiff(at / "a.tif", p, factors=(1, 4))],
    "no pyramid": lambda at, p: [files.write_tiff(at / "a.tif", p)],
    "strips": lambda at, p: [files.write_tiff(at / "a.tif", p, tile=None, rowsperstrip=16)],
    "raw rows": lambda at, p: [files.write_tiff(at / "a.tif", p, tile=None, compression=None)],
    "png": lambda at, p: [png(at / "a.png", p)],
    "ome": lambda at, p: [files.write_ome(at / "a.ome.tif", ([p, files.reduced(p, 2)], {}))],
    "aperio rgb": lambda at, p: [write_svs(at / "a.svs", p, 0.5, "jpeg-rgb", downsamples=(1, 4))],
    "jpeg 2000": lambda at, p: [write_svs(at / "a.svs", p, 0.5, "jpeg2000", downsamples=(1, 4))],
    "philips": lambda at, p: [files.write_philips(at / "a.tiff", p)],
    "mrxs": lambda at, p: [files.write_mrxs(at / "a.mrxs", p)],
    "leica": lambda at, p: [files.write_scn(at / "a.scn", p, (640, 768), (0, 0))],
    "dicom": lambda at, p: files.write_dicom(at / "series", p),
}
LOSSLESS = ("pyramid", "a level missing", "no pyramid", "strips", "raw rows", "png", "ome")


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_is_drawn_in_place_at_every_scale(tmp_path, pixels, kind):
    with open_slide(*WRITERS[kind](tmp_path, pixels)) as slide:
        for factor in (1, 2, 4, 8):
            picture = drawn(slide, Window((64, 32), (factor, factor), 640 // factor)).pixels
            expected = files.reduced(pixels[32:, 64:], factor)
            inside = picture[: expected.shape[0], : expected.shape[1]]
            error = files.difference(inside, expected)
            assert error.max() <= 2 if kind in LOSSLESS else error.mean() < 7
            for axis, by in product((0, 1), (-1, 1)):
                assert error.mean() < files.difference(inside, np.roll(expected, by, axis)).mean()
            assert (picture[expected.shape[0] :] == 255).all() and (picture[:, expected.shape[1] :] == 255).all()


def test_any_window_shows_the_place_that_it_names(tmp_path):
    """Red is x and green is y, so each pixel says where it came from. The levels' factors are not whole."""
    rng, (y, x) = np.random.default_rng(0), np.indices((1021, 1019))
    ramps = np.dstack([x // 4, y // 4, 0 * x]).astype(np.uint8)
    with open_slide(files.write_tiff(tmp_path / "a.tif", ramps, factors=(1, 3))) as slide:
        for _ in range(30):
            step = rng.uniform(0.3, 12) * np.array([1, rng.choice([1, 2])])
            corner = rng.uniform(0, 1000 - 32 * step)
            picture = drawn(slide, Window(tuple(corner), tuple(step), 32)).pixels
            across, down = (corner + (np.arange(32)[:, None] + 0.5) * step).T / 4 - 0.5
            assert np.abs(picture[..., 0] - across).max() < 1.5 + step[0] / 16
            assert np.abs(picture[..., 1] - down[:, None]).max() < 1.5 + step[1] / 16


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (1, 1), (1, 9), (8, 8), (13, 5)])
def test_a_stand_in_never_covers_a_finished_chunk(rows, columns):
    finished = np.zeros((rows, columns), bool)
    for row, column, stride in coarse_to_fine(rows, columns):
        assert not finished[row : row + stride, column : column + stride].any()
        finished[row, column] = True
    assert finished.all()


def test_a_slow_picture_is_whole_at_once_and_ends_exact(tmp_path, pixels, monkeypatch):
    monkeypatch.setattr(drawing, "QUICK_PX", 0)
    with open_slide(files.write_tiff(tmp_path / "a.tif", pixels // 2, tile=(32, 32))) as slide:
        picture, turns = Drawing(slide, Window((0, 0), (8, 8), 64)), 0
        while picture.progress < 1:
            picture.advance(slide, reader(slide), 0)
            turns += 1
            assert picture.pixels.max() < 128
    assert turns == 16 * 16
    assert files.difference(picture.pixels, files.reduced(pixels[:, :512] // 2, 8)).max() <= 1


def test_no_more_chunks_are_read_than_the_picture_has_pixels(tmp_path, pixels):
    with open_slide(files.write_tiff(tmp_path / "a.tif", pixels, tile=(16, 16))) as slide:
        assert drawn(slide, Window((0, 0), (128, 128), 4)).total == 16


def test_damage_is_grey_and_absent_chunks_are_white(tmp_path, pixels):
    path = files.remove_chunks(files.corrupt_chunks(files.write_tiff(tmp_path / "a.tif", pixels), [1]), [2])
    with open_slide(path) as slide:
        picture = drawn(slide, Window((0, 0), (1, 1), 512))
    expected = pixels[:, :512].copy()
    expected[:128, 128:256], expected[:128, 256:384] = UNREADABLE, 255
    assert picture.damaged and (picture.pixels == expected).all()


def test_the_cache_keeps_to_its_limit_and_makes_a_value_once():
    cache, made, asking = Cache(10, len), [], threading.Barrier(4)

    def get(text):
        return cache.get(text, lambda: made.append(text) or text)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: (asking.wait(), get("aaaa"))[1], range(4))) == {"aaaa"}
    for text in ("bbbb", "aaaa", "cccc", "aaaa", "bbbb"):
        get(text)
    assert made == ["aaaa", "bbbb", "cccc", "bbbb"]
    with pytest.raises(ZeroDivisionError):
        cache.get("x", lambda: 1 / 0)
    assert get("x") == "x"
