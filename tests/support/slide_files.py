"""Writers of synthetic slides in each format, ways to damage them, and ways to read them back."""

import struct
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import tifffile
from conftest import QUICK_ENCODER
from openslide import OpenSlide
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.reference import encode_plainly
from slidewise.engine.slides.formats import open_slide

CHUNK = 128


def reduced(pixels, factor):
    """Sizes round down, as scanners do it."""
    height, width = (side // factor * factor for side in pixels.shape[:2])
    return np.asarray(Image.fromarray(pixels[:height, :width]).reduce(factor))


def chunks_of(pixels, side=CHUNK):
    padded = np.pad(pixels, ((0, -pixels.shape[0] % side), (0, -pixels.shape[1] % side), (0, 0)), "edge")
    corners = ((x, y) for y in range(0, pixels.shape[0], side) for x in range(0, pixels.shape[1], side))
    return [padded[y : y + side, x : x + side].copy() for x, y in corners]


def to_ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def per_cm(mpp):
    x, y = np.broadcast_to(mpp, 2)
    return {"resolution": (1e4 / x, 1e4 / y), "resolutionunit": "CENTIMETER"}


def write_pages(path, *pages, **file_options):
    """Each page is its pixels and the options of `TiffWriter.write`."""
    with tifffile.TiffWriter(path, **file_options) as writer:
        for pixels, options in pages:
            writer.write(pixels, **{"photometric": "rgb", "metadata": None, **options})
    return path


def write_tiff(path, pixels, mpp=0.5, factors=(1,), **options):
    options = {"tile": (CHUNK, CHUNK), "compression": "zstd", **(per_cm(mpp) if mpp else {}), **options}
    return write_pages(path, *((reduced(pixels, f), {"subfiletype": int(f > 1), **options}) for f in factors))


def write_streams(path, streams, shape, compression, photometric="rgb", tables=None, description="Aperio |MPP = 0.5"):
    """A tiled TIFF of ready-made streams, under tags that need not be true of them."""
    options = {"shape": shape, "dtype": "uint8", "tile": (CHUNK, CHUNK), "compression": "zlib"}
    extra = [(347, 7, len(tables), tables, True)] if tables else []
    with tifffile.TiffWriter(path) as writer:
        writer.write(
            iter(streams), photometric="rgb", metadata=None, description=description, extratags=extra, **options
        )
    set_tag(path, "Compression", compression)
    return set_tag(path, "PhotometricInterpretation", {"rgb": 2, "ycbcr": 6}[photometric])


def write_ome(path, *images):
    """Each image is its pyramid and its OME metadata."""
    with tifffile.TiffWriter(path, ome=True) as writer:
        for (base, *lower), metadata in images:
            options = {"photometric": "rgb", "tile": (CHUNK, CHUNK), "compression": "zstd"}
            writer.write(base, subifds=len(lower), metadata=metadata, **options)
            for level in lower:
                writer.write(level, subfiletype=1, metadata=None, **options)
    return path


def write_philips(path, pixels, mpp=0.5, factors=(1, 2, 4), absent=()):
    """Every level is padded with black to pairs of whole tiles. `absent` lists tiles of level 0."""

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def spacing(factor):
        return attribute("DICOM_PIXEL_SPACING", f'"{mpp * factor / 1000}" "{mpp * factor / 1000}"')

    levels = "".join(f'<DataObject ObjectType="PixelDataRepresentation">{spacing(f)}</DataObject>' for f in factors)
    image = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(1)
    image += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", f"<Array>{levels}</Array>")
    images = attribute(
        "PIM_DP_SCANNED_IMAGES", f'<Array><DataObject ObjectType="DPScannedImage">{image}</DataObject></Array>'
    )
    options = {"tile": (CHUNK, CHUNK), "compression": "jpeg", "software": "Philips DP v1.0"}
    pages = [(pixels, {**options, "description": f'<DataObject ObjectType="DPUfsImport">{images}</DataObject>'})]
    for level in (reduced(pixels, factor) for factor in factors[1:]):
        finer = pages[-1][0].shape
        padding = [(0, min(-side % (2 * CHUNK), finer[axis] - side)) for axis, side in enumerate(level.shape[:2])]
        pages.append((np.pad(level, [*padding, (0, 0)]), {**options, "subfiletype": 1}))
    write_pages(path, *pages, (pixels[:40, :90], {"description": "Macro -offset=(0,0)", "compression": "jpeg"}))
    return remove_chunks(path, absent)


def write_scn(path, pixels, canvas, corner, mpp=0.5, factors=(1, 4), compression="jpeg"):
    """Leica's format, which OpenSlide reads: `pixels` lie at `corner` of a larger `canvas`."""
    levels, nm = [reduced(pixels, factor) for factor in factors], round(mpp * 1000)
    sizes = "".join(
        f'<dimension sizeX="{p.shape[1]}" sizeY="{p.shape[0]}" r="{n}" ifd="{n}"/>' for n, p in enumerate(levels)
    )
    description = f"""<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
        <collection sizeX="{canvas[0] * nm}" sizeY="{canvas[1] * nm}"><image><pixels>{sizes}</pixels>
        <view sizeX="{pixels.shape[1] * nm}" sizeY="{pixels.shape[0] * nm}"
              offsetX="{corner[0] * nm}" offsetY="{corner[1] * nm}"/>
        <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
        <illuminationSettings><illuminationSource>brightfield</illuminationSource>
        </illuminationSettings></scanSettings></image></collection></scn>"""
    options = {"tile": (CHUNK, CHUNK), "compression": compression, "description": description, **per_cm(mpp)}
    return write_pages(path, *((level, options) for level in levels), bigtiff=True)


def write_trestle(path, pixels, factor, mpp=0.25):
    """A format that OpenSlide reads and interpolates in. Its second level has a broken factor if the sizes give one."""
    options = {"tile": (CHUNK, CHUNK), "compression": "zlib", "software": "MedScan", "resolution": (mpp, mpp)}
    options["description"] = "OverlapsXY= 0 0 0 0;Objective Power=20"
    return write_pages(path, (pixels, options), (reduced(pixels, factor), options))


def write_mrxs(path, pixels, mpp=0.5, absent=()):
    """3DHistech's format at its simplest: one level of JPEG fields that do not overlap."""
    folder, slide_id = path.with_suffix(""), "0" * 32
    folder.mkdir()
    Image.fromarray(pixels[:16, :16]).save(path, "JPEG")
    data, fields = b"", []
    for index, chunk in enumerate(chunks_of(pixels)):
        if index not in absent:
            stream = imagecodecs.jpeg8_encode(chunk, 90)
            fields += [index, len(data), len(stream), 0]
            data += stream
    (folder / "Data0000.dat").write_bytes(data)
    start = len("01.02" + slide_id)
    numbers = [start + 8, 0, start + 12, 0, start + 20, len(fields) // 4, 0, *fields]  # pointers down to one list
    (folder / "Index.dat").write_bytes(f"01.02{slide_id}".encode() + struct.pack(f"<{len(numbers)}i", *numbers))
    rows, columns = (-(-side // CHUNK) for side in pixels.shape[:2])
    settings = f"""[GENERAL] SLIDE_ID={slide_id} IMAGENUMBER_X={columns} IMAGENUMBER_Y={rows} OBJECTIVE_MAGNIFICATION=20
        [HIERARCHICAL] INDEXFILE=Index.dat HIER_COUNT=1 HIER_0_NAME=Slide~zoom~level HIER_0_COUNT=1
        HIER_0_VAL_0_SECTION=LEVEL NONHIER_COUNT=1 NONHIER_0_NAME=Other NONHIER_0_COUNT=1 NONHIER_0_VAL_0=Other
        [DATAFILE] FILE_COUNT=1 FILE_0=Data0000.dat
        [LEVEL] IMAGE_CONCAT_FACTOR=0 OVERLAP_X=0 OVERLAP_Y=0 IMAGE_FORMAT=JPEG IMAGE_FILL_COLOR_BGR=0
        DIGITIZER_WIDTH={CHUNK} DIGITIZER_HEIGHT={CHUNK} MICROMETER_PER_PIXEL_X={mpp} MICROMETER_PER_PIXEL_Y={mpp}"""
    (folder / "Slidedat.ini").write_text("\n".join(settings.split()).replace("~", " "))
    return path


def j2k(pixels, **options):
    return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True, **options)


def rgb_jpeg(pixels):
    return imagecodecs.jpeg8_encode(pixels, 90, colorspace="rgb", outcolorspace="rgb")


DICOM_CODECS = {
    "jpeg-rgb": (uid.JPEGBaseline8Bit, "RGB", rgb_jpeg),
    "jpeg-ybr": (uid.JPEGBaseline8Bit, "YBR_FULL_422", lambda p: imagecodecs.jpeg8_encode(p, 90, subsampling="422")),
    "jpeg2000-rgb": (uid.JPEG2000Lossless, "RGB", lambda p: j2k(p, mct=False)),
    "jpeg2000-rct": (uid.JPEG2000Lossless, "YBR_RCT", j2k),
    "jpeg2000-ict": (uid.JPEG2000, "YBR_ICT", lambda p: imagecodecs.jpeg2k_encode(p, 45, codecformat="j2k")),
    "jpeg2000-ict-untransformed": (uid.JPEG2000, "YBR_ICT", lambda p: j2k(to_ycbcr(p), mct=False)),
    "jpeg2000-ybr": (uid.JPEG2000, "YBR_FULL_422", lambda p: j2k(to_ycbcr(p), mct=False)),
    "jpeg2000-ybr-transformed": (uid.JPEG2000, "YBR_FULL_422", j2k),
    "jpeg-ybr-full": (uid.JPEGBaseline8Bit, "YBR_FULL", lambda p: imagecodecs.jpeg8_encode(p, 90, subsampling="444")),
    "jpeg-rgb-tagged-ybr": (uid.JPEGBaseline8Bit, "YBR_FULL", rgb_jpeg),
    "jpeg-jfif-tagged-rgb": (uid.JPEGBaseline8Bit, "RGB", lambda p: imagecodecs.jpeg8_encode(p, 90, subsampling="444")),
    "htj2k": (uid.HTJ2KLossless, "YBR_RCT", lambda p: imagecodecs.htj2k_encode(p, reversible=True)),
    "jpeg-ls": (uid.JPEGLSLossless, "RGB", imagecodecs.jpegls_encode),
    "raw": (uid.ExplicitVRLittleEndian, "RGB", np.ndarray.tobytes),
}


def dataset(**values):
    made = pydicom.Dataset()
    made.update(values)
    return made


def frame_position(row, column):
    position = dataset(ColumnPositionInTotalImagePixelMatrix=column, RowPositionInTotalImagePixelMatrix=row)
    return dataset(PlanePositionSlideSequence=[position])


def write_dicom(folder, pixels, codec="jpeg-ybr", mpp=0.5, factors=(1, 4), places=None, **overrides):
    """One file for each level. Returns them, finest first. `places` lists the only frames of a sparse level 0."""
    folder.mkdir()
    syntax, photometric, encode = DICOM_CODECS[codec]
    for factor in factors:
        level = reduced(pixels, factor)
        frames = [encode(chunk) for chunk in chunks_of(level)]
        measures = dataset(PixelSpacing=[f"{mpp * factor / 1000:.8f}"] * 2)
        image = dataset(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=f"2.25.1.{factor}",
            StudyInstanceUID="2.25.2",
            SeriesInstanceUID="2.25.1",
            ImageType=["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED" if factor > 1 else "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=level.shape[1],
            TotalPixelMatrixRows=level.shape[0],
            TotalPixelMatrixFocalPlanes=1,
            Rows=CHUNK,
            Columns=CHUNK,
            NumberOfFrames=len(frames),
            SamplesPerPixel=3,
            PhotometricInterpretation=photometric,
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[measures])],
            PixelData=encapsulate(frames) if syntax.is_compressed else b"".join(frames),
        )
        if places and factor == 1:
            corners = [np.array(divmod(place, -(-level.shape[1] // CHUNK))) * CHUNK + 1 for place in places]
            image.PerFrameFunctionalGroupsSequence = [frame_position(*corner.tolist()) for corner in corners]
            image.DimensionOrganizationType, image.NumberOfFrames = "TILED_SPARSE", len(places)
            image.PixelData = encapsulate([frames[place] for place in places])
        image.update(overrides)
        image.file_meta = pydicom.dataset.FileMetaDataset(dataset(TransferSyntaxUID=syntax))
        image.save_as(folder / f"{factor}.dcm", enforce_file_format=True)
    return [folder / f"{factor}.dcm" for factor in factors]


def overwrite(path, offset, data):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(data)
    return path


def set_tag(path, name, value, page=0, **options):
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[page].tags[name].overwrite(value, **options)
    return path


def set_count(path, name, count):
    """Of a tag in a little-endian TIFF that is not BigTIFF."""
    with tifffile.TiffFile(path) as file:
        return overwrite(path, file.pages.first.tags[name].offset + 4, struct.pack("<I", count))


def remove_chunks(path, indices, page=0):
    with tifffile.TiffFile(path) as file:
        counts = [0 if i in indices else count for i, count in enumerate(file.pages[page].databytecounts)]
    return set_tag(path, "TileByteCounts", counts, page)


def corrupt_chunks(path, indices, page=0, start=0.5):
    """Zero each stored tile from the share `start` of its bytes on."""
    with tifffile.TiffFile(path) as file:
        offsets, counts = file.pages[page].dataoffsets, file.pages[page].databytecounts
    for index in indices:
        kept = int(counts[index] * start)
        overwrite(path, offsets[index] + kept, bytes(counts[index] - kept))
    return path


def assemble(level):
    """(H, W, 3): a whole level, from its chunks."""
    rows = [[level.read(row * level.columns + column) for column in range(level.columns)] for row in range(level.rows)]
    return np.vstack([np.hstack(row) for row in rows])[: level.height, : level.width]


def read_levels(*files):
    with open_slide(*files) as slide:
        return [assemble(level) for level in slide.levels]


def openslide_levels(path):
    with OpenSlide(path) as slide:
        regions = [slide.read_region((0, 0), number, size) for number, size in enumerate(slide.level_dimensions)]
    return [np.array(Image.alpha_composite(Image.new("RGBA", r.size, "white"), r).convert("RGB")) for r in regions]


def difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b)


def embed_one(embedder, path, settings=None, **options):
    """The slide's record, and its features if it is done. Each call has a store of its own, beside the slide."""
    stores = path.parent / "stores"
    store = stores / str(len(list(stores.glob("*"))))
    report = embedder.embed(path, store, settings, kind="slides", **options)
    (record,) = report.records
    return record, report.store.slide(record.id) if record.status == "done" else None


@cache
def quick_encoder():
    return load_encoder(QUICK_ENCODER)


def embeds(stored, cut):
    """Whether stored rows are the plain embeddings of `cut(x, y)`, the pixels at each tile's level-0 corner.

    By distance, which is stricter than the cosine: a random network's embeddings all point much the same way.
    """
    rows = np.unique(np.linspace(0, len(stored) - 1, 8).astype(int))
    tiles = [Image.fromarray(cut(x, y)) for x, y in stored.coords[rows].tolist()]
    plain = np.stack([encode_plainly(tile, quick_encoder()).detach() for tile in tiles])
    return (np.linalg.norm(stored.features[rows] - plain, axis=1) < 1e-3 * np.linalg.norm(plain, axis=1)).all()


def squares(pixels, side=256):
    return lambda x, y: pixels[y : y + side, x : x + side]
