"""Damage costs only what it touches, is counted, and always comes out as one slide's error."""

import os
import struct
import tracemalloc
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from slide_files import (
    CHUNK,
    corrupt_chunks,
    embed_one,
    embeds,
    j2k,
    overwrite,
    reduced,
    remove_chunks,
    set_count,
    set_tag,
    squares,
    write_dicom,
    write_ome,
    write_pages,
    write_philips,
    write_scn,
    write_streams,
    write_tiff,
)

from slidewise.engine import Settings
from slidewise.engine.core.errors import BrokenChunkError, SlideError
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import read_patch
from slidewise.engine.slides.svs import write_svs

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom.*")

SMALL_TILES = Settings(tile=96)


@pytest.fixture(scope="module")
def pixels(kidney):
    return kidney[384:1152, 384:1152]


def svs(codec, **options):
    return lambda path, pixels: write_svs(path, pixels, 0.5, codec, chunk=CHUNK, **options)


def image(path, pixels):
    Image.fromarray(pixels).save(path)
    return path


WRITERS = {
    "jpeg.svs": svs("jpeg-rgb"),
    "jpeg2000.svs": svs("jpeg2000"),
    "deflate.svs": svs("deflate"),
    "lzw.svs": svs("lzw"),
    "strips.tif": lambda path, pixels: write_pages(path, (pixels, {"rowsperstrip": 16, "compression": "jpeg"})),
    "raw.tif": lambda path, pixels: write_pages(path, (pixels, {}), bigtiff=True),
    "a.ome.tif": lambda path, pixels: write_ome(path, ([pixels, reduced(pixels, 2)], {})),
    "philips.tiff": write_philips,
    "leica.scn": lambda path, pixels: write_scn(path, pixels, [side + CHUNK for side in pixels.shape[1::-1]], (0, 0)),
    "dicom": lambda path, pixels: write_dicom(path, pixels, factors=(1,))[0],
    "a.png": image,
    "a.jpg": image,
}


def read_all(path):
    with open_slide(path) as slide:
        for level in slide.levels:
            for index in range(min(level.chunks, 64)):
                with suppress(BrokenChunkError):
                    assert level.read(index).shape == (level.chunk_height, level.chunk_width, 3)


@pytest.mark.parametrize("name", ["jpeg.svs", "jpeg2000.svs", "deflate.svs"])
def test_one_corrupt_tile_drops_only_the_tiles_that_touch_it(tmp_path, embedder, pixels, name):
    path = WRITERS[name](tmp_path / name, pixels)
    _, whole = embed_one(embedder, path, SMALL_TILES)
    record, stored = embed_one(embedder, corrupt_chunks(path, [2 * 6 + 2]), SMALL_TILES)
    touches = ((whole.coords + 96 > 2 * CHUNK) & (whole.coords < 3 * CHUNK)).all(1)
    assert record.dropped == stored.provenance["dropped"] == touches.sum() == 4
    assert "4 of its" in record.doubts[-1]
    assert stored.coords.tolist() == whole.coords[~touches].tolist()
    np.testing.assert_allclose(stored.features, whole.features[~touches], atol=1e-5)


def test_openslide_reads_on_after_a_corrupt_tile(tmp_path, embedder, pixels):
    path = corrupt_chunks(write_scn(tmp_path / "a.scn", pixels, (896, 896), (0, 0), compression="zlib"), [14], start=0)
    record, stored = embed_one(embedder, path)
    assert (record.dropped, len(stored)) == (1, 8) and [256, 256] not in stored.coords.tolist()
    assert embeds(stored, squares(pixels))


def test_a_corrupt_tile_in_the_only_level_is_counted_not_taken_for_glass(tmp_path, embedder, pixels):
    path = corrupt_chunks(write_tiff(tmp_path / "a.tif", pixels), [2 * 6 + 2])
    record, stored = embed_one(embedder, path, Settings(tile=CHUNK))
    assert record.dropped == 1 and [256, 256] not in stored.coords.tolist()
    assert embeds(stored, squares(pixels, CHUNK))


