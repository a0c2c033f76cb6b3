"""The pixels that reach the encoder are the specimen's, in the colours that OpenSlide gives."""

import base64
import io
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from slide_files import (
    CHUNK,
    chunks_of,
    difference,
    embed_one,
    embeds,
    j2k,
    openslide_levels,
    per_cm,
    read_levels,
    reduced,
    remove_chunks,
    rgb_jpeg,
    set_tag,
    squares,
    to_ycbcr,
    write_dicom,
    write_ome,
    write_pages,
    write_scn,
    write_streams,
    write_tiff,
)

from slidewise.engine import Settings
from slidewise.engine.slides.colours import holds_ycbcr
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.scale import Scale
from slidewise.kernels import jpeg

# Synthetic 128 px squares from black to white under four strong colours, so that many pixels clip. They were made with
# opj_compress -F 128,128,3,8,u@1x1:2x1:2x1 -mct 0 -I -r 160 (and 2x2), as imagecodecs cannot subsample.
SUBSAMPLED = {
    "4:2:2": (
        "/0//UQAvAAAAAACAAAAAgAAAAAAAAAAAAAAAgAAAAIAAAAAAAAAAAAADBwEBBwIBBwIB/1IADAAAAAEABQQEAAD/XAAjQncgdvB28HbAbwBv"
        "AG7gZ1BnUGdoUAVQBVBHV9NX01di/2QABQABeP+QAAoAAAAAANUAAf+Tz6RwElyFvm9SiGbev1Kr6F3HzBwRZ2eoDXBgx9IkE4wR2rGWhGyA"
        "wCSBwwARYEcZEYPLNcYTwfMDABFoSKD5QoAHE/OwBcAngeNAFyKv+2c8rgtJQfleZ47RrXYlCEvASgAT8mm23aD4BgAm12UB7TigcWAA1LpK"
        "RPUG5dju2sHwDgAiGg/a2AzLoIxlEKehxICMjqo3HPloF/jCUDF9QeLJoSCuB4RqoOLA3cjqk59qzgH+8MvBMFBDxz//faDhgOOktHD2rv/Z"
    ),
    "4:2:0": (
        "/0//UQAvAAAAAACAAAAAgAAAAAAAAAAAAAAAgAAAAIAAAAAAAAAAAAADBwEBBwICBwIC/1IADAAAAAEABQQEAAD/XAAjQncgdvB28HbAbwBv"
        "AG7gZ1BnUGdoUAVQBVBHV9NX01di/2QABQABeP+QAAoAAAAAANMAAf+Tz7BAElyFvm9SiGbev1Kr6F1cFcfMEAlAsxPH0hQD44qt28AxYHDA"
        "EWBHGeURg8s1xhPB8wMACVM7ofSFAAwWRErawCeB40AXIq/7ZzyuC0lB+V5njtGtdiUIS8BIABPyadyg+IMABxgxt8WcwCaBxYAhbBVOCSkA"
        "1LpKRPUG5dju2sHwDAAiGduNs76gjDtcn6HEgIyOqjcc+WgX+MJAMX1Bq6EgjIPp5qDiwN3I6pOfas4B/vDLwShQQ8c/q6CUzJMhG/7/2Q=="
    ),
}
TABLES = (0xDB, 0xC4)


@pytest.fixture(scope="module")
def pixels(kidney):
    return kidney[512:1024, 512:1024]


def split(stream, markers):
    """A JPEG stream without some segments, and a stream of those alone."""
    parts = [stream[start:end] for marker, start, end in jpeg.segments(stream) if marker in markers]
    for part in parts:
        stream = stream.replace(part, b"", 1)
    return stream, jpeg.SOI + b"".join(parts) + jpeg.EOI


def unmarked_rgb(chunk):
    """As Aperio writes it: no Adobe segment, and components numbered as YCbCr's are."""
    stream, _ = split(rgb_jpeg(chunk), (jpeg.JFIF, jpeg.ADOBE))
    stream = stream.replace(b"R\x11\x00G\x11\x00B\x11\x00", b"\x01\x11\x00\x02\x11\x00\x03\x11\x00", 1)
    return stream.replace(b"\x03R\x00G\x00B\x00", b"\x03\x01\x00\x02\x00\x03\x00", 1)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True], ids=["own tables", "shared tables"])
