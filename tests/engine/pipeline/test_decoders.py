"""cuCIM and nvImageCodec, for real: in their CPU modes, and on a GPU where there is one."""

import threading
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
from slidewise.engine.pipeline import decoders
from slidewise.engine.pipeline.choose import MAX_ERROR, DecoderChooser
from slidewise.engine.pipeline.cpu import CpuRunner
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, CpuDecoder, LibraryDecoder, Stack, libraries_to_try
from slidewise.engine.pipeline.tile_streams import sound_streams
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.stored import Extents
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.tissue.grid import Grid
from slidewise.kernels import jpeg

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
    return chooser.choose(slide, Grid(number, level.downsample, 100, 100, corners), CpuDecoder(level.read), [])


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


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("codec", ["jpeg-rgb", "jpeg-ycbcr", "jpeg2000"])
def test_cpu_modes_give_openslides_pixels(library, slides, codec, number):
    with open_slide(slides[codec]) as slide:
        decoder = choose(library, slide, number)
        assert decoder.name == library
        assert decoder.decode_alone([0, 1])[0].indices == [0, 1]  # by the library, not its fall-back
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
        assert np.array_equal(decoder.decode_alone(chunks)[0].pixels, [level.read(index) for index in chunks])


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
@pytest.mark.parametrize(
    ("codec", "damage"), [("jpeg-ycbcr", bytes(512)), ("jpeg-rgb", b"\x55" * 60), ("jpeg2000", bytes(512))]
)
def test_damage_inside_a_tile_is_reported_though_the_library_would_decode_it(
    library, slides, tmp_path, device, codec, damage
):
    if (library, codec) == ("cucim", "jpeg2000") and device != "cpu":
        pytest.skip("on a GPU, cuCIM decodes only JPEG")
    data = bytearray(slides[codec].read_bytes())
    page = tifffile.TiffFile(slides[codec]).pages[0]
    middle = page.dataoffsets[7] + page.databytecounts[7] // 2
    data[middle : middle + len(damage)] = damage
    path = tmp_path / "damaged.svs"
    path.write_bytes(data)
    with open_slide(path) as slide:
        level = slide.levels[0]
        cpu = CpuDecoder(level.read, jpeg_level=level if level.codec == "jpeg" else None)
        for decoder in (LIBRARY_DECODERS[library](path, level, 0, torch.device(device), cpu), cpu):
            assert [pixels is None for pixels in decoder.decode([6, 7, 8])] == [False, True, False]
            (stack,) = decoder.decode_stacks([6, 7, 8], torch.device(device))
            assert stack.indices == [6, 8]
            assert np.abs(stack.pixels[1].cpu().int().numpy() - level.read(8)).max() <= MAX_ERROR
        assert list(cpu.broken) == [7]


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "dicom_jpeg", "OS-2-ndpi.ome.tif"])
def test_a_group_decoded_in_place_is_the_same_as_its_chunks_one_by_one(real_data, name):
    needs("nvidia.nvimgcodec")
    path = real_data / "slides" / name
    with open_slide(*sorted(path.glob("*.dcm")) or [path]) as slide:
        level = slide.levels[0]
        assert level.codec == "jpeg"
        chunks = list(range(min(level.chunks, 43)))
        cpu = CpuDecoder(level.read, jpeg_level=level)
        for decoder in (cpu, decoders.NvImageCodecDecoder(slide.path, level, 0, CPU, cpu)):
            (stack,) = decoder.decode_stacks(chunks, CPU)
            assert stack.indices == chunks
            assert np.array_equal(stack.pixels, [level.read(index) for index in chunks])


