"""DICOM series in every codec and layout, and with attributes missing."""

import shutil

import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate
from slide_files import CHUNK, DICOM_CODECS, chunks_of, difference, openslide_levels, read_levels, reduced, write_dicom

from slidewise.engine import open_slide
from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.stored import StoredLevel

AS_OPENSLIDE = ("jpeg-rgb", "jpeg-ybr", "jpeg2000-rgb", "jpeg2000-rct", "jpeg2000-ict", "raw")
LOSSLESS = ("jpeg2000-rgb", "jpeg2000-rct", "jpeg2000-ybr-transformed", "htj2k", "jpeg-ls", "raw")


@pytest.fixture(scope="module")
def pixels(kidney):
    return kidney[600:903, 500:911].copy()


def edit(path, to=None, **changes):
    """A value of None removes the attribute."""
    image = pydicom.dcmread(path)
    for name, value in changes.items():
        if value is None:
            delattr(image, name)
        else:
            setattr(image, name, value)
    image.save_as(to or path)
    return to or path


def frames_of(pixels, codec):
    return [DICOM_CODECS[codec][2](chunk) for chunk in chunks_of(pixels)]


@pytest.mark.parametrize("codec", DICOM_CODECS)
def test_every_codec_gives_the_true_colours(tmp_path, pixels, codec):
    files = write_dicom(tmp_path / "a", pixels, codec, 0.25, factors=(1, 2))
    levels = read_levels(*files)
    for found, expected in zip(levels, (pixels, reduced(pixels, 2)), strict=True):
        assert difference(found, expected).mean() <= (0 if codec in LOSSLESS else 5)
    assert difference(levels[0], pixels).mean() < 4
    if codec in AS_OPENSLIDE:
        assert all(map(np.array_equal, levels, openslide_levels(files[0])))
    with open_slide(*files) as slide:
        assert (slide.format, slide.scale.mpp, slide.doubts) == ("dicom", (0.25, 0.25), [])
        assert all(isinstance(level, StoredLevel) != codec.startswith("jpeg-ls") for level in slide.levels)


@pytest.mark.parametrize("codec", ["jpeg2000-rgb", "jpeg-ls"])
def test_sparse_frames_go_to_their_places(tmp_path, pixels, codec):
    files = write_dicom(tmp_path / "a", pixels, codec, factors=(1,), places=[9, 0, 6, 3])
    scanned = np.isin(np.arange(12), [9, 0, 6, 3]).reshape(3, 4).repeat(CHUNK, 0).repeat(CHUNK, 1)[:303, :411, None]
    assert np.array_equal(read_levels(*files)[0], np.where(scanned, pixels, 255))


def test_a_series_opens_by_its_folder_or_any_file_and_a_copy_does_no_harm(tmp_path, pixels):
    files = write_dicom(tmp_path / "a", pixels, "raw")
    shutil.copy(files[0], tmp_path / "a" / "copy.dcm")
    for path in (tmp_path / "a", files[1]):
        assert all(map(np.array_equal, read_levels(path), [pixels, reduced(pixels, 4)]))


@pytest.mark.parametrize("codec", ["jpeg2000-rgb", "jpeg2000-ybr", "jpeg-jfif-tagged-rgb"])
def test_a_z_stack_is_read_at_its_middle_plane_and_says_so(tmp_path, pixels, codec):
    frames = [frame for plane in (pixels[::-1], pixels, pixels[:, ::-1]) for frame in frames_of(plane, codec)]
    stack = {"TotalPixelMatrixFocalPlanes": 3, "NumberOfFrames": len(frames), "PixelData": encapsulate(frames)}
    (path,) = write_dicom(tmp_path / "a", pixels, codec, factors=(1,), **stack)
    shared = pydicom.dcmread(path).SharedFunctionalGroupsSequence
    shared[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 0.001
    with open_slide(edit(path, SharedFunctionalGroupsSequence=shared)) as slide:
        assert difference(np.array(slide.read_region(0, 0, 411, 303)), pixels).mean() < 4
        assert slide.doubts == ["it is a z-stack of 3 focal planes, and only plane 2 was read"]


def test_a_level_split_over_two_files_needs_both(tmp_path, pixels):
    (whole,) = write_dicom(tmp_path / "a", pixels, "jpeg2000-rgb", factors=(1,))
    frames = frames_of(pixels, "jpeg2000-rgb")
    shared = {"ConcatenationUID": "2.25.7", "SOPInstanceUIDOfConcatenationSource": "2.25.8", "NumberOfFrames": 6}
    parts = []
    for part in (1, 0):
        own = {"SOPInstanceUID": f"2.25.9.{part}", "InConcatenationNumber": part + 1}
        own |= {"ConcatenationFrameOffsetNumber": 6 * part, "PixelData": encapsulate(frames[6 * part :][:6])}
        parts.append(edit(whole, tmp_path / f"{part}.dcm", **shared, **own))
    assert np.array_equal(read_levels(*parts)[0], pixels)
    parts[0].unlink()
    with pytest.raises(SlideError, match="incomplete"):
        open_slide(parts[1])


def test_a_padded_level_takes_its_factor_from_its_spacing_and_another_area_is_no_level(tmp_path, pixels):
    files = write_dicom(tmp_path / "a", pixels, "raw", factors=(1, 2, 4))
    edit(files[1], TotalPixelMatrixColumns=256, TotalPixelMatrixRows=256)
    edit(files[2], TotalPixelMatrixColumns=40)
    with open_slide(*files) as slide:
        assert [level.downsample for level in slide.levels] == [(1, 1), (2, 2)]
        assert slide.doubts == ["4.dcm shows another area, and was not used"]


@pytest.mark.parametrize(
    "name", ["ImageType", "Rows", "TotalPixelMatrixRows", "SamplesPerPixel", "PhotometricInterpretation"]
)
def test_a_missing_attribute_is_named(tmp_path, pixels, name):
    (path,) = write_dicom(tmp_path / "a", pixels, factors=(1,))
    with pytest.raises(SlideError, match=rf"^1\.dcm (has no|lacks the DICOM attribute\(s\)) {name}"):
        open_slide(edit(path, **{name: None}))


def test_what_wsidicom_cannot_decode_says_so(tmp_path, pixels):
    files = write_dicom(tmp_path / "a", pixels, "jpeg-ls", factors=(1,), PhotometricInterpretation="YBR_FULL")
    with pytest.raises(SlideError, match="compression or its attributes are not supported"):
        open_slide(*files)


def test_two_images_of_one_size_are_refused(tmp_path, pixels):
    (path,) = write_dicom(tmp_path / "a", pixels, factors=(1,))
    with pytest.raises(SlideError, match="2 images of one size"):
        open_slide(path, edit(path, tmp_path / "b.dcm", SOPInstanceUID="2.25.99"))


def test_frames_in_fragments_are_never_misread(tmp_path, pixels):
    split = encapsulate(frames_of(pixels, "jpeg2000-rgb"), fragments_per_frame=2)
    files = write_dicom(tmp_path / "a", pixels, "jpeg2000-rgb", factors=(1,), PixelData=split)
    assert np.array_equal(read_levels(*files)[0], pixels)


def test_a_label_alone_is_no_slide(tmp_path, pixels):
    (path,) = write_dicom(tmp_path / "a", pixels, factors=(1,), ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    with pytest.raises(SlideError, match="only a label"):
        open_slide(path)
