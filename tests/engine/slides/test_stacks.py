"""Images with channels or focal planes on separate pages or arrays: in TIFF, CZI and OME-Zarr."""

import json
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import tifffile
from conftest import needs
from PIL import Image
from slide_files import CHUNK, difference, read_levels, reduced, set_tag, write_pages

from slidewise.engine import open_slide
from slidewise.engine.core.errors import BrokenChunkError, SlideError
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.copies import full_digest
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.slides import czi as czi_reader
from slidewise.engine.slides.colours import looks_brightfield, sample_level

TILED = {"tile": (CHUNK, CHUNK), "compression": "zstd"}
MIDDLE = ["it is a z-stack of 3 focal planes, and only plane 2 was read"]


@pytest.fixture(scope="module")
def pixels(kidney):
    return kidney[600:904, 300:712].copy()


def as_stack(*planes):
    """(H, W, 3) each -> (Z, C, H, W)."""
    return np.ascontiguousarray(np.stack(planes).transpose(0, 3, 1, 2))


def halved(stack):
    return np.array(
        [
            [
                np.asarray(Image.fromarray(channel).reduce(2)) if stack.itemsize == 1 else channel[::2, ::2]
                for channel in plane
            ]
            for plane in stack
        ]
    )


def ome_tiff(folder, stack, names=None, axes="ZCYX"):
    metadata = {
        "axes": axes,
        "PhysicalSizeX": 0.5,
        "PhysicalSizeY": 0.5,
        **({"Channel": {"Name": names}} if names else {}),
    }
    order = ["ZCYX".index(axis) for axis in axes]
    with tifffile.TiffWriter(folder / "a.ome.tif", ome=True) as writer:
        writer.write(stack.transpose(order), photometric="minisblack", subifds=1, metadata=metadata, **TILED)
        writer.write(halved(stack).transpose(order), photometric="minisblack", subfiletype=1, **TILED)
    return folder / "a.ome.tif"


def ome_tiff_by_channel(folder, stack, names=None):
    return ome_tiff(folder, stack, names, "CZYX")