def test_pieces_read_in_runs_are_those_read_one_by_one(tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "pieces"
    path.write_bytes(rng.bytes(300_000))
    with path.open("rb") as file:
        lengths = rng.choice([0, 1, 900, 30_000], 40).astype(np.uint64)
        extents = Extents(file.fileno(), rng.integers(270_000, size=40, dtype=np.uint64), lengths)
        for count in (0, 1, 2, 5, 5, 5, 60):  # they overlap, repeat, lie far apart and come in any order
            indices = rng.integers(40, size=count).tolist()
            data, spans = extents.read_many(indices)
            assert [data[start:stop].tobytes() for start, stop in spans] == [extents[index] for index in indices]
        path.write_bytes(b"short")
        with pytest.raises(SlideError, match="truncated while"):
            extents.read_many(range(40))


def test_our_rgb_tiles_are_stored_as_aperios_are(slides, real_data):
    def form(path):
        with open_slide(path) as slide:
            level = slide.levels[0]
            tile = level.extents[0]
            return [marker for marker, _, _ in jpeg.segments(tile)], jpeg.frame(tile)[9:], level.kind

    assert form(slides["jpeg-rgb"]) == form(real_data / "slides/CMU-1-Small-Region.svs")


def test_ycbcr_jpeg2000_tells_nvimgcodec_its_colour_space(kidney, tmp_path):
    nv = needs("nvidia.nvimgcodec")
    ycbcr = np.asarray(Image.fromarray(kidney[:720, :720]).convert("YCbCr"))
    options = {"tile": (240, 240), "photometric": "rgb", "compressionargs": {"codecformat": "j2k", "mct": False}}
    path = tmp_path / "a.svs"
    tifffile.imwrite(path, ycbcr, compression=33003, description="Aperio |MPP = 0.5", **options)
    with open_slide(path) as slide:
        assert nv.CodeStream(sound_streams(slide.levels[0], [4]).images()[0]).color_spec == nv.ColorSpec.SYCC
        # Its CPU mode converts with the coefficients of analogue television.
        with pytest.raises(SlideError, match="--decoder nvimgcodec cannot be used: its pixels"):
            choose("nvimgcodec", slide)


def test_auto_never_tries_cucim():
    needs("cucim")
    assert "cucim" not in libraries_to_try("auto", torch.device("cuda:0"))


def test_a_hang_in_cucim_fails_its_slide_and_no_other(slides, monkeypatch):
    needs("cucim")
    ended = threading.Event()
    with open_slide(slides["jpeg-rgb"]) as slide:
        with monkeypatch.context() as patch, pytest.raises(SlideError, match="cuCIM hung"):
            patch.setattr(decoders, "CUCIM_TIMEOUT_S", 0.01)
            patch.setattr(decoders.CuCimDecoder, "_read_regions", lambda *_: ended.wait())
            choose("cucim", slide)
        ended.set()
        assert choose("cucim", slide).name == "cucim"


def test_a_named_decoder_is_refused_for_tiles_that_it_does_not_take(library, slides):
    with open_slide(slides["deflate"]) as slide, pytest.raises(SlideError, match="not stored as JPEG"):
        choose(library, slide)


class Blocky(LibraryDecoder):
    """Upsamples chroma without interpolation."""

    name = "blocky"

    def decode_streams(self, streams):
        pixels = [simplejpeg.decode_jpeg(stream, fastupsample=True) for stream in streams.images()]
        return Stack(streams.indices, torch.from_numpy(np.stack(pixels)))


class Dithered(LibraryDecoder):
    """Is one grey level off on every other line, which passes as rounding until the features are compared."""

    name = "dithered"

    def decode_streams(self, streams):
        lines = np.arange(self.level.chunk_height, dtype=np.uint8)[:, None, None] % 2
        pixels = [self.level.read(index).clip(max=254) + lines for index in streams.indices]
        return Stack(streams.indices, torch.from_numpy(np.stack(pixels)))


@pytest.mark.parametrize(("decoder", "problem"), [(Blocky, "its pixels are off"), (Dithered, "its features keep")])
def test_a_decoder_that_is_slightly_wrong_fails_the_trial(slides, monkeypatch, decoder, problem):
    monkeypatch.setitem(LIBRARY_DECODERS, decoder.name, decoder)
    with open_slide(slides["jpeg-ycbcr"]) as slide, pytest.raises(SlideError, match=problem):
        choose(decoder.name, slide, runner=CpuRunner([load_encoder("resnet18")], 2))