@pytest.mark.parametrize("damage", [corrupt_chunks, remove_chunks])
def test_a_bad_tile_in_the_overviews_level_costs_nothing(tmp_path, embedder, pixels, damage):
    path = WRITERS["jpeg.svs"](tmp_path / "a.svs", pixels)
    _, whole = embed_one(embedder, path)
    record, stored = embed_one(embedder, damage(path, [0], page=2))
    assert (record.dropped, stored.coords.tolist()) == (0, whole.coords.tolist())


def test_tiles_absent_from_every_level_are_not_damage(tmp_path, pixels):
    path = svs("jpeg-rgb", downsamples=(1, 2))(tmp_path / "a.svs", pixels)
    with open_slide(remove_chunks(remove_chunks(path, [0, 1, 6, 7]), [0], page=1)) as slide:
        assert (slide.levels[1].read(0) == 255).all()


@pytest.mark.parametrize("name", ["jpeg.svs", "leica.scn"])
def test_past_the_limit_the_slide_fails(tmp_path, embedder, pixels, name):
    record, _ = embed_one(
        embedder, corrupt_chunks(WRITERS[name](tmp_path / name, pixels), range(12, 24), start=0), SMALL_TILES
    )
    assert record.status == "failed" and "could not be read" in record.reason and "10%" in record.reason
    assert not list(tmp_path.rglob("*.h5*"))


def test_a_zeroed_sector_inside_a_jpeg2000_tile_is_noticed(tmp_path, pixels):
    stream = j2k(pixels[256:384, 256:384].copy())
    path = write_streams(tmp_path / "a.svs", [stream[:3000] + bytes(512) + stream[3512:]], (CHUNK, CHUNK, 3), 33005)
    with open_slide(path) as slide, pytest.raises(BrokenChunkError, match="zeroed"):
        slide.levels[0].read(0)


@pytest.mark.parametrize("name", ["jpeg.svs", "lzw.svs", "raw.tif"])
def test_a_fault_of_the_disk_fails_the_slide_and_no_single_tile(tmp_path, pixels, name):
    path = WRITERS[name](tmp_path / name, pixels[:256, :256])
    with open_slide(path) as slide:
        level = slide.levels[0]
        os.truncate(path, 100)
        with pytest.raises(SlideError, match="truncated while it was being read") as shrunk:
            level.read(1)
        folder = os.open(tmp_path, os.O_RDONLY)
        os.dup2(folder, level.extents.descriptor)
        os.close(folder)
        with pytest.raises(SlideError, match="cannot be read: Is a directory") as unreadable:
            level.read(1)
    assert shrunk.type is unreadable.type is SlideError


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageWidth": 2**32 - 1, "ImageLength": 2**32 - 1}, "4,294,967,295 x 4,294,967,295 px"),
        ({"ImageWidth": 300_000, "ImageLength": 300_000}, "claims 5,494,336 stored tiles, but it lists 4"),
        ({"ImageWidth": 300_000, "ImageLength": 300_000, "TileWidth": 16}, "43,950,000 stored tiles"),
        ({"TileWidth": 2**20, "TileLength": 2**20}, "pieces of 1,048,576 x 1,048,576 px"),
        ({"ImageWidth": 0}, "0 x 256 px"),
    ],
)
def test_absurd_dimensions_are_refused(tmp_path, pixels, tags, reason):
    path = write_tiff(tmp_path / "a.tif", pixels[:256, :256])
    for name, value in tags.items():
        set_tag(path, name, value)
    with pytest.raises(SlideError, match=reason):
        read_all(path)


def test_an_absurd_tile_is_refused_before_openslide_allocates_it(tmp_path, pixels):
    with pytest.raises(SlideError, match="pieces of 16,777,216 x 128 px"):
        read_all(set_tag(WRITERS["leica.scn"](tmp_path / "a.scn", pixels), "TileWidth", 2**24))


