"""One real crop as the usual converters write it, against the crop itself and against independent readers."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from conftest import needs
from PIL import Image
from slide_files import difference, embeds, openslide_levels, read_levels, reduced, squares

from slidewise.engine import open_slide
from slidewise.engine.core.errors import SlideError

LOSSLESS = ("bfconvert-three-pages.ome.tif", "zeiss-zstd.czi", "image.ome.zarr")
LOSSY = ("bfconvert-jpeg.ome.tif", "dicom-htj2k")
# Their compression alone lost over 3 grey levels, so they are held to an independent reader.
COARSE = ("vips-jp2k.tif", "dicom-jpegxl")


@pytest.fixture(scope="module")
def converted(real_data):
    needs("zarr")
    needs("pylibCZIrw")
    return real_data / "converted"


@pytest.fixture(scope="module")
def source(converted):
    return np.array(Image.open(converted / "source.png").convert("RGB"))


@pytest.mark.parametrize("name", LOSSLESS + LOSSY)
def test_a_conversion_has_the_sources_pixels_and_scale(converted, source, name):
    base, *lower = read_levels(converted / name)
    assert difference(base, source).mean() <= (0 if name in LOSSLESS else 1)
    for level in lower:
        assert np.allclose(level.mean((0, 1)), source.mean((0, 1)), atol=2)
    with open_slide(converted / name) as slide:
        assert (slide.mpp, slide.doubts) == ((0.5, 0.5), [])


def test_libvips_jpeg2000_has_true_colours_and_its_false_pyramid_is_left_out(converted, source):
    stored = tifffile.imread(converted / "vips-jp2k.tif")
    by_pillow = np.array(Image.frombytes("YCbCr", (1280, 1024), stored.tobytes()).convert("RGB"))
    (found,) = read_levels(converted / "vips-jp2k.tif")
    assert difference(found, by_pillow).max() <= 1
    assert difference(reduced(found, 4), reduced(source, 4)).mean() < 2
    with open_slide(converted / "vips-jp2k.tif") as slide:
        assert [doubt.code for doubt in slide.doubts] == ["false-pyramid"]


def test_dicom_jpeg_xl_equals_wsidicom(converted, source):
    found = read_levels(converted / "dicom-jpegxl")
    with needs("wsidicom").WsiDicom.open(converted / "dicom-jpegxl") as reference:
        for number, level in enumerate(found):
            assert np.array_equal(level, reference.read_region((0, 0), number, level.shape[1::-1]))
    assert len(found) == 4 and difference(reduced(found[0], 4), reduced(source, 4)).mean() < 2


def test_aperios_rgb_tiles_under_a_ybr_full_tag_equal_the_original_slide(converted, real_data):
    (found,) = read_levels(converted / "dicom-ybr-full")
    assert np.array_equal(found, openslide_levels(real_data / "slides/CMU-1-Small-Region.svs")[0])


def test_a_vsi_is_named_and_its_preview_is_not_read(converted):
    with pytest.raises(SlideError, match=r"Olympus VSI .* Convert it to OME-TIFF"):
        open_slide(converted / "olympus-header.vsi")


def test_every_conversion_is_embedded(tmp_path, converted, embedder):
    report = embedder.embed(converted, tmp_path / "store")
    records = {record.id: record for record in report.records}
    assert {name: record.status for name, record in records.items() if record.status != "done"} == {
        "olympus-header": "failed"
    }
    for name in (*LOSSLESS, *LOSSY, *COARSE, "dicom-ybr-full"):
        stored = report.store.slide(name.partition(".")[0])
        tiles = squares(read_levels(converted / name)[0], stored.attrs["patch_size_level0"])
        assert len(stored) >= 12 and embeds(stored, tiles), name


def zarr_without(converted, copy, *lost):
    for file in (converted / "image.ome.zarr").rglob("*"):
        name = file.relative_to(converted / "image.ome.zarr")
        if file.is_file() and not name.as_posix().startswith(lost):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy / name)


def test_tiles_on_the_lost_chunks_of_a_zarr_are_unreadable_and_not_glass(tmp_path, converted, embedder):
    zarr_without(converted, tmp_path / "in/whole.zarr")
    zarr_without(converted, tmp_path / "in/one.zarr", "s0/c/0/1/1")
    zarr_without(converted, tmp_path / "in/most.zarr", "s0/c/0/0/1", "s0/c/0/1/")
    zarr_without(converted, tmp_path / "in/all.zarr", "s0/c/")
    zarr_without(converted, tmp_path / "in/coarse.zarr", "s1/c/")
    report = embedder.embed(tmp_path / "in", tmp_path / "store")
    records = {record.id: record for record in report.records}
    whole, one, coarse = (report.store.slide(name) for name in ("whole", "one", "coarse"))

    is_lost = ((np.asarray(whole.coords) // 512) == 1).all(1)
    assert records["one"].dropped == is_lost.sum() > 0 and "file is missing" in records["one"].doubts[0]
    assert np.array_equal(one.coords, whole.coords[~is_lost])
    for name in ("most", "all"):
        assert records[name].status == "failed" and "file is missing" in records[name].reason
    assert records["coarse"].dropped == 0 and np.array_equal(coarse.coords, whole.coords)


def test_the_readers_contact_nobody_and_change_no_library(converted):
    code = """if True:
        import sys, warnings, PIL.Image, pydicom
        from slidewise.engine import open_slide
        calls = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
        heard = []
        sys.addaudithook(lambda event, arguments: heard.append((event, arguments)) if event in calls else None)
        def state():
            quiet = [rule for rule in warnings.filters if "pydicom" in str(rule)]
            return PIL.Image.MAX_IMAGE_PIXELS, quiet, pydicom.config.settings.reading_validation_mode
        before = state()
        for path in sys.argv[1:]:
            open_slide(path).thumbnail(64)
        assert not heard and state() == before, heard
    """
    paths = [converted / name for name in ("dicom-jpegxl", "zeiss-zstd.czi", "image.ome.zarr")]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
