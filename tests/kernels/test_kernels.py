import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import DEVICES, needs
from PIL import Image

from slidewise.kernels.filters import InputFormat
from slidewise.kernels.resample import resample

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def grey_levels(normalised):
    """(3, S, S) -> (S, S, 3)"""
    return (normalised.cpu().float().permute(1, 2, 0).numpy() * STD + MEAN) * 255


def pillow(pixels, to):
    return np.asarray(Image.fromarray(pixels).resize((to.size, to.size), Image.Resampling[to.interpolation.upper()]))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_resample_gives_exactly_pillows_pixels(interpolation):
    rng = np.random.default_rng(0)
    usual = [(side, side, 224) for side in (1, 150, 224, 256, 257, 320, 448, 512, 1013)]
    # Never taller than wide, for which Pillow's order of the two passes depends on its version.
    for height, width, size in [
        *usual,
        (256, 512, 224),
        *([*sorted(rng.integers(1, 400, 2)), n] for n in range(16, 99)),
    ]:
        tile, to = rng.integers(0, 256, (height, width, 3), np.uint8), InputFormat(size, interpolation, MEAN, STD)
        out = resample([tile], 1, [to])[to]
        assert out.is_contiguous(memory_format=torch.channels_last)
        assert np.abs(grey_levels(out[0]) - pillow(tile, to)).max() < 1e-3


def scattered(image, chunk, corners, shape, rng):
    """`image` as chunks in shuffled slots, and the tables that say where each tile lies."""
    rows, columns = image.shape[0] // chunk[0], image.shape[1] // chunk[1]
    pieces = image.reshape(rows, chunk[0], columns, chunk[1], 3).swapaxes(1, 2).reshape(-1, *chunk, 3)
    slot_of = rng.permutation(len(pieces))
    chunks = np.empty_like(pieces)
    chunks[slot_of] = pieces
    padded = np.pad(slot_of.reshape(rows, columns), ((0, rows), (0, columns)), constant_values=10**6)
    span = [-(-side // size) + 1 for side, size in zip(shape, chunk, strict=True)]
    slots = [padded[y // chunk[0] :, x // chunk[1] :][: span[0], : span[1]] for x, y in corners]
    return chunks, np.array(slots, np.int32), (np.array(corners) % chunk[::-1]).astype(np.int32)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "chunk", "size", "interpolation"),
    [
        ((257, 257), (240, 240), 224, "bicubic"),
        ((80, 80), (48, 48), 56, "bicubic"),
        ((73, 146), (16, 480), 50, "bilinear"),
        ((30, 30), (96, 32), 70, "bicubic"),
        ((32, 32), (32, 32), 32, "bilinear"),
        ((300, 300), (80, 80), 20, "bicubic"),
    ],
)
def test_the_triton_kernel_gives_exactly_pillows_pixels(device, shape, chunk, size, interpolation):
    needs("triton")
    from slidewise.kernels.gather import gather_resample

    rng = np.random.default_rng(size)
    image = rng.integers(0, 256, (480, 480, 3), np.uint8)  # noise, on which any misplaced pixel shows
    last = (480 - shape[1], 480 - shape[0])
    corners = [last] if size == 224 else [(0, 0), last, tuple(rng.integers(0, last))]
    tables = (torch.from_numpy(table).to(device) for table in scattered(image, chunk, corners, shape, rng))
    to = InputFormat(size, interpolation, MEAN, STD)
    out = gather_resample(*tables, shape, to)

    assert out.dtype == torch.float16
    assert out.is_contiguous(memory_format=torch.channels_last)
    for tile, (x, y) in zip(out, corners, strict=True):
        assert np.array_equal(grey_levels(tile).round(), pillow(image[y : y + shape[0], x : x + shape[1]], to))


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from slidewise.kernels.gather import BLOCK, gather_kernel

types = ["*u8", "*i32", "*i32", "*fp16", "*fp16", "*i32", "*i32", "*fp32", "*fp16", *["i32"] * 6, *["constexpr"] * 4]
constants = {"SIZE": 224, "BAND_X": 96, "BAND_Y": 96, "BLOCK": BLOCK}
source = triton.compiler.ASTSource(gather_kernel, dict(zip(gather_kernel.arg_names, types, strict=True)), constants)
kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
print(kernel.asm["cubin"][:4], ".target sm_90" in kernel.asm["ptx"], "mma" in kernel.asm["ptx"])
"""


def test_the_triton_kernel_compiles_for_sm_90_onto_the_tensor_cores(tmp_path):
    needs("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], capture_output=True, text=True, env=environment)
    assert done.stdout.split() == ["b'\\x7fELF'", "True", "True"], done.stderr