@pytest.mark.parametrize("colours", ["rgb", "444", "422", "420", "440", "411"])
def test_jpeg_has_openslides_colours(tmp_path, embedder, pixels, colours, shared):
    encode = unmarked_rgb if colours == "rgb" else lambda c: imagecodecs.jpeg8_encode(c, 90, subsampling=colours)
    streams, tables = zip(*(split(encode(c), TABLES if shared else ()) for c in chunks_of(pixels)), strict=True)
    tag = "rgb" if colours == "rgb" else "ycbcr"
    path = write_streams(tmp_path / "a.svs", streams, pixels.shape, 7, tag, tables[0] if shared else None)
    (expected,) = openslide_levels(path)
    assert difference(expected, pixels).mean() < 5
    assert difference(read_levels(path)[0], expected).max() == 0
    assert embeds(embed_one(embedder, path)[1], squares(expected))


def test_subsampled_jpeg_tagged_rgb_is_ycbcr_though_its_first_tile_is_damaged(tmp_path, pixels):
    streams = [imagecodecs.jpeg8_encode(chunk, 90, subsampling="420") for chunk in chunks_of(pixels)]
    with open_slide(write_streams(tmp_path / "a.tif", [bytes(500), *streams[1:]], pixels.shape, 7)) as slide:
        assert difference(slide.levels[0].read(5), np.array(Image.open(io.BytesIO(streams[5])))).max() == 0


def jfif_444(chunk):
    return imagecodecs.jpeg8_encode(chunk, 90, subsampling="444")


def rgb_marked_jfif(chunk):
    return jpeg.SOI + b"\xff\xe0\x00\x10JFIF\0\1\1\0\0\1\0\1\0\0" + unmarked_rgb(chunk)[2:]


MISLEADING = {
    "JFIF tagged RGB": (jfif_444, 7, "rgb"),
    "RGB marked JFIF": (rgb_marked_jfif, 7, "rgb"),
    "Adobe RGB tagged YCbCr": (rgb_jpeg, 7, "ycbcr"),
    "unmarked RGB tagged YCbCr": (unmarked_rgb, 7, "ycbcr"),
    "unmarked YCbCr": (lambda chunk: split(jfif_444(chunk), (jpeg.JFIF,))[0], 7, "ycbcr"),
    "33004 as libvips writes it": (lambda chunk: j2k(to_ycbcr(chunk)), 33004, "rgb"),
    "33004 with RGB": (j2k, 33004, "rgb"),
    "33004 with RGB, untransformed": (lambda chunk: j2k(chunk, mct=False), 33004, "rgb"),
    "33003 with YCbCr": (lambda chunk: j2k(to_ycbcr(chunk), mct=False), 33003, "rgb"),
}


@pytest.mark.parametrize("part", ["tissue", "glass"])
@pytest.mark.parametrize("name", MISLEADING)
def test_tags_that_mislead_do_not_give_false_colours(tmp_path, kidney, pixels, name, part):
    encode, code, tag = MISLEADING[name]
    source = pixels[128:384, 128:384] if part == "tissue" else kidney[:CHUNK, :CHUNK]
    path = write_streams(tmp_path / "a.tif", map(encode, chunks_of(source)), source.shape, code, tag, description="")
    assert difference(read_levels(path)[0], source).mean() < 4


def test_ycbcr_is_told_from_rgb_on_real_patches_of_every_stain(real_data):
    for path in sorted(real_data.glob("kidney/*/*")) + sorted(real_data.glob("colon/test/*/*"))[5::10]:
        patch = np.array(Image.open(path).convert("RGB"))[:256, :256]
        channels = [patch, to_ycbcr(patch)]
        assert [holds_ycbcr(channels.__getitem__, [n]) for n in (0, 1)] == [False, True], path


@pytest.mark.parametrize("stored", [np.asarray, to_ycbcr], ids=["rgb", "ycbcr"])
def test_planar_jpeg_tagged_ycbcr(tmp_path, pixels, stored):
    options = {"tile": (CHUNK, CHUNK), "planarconfig": "separate", "compression": "jpeg"}
    path = write_pages(tmp_path / "a.tif", (np.moveaxis(stored(pixels), -1, 0), options))
    assert difference(read_levels(set_tag(path, "PhotometricInterpretation", 6))[0], pixels).mean() < 4