def test_an_absurd_table_is_refused_before_it_is_loaded(tmp_path, pixels):
    path = set_count(write_tiff(tmp_path / "a.tif", pixels[:256, :256]), "TileOffsets", 200_000_000)
    with pytest.raises(SlideError, match="200,000,000 values for TileOffsets"):
        read_all(path)


@pytest.mark.parametrize("claim", [{"TotalPixelMatrixColumns": 2**31}, {"NumberOfFrames": 2**30}], ids=str)
def test_an_absurd_dicom_header_is_refused(tmp_path, pixels, claim):
    with pytest.raises(SlideError, match="its header claims"):
        read_all(*write_dicom(tmp_path / "a", pixels[:128, :128], "raw", factors=(1,), **claim))


def test_an_absurd_plain_image_is_refused(tmp_path, pixels):
    path = image(tmp_path / "a.jpg", pixels)
    overwrite(path, path.read_bytes().index(b"\xff\xc0") + 5, struct.pack(">HH", 60_000, 60_000))
    with pytest.raises(SlideError, match="60,000 x 60,000 px"):
        read_all(path)
    with pytest.raises(BrokenChunkError, match="60,000 x 60,000 px"):
        read_patch(path)


BOMBS = {
    8: imagecodecs.zlib_encode,
    5: imagecodecs.lzw_encode,
    50000: imagecodecs.zstd_encode,
    7: imagecodecs.jpeg8_encode,
    33005: j2k,
    34933: imagecodecs.png_encode,
}


@pytest.mark.parametrize("compression", BOMBS)
def test_a_tile_never_expands_far_beyond_its_size(tmp_path, compression):
    bomb = BOMBS[compression](np.zeros((1500, 1500, 3), np.uint8))
    with open_slide(write_streams(tmp_path / "a.tif", [bomb], (CHUNK, CHUNK, 3), compression)) as slide:
        tracemalloc.start()
        with suppress(BrokenChunkError):
            slide.levels[0].read(0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1_000_000


def damaged(data, random):
    """Cut short, or with a few bytes changed: mostly near the ends, where the headers are."""
    if random.random() < 0.25:
        return data[: random.integers(len(data))]
    changed, span = bytearray(data), min(len(data), int(random.choice([300, 2000, len(data)])))
    for at in random.integers(-span // 3, span, random.integers(1, 6)):
        changed[at] = random.choice([0, 1, 255, random.integers(256)])
    return bytes(changed)


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_slide_says_so(tmp_path, pixels, name):
    path = WRITERS[name](tmp_path / name, pixels[200:460, 200:500])
    data = path.read_bytes()
    for share in (0.9, 0.7, 0.3, 0.02):
        path.write_bytes(data[: int(len(data) * share)])
        with pytest.raises(SlideError, match=r"(?i)truncated"):
            read_all(path)


@pytest.mark.parametrize("name", WRITERS)
def test_random_damage_gives_each_slide_a_status_and_no_partial_file(tmp_path, embedder, pixels, name):
    original = WRITERS[name](tmp_path / name, pixels[200:400, 200:400])
    random, data = np.random.default_rng(0), original.read_bytes()
    for case in range(12):
        (tmp_path / "slides" / str(case)).mkdir(parents=True)
        (tmp_path / "slides" / str(case) / original.name).write_bytes(damaged(data, random))
    report = embedder.embed(tmp_path / "slides", tmp_path / "store", SMALL_TILES, slide_mpp=0.5, kind="slides")
    assert len(report.records) == 12
    assert not [r.reason for r in report.records if r.status == "pending" or "crash" in (r.reason or "")]
    stored = list(report.store.slides()) if report.store.encoders else []
    assert {slide.id for slide in stored} == {record.id for record in report.records if record.status == "done"}
    assert all(np.isfinite(slide.features).all() for slide in stored)
    assert {path.suffix for path in (tmp_path / "store").rglob("*") if path.is_file()} <= {".h5", ".json", ".jpg"}
