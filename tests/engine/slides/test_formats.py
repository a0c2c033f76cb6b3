"""Each format gives the right levels, pixels and scale."""

import numpy as np
import pytest
import tifffile
from openslide import OpenSlide
from PIL import Image
from slide_files import (
    CHUNK,
    assemble,
    difference,
    embed_one,
    embeds,
    openslide_levels,
    per_cm,
    quick_encoder,
    read_levels,
    reduced,
    squares,
    write_mrxs,
    write_ome,
    write_pages,
    write_philips,
    write_scn,
    write_tiff,
    write_trestle,
)

from slidewise.engine.core.errors import SlideError
from slidewise.engine.reference import MIN_COSINE, worst_cosine
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.stored import StoredLevel
from slidewise.engine.slides.svs import CODECS, write_svs

TILED = {"tile": (CHUNK, CHUNK), "compression": "zstd"}
SIZE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


@pytest.fixture(scope="module")
def pixels(kidney):
    """Sides that are no multiple of a tile or of a factor."""
    return kidney[600:903, 500:911].copy()


def assert_levels(found, expected):
    assert [level.shape for level in found] == [level.shape for level in expected]
    assert [difference(a, b).max() for a, b in zip(found, expected, strict=True)] == [0] * len(expected)


def opened(*files):
    with open_slide(*files) as slide:
        return slide


@pytest.mark.parametrize("codec", CODECS)
def test_svs_equals_openslide(tmp_path, pixels, codec):
    path = write_svs(tmp_path / "a.svs", pixels, 0.5, codec)
    assert_levels(read_levels(path), openslide_levels(path))


@pytest.mark.parametrize(
    "names", [("Aperio \nlabel 600x700", "Aperio \nmacro 900x300"), ("", "")], ids=["AT2", "GT450"]
)
def test_aperios_stripped_pages_are_never_the_slide(tmp_path, pixels, names):
    aperio = {"description": "Aperio Image Library\n411x303|AppMag = 20|MPP = 0.4990"}
    path = write_pages(
        tmp_path / "a.svs",
        (pixels, {**TILED, **aperio}),
        (reduced(pixels, 2), aperio),
        (reduced(pixels, 4), TILED),
        (np.zeros((700, 600, 3), np.uint8), {"subfiletype": 1, "description": names[0]}),
        (np.zeros((300, 900, 3), np.uint8), {"subfiletype": 9, "description": names[1]}),
    )
    assert_levels(read_levels(path), [pixels, reduced(pixels, 4)])
    slide = opened(path)
    assert (slide.format, slide.scale.mpp, slide.doubts) == ("aperio", (0.499, 0.499), [])


LAYOUTS = {
    "tiles": TILED,
    "uncompressed tiles": {"tile": (64, 96)},
    "strips": {"rowsperstrip": 37, "compression": "zlib"},
    "strips of one row": {"rowsperstrip": 1, "compression": "lzw"},
    "uncompressed strips": {"rowsperstrip": 10},
    "one uncompressed strip": {},
    "predictor": {**TILED, "compression": "lzw", "predictor": True},
    "packbits": {**TILED, "compression": "packbits"},
    "png": {**TILED, "compression": "png"},
    "jpeg 2000": {**TILED, "compression": "jpeg2000"},
}