@pytest.mark.parametrize("conversions", [1, 2])
def test_a_level_converted_to_ycbcr_twice_is_not_used(tmp_path, pixels, conversions):
    lower = to_ycbcr(reduced(pixels, 2))
    options = {"tile": (CHUNK, CHUNK), "compression": 33004, "compressionargs": {"codecformat": "j2k"}}
    pages = (to_ycbcr(pixels), options), (to_ycbcr(lower) if conversions == 2 else lower, options | {"subfiletype": 1})
    with open_slide(write_pages(tmp_path / "a.tif", *pages)) as slide:
        assert (len(slide.levels), len(slide.doubts)) == {1: (2, 0), 2: (1, 1)}[conversions]
        assert difference(np.array(slide.thumbnail(256)), reduced(pixels, 2)).mean() < 2


@pytest.mark.parametrize("code", [33003, 33005])
def test_aperio_jpeg2000_has_openslides_colours(tmp_path, embedder, pixels, code):
    streams = [j2k(chunk, mct=code == 33005) for chunk in chunks_of(to_ycbcr(pixels) if code == 33003 else pixels)]
    path = write_streams(tmp_path / "a.svs", streams, pixels.shape, code)
    (expected,) = openslide_levels(path)
    assert difference(expected, pixels).mean() < 2
    assert difference(read_levels(path)[0], expected).max() == 0
    assert embeds(embed_one(embedder, path)[1], squares(expected))


@pytest.mark.parametrize("sampling", SUBSAMPLED)
def test_subsampled_jpeg2000_equals_openslide_exactly(tmp_path, sampling):
    path = write_streams(tmp_path / "a.svs", [base64.b64decode(SUBSAMPLED[sampling])], (CHUNK, CHUNK, 3), 33003)
    (expected,) = openslide_levels(path)
    assert (expected == 0).any() and (expected == 255).any()
    assert difference(read_levels(path)[0], expected).max() == 0


@pytest.mark.parametrize("encode", [j2k, imagecodecs.jpeg2k_encode], ids=["bare", "wrapped"])
def test_rgb_under_code_33003_in_another_writers_file(tmp_path, pixels, encode):
    path = write_streams(tmp_path / "a.tif", map(encode, chunks_of(pixels)), pixels.shape, 33003, description="")
    assert difference(read_levels(path)[0], pixels).max() == 0


def absent_tiles(path, canvas, scanned):
    skipped = [i for i, chunk in enumerate(chunks_of(scanned[..., None])) if not chunk.any()]
    return remove_chunks(write_tiff(path, canvas), skipped)


def transparent(path, canvas, scanned):
    rgba = np.dstack([canvas, scanned * np.uint8(255)])
    return write_tiff(path, rgba, factors=(1,), extrasamples=["unassalpha"])


def transparent_png(path, canvas, scanned):
    rgba = np.dstack([canvas, scanned * np.uint8(255)])
    Image.fromarray(rgba).save(path.with_suffix(".png"), dpi=(50_800, 50_800), compress_level=0)
    return path.with_suffix(".png")


def bounds_in_a_canvas(path, canvas, scanned):
    return write_scn(
        path.with_suffix(".scn"), canvas[512:1024, 512:1024], canvas.shape[1::-1], (512, 512), compression="zlib"
    )


def black_margins(path, canvas, scanned):
    return write_tiff(path, canvas)


@pytest.mark.parametrize("write", [absent_tiles, transparent, transparent_png, bounds_in_a_canvas, black_margins])
def test_what_was_not_scanned_is_background(tmp_path, embedder, pixels, write):
    canvas, scanned = np.zeros((1536, 1536, 3), np.uint8), np.zeros((1536, 1536), bool)
    canvas[512:1024, 512:1024], scanned[512:1024, 512:1024] = pixels, True
    path = write(tmp_path / "a.tif", canvas, scanned)
    record, stored = embed_one(embedder, path)
    assert (stored.coords.tolist(), record.dropped) == ([[512, 512], [768, 512], [512, 768], [768, 768]], 0)
    if write is not black_margins:
        _, stored = embed_one(embedder, path, Settings(tile=384))
        assert embeds(stored, squares(np.where(scanned[..., None], canvas, np.uint8(255)), 384))


