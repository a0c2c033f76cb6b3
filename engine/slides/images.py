"""Plain images, which decode only as a whole: patches, and large ones that serve as slides."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

from slidewise.engine.core.errors import BrokenChunkError, SlideError, cause
from slidewise.engine.slides.base import Level, Slide, StatedScale, not_brightfield, on_white, stated
from slidewise.engine.slides.libraries import no_pillow_limit
from slidewise.kernels import jpeg

MAX_IMAGE_PX = 250_000_000
MAX_PATCH_PX = 8192**2
CHUNK_PX = 512
EIGHT_BIT = ("RGB", "RGBA", "P", "PA", "L", "LA", "1", "CMYK", "YCbCr")
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")


@dataclass(eq=False)
class ArrayLevel(Level):
    """A level that is held in memory."""

    pixels: np.ndarray

    def decode(self, index: int) -> np.ndarray:
        x, y = self.origin(index)
        return self.pixels[y : y + self.chunk_height, x : x + self.chunk_width]


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Open a PNG, JPEG, TIFF, BMP or WebP image of any size. The caller checks the size before it reads the pixels.

    Pillow would warn of a large image, or refuse it. Its limit is lifted while the header is read, and for as long as
    such an image is open.
    """
    with no_pillow_limit:
        image = Image.open(path, formats=FORMATS)
    with image:
        limit = Image.MAX_IMAGE_PIXELS
        # No limit may mean that another thread has lifted it, and is about to put it back.
        is_large = limit is None or image.width * image.height > limit
        with no_pillow_limit if is_large else nullcontext():
            yield image


def image_scale(image: Image.Image) -> StatedScale:
    """The scale that the image's dots per inch would mean."""
    x, y = (float(dpi) for dpi in image.info.get("dpi", (0, 0)))
    return stated(25_400 / x, 25_400 / y, f"{x:g} dpi") if x and y else StatedScale(None, "no resolution")


def rgb_pixels(path: Path, image: Image.Image, limit_px: int) -> np.ndarray:
    """(H, W, 3) uint8: the open image at `path`, with transparency white. Over `limit_px` pixels, it is refused."""
    if image.width * image.height > limit_px:
        raise SlideError(
            f"it is a plain image of {image.width:,} x {image.height:,} px, and the limit is {limit_px:,} px; "
            "save it as a tiled TIFF"
        )
    if image.mode not in EIGHT_BIT or any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):
        raise not_brightfield("it has more than 8 bits a sample")
    if image.format == "JPEG" and image.mode == "RGB":
        return jpeg.decode(path.read_bytes(), image.width * image.height)
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, CHUNK_PX):  # in bands, since each step makes a copy
        band = image.crop((0, top, image.width, min(top + CHUNK_PX, image.height)))
        band = band.convert("RGBA" if band.has_transparency_data else "RGB")
        pixels[top : top + CHUNK_PX] = on_white(np.asarray(band))
    return pixels


def open_image(path: Path) -> Slide:
    """Decode a plain image as a slide of one level."""
    with open_picture(path) as image:
        if image.mode in ("L", "LA", "1"):
            raise not_brightfield("it is greyscale")
        level = ArrayLevel(*image.size, CHUNK_PX, CHUNK_PX, (1.0, 1.0), rgb_pixels(path, image, MAX_IMAGE_PX))
        return Slide(path, str(image.format).lower(), [level], image_scale(image), image.info.get("icc_profile"))


def read_patch(path: Path, icc: bool = False) -> np.ndarray:
    """(H, W, 3) uint8: a patch image. With `icc`, its colour profile is applied. Any fault is a BrokenChunkError."""
    try:
        with open_picture(path) as image:
            return to_srgb(rgb_pixels(path, image, MAX_PATCH_PX), image.info.get("icc_profile") if icc else None)
    except Exception as error:  # Pillow raises anything at all on a damaged file
        raise BrokenChunkError(cause(error)) from error


@lru_cache(maxsize=8)
def srgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    """The conversion from an ICC profile to sRGB."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        # Without its cache, one transform can serve many threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent, flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        raise SlideError(f"its ICC profile cannot be used: {cause(error)}") from error


def to_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """(H, W, 3) uint8 pixels converted from an ICC profile, or as they are without one."""
    return pixels if profile is None else np.array(srgb_transform(profile).apply(Image.fromarray(pixels)))
