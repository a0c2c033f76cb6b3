"""The check that a stored tile gets before a GPU decodes it, against the strict CPU decoder."""

import io

import numpy as np
import pytest
from PIL import Image

from slidewise.engine.pipeline.tile_streams import sound_streams
from slidewise.engine.slides.formats import open_slide
from slidewise.kernels import jpeg
from slidewise.kernels.jpeg_strips import join_strips
from slidewise.kernels.jpeg_walk import find_sound, join_streams

WIDTH, HEIGHT = 56, 40
FORMS = {
    "4:4:4": {"subsampling": 0},
    "4:2:2 with tables of its own": {"subsampling": 1, "optimize": True},
    "4:2:0 with restarts": {"subsampling": 2, "restart_marker_blocks": 1},
    "rgb": {"keep_rgb": True, "subsampling": 0, "quality": 100},
}


def encoded(kidney, top=700, **options):
    file = io.BytesIO()
    Image.fromarray(kidney[top : top + HEIGHT, 700 : 700 + WIDTH]).save(file, "jpeg", **options)
    return file.getvalue()


def packed(streams):
    ends = np.cumsum([len(stream) for stream in streams])
    return np.frombuffer(b"".join(streams), np.uint8).copy(), np.column_stack([np.append(0, ends[:-1]), ends])


def decodes_strictly(stream):
    try:
        return jpeg.decode(stream, WIDTH * HEIGHT).shape == (HEIGHT, WIDTH, 3)
    except Exception:
        return False


def damaged(stream, rng):
    """One flipped bit, or a stretch that is zeroed, scrambled, cut out or doubled."""
    at = int(rng.integers(2, len(stream)))
    count = int(rng.choice([1, 4, 40]))
    flipped = bytes([stream[at] ^ 1 << rng.integers(8)]) + stream[at + 1 : at + count]
    middle = [flipped, bytes(count), rng.bytes(count), b"", stream[at : at + count] * 2][rng.integers(5)]
    return stream[:at] + middle + stream[at + count :]


@pytest.mark.parametrize("form", FORMS)
def test_it_passes_sound_tiles_and_none_that_the_cpu_decoder_refuses(kidney, form):
    rng = np.random.default_rng(0)
    sound = encoded(kidney, **FORMS[form])
    streams = [sound, sound + bytes(3), *(damaged(sound, rng) for _ in range(3000)), sound]
    header = np.frombuffer(jpeg.header(None, form != "rgb"), np.uint8)
    data, spans = join_streams(header, *packed(streams))
    joined = [data[start:stop].tobytes() for start, stop in spans]
    assert joined == [header.tobytes() + jpeg.body(stream) for stream in streams]

    passed = find_sound(data, spans, WIDTH, HEIGHT)
    decodes = np.array([decodes_strictly(stream) for stream in joined])
    assert passed[[0, 1, -1]].all()
    assert decodes.mean() < 0.7
    assert np.flatnonzero(passed & ~decodes).tolist() == []


@pytest.mark.parametrize("subsampling", [0, 1])
def test_a_strip_decodes_to_its_tiles_or_not_at_all(kidney, subsampling):
    rng = np.random.default_rng(0)
    tiles = [encoded(kidney, top, subsampling=subsampling) for top in range(600, 800, 20)]
    trials = [[tiles[0] + bytes(1), *tiles[1:]]]
    trials += [[*tiles[:row], damaged(tiles[row], rng), *tiles[row + 1 : 3]] for row in rng.integers(3, size=1500)]
    decoded = []
    for streams in trials:
        data, spans = join_strips(*packed(streams), WIDTH, HEIGHT, len(streams))
        pixels = np.empty((len(streams) * HEIGHT, WIDTH, 3), np.uint8)
        decoded.append(len(spans) == 1 and jpeg.decode_into(data[: spans[0, 1]], pixels))
        if decoded[-1]:
            assert np.array_equal(pixels, np.concatenate([jpeg.decode(each, WIDTH * HEIGHT) for each in streams]))
    assert decoded[0] and not all(decoded)


@pytest.mark.parametrize("form", [{"subsampling": 2}, {"subsampling": 0, "optimize": True}, {"progressive": True}])
def test_tiles_that_a_strip_would_change_are_not_stacked(kidney, form):
    tiles = [encoded(kidney, top, **form) for top in (600, 700)]
    assert len(join_strips(*packed(tiles), WIDTH, HEIGHT, 2)[1]) == 0


def test_unusual_tiles_are_left_to_the_cpu(kidney):
    grey = io.BytesIO()
    Image.new("L", (WIDTH, HEIGHT)).save(grey, "jpeg")
    data, spans = packed([encoded(kidney), encoded(kidney, progressive=True), grey.getvalue(), b"", b"\xff\xd8"])
    assert find_sound(data, spans, WIDTH, HEIGHT).tolist() == [True, False, False, False, False]
    assert not find_sound(data, spans, WIDTH, HEIGHT + 8).any()


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_every_tile_of_a_real_slide_passes(real_data, name):
    with open_slide(real_data / "slides" / name) as slide:
        level = slide.levels[0]
        assert sound_streams(level, range(level.chunks)).indices == np.flatnonzero(level.extents.lengths).tolist()