def ome_zarr(folder, stack, names=None, version=3, unit="micrometer", name="a.ome.zarr", omero=None):
    group = needs("zarr").open_group(folder / name, mode="w", zarr_format=version)
    datasets = []
    for number, level in enumerate((stack, halved(stack))):
        group.create_array(str(number), data=level[None], chunks=(1, 1, 1, CHUNK, CHUNK), fill_value=0)
        scale = [1, 1, 1, 0.5 * 2**number, 0.5 * 2**number]
        datasets.append({"path": str(number), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    axes = [{"name": axis, **({"unit": unit} if unit and axis in "xy" else {})} for axis in "tzcyx"]
    attributes = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    attributes["omero"] = omero or {"channels": [{"label": label} for label in names or ()]}
    group.attrs.update({"ome": attributes} if version == 3 else attributes)
    return folder / name


def ome_zarr_2(folder, stack, names=None):
    return ome_zarr(folder, stack, names, version=2)


def czi(folder, stack, names=None):
    with needs("pylibCZIrw.czi").create_czi(str(folder / "a.czi")) as file:
        for z, channel in np.ndindex(stack.shape[:2]):
            file.write(stack[z, channel][..., None].copy(), location=(-70, 30), plane={"Z": z, "C": channel})
        file.write_metadata(channel_names=dict(enumerate(names or ())), scale_x=5e-7, scale_y=5e-7)
    return folder / "a.czi"


every_format = pytest.mark.parametrize("write", [ome_tiff, ome_tiff_by_channel, ome_zarr, ome_zarr_2, czi])


@every_format
def test_three_channels_of_a_z_stack_give_the_middle_plane(tmp_path, pixels, write):
    path = write(tmp_path, as_stack(pixels[::-1], pixels, pixels[:, ::-1]))
    expected = [pixels] if write is czi else [pixels, reduced(pixels, 2)]
    assert all(np.array_equal(*pair) for pair in zip(read_levels(path), expected, strict=True))
    with open_slide(path) as slide:
        assert (slide.mpp, slide.doubts, slide.doubts[0].code) == ((0.5, 0.5), MIDDLE, "focal-planes")


@every_format
def test_channels_that_name_their_colours_are_put_in_order(tmp_path, pixels, write):
    path = write(tmp_path, as_stack(pixels[..., [2, 0, 1]]), ["Blue", "Red", "Green"])
    assert np.array_equal(read_levels(path)[0], pixels) and not open_slide(path).doubts


@every_format
@pytest.mark.parametrize("case", ["dark", "dark and named by colour", "named by dye", "two channels", "16 bits"])
def test_fluorescence_is_refused(tmp_path, pixels, write, case):
    stack, names = {
        "dark": (as_stack(255 - pixels), None),
        "dark and named by colour": (as_stack(255 - pixels), ["Red", "Green", "Blue"]),
        "named by dye": (as_stack(pixels), ["DAPI", "FITC", "Cy5"]),
        "two channels": (as_stack(pixels[..., :2]), None),
        "16 bits": (as_stack(pixels), None),
    }[case]
    if case == "16 bits":
        stack = stack.astype(np.uint16)
    with pytest.raises(SlideError, match="not brightfield RGB"):
        open_slide(write(tmp_path, stack, names))


@every_format
def test_channels_that_say_brightfield_need_no_glass(tmp_path, pixels, write):
    path = write(tmp_path, as_stack(pixels // 2), [f"Brightfield {n}" for n in range(3)])
    assert np.array_equal(read_levels(path)[0], pixels // 2)


def test_real_slides_are_told_from_real_fluorescence(real_data):
    for path in sorted(real_data.glob("slides/[Ctio]*.*")):
        with open_slide(path) as slide:
            assert looks_brightfield(sample_level(slide.levels[0])) == ("DAPI" not in path.name), path


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"axes": "ZYXS"}, **TILED},
        {"imagej": True, "metadata": {"axes": "ZYXS"}},
        {"volumetric": True, "metadata": None, "tile": (1, CHUNK, CHUNK), "compression": "zstd"},
    ],
    ids=["OME", "ImageJ", "ImageDepth"],
)
def test_a_z_stack_of_colour_pages(tmp_path, pixels, options):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([pixels // 2, pixels, pixels // 3]), photometric="rgb", **options)
    assert np.array_equal(read_levels(tmp_path / "a.tif")[0], pixels)
    assert open_slide(tmp_path / "a.tif").doubts == MIDDLE


def test_an_aperio_z_stack_has_one_plane_on_every_level(tmp_path, pixels):
    options = {**TILED, "description": "Aperio Leica Biosystems GT450 |MPP = 0.5"}
    pages = [(reduced(plane, factor), options) for factor in (1, 4) for plane in (pixels // 2, pixels, pixels // 3)]
    path = write_pages(tmp_path / "a.svs", pages[0], (reduced(pixels, 8), {}), *pages[1:])
    assert all(np.array_equal(*pair) for pair in zip(read_levels(path), [pixels, reduced(pixels, 4)], strict=True))
    assert open_slide(path).doubts == MIDDLE


def test_an_ndpi_with_a_second_focal_plane_says_so(tmp_path, real_data):
    (original,) = real_data.glob("slides/*.ndpi")
    path = shutil.copyfile(original, tmp_path / "a.ndpi")
    assert not open_slide(path).doubts
    assert "z-stack of 2 focal planes" in open_slide(set_tag(path, 65424, 1200, page=1)).doubts[0]


def test_time_points_are_refused(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.stack([pixels] * 3), photometric="rgb", metadata={"axes": "TYXS"})
    with pytest.raises(SlideError, match="3 scenes or time points"):
        open_slide(tmp_path / "a.ome.tif")


def test_czi_scenes_lie_on_one_white_canvas(tmp_path, pixels):
    with needs("pylibCZIrw.czi").create_czi(str(tmp_path / "a.czi"), compression_options="zstd1:") as file:
        for scene, corner in enumerate([(-500, 40), (2000, 140)]):
            file.write(pixels[..., ::-1].copy(), location=corner, scene=scene)
    expected = np.full((404, 2912, 3), 255, np.uint8)
    expected[:304, :412] = expected[100:, 2500:] = pixels
    assert np.array_equal(read_levels(tmp_path / "a.czi")[0], expected)
    with open_slide(tmp_path / "a.czi") as slide:
        assert [slide.levels[0].is_absent(index) for index in range(3)] == [False, True, False]


@pytest.mark.parametrize("step", [2, 3])
def test_czi_pyramid_layers_serve_pictures_but_not_tiles(tmp_path, kidney, monkeypatch, step):
    """pylibCZIrw cannot write a pyramid, so the file is only said to have one, and the library reduces level 0."""
    factors = czi_reader.layer_factors(Counter([1, step, step**2, step**2 + 1]))
    assert factors == [1, step, step**2]
    monkeypatch.setattr(czi_reader, "layer_factors", lambda _: factors)
    wide = np.tile(kidney[500:806, 300:1200], (1, 4, 1))
    with needs("pylibCZIrw.czi").create_czi(str(tmp_path / "a.czi")) as file:
        file.write(wide[..., ::-1].copy(), location=(-500, 40))
    level = read_levels(tmp_path / "a.czi")[1]
    assert difference(reduced(level, 6), reduced(wide, 6 * step)).mean() < 3
    with open_slide(tmp_path / "a.czi") as slide:
        assert slide.exact_level(2) == 0


def test_czi_scenes_that_hide_one_another_are_refused(tmp_path, pixels):
    with needs("pylibCZIrw.czi").create_czi(str(tmp_path / "a.czi")) as file:
        for scene in range(2):
            file.write(pixels, scene=scene)
    with pytest.raises(SlideError, match="2 scenes that lie on one another"):
        open_slide(tmp_path / "a.czi")


def test_zarr_chunks_without_a_file_are_white_and_damaged_ones_are_noticed(tmp_path, pixels):
    scanned = pixels.copy()
    scanned[:CHUNK, :CHUNK] = 0
    path = ome_zarr(tmp_path, as_stack(scanned))
    scanned[:CHUNK, :CHUNK] = 255
    assert np.array_equal(read_levels(path)[0], scanned)
    (path / "0/c/0/0/1/1/1").write_bytes(b"damage")
    with open_slide(path) as slide, pytest.raises(BrokenChunkError):
        slide.read_region(CHUNK, CHUNK, 1, 1)


@pytest.mark.parametrize(("version", "lost"), [(3, "0/c/0/0/1/1/1"), (3, "0/c/0/0/*/1/1"), (2, "0/0.0.*.1.1")])
def test_a_lost_zarr_chunk_or_one_channel_of_it_is_damage(tmp_path, pixels, version, lost):
    path = ome_zarr(tmp_path, as_stack(pixels), version=version)
    for file in list(path.glob(lost)):
        file.unlink()
    with open_slide(path) as slide:
        assert np.array_equal(slide.read_region(0, 0, CHUNK, CHUNK), pixels[:CHUNK, :CHUNK])
        with pytest.raises(BrokenChunkError, match="file is missing"):
            slide.read_region(CHUNK, CHUNK, 1, 1)


def test_a_lost_zarr_shard_is_damage(tmp_path, pixels):
    path = ome_zarr(tmp_path, as_stack(pixels))
    layout = {"chunks": (1, 1, 1, CHUNK // 2, CHUNK // 2), "shards": (1, 1, 3, CHUNK, CHUNK)}
    needs("zarr").open_group(path).create_array("0", data=as_stack(pixels)[None], overwrite=True, **layout)
    assert np.array_equal(read_levels(path)[0], pixels)
    (path / "0/c/0/0/0/1/1").unlink()
    with open_slide(path) as slide, pytest.raises(BrokenChunkError, match="file is missing"):
        slide.read_region(CHUNK, CHUNK, 1, 1)


def test_a_zarr_may_leave_out_glass_that_its_coarser_level_shows(tmp_path, pixels):
    scanned = pixels.copy()
    scanned[CHUNK : 2 * CHUNK, CHUNK : 2 * CHUNK] = (232, 228, 236)
    path = ome_zarr(tmp_path, as_stack(scanned))
    for channel in range(3):
        (path / f"0/c/0/0/{channel}/1/1").unlink()
    scanned[CHUNK : 2 * CHUNK, CHUNK : 2 * CHUNK] = 255
    assert np.array_equal(read_levels(path)[0], scanned)


def test_zarr_has_the_plane_that_it_names_and_no_scale_without_a_unit(tmp_path, pixels):
    path = ome_zarr(tmp_path, as_stack(pixels, pixels[::-1]), unit=None, omero={"rdefs": {"defaultZ": 0}})
    assert np.array_equal(read_levels(path)[0], pixels)
    assert open_slide(path).scale.mpp is None and "only plane 1 was read" in open_slide(path).doubts[0]


def test_zarr_as_bioformats2raw_lays_it_out(tmp_path, pixels):
    root = tmp_path / "a.zarr"
    needs("zarr").open_group(root, mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    ome_zarr(root, as_stack(np.zeros((500, 500, 3), np.uint8)), version=2, name="0")
    ome_zarr(root, as_stack(pixels), version=2, name="1")
    (root / "OME").mkdir()
    (root / "OME/METADATA.ome.xml").write_text('<OME><Image Name="label image"/><Image Name="20x"/></OME>')
    assert np.array_equal(read_levels(root)[0], pixels) and not open_slide(root).doubts


def test_a_zarr_folder_is_one_slide_that_is_known_by_its_content(tmp_path, pixels):
    path = ome_zarr(tmp_path / "in", as_stack(pixels))
    copy = shutil.copytree(path, tmp_path / "in/no suffix")
    (copy / "0/.DS_Store").write_bytes(b"a file browser's")
    one, other = collect(tmp_path / "in").sources
    assert (one.id, other.id) == ("a", "no suffix") and collect(path).sources == [one]
    assert fingerprint(one) == fingerprint(other) and full_digest(one) == full_digest(other) is not None

    seen = {fingerprint(one)}
    chunk = copy / "0/c/0/0/1/1/1"
    for change in (
        lambda: chunk.write_bytes(chunk.read_bytes()[::-1]),
        lambda: chunk.rename(chunk.with_name("9")),
        lambda: (copy / "zarr.json").write_text((path / "zarr.json").read_text().replace("0.5", "0.2")),
        lambda: (copy / "1/c/0/0/0/0/0").unlink(),
    ):
        change()
        seen.add(fingerprint(other))
    assert len(seen) == 5


def test_zarr_that_is_no_slide_says_why(tmp_path, pixels):
    path = ome_zarr_2(tmp_path, as_stack(pixels))
    array = json.loads((path / "0/.zarray").read_text())
    (path / "0/.zarray").write_text(json.dumps(array | {"compressor": {"id": "pickle"}}))
    with pytest.raises(SlideError, match="pickle"):
        open_slide(path)
    for file, reason in {"0/.zarray": "incomplete", ".zattrs": "no `multiscales`", ".zgroup": "no Zarr group"}.items():
        (path / file).unlink()
        with pytest.raises(SlideError, match=reason):
            open_slide(path)


@pytest.mark.parametrize(("write", "package", "extra"), [(czi, "pylibCZIrw", "czi"), (ome_zarr, "zarr", "zarr")])
def test_a_missing_extra_is_named(tmp_path, pixels, monkeypatch, write, package, extra):
    path = write(tmp_path, as_stack(pixels))
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SlideError, match=f"{package} is not installed. It comes with the `{extra}` extra"):
        open_slide(path)
