"""Draw kidney-like needle cores in H&E colours, with their outlines. No real tissue."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageDraw

DRAWN_MPP = (0.5, 2.0)  # finer and coarser pictures are resized from these scales
CORE_WIDTH_UM = 480
CORE_PITCH_UM = 700
STRUCTURE_RADIUS_UM = 125
STRUCTURE_PITCH_UM = 310
STRUCTURES = ("glomerulus", "tubule", "vessel", "glomerulus", "tubule")
TUBULE_PITCH_UM = 60
STROMAL_NUCLEI_PER_MM2 = 2500
PEN_WIDTH_UM = 130
NOISE_TILE_PX = 509

GLASS = (241, 240, 243)
PEN = (30, 110, 75)
STAINS = {
    "stroma": (226, 176, 208),
    "membrane": (186, 104, 164),
    "proximal": (218, 128, 178),
    "distal": (206, 156, 204),
    "tuft": (196, 124, 184),
    "scar": (232, 150, 188),
    "muscle": (206, 94, 150),
    "blood": (206, 62, 98),
    "nucleus": (84, 50, 134),
    "pale nucleus": (126, 86, 164),
    "lumen": (238, 230, 239),
}


@dataclass(frozen=True)
class Annotation:
    """One structure: its class, and its outline as (N, 2) pixel x, y."""

    name: str
    outline: np.ndarray


@dataclass(frozen=True)
class Drawing:
    """A synthetic picture and its truth."""

    pixels: np.ndarray  # (H, W, 3) uint8
    tissue: np.ndarray  # (H, W) bool
    annotations: tuple[Annotation, ...]


def draw_kidney(
    width: int, height: int, mpp: float, seed: int, *, sclerotic: bool = False, pen: bool = False
) -> Drawing:
    """Draw needle cores of kidney on glass.

    Args:
        width: The picture's width in pixels.
        height: Its height in pixels.
        mpp: Its scale, in microns per pixel.
        seed: The same seed gives the same picture.
        sclerotic: Whether the glomeruli are scarred.
        pen: Whether there is a pen mark on the glass.
    """
    rng = np.random.default_rng(seed)
    width_um = width * mpp
    height_um = height * mpp
    drawn_mpp = float(np.clip(mpp, *DRAWN_MPP))
    size = (max(1, round(width_um / drawn_mpp)), max(1, round(height_um / drawn_mpp)))
    brush = _Brush(size, drawn_mpp, rng)
    tissue = Image.new("1", size)
    annotations: list[Annotation] = []
    cores = max(1, int(height_um // CORE_PITCH_UM))
    for core in range(cores):
        outline, centres = _core(width_um, height_um / cores, rng)
        top = np.array([0, core * height_um / cores])
        ImageDraw.Draw(tissue).polygon(((outline + top) / drawn_mpp).ravel().tolist(), 1)
        names = [STRUCTURES[(len(annotations) + index) % len(STRUCTURES)] for index in range(len(centres))]
        shapes = brush.cortex(outline + top, centres + top, names, sclerotic)
        annotations += [Annotation(name, shape / mpp) for name, shape in zip(names, shapes, strict=True)]

    image = Image.new("RGB", size, GLASS)
    _add_noise(image, rng, ((1, 1.5),))
    _add_noise(brush.image, rng, ((1, 4.0), (4, 7.0), (40, 4.0)))
    image.paste(brush.image, mask=tissue)
    if pen:  # on the glass between the first two cores, or below the only one
        across = np.linspace(0.25, 0.75, 200)
        stroke = np.stack([across * width_um, height_um / cores + 15 * np.sin(9 * across)], 1) / drawn_mpp
        for point in stroke.tolist():
            ImageDraw.Draw(image).circle(point, PEN_WIDTH_UM / 2 / drawn_mpp, PEN)
    if size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR if mpp < drawn_mpp else Image.Resampling.BOX)
    return Drawing(np.array(image), np.array(tissue.resize(image.size, Image.Resampling.NEAREST)), tuple(annotations))


def _core(width_um: float, height_um: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The outline of a needle core lying along a strip of glass, and the centres of its structures, in microns."""
    along = np.linspace(-1, 1, 200)
    x = width_um * (0.5 + 0.45 * along)
    half_width = min(CORE_WIDTH_UM, 0.75 * height_um) / 2
    middle = height_um / 2 + 0.08 * half_width * np.sin(x / 300 + rng.uniform(0, 2 * np.pi))
    edges = []
    for side in (-1, 1):
        ragged = 1 + 0.03 * np.sin(x / 47 + rng.uniform(0, 2 * np.pi)) + rng.normal(0, 0.008, len(x))
        edges.append(np.stack([x, middle + side * half_width * ragged * (1 - along**10) ** 0.5], 1)[::side])
    count = int(0.9 * width_um // STRUCTURE_PITCH_UM) if half_width > STRUCTURE_RADIUS_UM * 1.2 else 0
    centre_x = width_um / 2 + (np.arange(count) - (count - 1) / 2) * STRUCTURE_PITCH_UM
    centre_y = np.interp(centre_x, x, middle) + rng.uniform(-0.6, 0.6, count) * (half_width - STRUCTURE_RADIUS_UM)
    return np.concatenate(edges), np.stack([centre_x, centre_y], 1)


def _add_noise(image: Image.Image, rng: np.random.Generator, octaves: tuple[tuple[int, float], ...]) -> None:
    """Add one repeated tile of grey noise, summed over (blob size in pixels, standard deviation) pairs."""
    size = (NOISE_TILE_PX, NOISE_TILE_PX)
    noise = np.full(size, 128.5, np.float32)
    for blob_px, deviation in octaves:
        coarse = rng.standard_normal((NOISE_TILE_PX // blob_px,) * 2, np.float32) * deviation
        noise += np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))
    tile = Image.fromarray(noise.astype(np.uint8)).convert("RGB")
    for y in range(0, image.height, NOISE_TILE_PX):
        for x in range(0, image.width, NOISE_TILE_PX):
            box = (x, y, x + NOISE_TILE_PX, y + NOISE_TILE_PX)
            image.paste(ImageChops.add(image.crop(box), tile, offset=-128), box)


class _Brush:
    """Paints renal cortex in one slide's own shade of H&E. Positions and sizes are in microns."""

    def __init__(self, size: tuple[int, int], mpp: float, rng: np.random.Generator) -> None:
        self.mpp = mpp
        self.rng = rng
        strength = rng.uniform(0.85, 1.15) * rng.uniform(0.9, 1.1, 3)  # scales each channel's optical density
        self.colours = {
            name: tuple(int(level) for level in GLASS * np.divide(colour, GLASS) ** strength)
            for name, colour in STAINS.items()
        }
        self.image = Image.new("RGB", size, self.colours["stroma"])
        self.draw = ImageDraw.Draw(self.image)

    def cortex(self, outline: np.ndarray, centres: np.ndarray, names: list[str], sclerotic: bool) -> list[np.ndarray]:
        """Fill the box around `outline` with tubules, paint the named structures, and return their outlines."""
        low = outline.min(0)
        high = outline.max(0)
        count = int(np.prod(high - low) / 1e6 * STROMAL_NUCLEI_PER_MM2)
        self.nuclei(self.rng.uniform(low, high, (count, 2)), 2.2)
        self.dots(self.rng.uniform(low, high, (count // 3, 2)), 2.5, "blood")
        solid = centres[[name != "tubule" for name in names]]
        for row, y in enumerate(np.arange(low[1], high[1], TUBULE_PITCH_UM * 0.87)):
            for x in np.arange(low[0] + row % 2 * TUBULE_PITCH_UM / 2, high[0], TUBULE_PITCH_UM):
                centre = np.array([x, y]) + self.rng.normal(0, 3.5, 2)
                if (np.hypot(*(solid - centre).T) > STRUCTURE_RADIUS_UM + 10).all():
                    self.tubule(centre)
        shapes = []
        for name, centre in zip(names, centres, strict=True):
            shape = self.oval(STRUCTURE_RADIUS_UM, 0.08, 48)
            if name == "glomerulus":
                self.glomerulus(centre, shape, sclerotic)
            elif name == "vessel":
                self.vessel(centre, shape)
            shapes.append(centre + shape)
        return shapes

    def tubule(self, centre: np.ndarray) -> None:
        """A ring of epithelium: proximal, pink with a narrow lumen, or distal, paler with a wide one."""
        distal = self.rng.random() < 0.3
        shape = self.oval(self.rng.uniform(0.38, 0.5) * TUBULE_PITCH_UM, 0.25, 24)
        self.fill(centre + shape, "membrane")
        self.fill(centre + 0.94 * shape, "distal" if distal else "proximal")
        self.fill(centre + shape * self.rng.normal(0.55 if distal else 0.33, 0.04, (len(shape), 1)), "lumen")
        ring = shape[:: 2 if distal else 3]
        self.nuclei(centre + 0.73 * ring + self.rng.normal(0, 1.3, ring.shape), 2.9)

    def glomerulus(self, centre: np.ndarray, shape: np.ndarray, sclerotic: bool) -> None:
        """A tuft of capillaries within Bowman's space, or the nearly bare scar that replaces both."""
        self.fill(centre + shape, "membrane")
        self.fill(centre + 0.97 * shape, "scar" if sclerotic else "lumen")
        if sclerotic:
            self.fibres(centre, shape, 0.15, 0.95, "proximal")
            self.nuclei(centre + self.scatter(0.9 * shape, 25), 2.2)
            return
        self.nuclei(centre + 0.96 * shape[::3], 2.0)
        self.fill(centre + 0.72 * shape, "tuft")
        self.dots(centre + 0.7 * shape[::3], 18, "tuft")
        self.dots(centre + self.scatter(0.78 * shape, 170), 4.2, "lumen")
        self.dots(centre + self.scatter(0.78 * shape, 60), 2.5, "blood")
        self.nuclei(centre + self.scatter(0.8 * shape, 190), 2.6)

    def vessel(self, centre: np.ndarray, shape: np.ndarray) -> None:
        """An artery: loose adventitia, rings of muscle, and blood in the lumen."""
        self.fill(centre + shape, "stroma")
        self.fibres(centre, shape, 0.85, 1.0, "proximal")
        self.fill(centre + 0.85 * shape, "muscle")
        self.fibres(centre, shape, 0.45, 0.85, "scar")
        self.fibres(centre, shape, 0.45, 0.85, "nucleus", count=70, points=2)
        self.fill(centre + 0.4 * shape * self.rng.normal(1, 0.04, (len(shape), 1)), "lumen")
        self.nuclei(centre + 0.41 * shape[::3], 2.0)
        self.dots(centre + self.scatter(0.33 * shape, 60), 3.0, "blood")

    def oval(self, radius: float, stretch: float, points: int) -> np.ndarray:
        """An uneven oval about the origin, as (points, 2)."""
        angle = np.linspace(0, 2 * np.pi, points, endpoint=False)
        turn, lobe = self.rng.uniform(0, 2 * np.pi, 2)
        radii = radius * (1 + stretch * (self.rng.random() * np.cos(2 * angle + turn) + np.cos(3 * angle + lobe) / 5))
        return np.stack([radii * np.cos(angle), radii * np.sin(angle)], 1)

    def scatter(self, shape: np.ndarray, count: int) -> np.ndarray:
        """Points spread evenly within an oval."""
        return self.rng.choice(shape, count) * np.sqrt(self.rng.random((count, 1))) + self.rng.normal(0, 2, (count, 2))

    def fill(self, outline: np.ndarray, stain: str) -> None:
        self.draw.polygon((outline / self.mpp).ravel().tolist(), self.colours[stain])

    def dots(self, centres: np.ndarray, radius: float, stain: str) -> None:
        radii = radius * self.rng.uniform(0.75, 1.2, centres.shape)
        for box in (np.hstack([centres - radii, centres + radii]) / self.mpp).tolist():
            self.draw.ellipse(box, self.colours[stain])

    def nuclei(self, centres: np.ndarray, radius: float) -> None:
        dark = self.rng.random(len(centres)) < 0.6
        self.dots(centres[dark], radius, "nucleus")
        self.dots(centres[~dark], radius * 1.1, "pale nucleus")

    def fibres(
        self,
        centre: np.ndarray,
        shape: np.ndarray,
        inner: float,
        outer: float,
        stain: str,
        count: int = 120,
        points: int = 5,
    ) -> None:
        """Short arcs that follow `shape`, between two shares of its size."""
        starts = self.rng.integers(len(shape), size=count)
        shares = self.rng.uniform(inner, outer, count)
        for start, share in zip(starts, shares, strict=True):
            arc = centre + share * shape.take(range(start, start + points), 0, mode="wrap")
            self.draw.line((arc / self.mpp).ravel().tolist(), self.colours[stain], max(1, round(2 / self.mpp)))
