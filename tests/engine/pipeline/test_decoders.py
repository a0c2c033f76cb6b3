"""cuCIM and nvImageCodec, for real: in their CPU modes, and on a GPU where there is one."""

from functools import cache

import numpy as np
import pytest
import simplejpeg
import tifffile
import torch
from conftest import DEVICES, QUICK_ENCODER, needs
from openslide import OpenSlide
from PIL import Image

from slidewise.engine.core.errors import SlideError
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.pipeline.choose import MAX_ERROR, DecoderChooser
from slidewise.engine.pipeline.cpu import CpuRunner
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, CpuDecoder, LibraryDecoder
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.tissue.grid import Grid

CPU = torch.device("cpu")
MODULES = {"cucim": "cucim", "nvimgcodec": "nvidia.nvimgcodec"}


@pytest.fixture(params=MODULES)
def library(request):
    needs(MODULES[request.param])
    return request.param


@pytest.fixture(scope="module")
def slides(kidney, tmp_path_factory):
    folder = tmp_path_factory.mktemp("codecs")
    return {
        codec: write_svs(folder / f"{codec}.svs", kidney[:1000, :1100], 0.5, codec, downsamples=(1, 2))
        for codec in ("jpeg-rgb", "jpeg-ycbcr", "jpeg2000", "deflate")
    }


@cache
def quick_runner():
    return CpuRunner([load_encoder(QUICK_ENCODER)], 2)


def choose(name, slide, number=0, runner=None):
    level = slide.levels[number]
    corners = np.array([(x, y) for y in range(0, level.height - 99, 100) for x in range(0, level.width - 99, 100)])
    chooser = DecoderChooser(name, runner or quick_runner())
    return chooser.choose(slide, Grid(number, level.downsample, 100, 100, corners), CpuDecoder(level.read))


def worst_error(decoder, path, level, number):
    """From OpenSlide, over every chunk, those at the edges too."""
    reference, errors = OpenSlide(path), []
    for index, pixels in enumerate(decoder.decode(range(level.chunks))):
        x, y = level.origin(index)
        size = (min(level.chunk_width, level.width - x), min(level.chunk_height, level.height - y))
        factor = round(level.downsample[0])
        expected = np.asarray(reference.read_region((x * factor, y * factor), number, size), int)[..., :3]
        errors.append(np.abs(torch.as_tensor(pixels).cpu().numpy()[: size[1], : size[0]] - expected).max())
    return max(errors)


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("codec", ["jpeg-rgb", "jpeg-ycbcr", "jpeg2000"])
def test_cpu_modes_give_openslides_pixels(library, slides, codec, number):
    with open_slide(slides[codec]) as slide:
        decoder = choose(library, slide, number)
        assert decoder.name == library
        assert all(pixels is not None for pixels in decoder.decode_whole([0, 1]))  # by the library, not its fall-back
        rounding = int((library, codec) == ("cucim", "jpeg2000"))  # it has its own build of OpenJPEG
        assert worst_error(decoder, slides[codec], slide.levels[number], number) <= rounding


def test_cpu_modes_read_aperios_unmarked_rgb_jpeg(library, real_data):
    path = real_data / "slides/CMU-1-Small-Region.svs"
    with open_slide(path) as slide:
        assert worst_error(choose(library, slide), path, slide.levels[0], 0) == 0


def test_a_level_whose_factor_is_not_whole_is_read_on_its_own_pixels(library, real_data):
    with open_slide(real_data / "slides/tcga-cr-7395-01a-01-ts1.svs") as slide:
        level = slide.levels[1]
        decoder = LIBRARY_DECODERS[library](slide.path, level, 1, CPU, CpuDecoder(level.read))
        chunks = [level.columns * 3 + 3, level.columns * 5 + 7]
        assert np.array_equal(decoder.decode_whole(chunks), [level.read(index) for index in chunks])


@pytest.mark.gpu
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("codec", ["jpeg-rgb", "jpeg-ycbcr", "jpeg2000"])
def test_the_decoder_that_auto_takes_on_a_gpu_gives_openslides_pixels(slides, codec, number):
    from slidewise.engine.pipeline.cuda import CudaRunner

    runner = CudaRunner([load_encoder(QUICK_ENCODER)], 2, torch.device("cuda:0"), compile=False)
    with open_slide(slides[codec]) as slide:
        decoder = choose("auto", slide, number, runner)
        assert worst_error(decoder, slides[codec], slide.levels[number], number) <= MAX_ERROR


@pytest.mark.parametrize("device", DEVICES)
def test_a_zeroed_tile_is_reported_though_the_library_would_decode_it(library, slides, tmp_path, device):
    data, page = bytearray(slides["jpeg-ycbcr"].read_bytes()), tifffile.TiffFile(slides["jpeg-ycbcr"]).pages[0]
    middle = page.dataoffsets[7] + page.databytecounts[7] // 2
    data[middle : middle + 512] = bytes(512)
    (path := tmp_path / "damaged.svs").write_bytes(data)
    with open_slide(path) as slide:
        level = slide.levels[0]
        decoder = LIBRARY_DECODERS[library](path, level, 0, torch.device(device), CpuDecoder(level.read))
        assert [pixels is None for pixels in decoder.decode([6, 7, 8])] == [False, True, False]


def test_a_named_decoder_that_gets_the_colours_wrong_is_refused(kidney, tmp_path):
    needs("nvidia.nvimgcodec")
    ycbcr = np.asarray(Image.fromarray(kidney[:720, :720]).convert("YCbCr"))
    options = {"tile": (240, 240), "photometric": "rgb", "compressionargs": {"codecformat": "j2k", "mct": False}}
    tifffile.imwrite(path := tmp_path / "a.svs", ycbcr, compression=33003, description="Aperio |MPP = 0.5", **options)
    with open_slide(path) as slide, pytest.raises(SlideError, match="--decoder nvimgcodec cannot be used: its pixels"):
        choose("nvimgcodec", slide)


def test_a_named_decoder_is_refused_for_tiles_that_it_does_not_take(library, slides):
    with open_slide(slides["deflate"]) as slide, pytest.raises(SlideError, match="not stored as JPEG"):
        choose(library, slide)


class Blocky(LibraryDecoder):
    """Upsamples chroma without interpolation."""

    name = "blocky"

    def decode_whole(self, chunks):
        return [simplejpeg.decode_jpeg(self.level.stream(index), fastupsample=True) for index in chunks]


class Dithered(LibraryDecoder):
    """Is one grey level off on every other line, which passes as rounding until the features are compared."""

    name = "dithered"

    def decode_whole(self, chunks):
        lines = np.arange(self.level.chunk_height, dtype=np.uint8)[:, None, None] % 2
        return [self.level.read(index).clip(max=254) + lines for index in chunks]


@pytest.mark.parametrize(("decoder", "problem"), [(Blocky, "its pixels are off"), (Dithered, "its features keep")])
def test_a_decoder_that_is_slightly_wrong_fails_the_trial(slides, monkeypatch, decoder, problem):
    monkeypatch.setitem(LIBRARY_DECODERS, decoder.name, decoder)
    with open_slide(slides["jpeg-ycbcr"]) as slide, pytest.raises(SlideError, match=problem):
        choose(decoder.name, slide, runner=CpuRunner([load_encoder("resnet18")], 2))
