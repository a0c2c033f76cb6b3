"""Small synthetic inputs, under the names that the manual's examples use."""

import json
from itertools import count

import numpy as np
from PIL import Image, ImageDraw
from stores import put
from tool_files import write_clam, write_stamp, write_trident

from slidewise.engine.sample.files import as_geojson
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.slides.svs import write_svs

MPP, SLIDE_PX = 0.5, (1400, 896)  # about a dozen tiles, around a glomerulus and a tubule
CASES = [f"case-{n}" for n in range(1, 11)]
OTHER_SLIDES = ("new_slides/new-1", "new_slides/new-2", "extra/case-11", "scans/case-12", "monday/a", "tuesday/b")
IMAGE_MPP, IMAGE_PX = 2.0, (352, 224)  # the same field, for fine-tuning


def write_inputs(folder):
    seeds = count()

    def slide(name):
        drawing = draw_kidney(*SLIDE_PX, MPP, next(seeds))
        (path := folder / f"{name}.svs").parent.mkdir(parents=True, exist_ok=True)
        write_svs(path, drawing.pixels, MPP, downsamples=(1, 4))
        return drawing

    labels, manifest = ["slide_id,patient_id,label"], ["path,slide_id,patient_id"]
    for n, case in enumerate(CASES):
        drawing = slide(f"slides/{case}")
        put(folder / f"annotations/{case}.geojson", json.dumps(as_geojson(drawing.annotations)))
        labels.append(f"{case},P{n},{'ab'[n % 2]}")  # nothing to learn, so MIL stops early
        manifest.append(f"slides/{case}.svs,{case},P{n}")
    for name in OTHER_SLIDES:
        slide(name)
    put(folder / "labels.csv", "\n".join(labels))
    put(folder / "manifest.csv", "\n".join(manifest))
    put(folder / "cohort.csv", "path,patient_id\nscans/case-12.svs,P12\n")
    save(Image.fromarray(drawing.pixels).crop(box(drawing.annotations[0])), folder / "glomerulus.png")
    write_other_tools(folder)
    write_images(folder, [draw_kidney(*IMAGE_PX, IMAGE_MPP, next(seeds)) for _ in CASES])


def write_other_tools(folder):
    """Random numbers in the layouts of TRIDENT, CLAM and STAMP, for the tiles of the first slides."""
    corners = np.array([(x, y) for y in (0, 256, 512) for x in (0, 256, 512, 768)])
    for seed, case in enumerate(CASES[:3]):
        features = np.random.default_rng(seed).standard_normal((len(corners), 16), np.float32)
        write_trident(folder / "trident", case, features, corners, SLIDE_PX)
        write_clam(folder / "clam", case, features, corners, SLIDE_PX)
        write_stamp(folder / "stamp", case, features, corners * MPP, 256 * MPP)


def write_images(folder, drawings):
    """patches/ has a folder for each class, glands/ has images and masks, and midog/ has boxes as corner pairs."""
    images, boxes = [], []
    for n, drawing in enumerate(drawings):
        image, mask, name = Image.fromarray(drawing.pixels), Image.new("L", IMAGE_PX), f"image-{n}.png"
        for structure in drawing.annotations:
            save(image.crop(box(structure)), folder / "patches" / structure.name / name)
            ImageDraw.Draw(mask).polygon(structure.outline.ravel().tolist(), 255)
            boxes.append({"id": len(boxes), "image_id": n, "category_id": 1, "bbox": box(structure)})
        save(image, folder / "glands/images" / name)
        save(mask, folder / "glands/masks" / name)
        save(image, folder / "midog" / name)
        images.append({"id": n, "file_name": name, "width": image.width, "height": image.height})
    categories = [{"id": 1, "name": "structure"}]
    put(folder / "midog/boxes.json", json.dumps({"images": images, "annotations": boxes, "categories": categories}))


def box(structure):
    return [round(value) for value in (*structure.outline.min(0), *structure.outline.max(0))]


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