@pytest.mark.parametrize(("kind", "stored"), [("unassalpha", (200, 100, 0)), ("assocalpha", (40, 20, 0))])
def test_partial_transparency_lies_on_white(tmp_path, kind, stored):
    path = write_pages(tmp_path / "a.tif", (np.full((8, 8, 4), (*stored, 51), np.uint8), {"extrasamples": [kind]}))
    assert read_levels(path)[0][0, 0].tolist() == [244, 224, 204]


def test_an_icc_profile_is_applied_only_on_request(tmp_path, embedder, pixels):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    path = write_tiff(tmp_path / "a.tif", pixels, iccprofile=red_for_blue)
    for icc, expected in {False: pixels, True: pixels[..., ::-1]}.items():
        _, stored = embed_one(embedder, path, Settings(icc=icc))
        assert embeds(stored, squares(expected))
        assert stored.provenance["icc"] == {"present": True, "applied": icc}


def test_a_broken_icc_profile_matters_only_when_it_is_wanted(tmp_path, embedder, pixels):
    path = write_tiff(tmp_path / "a.tif", pixels, iccprofile=bytes(200))
    assert embed_one(embedder, path)[0].status == "done"
    assert "ICC profile cannot be used" in embed_one(embedder, path, Settings(icc=True))[0].reason


def test_the_specimen_is_embedded_among_labels_and_subifds(tmp_path, embedder, pixels):
    label = np.zeros((700, 700, 3), np.uint8)
    specimen = ([pixels, reduced(pixels, 2)], {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25})
    path = write_ome(tmp_path / "a.ome.tif", ([label], {"Name": "label"}), specimen, ([label], {"Name": "macro"}))
    _, stored = embed_one(embedder, path)
    assert stored.attrs["level"] == 1
    assert embeds(stored, squares(reduced(pixels, 2)))


@pytest.mark.parametrize("layout", [{"rowsperstrip": 7, "compression": "zstd"}, {}], ids=["strips", "one strip"])
def test_strips_are_embedded(tmp_path, embedder, pixels, layout):
    _, stored = embed_one(embedder, write_pages(tmp_path / "a.tif", (pixels, layout | per_cm(0.5))))
    assert embeds(stored, squares(pixels))


@pytest.mark.parametrize(
    "layout", [{"tile": (240, 240), "compression": "zstd"}, {"rowsperstrip": 7, "compression": "zstd"}, {}], ids=str
)
def test_one_large_level_is_never_held_whole(tmp_path, kidney, layout):
    large = kidney[::4, ::4].repeat(11, 0).repeat(11, 1)
    with open_slide(write_pages(tmp_path / "a.tif", (large, layout))) as slide:
        tracemalloc.start()
        overview = read_overview(slide, Scale((0.5, 0.5), "file"), 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < large.nbytes / 10
    assert difference(overview.pixels, reduced(large, 16)).max() == 0


def save(path, pixels):
    Image.fromarray(pixels).save(path)
    return path


def save_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, **options)
    return path


NOT_BRIGHTFIELD = {
    "16-bit.tif": lambda path, p: save_tiff(path, p.astype(np.uint16), photometric="rgb"),
    "grey.tif": lambda path, p: save_tiff(path, p[..., 0]),
    "channels.ome.tif": lambda path, p: save_tiff(path, np.stack([p[..., 0]] * 5), metadata={"axes": "CYX"}),
    "four.tif": lambda path, p: save_tiff(path, np.dstack([p, p[..., 0]]), photometric="rgb", extrasamples=[0]),
    "stated.ome.tif": lambda path, p: write_ome(path, ([p], {"Channel": {"ContrastMethod": "Fluorescence"}})),
    "grey.png": lambda path, p: save(path, p[..., 0]),
    "16-bit.png": lambda path, p: path.write_bytes(imagecodecs.png_encode(p.astype(np.uint16))) and path,
    "dicom": lambda path, p: write_dicom(path, p, factors=(1,), SamplesPerPixel=1)[0],
}


@pytest.mark.parametrize("name", NOT_BRIGHTFIELD)
def test_what_is_not_brightfield_is_refused(tmp_path, embedder, pixels, name):
    record, _ = embed_one(embedder, NOT_BRIGHTFIELD[name](tmp_path / name, pixels), slide_mpp=0.5)
    assert record.status == "failed" and "not brightfield RGB" in record.reason
