"""A group of stored tiles as the streams that a decoder takes, prepared with no work in Python for each JPEG tile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from slidewise.engine.slides.stored import CodedLevel
from slidewise.kernels import jpeg2000
from slidewise.kernels.jpeg_strips import MAX_HEIGHT_PX, join_strips
from slidewise.kernels.jpeg_walk import find_sound, join_streams


@dataclass(frozen=True)
class Streams:
    """Images that stand alone and state their colour space. Each holds `tiles_each` chunks, one below another."""

    indices: list[int]  # of the chunks
    data: np.ndarray  # uint8
    spans: np.ndarray  # (images, 2): where each starts and stops in `data`
    tiles_each: int = 1

    def images(self) -> list[np.ndarray]:
        """The bytes of each image."""
        return [self.data[start:stop] for start, stop in self.spans.tolist()]

    def only(self, kept: np.ndarray) -> "Streams":
        """Those of some single chunks for which `kept` is true."""
        return Streams(list(compress(self.indices, kept.tolist())), self.data, self.spans[kept])


def jpeg_streams(level: CodedLevel, chunks: Sequence[int]) -> Streams:
    """`level.stream` of each chunk, but for those that do not start as JPEG does."""
    data, spans = join_streams(np.frombuffer(level.jpeg_header, np.uint8), *level.extents.read_many(chunks))
    return Streams(list(chunks), data, spans).only(spans[:, 1] > spans[:, 0])


def sound_streams(level: CodedLevel, chunks: Sequence[int]) -> Streams:
    """The chunks that can be trusted to a decoder that reports no damage.

    These have the level's tile size, and no damage that can be found without decoding them.
    """
    size = (level.chunk_width, level.chunk_height)
    if level.codec == "jpeg":
        streams = jpeg_streams(level, chunks)
        return streams.only(find_sound(streams.data, streams.spans, *size))
    stored = Streams(list(chunks), *level.extents.read_many(chunks))
    indices = []
    images = []
    for index, stream in zip(chunks, map(bytes, stored.images()), strict=True):
        if jpeg2000.looks_sound(stream, *size):
            indices.append(index)
            images.append(jpeg2000.with_colour_space(stream, level.ycbcr))
    bounds = np.cumsum([0, *map(len, images)])
    data = np.frombuffer(b"".join(images), np.uint8)
    return Streams(indices, data, np.column_stack([bounds[:-1], bounds[1:]]))


def in_strips(level: CodedLevel, streams: Streams, tiles_each: int, fill_last: bool = False) -> Streams:
    """The same chunks in fewer and taller images, if they can be stacked, and otherwise as they are.

    Args:
        level: The chunks' level.
        streams: Single chunks.
        tiles_each: The most chunks in an image.
        fill_last: Whether to repeat the last chunk until its image is as tall as the others.
    """
    tiles_each = min(tiles_each, MAX_HEIGHT_PX // level.chunk_height)
    if level.codec != "jpeg" or tiles_each < 2 or not streams.indices:
        return streams
    spans = streams.spans
    if fill_last:
        spans = np.concatenate([spans, spans[-1:].repeat(-len(spans) % tiles_each, axis=0)])
    data, strip_spans = join_strips(streams.data, spans, level.chunk_width, level.chunk_height, tiles_each)
    return replace(streams, data=data, spans=strip_spans, tiles_each=tiles_each) if len(strip_spans) else streams