@pytest.mark.parametrize("planar", [False, True], ids=["interleaved", "planar"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiff_layouts_give_the_source_pixels(tmp_path, pixels, layout, planar):
    page = (np.moveaxis(pixels, -1, 0), {"planarconfig": "separate"}) if planar else (pixels, {})
    assert_levels(read_levels(write_pages(tmp_path / "a.tif", (page[0], page[1] | LAYOUTS[layout]))), [pixels])


@pytest.mark.parametrize(
    "options",
    [{"rowsperstrip": 32}, {"tile": (64, 64), "planarconfig": "separate"}, {"tile": (64, 64), "compression": "webp"}],
    ids=["jpeg strips", "planar jpeg", "webp"],
)
def test_lossy_tiff_layouts_equal_tifffile(tmp_path, pixels, options):
    axis = 0 if "planarconfig" in options else -1
    path = write_pages(tmp_path / "a.tif", (np.moveaxis(pixels, -1, axis), {"compression": "jpeg", **options}))
    assert_levels(read_levels(path), [np.moveaxis(tifffile.imread(path), axis, -1)])


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("bigtiff", [False, True])
@pytest.mark.parametrize("factors", [(2,), (2, 4)])
def test_pyramid_in_subifds(tmp_path, pixels, byteorder, bigtiff, factors):
    lower = [reduced(pixels, factor) for factor in factors]
    pages = [(pixels, {**TILED, **per_cm(0.25), "subifds": len(lower)}), *((level, TILED) for level in lower)]
    path = write_pages(tmp_path / "a.tif", *pages, byteorder=byteorder, bigtiff=bigtiff)
    assert_levels(read_levels(path), [pixels, *lower])
    assert opened(path).scale.mpp == (0.25, 0.25)


def test_a_page_with_the_slides_proportions_is_no_level_unless_marked(tmp_path, pixels):
    path = write_pages(tmp_path / "a.tif", (pixels, TILED), (255 - reduced(pixels, 2), TILED))
    assert_levels(read_levels(path), [pixels])
    assert opened(path).doubts == ["1 smaller image(s) in the file not used"]


@pytest.mark.parametrize("side", [1152, 768], ids=["seems 1.8", "seems 3"])
def test_levels_padded_to_whole_tiles_are_not_given_a_false_factor(tmp_path, kidney, side):
    lower = (reduced(kidney[:side, :side], factor) for factor in (2, 4))
    padded = [np.pad(p, [(0, -len(p) % CHUNK)] * 2 + [(0, 0)]) for p in lower]
    path = write_pages(
        tmp_path / "a.tif", (kidney[:side, :side], TILED), *((p, {**TILED, "subfiletype": 1}) for p in padded)
    )
    assert [level.downsample[0] for level in opened(path).levels] == {1152: [1], 768: [1, 2]}[side]


def test_qptiff_pages(tmp_path, pixels):
    def page(image, kind, **options):
        return image, {"description": f"<QPI><ImageType>{kind}</ImageType></QPI>", **options}

    path = write_pages(
        tmp_path / "a.qptiff",
        page(pixels, "FullResolution", **TILED, **per_cm(0.5)),
        page(reduced(pixels, 8), "Thumbnail"),
        page(reduced(pixels, 2), "ReducedResolution", **TILED, subfiletype=1),
        page(np.zeros((900, 400, 3), np.uint8), "Overview"),
        page(np.zeros((500, 500, 3), np.uint8), "Label"),
    )
    assert_levels(read_levels(path), [pixels, reduced(pixels, 2)])


@pytest.mark.parametrize(("size", "unit"), [(0.25, "µm"), (250, "nm"), (0.00025, "mm")])
def test_ome_units(tmp_path, pixels, size, unit):
    metadata = {"PhysicalSizeX": size, "PhysicalSizeXUnit": unit, "PhysicalSizeY": 2 * size, "PhysicalSizeYUnit": unit}
    assert opened(write_ome(tmp_path / "a.ome.tif", ([pixels], metadata))).scale.mpp == pytest.approx((0.25, 0.5))


@pytest.mark.parametrize(
    ("data", "mpp"),
    [("<MetadataOnly/>", 0.25), ("<TiffData><UUID>{}</UUID></TiffData>", 0.3)],
    ids=["no pages named", "a set of files"],
)
def test_ome_scale_is_that_of_this_files_image(tmp_path, pixels, data, mpp):
    images = "".join(
        f'<Image><Pixels PhysicalSizeX="{size}" PhysicalSizeY="{size}">{data.format(file)}</Pixels></Image>'
        for size, file in ((0.25, "another"), (0.3, "this"))
    )
    description = f'<?xml version="1.0"?><OME UUID="this">{images}</OME>'
    assert opened(write_tiff(tmp_path / "a.ome.tif", pixels, 1.0, description=description)).scale.mpp == (mpp, mpp)


def test_ome_label_and_macro_series_are_passed_over(tmp_path, pixels):
    dark = np.zeros_like(pixels)
    path = write_ome(
        tmp_path / "a.ome.tif",
        ([dark, reduced(dark, 2)], {"Name": "macro image", "PhysicalSizeX": 9, "PhysicalSizeY": 9}),
        ([pixels, reduced(pixels, 4)], {"Name": "label-free kidney", "Description": "x\nLabel 3", **SIZE}),
        ([dark], {"Name": "Label"}),
    )
    assert_levels(read_levels(path), [pixels, reduced(pixels, 4)])
    assert opened(path).scale.mpp == (0.5, 0.5)


def test_a_smaller_ome_scene_is_reported_and_lends_no_level(tmp_path, pixels):
    other = 255 - reduced(pixels, 2)
    path = write_ome(tmp_path / "a.ome.tif", ([pixels], SIZE), ([other, reduced(other, 2)], SIZE))
    assert_levels(read_levels(path), [pixels])
    assert opened(path).doubts


@pytest.mark.parametrize("shapes", [[(64, 64), (64, 64)], [(64, 5000), (64, 4500)]], ids=str)
def test_scenes_are_refused(tmp_path, shapes):
    path = write_ome(tmp_path / "a.ome.tif", *(([np.zeros((*shape, 3), np.uint8)], SIZE) for shape in shapes))
    with pytest.raises(SlideError, match="2 scenes"):
        opened(path)


def test_a_zeiss_brightfield_channel_is_not_fluorescence(tmp_path, pixels):
    channel = {"Fluor": "TL Brightfield", "IlluminationType": "Epifluorescence"}
    assert_levels(read_levels(write_ome(tmp_path / "a.ome.tif", ([pixels], {"Channel": channel}))), [pixels])


def test_philips_levels_lose_their_padding(tmp_path, pixels):
    path = write_philips(tmp_path / "a.tiff", pixels, 0.25, absent=[1, 6])
    levels, slide = read_levels(path), opened(path)
    assert_levels(levels, openslide_levels(path))
    assert (levels[0][:CHUNK, CHUNK : 2 * CHUNK] == 255).all()
    assert (slide.format, slide.scale.mpp) == ("philips", (0.25, 0.25))
    assert [level.downsample for level in slide.levels] == [(1, 1), (2, 2), (4, 4)]
    assert all(isinstance(level, StoredLevel) for level in slide.levels)


@pytest.mark.parametrize("corner", [(0, 0), (300, 420), (1100, 700)])
def test_scn_chunks_join_without_seams_on_a_level_with_a_broken_factor(tmp_path, kidney, corner):
    source = kidney[:1203, :1203]
    path = write_scn(tmp_path / "a.scn", source, (2401, 2401), corner)
    assert opened(path).levels[1].downsample[0] % 1
    assert_levels(read_levels(path), openslide_levels(path))


@pytest.mark.slow
def test_a_level_that_openslide_would_interpolate_gives_way_to_a_finer_one(tmp_path, embedder, kidney):
    source = kidney[:1203, :1203]
    path = write_trestle(tmp_path / "a.tif", source, 2)
    with open_slide(path) as slide:
        assert slide.format == "trestle" and [level.interpolated for level in slide.levels] == [False, True]
        assert difference(assemble(slide.levels[1]), reduced(source, 2)).max() > 0
    _, stored = embed_one(embedder, path)
    assert stored.attrs["level"] == 0 and embeds(stored, squares(source, 512))

    _, stored = embed_one(embedder, write_trestle(tmp_path / "b.tif", source[:1202, :1202], 2))
    halved = reduced(source, 2)
    assert stored.attrs["level"] == 1 and embeds(stored, lambda x, y: squares(halved)(x // 2, y // 2))


def test_mrxs_goes_through_openslide(tmp_path, kidney):
    source = kidney[512:1152, 512:1280].copy()
    path = write_mrxs(tmp_path / "a.mrxs", source, 0.25, absent=[1])
    source[:CHUNK, CHUNK : 2 * CHUNK] = 255
    assert_levels(levels := read_levels(path), openslide_levels(path))
    assert difference(levels[0], source).mean() < 5
    assert (opened(path).format, opened(path).scale.mpp) == ("mirax", (0.25, 0.25))


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_plain_images_equal_pillow(tmp_path, kidney, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(kidney[:700, :600]).save(path, dpi=(50_800, 50_800))
    assert_levels(read_levels(path), [np.array(Image.open(path))])
    assert opened(path).scale.mpp == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.svs", b"", "empty"),
        ("a.isyntax", b"<DataObject>" * 20, "not supported"),
        ("a.vsi", b"II*\0" + bytes(200), "Olympus VSI .* Convert it to OME-TIFF"),
        ("a.czi", b"ZISRAWFILE" + bytes(200), "damaged CZI"),
        ("a.mrxs", b"\xff\xd8 a preview", "needs its folder a/"),
    ],
)
def test_what_is_no_slide_says_why(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SlideError, match=reason):
        opened(tmp_path / name)


def test_a_vendors_tiff_that_openslide_does_not_recognise_is_not_read_as_plain(tmp_path, pixels):
    with pytest.raises(SlideError, match="does not recognise it as SCN"):
        opened(write_tiff(tmp_path / "a.scn", pixels))


@pytest.mark.slow
def test_real_slides_get_their_results(tmp_path, real_data, embedder):
    def run(**options):
        report = embedder.embed(real_data / "slides", tmp_path / "store", **options)
        return report.store, lambda start: next(record for record in report.records if record.id.startswith(start))

    store, record = run()
    assert [record(name).status for name in ("CMU", "OS-1", "OS-2")] == ["done"] * 3
    for name, reason in {"tcga": "scale is unknown", "dicom_jpeg": "too coarse"}.items():
        assert record(name).status == "failed" and reason in record(name).reason
    assert "352.8 µm/px" in store.record("boxes").reason
    assert (record("boxes_dicom").status, record("boxes_dicom").reason) == ("empty", "it is smaller than one tile")
    stored = store.slide("CMU-1-Small-Region")
    assert worst_cosine(record("CMU").source, stored, quick_encoder()) >= MIN_COSINE["cpu"]

    _, record = run(slide_mpp=0.5)
    assert [record(name).status for name in ("tcga", "dicom_jpeg")] == ["done"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["CMU*", "tcga*", "*.ndpi", "boxes.tiff", "dicom_jpeg/*", "boxes_dicom/*"])
def test_real_slides_equal_openslide(real_data, pattern):
    files = sorted((real_data / "slides").glob(pattern))
    with open_slide(*files) as slide, OpenSlide(files[0]) as reference:
        assert [(level.width, level.height) for level in slide.levels] == list(reference.level_dimensions)
        found = assemble(slide.levels[-1])
        expected = reference.read_region((0, 0), len(slide.levels) - 1, found.shape[1::-1]).convert("RGB")
    assert_levels([found], [np.array(expected)])


@pytest.mark.parametrize("name", ["OS-1-detail", "OS-2-ndpi"])
def test_real_ome_tiffs_equal_tifffile(real_data, name):
    path = real_data / "slides" / f"{name}.ome.tif"
    assert_levels(read_levels(path), [tifffile.imread(path)])
    assert opened(path).scale.mpp == pytest.approx((0.227, 0.227), abs=0.001)
